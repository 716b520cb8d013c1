"""The memory that loads really take, by the simulated GPU's own count and by the kernel's."""

import itertools
import json
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
from harness import Fst, has_direct_reads, needs_simulation, simulated, write_safetensors, write_sparse

MIB = 1 << 20
LIMIT = 256 * MIB  # of staging memory, on the host and on each device
PROGRAM = 64 * MIB  # for the code, the threads' stacks and the plan
TIME = Path("/usr/bin/time")
CASES = ["", "--tp 4 --rank 1", "--stream --dtype f32", "--quantize fp8 --scale tensor"]

pytestmark = pytest.mark.skipif(not TIME.exists(), reason="needs GNU time")


@dataclass
class Peaks:
    report: dict
    resident: int
    device: int
    pinned: int


def measure(folder, *args):
    log, usage = folder / "memory.log", folder / "usage.log"
    log.write_text("")
    # A child's peak starts at its parent's size, so a small program stands between.
    report = Fst(TIME, "-f", "%M", "-o", usage).report(*args, env=simulated(memory_log=log))
    now, most = Counter(), Counter()
    for kind, change in map(str.split, log.read_text().splitlines()):
        now[kind] += int(change)
        most[kind] = max(most[kind], now[kind])
    return Peaks(report, int(usage.read_text()) << 10, most["device"], most["pinned"])


def cold_load(folder, layers, options):
    """The arguments for loading weights of 32 MiB past the page cache."""
    weights = {f"model.layers.{i}.mlp.down_proj.weight": ("BF16", [4096, 4096]) for i in range(layers)}
    if not has_direct_reads(write_sparse(folder / "model.safetensors", weights)):
        pytest.skip("needs a file system with direct reads")
    config = {"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32}
    (folder / "config.json").write_text(json.dumps(config))
    return [folder, "--device", "cuda", "--direct", "on", *options.split()]


def device_limit(options):
    """A weight with one scale waits whole on the device until its largest value is known."""
    return LIMIT + (32 * MIB if "--scale tensor" in options else 0)


@needs_simulation
@pytest.mark.parametrize("threads", [1, 32])
@pytest.mark.parametrize("options", CASES)
def test_a_cold_load_takes_no_more_memory_than_its_dry_run_says(fst, tmp_path, options, threads):
    arguments = [*cold_load(tmp_path, 12, options), "--threads", threads]
    planned = fst.report(*arguments, "--dry-run", env=simulated())
    peaks = measure(tmp_path, *arguments)
    tensors = 0 if "--stream" in options else planned["ranks"][0]["memory_bytes"]
    assert 0 < peaks.pinned <= planned["staging_host_bytes"] <= LIMIT
    assert 0 < peaks.device - tensors <= planned["staging_device_bytes"] <= device_limit(options)
    # The simulated GPU's memory is part of the process.
    assert peaks.resident - peaks.device <= planned["staging_host_bytes"] + PROGRAM


@needs_simulation
@pytest.mark.parametrize("options", CASES)
def test_a_dry_run_stays_within_the_limits_on_any_number_of_cpus(fst, tmp_path, options):
    arguments = cold_load(tmp_path, 64, options)
    for threads in range(1, 33):
        planned = fst.report(*arguments, "--dry-run", "--threads", threads, env=simulated())
        assert planned["staging_host_bytes"] <= LIMIT
        assert planned["staging_device_bytes"] <= device_limit(options)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """More than the limit even when packed."""
    folder = tmp_path_factory.mktemp("packed")
    Fst().report(
        cold_load(folder, 16, "")[0], "--device", "cpu", "--stream", "--save", folder / "p", "--pack"
    )
    return folder / "p"


@needs_simulation
@pytest.mark.parametrize("options", ["--direct on --threads 32", "--threads 2", "--threads 2 --stream"])
def test_a_packed_load_takes_no_more_memory_than_its_dry_run_says(fst, packed, tmp_path, options):
    arguments = [packed, "--device", "cuda", *options.split()]
    planned = fst.report(*arguments, "--dry-run", env=simulated())
    peaks = measure(tmp_path, *arguments)
    tensors = 0 if "--stream" in options else planned["ranks"][0]["memory_bytes"]
    assert 0 < peaks.pinned <= planned["staging_host_bytes"] <= LIMIT
    assert 0 < peaks.device - tensors <= planned["staging_device_bytes"] <= LIMIT
    assert peaks.resident - peaks.device <= planned["staging_host_bytes"] + PROGRAM


@needs_simulation
@pytest.mark.parametrize("options", [*CASES, "--tp 8 --device cuda:0,1,2,3,0,1,2,3"])
def test_a_dry_run_of_packed_files_stays_within_the_limits(fst, packed, options):
    device = [] if "--device" in options else ["--device", "cuda"]
    for threads, direct in itertools.product([1, 2, 5, 6, 16, 32], ["auto", "on"]):
        arguments = [packed, *device, *options.split(), "--threads", threads, "--direct", direct]
        planned = fst.report(*arguments, "--dry-run", env=simulated())
        assert planned["staging_host_bytes"] <= LIMIT
        assert planned["staging_device_bytes"] <= device_limit(options)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_simulation)])
def test_more_scales_than_the_limit_take_turns(tmp_path, device):
    layer = {"weight": ("I8", [512, 8192]), "weight_scale": ("F32", [512, 4096])}  # 4 and 8 MiB
    tensors = {f"{i}.{leaf}": tensor for i in range(48) for leaf, tensor in layer.items()}
    path = write_sparse(tmp_path / "sparse.safetensors", tensors)
    peaks = measure(tmp_path, path, "--dequantize", "--stream", "--threads", 2, "--device", device)
    assert 48 * 12 * MIB <= peaks.report["bytes_read"] < (48 * 12 + 4) * MIB  # once, in whole pages
    assert peaks.device <= LIMIT and peaks.resident <= LIMIT + PROGRAM


@pytest.mark.parametrize("io", ["auto", "mmap"])
def test_streaming_a_cached_file_stays_small(tmp_path, io):
    path = write_safetensors(tmp_path / "m.safetensors", {"w": ("U8", [256 * MIB], b"\1" * (256 * MIB))})
    assert (
        measure(tmp_path, path, "--stream", "--threads", 2, "--io", io, "--device", "cpu").resident
        < 128 * MIB
    )


def test_packing_rows_that_come_far_out_of_order_stays_small(fst, tmp_path):
    """A merge gets the left half of every row before any right half, so no frame is complete for long."""
    write_sparse(
        tmp_path / "model.safetensors", {"model.layers.0.mlp.down_proj.weight": ("BF16", [8192, 16384])}
    )
    config = {"model_type": "llama", "hidden_size": 8192, "num_attention_heads": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = ["--stream", "--pack", "--threads", 2, "--device", "cpu", "--save"]
    in_order = measure(tmp_path, tmp_path, "--tp", 2, *options, tmp_path / "ranks")
    merged = measure(tmp_path, tmp_path / "ranks", "--tp", 1, *options, tmp_path / "merged")
    assert in_order.resident < 32 * MIB + PROGRAM and merged.resident < 128 * MIB + PROGRAM
    assert fst.tensors(tmp_path / "merged", "--stream") == fst.tensors(
        tmp_path / "model.safetensors", "--stream"
    )
    for folder in "ranks", "merged":
        shutil.rmtree(tmp_path / folder)
