"""A process for each rank: they read each byte once between them, and none depends on another."""

import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
from harness import Fst, crc, evict, listed, make_cold, needs_simulation, simulated, write_safetensors

TP = 4
SPLIT_AXES = {"self_attn.q_proj": 0, "self_attn.o_proj": 1, "mlp.up_proj": 0, "mlp.down_proj": 1}


class Model:
    """32 MiB of a Llama whose split rows are shorter than a page, so that every rank wants most pages."""

    def __init__(self, folder, seed=0):
        generator = np.random.default_rng(seed)
        self.folder, self.file = folder, folder / "model.safetensors"
        self.arrays = {
            f"model.layers.{layer}.{name}.weight": (generator.integers(0, 1 << 16, (1024, 1024), "u2"), axis)
            for layer in range(4)
            for name, axis in SPLIT_AXES.items()
        }
        tensors = {name: ("BF16", array.shape, array.tobytes()) for name, (array, _) in self.arrays.items()}
        write_safetensors(self.file, tensors, data_start=3)
        (folder / "config.json").write_text(json.dumps({"model_type": "llama", "num_attention_heads": 8}))

    def slices(self, rank, prefix=""):
        parts = {name: np.split(array, TP, axis)[rank] for name, (array, axis) in self.arrays.items()}
        return {
            name: ("BF16", list(part.shape), crc(part.tobytes()))
            for name, part in parts.items()
            if name.startswith(prefix)
        }


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path / "model")


