"""The real command on a machine that gets in its way."""

import ctypes
import json
import os
import random
import resource
import signal
import struct
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import (
    DEVICE,
    SIMULATION,
    Fst,
    crc,
    evict,
    has_direct_reads,
    listed,
    make_cold,
    needs_simulation,
    summary,
    write_safetensors,
    write_sparse,
)
from saving import limit

TENSORS = {f"w{i}": ("U8", [3 << 20], random.Random(i).randbytes(3 << 20)) for i in range(4)}
WANTED = {0: summary(TENSORS)}
IO_URING_SETUP, IO_URING_ENTER = 425, 426  # the same on every architecture


@pytest.fixture
def model(tmp_path):
    return write_safetensors(tmp_path / "model.safetensors", TENSORS)


def sparse_model(folder, size):
    return write_sparse(folder / "sparse.safetensors", {"w": ("U8", [size])})


def forbid(system_call):
    """Installs a seccomp filter in the child that answers one call with EPERM, as Docker's profile does."""

    def install():
        load_number, skip_unless, give = 0x20, 0x15, 0x06
        steps = [(load_number, 0, 0, 0), (skip_unless, 0, 1, system_call), (give, 0, 0, 0x50001)]
        code = ctypes.create_string_buffer(
            b"".join(struct.pack("HBBI", *step) for step in [*steps, (give, 0, 0, 0x7FFF0000)])
        )
        libc, zero = ctypes.CDLL(None), ctypes.c_ulong(0)
        no_new_privileges, set_seccomp, filter_mode = 38, 22, ctypes.c_ulong(2)
        assert libc.prctl(no_new_privileges, ctypes.c_ulong(1), zero, zero, zero) == 0
        assert libc.prctl(set_seccomp, filter_mode, struct.pack("HP", 4, ctypes.addressof(code))) == 0

    return install


def tells_cold_pages(folder):
    """Whether pages can be evicted here, and a read that must not wait then says so."""
    path = write_safetensors(folder / "probe", TENSORS)
    evict(path)
    with path.open("rb") as file:
        try:
            for offset in range(1 << 20, 12 << 20, 1 << 20):  # several, as a fast disk can answer in time
                os.preadv(file.fileno(), [bytearray(1)], offset, os.RWF_NOWAIT)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def fault(name):
    return {"LD_PRELOAD": str(SIMULATION / "libfst_faults.so"), "FST_FAULT": name}


@contextmanager
def long_load(fst, path, *options):
    """A load that would take minutes, once its workers have mapped the file."""
    with fst.started(path, "--stream", "--json", *options) as process:
        status = Path(f"/proc/{process.pid}")
        while path.name not in (status / "maps").read_text() or len(list((status / "task").iterdir())) == 1:
            assert process.poll() is None, process.communicate()
            time.sleep(0.005)
        time.sleep(0.05)
        yield process


@pytest.mark.parametrize("system_call", [IO_URING_SETUP, IO_URING_ENTER])
def test_io_uring_denied_by_seccomp(fst, model, system_call):
    report = fst.report(model, preexec_fn=forbid(system_call))
    assert report["io"] == "pread" and any("io_uring" in note for note in report["notes"])
    assert fst.tensors(model, preexec_fn=forbid(system_call)) == WANTED
    assert "not permitted" in fst.error(5, model, "--io", "uring", preexec_fn=forbid(system_call))


@needs_simulation
@pytest.mark.parametrize("when", ["direct-open", "direct-read"])
def test_o_direct_refused(fst, model, when):
    assert "refuses direct reads" in fst.error(5, model, "--io", "pread", "--direct", "on", env=fault(when))


@needs_simulation
@pytest.mark.parametrize("when", ["direct-open", "direct-read"])
def test_a_cold_load_does_without_o_direct_where_it_is_refused(fst, model, when):
    make_cold(model)
    assert fst.report(model, "--io", "pread")["bytes_read_direct"] > 0
    make_cold(model)
    report = fst.report(model, "--io", "pread", env=fault(when))
    assert report["bytes_read_direct"] == 0
    assert listed(report["ranks"][0]) == WANTED[0]


