"""Loads through a real FUSE mount, which reads far ahead of each read that is out of order."""

import json
import os
import shutil
import signal
import time
from contextlib import ExitStack

import numpy as np
import pytest
from benching import Bench
from checkpoints import write_json
from harness import listed, needs_simulation, simulated, summary, write_safetensors
from mounting import mounted

SIDE = 2048
CHANGED = "changed after its header was read"


def layer(number):
    random = np.random.default_rng(number)
    names = ["self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"]
    return {
        f"model.layers.{number}.{name}.weight": ("BF16", [SIDE, SIDE], random.bytes(2 * SIDE * SIDE))
        for name in names
    }


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """What the mount shows: a model of two files, and four small ones of one size and header."""
    store = tmp_path_factory.mktemp("store")
    tensors = {}
    for file in range(2):
        part = layer(2 * file) | layer(2 * file + 1)
        write_safetensors(store / "model" / f"model-0000{file + 1}-of-00002.safetensors", part)
        tensors |= summary(part)
    write_json(store / "model" / "config.json", {"model_type": "llama", "num_attention_heads": 8})
    write_json(store / "tensors.json", tensors)
    for name, byte, seconds in [("first", 1, 1e9), ("same", 1, 1e9), ("other", 2, 1e9), ("newer", 1, 2e9)]:
        data = bytes(8192) + bytes([byte]) * 8192
        os.utime(write_safetensors(store / name, {"w": ("U8", [len(data)], data)}), (seconds, seconds))
    yield store
    shutil.rmtree(store)


@pytest.fixture(scope="module")
def mount(store, tmp_path_factory):
    with mounted(store, tmp_path_factory.mktemp("mount") / "point") as mount:
        yield mount


@pytest.fixture
def size(store):
    return sum(path.stat().st_size for path in (store / "model").iterdir())


def codes(report):
    return {one["code"] for one in report["diagnostics"]}


def whole(store):
    return {name: tuple(entry) for name, entry in json.loads((store / "tensors.json").read_text()).items()}


@pytest.mark.parametrize("options", ["", "--io pread --threads 5 --chunk-size 300K"])
def test_a_load_makes_the_mount_read_each_file_about_once(fst, store, mount, size, options):
    with mount.fetching_at_most(1.5 * size):
        report = fst.report(mount.path / "model", *options.split())
    assert listed(report["ranks"][0]) == whole(store)
    assert "mount-in-order" in codes(report) and report["bytes_read_direct"] == 0
    assert not options or (report["threads"], report["chunk_size"]) == (5, 300 << 10)


def test_verify_full_makes_it_read_them_once_more(fst, mount, size):
    with mount.fetching_at_most(2.5 * size):
        fst.report(mount.path / "model", "--verify", "full")


@needs_simulation
@pytest.mark.parametrize(
    "options", ["--device cuda:all --tp 2", "--device cuda:0 --tp 4 --rank 2 --share off"]
)
def test_so_does_a_sharded_one(fst, store, mount, size, options):
    with mount.fetching_at_most(1.5 * size):
        ranks = fst.tensors(mount.path / "model", *options.split(), env=simulated())
    assert ranks == fst.tensors(store / "model", *options.split(), env=simulated())


def test_ranks_in_processes_of_their_own_get_their_slices(fst, store, mount):
    options = [mount.path / "model", "--json", "--list", "--share", "on", "--tp", 2, "--rank"]
    with ExitStack() as stack:
        processes = [stack.enter_context(fst.started(*options, rank)) for rank in range(2)]
        reports = [json.loads(process.communicate(timeout=60)[0]) for process in processes]
    assert dict(enumerate(listed(one["ranks"][0]) for one in reports)) == fst.tensors(
        store / "model", "--tp", 2
    )
    assert all(report["bytes_read_shared"] > 0 for report in reports)


@pytest.mark.parametrize(
    ("options", "key"), [("--direct on", "bytes_read_direct"), ("--io mmap", "bytes_read_mapped")]
)
def test_an_explicit_choice_is_kept_with_a_warning(fst, mount, options, key):
    report = fst.report(mount.path / "first", *options.split())
    assert report[key] >= report["bytes_loaded"] and "mount-out-of-order" in codes(report)


def test_ctrl_c_does_not_wait_for_a_slow_mount(fst, store, tmp_path):
    with (
        mounted(store, tmp_path / "point", "--bwlimit", "1M", "--buffer-size", "0") as slow,
        fst.started(slow.path / "model", "--chunk-size", "32M") as process,
    ):
        while process.poll() is None and slow.bytes_fetched() < 1 << 20:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == -signal.SIGINT


def test_a_disk_is_not_taken_for_a_mount(fst, store):
    assert not codes(fst.report(store / "first")) & {"mount-in-order", "mount-out-of-order"}


@pytest.mark.parametrize(
    ("on_mount", "name", "is_same"),
    [(True, "same", True), (True, "other", False), (True, "newer", False), (False, "same", False)],
)
def test_a_new_inode_number_alone_is_no_change_on_a_mount(store, mount, tmp_path, on_mount, name, is_same):
    fstload = pytest.importorskip("fstload", exc_type=ModuleNotFoundError)
    folder, link = mount.path if on_mount else store, tmp_path / "model.safetensors"
    assert (folder / "first").stat().st_ino != (folder / name).stat().st_ino
    link.symlink_to(folder / "first")
    checkpoint, array = fstload.open(link), np.zeros(16384, np.uint8)
    link.unlink()
    link.symlink_to(folder / name)
    if is_same:
        checkpoint.read_into([("w", array)])
        assert array.sum() == 8192
    else:
        with pytest.raises(fstload.Error, match=CHANGED):
            checkpoint.read_into([("w", array)])


def test_a_benchmark_has_the_mounts_own_ceiling_and_no_warm_case(mount):
    report = Bench().report(mount.path / "first", "--runs", 1, "--warmup", 0, "--device", "cpu")
    (checkpoint,), (cold, warm) = report["checkpoints"], report["cases"]
    (ceiling,) = checkpoint["ceilings"]
    assert checkpoint["file_system"] == "fuse.rclone" and "in order" in ceiling["how"]
    assert (cold["cache"], cold["ceiling"], cold["verified"]) == ("cold", "storage", True)
    assert "drops a file's cached pages" in warm["unavailable"]
    assert not any(case["samples_s"] for case in report["mmap_cases"])
