"""Runs a case: prepares its files, finds each peer's best settings, and interleaves the runs."""

import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from . import RaceError
from .cache import PageCache
from .cases import CASES, COMMAND, PEERS, Case, Entrant, candidates
from .checkpoint import Checkpoint
from .job import Expected, Job, Record, Settings, Slice, slice_of
from .measure import Timekeeper
from .processes import TimedOut, call_forked
from .saved import SavedCopies

Ranks = dict[int, dict[str, Expected]]
# A rank's part of these is several slices, which neither get_slice nor the reference follows.
FUSED = ("qkv_proj", "gate_up_proj", "c_attn")
WARM_UP_BYTES = 32 << 20


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def refuse_unfit(case: Case, checkpoint: Checkpoint) -> None:
    if case.cast and any(tensor.dtype != "BF16" for tensor in checkpoint.tensors.values()):
        raise RaceError("the case needs a checkpoint that is all BF16")
    if case.cache == "half" and len(checkpoint.files) < 2:
        raise RaceError("the case needs a checkpoint of several files")
    if case.entrants[0].tp > 1 and any(part in name for name in checkpoint.tensors for part in FUSED):
        raise RaceError("the case needs a checkpoint without fused projections")


@dataclass
class Lane:
    """An entrant in one case, with its part of the results."""

    job: Job
    expected: Ranks
    record: Record