@needs_simulation
def test_a_read_error(fst, model):
    message = fst.error(1, model, "--io", "pread", env=fault("read-error"))
    assert str(model) in message and "Input/output error" in message


@pytest.mark.skipif(os.geteuid() != 0 or DEVICE != "cpu", reason="becomes another user, on the CPU")
def test_an_ordinary_user_with_8_mib_of_memlock():
    tensors = {f"w{i}": ("U8", [16 << 20], random.Random(i).randbytes(16 << 20)) for i in range(4)}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        path = write_safetensors(folder / "model.safetensors", tensors)
        can_bypass = has_direct_reads(path) and tells_cold_pages(folder)
        evict(path, 32 << 20)  # someone else's file, half cold: mincore lies about it
        report = Fst.as_nobody(folder).report(
            path, "--threads", 8, preexec_fn=limit(resource.RLIMIT_MEMLOCK, 8 << 20)
        )
    assert listed(report["ranks"][0]) == summary(tensors)
    if not can_bypass:
        pytest.skip("the load was right, but this file system can't show which of its reads were direct")
    # Trial reads tell which chunks are cold, and now and then a fast disk makes one look cached.
    assert 8 << 20 <= report["bytes_read_direct"] < 40 << 20


@pytest.mark.parametrize("options", ["--io auto", "--io auto --direct off", "--io pread", "--io mmap"])
def test_a_file_truncated_during_the_load(fst, tmp_path, options):
    path = sparse_model(tmp_path, 1 << 40)
    with long_load(fst, path, *options.split()) as process:
        os.truncate(path, 1 << 20)
        output, _ = process.communicate(timeout=30)
    assert process.returncode == 1 and "truncated" in json.loads(output)["error"]


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a tmpfs at /dev/shm")
def test_a_sparse_file_on_tmpfs_stays_sparse(fst):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        path = sparse_model(Path(folder), 16 << 20)
        blocks = path.stat().st_blocks
        assert fst.tensors(path, "--threads", 2)[0]["w"][2] == crc(bytes(16 << 20))
        assert path.stat().st_blocks == blocks


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_load_promptly(fst, tmp_path, number):
    with long_load(fst, sparse_model(tmp_path, 1 << 40)) as process:
        process.send_signal(number)
        output, errors = process.communicate(timeout=30)
    assert (process.returncode, output) == (-number, "") and "interrupted" in errors


def test_a_model_that_will_not_fit_is_refused(fst, tmp_path):
    message = fst.error(1, sparse_model(tmp_path, 1 << 42), "--chunk-size", "16M")
    assert "it needs 4.40 TB" in message and "are free" in message and "--stream" in message


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU runtime reserves more address space than this allows")
def test_a_failed_allocation(fst, tmp_path):
    path = sparse_model(tmp_path, 1 << 30)
    assert "cannot allocate" in fst.error(1, path, preexec_fn=limit(resource.RLIMIT_AS, 512 << 20))


def test_a_closed_or_full_stdout(fst, model):
    reader, writer = os.pipe()
    os.close(reader)
    with open("/dev/full", "w") as full:
        for how in ({"stdout": writer}, {"stdout": full}, {"preexec_fn": lambda: os.close(1)}):
            done = subprocess.run(fst.command(model), stderr=subprocess.PIPE, text=True, timeout=60, **how)
            assert done.returncode == 1 and "standard output" in done.stderr
    os.close(writer)


def test_threads_follow_the_affinity_mask(fst, model):
    one_cpu = {min(os.sched_getaffinity(0))}
    assert fst.report(model, preexec_fn=lambda: os.sched_setaffinity(0, one_cpu))["threads"] == 1