def under_torchrun(rank):
    return {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": TP, "LOCAL_WORLD_SIZE": TP}


def start(model, *options, **variables):
    launcher = ["env", *(f"{name}={value}" for name, value in variables.items())]
    return Fst(*launcher).started(model.folder, "--tp", TP, "--json", "--list", *options)


def report_of(process):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return json.loads(output)


def run_job(model, *options):
    with ExitStack() as stack:
        ranks = [stack.enter_context(start(model, *options, **under_torchrun(rank))) for rank in range(TP)]
        return [report_of(process) for process in ranks]


def seats_of(process):
    """The names in the abstract socket namespace that a process holds."""
    held = {os.path.realpath(link).rpartition("/")[2] for link in Path(f"/proc/{process.pid}/fd").iterdir()}
    return {name for inode, name in all_seats() if f"socket:[{inode}]" in held}


def all_seats():
    rows = (line.split() for line in Path("/proc/net/unix").read_text().splitlines()[1:])
    return [(row[6], row[7]) for row in rows if len(row) > 7 and row[7].startswith("@fst/")]


@contextmanager
def stuck_rank(model, rank):
    """A rank that has begun to load, over a bus so slow that it never ends."""
    with start(model, "--rank", rank, "--device", "cuda:0", **simulated(bus_mb_per_s=1)) as process:
        while len(seats_of(process)) < 2:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        yield process


def times_read_from_disk(model, *options):
    make_cold(model.file)
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
    reports = run_job(model, *options)
    blocks = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - before
    assert [listed(report["ranks"][0]) for report in reports] == [model.slices(rank) for rank in range(TP)]
    if blocks == 0:
        pytest.skip("needs a kernel that counts the blocks that a process reads")
    return 512 * blocks / model.file.stat().st_size


def test_a_job_reads_each_byte_from_the_disk_once(model):
    assert 0.99 < times_read_from_disk(model) < 1.05
    assert times_read_from_disk(model, "--share", "off") > 2


@needs_simulation
def test_workers_that_only_name_their_rank_find_one_another(fst, model):
    options = [model.folder, "--tp", TP, "--rank", 3]
    alone = fst.report(*options)
    with stuck_rank(model, 0), stuck_rank(model, 1):
        in_company = fst.report(*options)
        assert fst.report(*options, "--share", "off")["processes"] == 1
    assert (alone["processes"], in_company["processes"]) == (1, 3)
    assert in_company["threads"] == min(-(-len(os.sched_getaffinity(0)) // 3), alone["threads"])
    assert in_company["bytes_read_shared"] == in_company["bytes_read"]
    assert listed(in_company["ranks"][0]) == model.slices(3)


@needs_simulation
def test_a_lone_rank_soon_reads_directly(fst, model):
    make_cold(model.file)
    options = [model.folder, "--tp", TP, "--rank", 1, "--device", "cuda:0", "--threads", 1]
    report = fst.report(*options, "--chunk-size", "4K", env=simulated(bus_mb_per_s=5))
    assert report["bytes_read_shared"] < report["bytes_read"] and report["processes"] == 1
    assert listed(report["ranks"][0]) == model.slices(1)


@needs_simulation
@pytest.mark.parametrize("seed", range(6))
def test_whatever_becomes_of_the_others_a_rank_gets_its_slices(model, seed):
    chance = random.Random(seed)
    fates = ["well", *chance.sample(["late", "slow", "stopped", "killed", "absent", "stage"], TP - 1)]
    chance.shuffle(fates)
    evict(model.file)
    with ExitStack() as stack:
        ranks = {}
        for rank, fate in sorted(enumerate(fates), key=lambda entry: entry[1] == "late"):
            if fate == "absent":
                continue
            time.sleep(0.3 if fate == "late" else 0)
            options = ["--device", "cuda", *(["--include", "model.layers.3.*"] if fate == "stage" else [])]
            bus = simulated(bus_mb_per_s={"slow": 20, "stopped": 1, "killed": 1}.get(fate, 200))
            ranks[rank] = stack.enter_context(start(model, *options, **bus, **under_torchrun(rank)))
        for rank, process in ranks.items():
            if fault := {"stopped": signal.SIGSTOP, "killed": signal.SIGKILL}.get(fates[rank]):
                time.sleep(chance.uniform(0, 0.03))
                process.send_signal(fault)
        for rank, process in ranks.items():
            if fates[rank] not in ("stopped", "killed"):
                report = report_of(process)
                prefix = "model.layers.3." if fates[rank] == "stage" else ""
                assert listed(report["ranks"][0]) == model.slices(rank, prefix), fates
                assert report["proof"] == "verified"


@needs_simulation
def test_a_killed_rank_leaves_nothing_behind(fst, model):
    with stuck_rank(model, 0) as process:
        seats = seats_of(process)
        assert "/dev/shm" not in Path(f"/proc/{process.pid}/maps").read_text()
    assert not seats & {name for _, name in all_seats()}
    assert sorted(path.name for path in model.folder.iterdir()) == ["config.json", "model.safetensors"]
    assert fst.report(model.folder, "--tp", TP, "--rank", 1)["processes"] == 1


def test_two_jobs_with_tensors_of_the_same_names_each_get_their_own(model, tmp_path):
    models = [model, Model(tmp_path / "other", seed=1)]
    for each in models:
        evict(each.file)
    with ExitStack() as stack:
        started = [
            (each, rank, stack.enter_context(start(each, **under_torchrun(rank))))
            for rank in range(TP)
            for each in models
        ]
        for each, rank, process in started:
            assert listed(report_of(process)["ranks"][0]) == each.slices(rank)


@needs_simulation
@pytest.mark.skipif(os.geteuid() != 0, reason="needs to become another user")
def test_another_user_learns_nothing_from_a_job():
    with tempfile.TemporaryDirectory() as name:
        model, stranger = Model(Path(name) / "model"), Fst.as_nobody(Path(name))
        options = [model.folder, "--tp", TP, "--rank", 1]
        with stuck_rank(model, 0):
            assert stranger.report(*options)["processes"] == 1
            model.file.chmod(0o600)
            assert "permissions" in stranger.error(3, *options)


def test_pages_that_leave_the_cache_are_read_again(model):
    """That is all that the ranks notice of a model larger than the memory."""
    done = threading.Event()

    def keep_evicting():
        while not done.wait(0.001):
            evict(model.file)

    evictor = threading.Thread(target=keep_evicting)
    evictor.start()
    try:
        reports = run_job(model)
    finally:
        done.set()
        evictor.join()
    assert [listed(report["ranks"][0]) for report in reports] == [model.slices(rank) for rank in range(TP)]


def test_sharing_is_refused_with_options_that_go_around_the_cache(fst, model):
    assert "--direct on goes around it" in fst.error(2, model.folder, "--share", "on", "--direct", "on")


def test_ranks_that_write_one_manifest_give_the_whole_one(fst, model, tmp_path):
    whole, joint = tmp_path / "whole.json", tmp_path / "joint.json"
    fst.report(model.folder, "--tp", TP, "--write-manifest", whole)
    for leftover in (None, "", '{"format": "fst-manifest", "ver', whole.read_text().replace('"4"', '"8"')):
        joint.unlink(missing_ok=True)
        if leftover is not None:
            joint.write_text(leftover)
        lines = [report["checks"][-1] for report in run_job(model, "--write-manifest", joint)]
        assert re.sub(r'  "fingerprint": "\w{8}",\n', "", joint.read_text()) == whole.read_text()
        assert sum(line.endswith("which has all 4 ranks") for line in lines) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["joint.json", "model", "whole.json"]


def test_a_manifest_that_lacks_ranks_says_so_and_passes_none_of_them(fst, model, tmp_path):
    options, manifest = [model.folder, "--tp", TP], tmp_path / "manifest.json"
    report = fst.report(*options, "--rank", 2, "--write-manifest", manifest)
    assert report["checks"][-1].endswith("which still lacks ranks 0, 1, 3")
    assert "16 extra" in fst.error(4, *options, "--rank", 0, "--check", manifest)


def test_ranks_of_different_loads_never_mix_in_a_manifest(fst, model, tmp_path):
    manifest = tmp_path / "manifest.json"

    def write(folder, *options):
        return fst.report(folder, "--tp", TP, "--write-manifest", manifest, *options)["checks"][-1]

    fine_tune = Model(tmp_path / "fine-tune", seed=1).folder
    for other in ([fine_tune], [model.folder, "--include", "*mlp*"], [model.folder, "--exclude", "*mlp*"]):
        run_job(model, "--write-manifest", manifest)
        assert write(*other, "--rank", 0).endswith("which still lacks ranks 1, 2, 3")
    write(model.folder)
    assert write(fine_tune, "--rank", 0).endswith("which still lacks ranks 1, 2, 3")


def test_ranks_that_load_copies_or_saved_shards_give_one_manifest(fst, model, tmp_path):
    fst.report(model.folder, "--tp", TP, "--save", saved := tmp_path / "saved")
    copy = shutil.copytree(model.folder, tmp_path / "copy", copy_function=shutil.copy)
    for folders in ([model.folder, copy] * 2, [saved] * TP):
        manifest = tmp_path / f"{folders[0].name}.json"
        for rank, folder in enumerate(folders):
            fst.report(folder, "--tp", TP, "--rank", rank, "--write-manifest", manifest)
        assert "64 tensors equal" in fst.report(folders[0], "--tp", TP, "--check", manifest)["checks"][-1]


def test_python_workers_share_too(model):
    program = "import fstload, json, sys; print(json.dumps(fstload.load(sys.argv[1], 'cpu', tp=4).report))"
    pytest.importorskip("fstload")
    variables = {name: str(value) for name, value in under_torchrun(2).items()}
    output = subprocess.check_output(
        [sys.executable, "-c", program, model.folder], env=os.environ | variables
    )
    report = json.loads(output)
    assert report["bytes_read_shared"] == report["bytes_read"] > 0