@dataclass
class Director:
    timekeeper: Timekeeper
    saved: SavedCopies
    device: str
    contestants: list[str]
    tmpfs: Path
    small_bytes: int
    drop_beyond: float
    # "profile/peer": the settings that won.
    chosen: dict[str, Settings]
    ceilings: dict[str, Record] = field(default_factory=dict)
    cache: PageCache = field(default_factory=PageCache)
    references: dict[object, Ranks] = field(default_factory=dict)
    # (loader, device): why it does not run there, or nothing.
    refusals: dict[tuple[str, str], str] = field(default_factory=dict)
    # By device: the CPU time of a run of the command that loads next to nothing.
    start_up_cpu_s: dict[str, float] = field(default_factory=dict)
    timed_out: list[tuple[str, Settings]] = field(default_factory=list)

    def run(self, name: str, checkpoint: Checkpoint, runs: int) -> Record:
        case = CASES[name]
        result: Record = {"case": name, "checkpoint": checkpoint.name, "skipped": None, "entrants": []}
        log(f"{case.title}: {checkpoint.name}")
        try:
            refuse_unfit(case, checkpoint)
            with self._source(case, checkpoint) as source:
                lanes = [self._lane(case, e, source) for e in case.entrants if e.loader in self.contestants]
                result["entrants"] = [lane.record for lane in lanes]
                rates = self._race(case, source, lanes, runs)
                result["ceiling_samples"] = rates
                result["ceiling_gb_per_s"] = statistics.median(rates) if rates else None
        except (RaceError, OSError) as error:
            result["skipped"] = str(error)
            log(f"  skipped: {error}")
        return result

    @contextmanager
    def _source(self, case: Case, checkpoint: Checkpoint) -> Iterator[Checkpoint]:
        parent = self.tmpfs if case.source == "tmpfs" else self.timekeeper.scratch
        with tempfile.TemporaryDirectory(prefix="fst-race-", dir=parent) as folder:
            if case.source == "tmpfs":
                yield checkpoint.copy_to(Path(folder))
            elif case.source == "small":
                yield checkpoint.cut(self.small_bytes, Path(folder) / "model.safetensors")
            else:
                yield checkpoint

    def _job(self, case: Case, entrant: Entrant, source: Checkpoint) -> Job:
        return Job(
            loader=entrant.loader,
            paths=[str(path) for path in source.paths],
            files=[str(file) for file in source.files],
            device="cpu" if case.on_cpu else self.device,
            size=source.size,
            cpus=sorted(os.sched_getaffinity(0))[: case.cpus],
            cast=case.cast,
            tp=entrant.tp,
            rank=entrant.rank,
        )

    def _lane(self, case: Case, entrant: Entrant, source: Checkpoint) -> Lane:
        part = source.only(source.half_of_the_files()) if entrant.cold_half_only else source
        job = self._job(case, entrant, part)
        slices = self._slices(job, source)
        expected = {
            rank: {name: tensors[name] for name in part.tensors}
            for rank, tensors in self._reference(job, source, slices).items()
        }
        size = sum(tensor.size for tensors in expected.values() for tensor in tensors.values())
        job = replace(job, size=size, slices=slices[job.rank or 0])
        record: Record = {"name": entrant.name, "bytes": size, "cpus": len(job.cpus), "device": job.device}
        record |= {"failure": self._warm_up(job, source), "settings": {}, "trials": [], "samples": []}
        if entrant.form:
            copy = self.saved.of(source, entrant.form)
            job = replace(job, paths=[str(copy.folder)], files=[str(file) for file in copy.files])
            record["saving"] = copy.record
        return Lane(job, expected, record)

    def _slices(self, job: Job, source: Checkpoint) -> dict[int, dict[str, Slice]]:
        """The command's plan gives only each part's shape, so that everybody loads the same parts."""
        if job.tp == 1:
            return {0: {}}
        return {
            rank: {
                name: part
                for name, shape in shapes.items()
                if (part := slice_of(source.tensors[name].shape, shape, rank, job.tp))
            }
            for rank, shapes in self.timekeeper.planned_shapes(replace(job, device="cpu")).items()
        }

    def _reference(self, job: Job, source: Checkpoint, slices: dict[int, dict[str, Slice]]) -> Ranks:
        key = (source.name, source.size, job.cast, job.tp, job.rank)
        if key not in self.references:
            self.cache.arrange(source.files, [])
            self.references[key] = call_forked(3600, "reference", "compute", source, slices, job.cast)
        return self.references[key]

    def _warm_up(self, job: Job, source: Checkpoint) -> str:
        """An untimed load of a few tensors pages in a contestant's code. Returns why it fails, if it does."""
        if (job.loader, job.device) not in self.refusals:
            few = source.cut(WARM_UP_BYTES, self.timekeeper.scratch / "warm-up.safetensors")
            trial = replace(self._job(CASES["warm"], Entrant(job.loader), few), device=job.device)
            expected = self._reference(trial, few, {0: {}})
            reason = ""
            for settings in candidates(job.loader, CASES["warm"], len(trial.cpus)):
                try:
                    self.timekeeper.measure(replace(trial, settings=settings), expected, whole_process=False)
                    reason = ""
                    break
                except RaceError as error:
                    reason = str(error)
                    if isinstance(error, TimedOut) or reason.startswith(("ModuleNotFound", "ImportError")):
                        break
            if job.loader == COMMAND and not reason:
                idle = [self.timekeeper.measure(trial, expected, whole_process=False) for _ in range(3)]
                self.start_up_cpu_s[job.device] = statistics.median(run["process_cpu_s"] for run in idle)
            self.refusals[job.loader, job.device] = reason
            log(f"  {job.loader:<17} {reason or 'starts'}")
        return self.refusals[job.loader, job.device]

    def _ceiling(self, case: Case, source: Checkpoint) -> list[float]:
        """One measurement of the ceiling, or none. A disk keeps the pattern of reads that first won."""
        if case.ceiling is None or (case.ceiling == "host_to_device" and self.device == "cpu"):
            return []
        on_disk = case.ceiling == "disk"
        key = f"disk {source.folder.stat().st_dev}" if on_disk else case.ceiling
        known = self.ceilings.get(key, {})
        subject = (source.files, known.get("probes")) if on_disk else (self.device,)
        if "failure" not in known:
            try:
                self.ceilings[key] = call_forked(self.timekeeper.timeout, "ceilings", case.ceiling, *subject)
            except RaceError as error:
                self.ceilings[key] = {"gb_per_s": None, "failure": str(error)}
        rate = self.ceilings[key]["gb_per_s"]
        log(f"  {'ceiling':<17} " + (f"{rate:16.2f} GB/s" if rate else self.ceilings[key]["failure"]))
        return [rate] if rate else []

    def _race(self, case: Case, source: Checkpoint, lanes: list[Lane], runs: int) -> list[float]:
        """Returns the ceiling's rates. A disk's speed drifts, so it is measured again in every round."""
        rates = self._ceiling(case, source)
        for lane in lanes:
            if not lane.record["failure"]:
                self._first_run(case, source, lane)
        lanes = [lane for lane in lanes if lane.record["samples"]]
        first = {id(lane): lane.record["samples"][0]["load_s"] for lane in lanes if lane.job.loader in PEERS}
        limit = self.drop_beyond * min(first.values(), default=1)
        lanes = [lane for lane in lanes if first.get(id(lane), 0) <= limit]
        for _ in range(runs - 1):
            rates += self._ceiling(case, source) if case.ceiling == "disk" else []
            lanes = lanes[1:] + lanes[:1]  # so that nobody always runs first
            for lane in (lane for lane in lanes if not lane.record["failure"]):
                outcome = self._attempt(case, source, lane, lane.record["settings"])
                if "failure" in outcome:
                    lane.record["failure"] = outcome["failure"]
                else:
                    lane.record["samples"].append(outcome)
        return rates

    def _first_run(self, case: Case, source: Checkpoint, lane: Lane) -> None:
        """Tries each candidate once. The fastest is the first sample, which can only flatter a peer."""
        key = f"{case.profile}/{lane.job.loader}"
        known = key in self.chosen
        options = [self.chosen[key]] if known else candidates(lane.job.loader, case, len(lane.job.cpus))
        trials = [(settings, self._attempt(case, source, lane, settings)) for settings in options]
        lane.record["trials"] = [{"settings": settings, **outcome} for settings, outcome in trials]
        finished = [trial for trial in trials if "failure" not in trial[1]]
        if not finished:
            lane.record["failure"] = trials[0][1]["failure"]
            return
        settings, sample = min(finished, key=lambda trial: trial[1]["load_s"])
        lane.record |= {"settings": settings, "samples": [sample]}
        if lane.job.loader in PEERS:
            self.chosen[key] = settings

    def _attempt(self, case: Case, source: Checkpoint, lane: Lane, settings: Settings) -> Record:
        if (lane.job.loader, settings) in self.timed_out:
            return {"failure": "it ran out of time in an earlier case"}
        files = [Path(file) for file in lane.job.files] if "saving" in lane.record else source.files
        cold = {"warm": [], "cold": files, "half": source.half_of_the_files()}[case.cache]
        cached = self.cache.arrange([file for file in files if file not in cold], cold)
        try:
            job = replace(lane.job, settings=settings)
            sample = self.timekeeper.measure(job, lane.expected, case.whole_process)
        except RaceError as error:
            if isinstance(error, TimedOut) and lane.job.loader != COMMAND:
                self.timed_out.append((lane.job.loader, settings))
            log(f"  {lane.record['name']:<17} {error}")
            return {"failure": str(error)}
        if "process_cpu_s" in sample:
            sample["cpu_s"] = max(sample["process_cpu_s"] - self.start_up_cpu_s[job.device], 0)
        rate = job.size / 1e9 / sample["load_s"]
        values = " ".join(map(str, settings.values()))
        log(f"  {lane.record['name']:<17} {sample['load_s']:7.3f} s {rate:6.2f} GB/s  {values}")
        return sample | {"cached_before": cached}
