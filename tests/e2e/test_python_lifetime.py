"""Who keeps memory, when it goes, and how loads and iterators share a process."""

import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import DEVICE, write_safetensors

pytest.importorskip("fstload", exc_type=ModuleNotFoundError)

import torch

import fstload.torch

MIB = 1 << 20
TENSORS, TENSOR_BYTES = 32, 4 * MIB
TOTAL = TENSORS * TENSOR_BYTES
# Small reads keep the staging memory small, and the load long enough to be interrupted.
SLOWLY = {"chunk_size": "4KiB", "threads": 1, "queue_depth": 1}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The path, and each tensor's CRC-32."""
    noise = random.Random(0).randbytes(TENSOR_BYTES + TENSORS)
    data = {f"t{i:02}": noise[i : i + TENSOR_BYTES] for i in range(TENSORS)}
    path = tmp_path_factory.mktemp("lifetime") / "model.safetensors"
    write_safetensors(path, {name: ("U8", [len(item)], item) for name, item in data.items()})
    crcs = {name: zlib.crc32(item) for name, item in data.items()}
    # Runtimes take memory, threads and descriptors of their own at first use.
    assert crcs_of(fstload.torch.load(path, DEVICE)) == crcs
    assert crcs_of(dict(fstload.torch.iterate(path, DEVICE))) == crcs
    gc.collect()
    return path, crcs


def crcs_of(state):
    return {name: crc_of(tensor) for name, tensor in state.items()}


def crc_of(tensor):
    return zlib.crc32(tensor.cpu().numpy())


def host_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def device_bytes():
    if DEVICE == "cpu":
        return host_bytes()
    if "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("a GPU's free memory follows every process on it, so this needs a run without -n")
    free, total = torch.cuda.mem_get_info(DEVICE.replace("rocm", "cuda"))
    return total - free


def handles():
    """Open descriptors and threads."""
    return set(os.listdir("/proc/self/fd")), set(os.listdir("/proc/self/task"))


def assert_no_more_handles(before):
    for _ in range(500):  # the kernel lists a thread for a moment after it was joined
        if all(len(now) <= len(then) for now, then in zip(handles(), before, strict=True)):
            return
        time.sleep(0.01)
    assert handles() == before


def test_memory_goes_with_the_last_tensor(checkpoint):
    path, crcs = checkpoint
    before = device_bytes()
    model = fstload.load(path, DEVICE)
    ours, view, capsule = model["t03"], torch.from_dlpack(model["t07"])[:], model["t09"].__dlpack__()
    del model
    fstload.load(path, DEVICE, exclude="t00")  # would take the memory's place, were it free
    assert (ours.name, ours.shape, crc_of(torch.from_dlpack(ours))) == ("t03", (TENSOR_BYTES,), crcs["t03"])
    del ours
    assert crc_of(view) == crcs["t07"]
    del view
    assert device_bytes() - before > TOTAL * 0.75
    del capsule
    assert device_bytes() - before < TOTAL * 0.25


def test_a_hundred_loads_leak_nothing(checkpoint, tmp_path):
    tensors = {f"a.rather.long.name.{i}": ("U8", [2, 2048], bytes(4096)) for i in range(2000)}
    path = write_safetensors(tmp_path / "many.safetensors", tensors)

    def cycle():
        assert len(fstload.torch.load(path, DEVICE)) == len(tensors)
        next(fstload.torch.iterate(path, DEVICE, budget="1MiB"))

    for _ in range(20):  # until the allocator's pools have their size
        cycle()
    host, device, before = host_bytes(), device_bytes(), handles()
    for _ in range(100):
        cycle()
    assert host_bytes() - host < 16 * MIB  # less than a DLPack record a tensor
    assert device_bytes() - device < 16 * MIB
    assert_no_more_handles(before)


def test_two_threads_load_at_once(checkpoint):
    path, crcs = checkpoint
    both_loading = threading.Barrier(2, timeout=60)

    def load():
        met = []
        state = fstload.torch.load(
            path, DEVICE, progress=lambda *_: met or met.append(both_loading.wait()), **SLOWLY
        )
        assert met
        return crcs_of(state)

    with ThreadPoolExecutor(2) as pool:
        assert [future.result() for future in [pool.submit(load), pool.submit(load)]] == [crcs, crcs]


@pytest.fixture
def ctrl_c_once_loading():
    """Interrupts this process, from a Python thread, as soon as a load's threads exist."""
    before, over = handles()[1], threading.Event()

    def interrupt():
        while not over.wait(0.001):
            if len(handles()[1] - before) > 1:
                return os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    thread = threading.Thread(target=interrupt)
    thread.start()
    yield
    over.set()
    thread.join()
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_cancels_a_load(checkpoint, ctrl_c_once_loading, tmp_path):
    memory, before = device_bytes(), handles()
    with pytest.raises(KeyboardInterrupt):
        fstload.load(checkpoint[0], DEVICE, write_manifest=tmp_path / "written.json", **SLOWLY)
    assert not (tmp_path / "written.json").exists()
    assert device_bytes() - memory < TOTAL * 0.25
    assert_no_more_handles(before)


def test_an_exception_from_progress_cancels_a_load(checkpoint):
    def give_up(stage, done, total):
        raise TimeoutError(stage, 0 <= done <= total)

    with pytest.raises(TimeoutError) as raised:
        fstload.load(checkpoint[0], DEVICE, progress=give_up, **SLOWLY)
    assert raised.value.args == ("loading", True)


def test_the_iterator_never_overwrites_a_kept_tensor(checkpoint):
    path, crcs = checkpoint
    tensors = fstload.torch.iterate(path, DEVICE, budget=TENSOR_BYTES // 2)
    kept = {name: tensor for name, tensor in tensors if int(name[1:]) % 3 == 0}
    assert crcs_of(kept) == {name: crcs[name] for name in list(crcs)[::3]}
    assert tensors.report["bytes_loaded"] == TOTAL


def test_the_iterator_reads_ahead_within_its_budget(checkpoint):
    path, crcs = checkpoint
    budget, before = TOTAL // 4, device_bytes()
    tensors = fstload.iterate(path, DEVICE, budget=budget, chunk_size="256KiB", threads=2, queue_depth=2)
    while tensors.report["bytes_loaded"] < budget:
        time.sleep(0.01)
    for passed, (name, tensor) in enumerate(tensors):
        time.sleep(0.005)  # a slow caller, whom the readers could outrun
        assert tensor.crc32 == crcs[name]
        assert tensors.report["bytes_loaded"] <= passed * TENSOR_BYTES + budget
        assert device_bytes() - before < budget * 2  # a GPU rounds each batch up
    assert passed == TENSORS - 1


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_an_abandoned_iterator_frees_everything(checkpoint, how):
    path, crcs = checkpoint
    memory, before = device_bytes(), handles()
    tensors = fstload.torch.iterate(path, DEVICE, budget=TOTAL // 2)
    name, first = next(tensors)
    if how == "closed":
        tensors.close()
        assert list(tensors) == []
    else:
        del tensors
    assert_no_more_handles(before)
    assert crc_of(first) == crcs[name]
    del first
    assert device_bytes() - memory < TOTAL * 0.125


def test_a_program_may_end_with_a_model_and_a_running_iterator(checkpoint):
    program = f"""
import sys, fstload, ssl
model = fstload.load(sys.argv[1], {DEVICE!r})
tensors = fstload.iterate(sys.argv[1], {DEVICE!r}, budget="64MiB", chunk_size="4KiB")
print(next(tensors)[0], "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program, checkpoint[0]], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"t00 False\n", b"")
