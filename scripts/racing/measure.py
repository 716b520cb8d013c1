"""One timed and checked run of any contestant."""

import json
import math
import pickle
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import RaceError
from .cases import COMMAND
from .job import Expected, Job, Record, compare
from .processes import GpuMonitor, call_forked, execute

# What the command reports of the choices that it made by itself.
CHOICES = [
    "io",
    "threads",
    "chunk_size",
    "queue_depth",
    "proof",
    "bytes_read",
    "bytes_read_direct",
    "bytes_read_mapped",
    "bytes_read_in_place",
]
STAGING = ["staging_host_bytes", "staging_device_bytes"]


def command_line(fst_load: Path, job: Job) -> list[str]:
    options = ["--json", "--list", "--device", job.device]
    options += ["--dtype", "f16"] if job.cast else []
    options += ["--tp", str(job.tp)] if job.tp > 1 else []
    options += ["--rank", str(job.rank)] if job.rank is not None else []
    return [str(fst_load), *options, *job.paths]


@dataclass
class Timekeeper:
    fst_load: Path
    scratch: Path
    timeout: float
    monitor: GpuMonitor = field(default_factory=GpuMonitor)

    def measure(self, job: Job, expected: dict[int, dict[str, Expected]], whole_process: bool) -> Record:
        with self.monitor.watch(job.device) as readings:
            if job.loader == COMMAND:
                sample, digest = self._run_command(job), "crc32"
            else:
                sample, digest = self._run_python(job, whole_process), "word_sum"
        found = sample.pop("found")
        if found.keys() != expected.keys():
            raise RaceError(f"wrong result: ranks {sorted(found)}, not {sorted(expected)}")
        for rank, tensors in found.items():
            compare(tensors, expected[rank], digest)
        check_started = sample.pop("check_started", math.inf)
        sample["device_bytes"] = max((used for at, used in readings if at < check_started), default=None)
        return sample

    def planned_shapes(self, job: Job) -> dict[int, dict[str, list[int]]]:
        command = [*command_line(self.fst_load, job), "--dry-run"]
        ranks = json.loads(execute(self.timeout, command, job.cpus).output)["ranks"]
        return {rank["rank"]: {t["name"]: t["shape"] for t in rank["tensors"]} for rank in ranks}

    def _run_command(self, job: Job) -> Record:
        finished = execute(self.timeout, command_line(self.fst_load, job), job.cpus)
        report = json.loads(finished.output)
        found: dict[int, dict[str, list[Any]]] = {
            rank["rank"]: {t["name"]: [t["dtype"], t["shape"], t["crc32"]] for t in rank["tensors"]}
            for rank in report["ranks"]
        }
        return {
            "load_s": report["seconds"]["load"],
            "process_s": finished.seconds,
            "process_cpu_s": finished.cpu_seconds,
            "host_bytes": finished.peak_resident_bytes,
            "report": {key: report.get(key) for key in ["seconds", *CHOICES, *STAGING]},
            "found": found,
        }

    def _run_python(self, job: Job, whole_process: bool) -> Record:
        if whole_process:
            exchange = self.scratch / "exchange"
            exchange.write_bytes(pickle.dumps(job))
            command = [sys.executable, "-m", "racing.child", str(exchange)]
            finished = execute(self.timeout, command, job.cpus, cwd=str(Path(__file__).parents[1]))
            sample: Record = pickle.loads(exchange.read_bytes())
            sample["process_s"] = finished.seconds - sample["check_s"]
        else:
            sample = call_forked(self.timeout, "child", "run", job)
        return sample | {"found": {job.rank or 0: sample["found"]}}
