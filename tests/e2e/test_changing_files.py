"""A file that is rewritten in place never loads as a mix, even if its modification time is put back."""

import os
import time

import numpy as np
import pytest
from harness import write_safetensors

fstload = pytest.importorskip("fstload", exc_type=ModuleNotFoundError)

SIZE = 1 << 16
NAMES = [f"w{i}" for i in range(8)]
CHANGED = "changed after its header was read"
HARMLESS = {
    "chmod": lambda path: path.chmod(0o400),
    "link": lambda path: os.link(path, path.with_name("link")),
    "rename": lambda path: path.rename(path.with_name("away")).rename(path),
}


def tensors_of(byte, names=NAMES):
    return {name: ("U8", [SIZE], bytes([byte]) * SIZE) for name in names}


@pytest.fixture
def path(tmp_path):
    path = write_safetensors(tmp_path / "model.safetensors", tensors_of(1))
    path.chmod(0o644)
    time.sleep(0.02)  # a file system's clock may move only every 10 ms
    return path


def rewrite(path, tensors, mode=None):
    """As `rsync --inplace --times` does."""
    before = path.stat()
    content = write_safetensors(path.with_name("new"), tensors).read_bytes()
    time.sleep(0.02)  # so that the folder's time doesn't suggest a rename
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    if mode:
        path.chmod(mode)
    after = path.stat()
    assert (after.st_ino, after.st_size, after.st_mtime_ns) == (
        before.st_ino,
        before.st_size,
        before.st_mtime_ns,
    )


def read(checkpoint, name):
    array = np.zeros(SIZE, np.uint8)
    checkpoint.read_into([(name, array)])
    return set(array.tobytes())


def test_a_rewrite_before_the_first_read(path):
    checkpoint = fstload.open(path)
    rewrite(path, tensors_of(1) | tensors_of(2, ["w7"]))
    with pytest.raises(fstload.Error, match=CHANGED):
        read(checkpoint, "w7")


def test_new_permissions_do_not_hide_a_new_header(path):
    checkpoint = fstload.open(path)
    rewrite(path, tensors_of(1, reversed(NAMES)), mode=0o600)
    with pytest.raises(fstload.Error, match=CHANGED):
        read(checkpoint, "w0")


@pytest.mark.parametrize("mode", [None, 0o600])
def test_a_rewrite_between_reads(path, mode):
    checkpoint = fstload.open(path)
    assert read(checkpoint, "w1") == {1}
    rewrite(path, tensors_of(2) | tensors_of(1, ["w0"]), mode)
    with pytest.raises(fstload.Error, match=CHANGED):
        read(checkpoint, "w2")
    assert read(fstload.open(path), "w2") == {2}


def test_a_rewrite_between_reads_of_different_files(path):
    other = write_safetensors(path.with_name("other.safetensors"), tensors_of(1, ["other"]))
    checkpoint = fstload.open([other, path])
    assert read(checkpoint, "other") == {1}
    rewrite(path, tensors_of(2) | tensors_of(1, ["w0"]), mode=0o600)
    with pytest.raises(fstload.Error, match=CHANGED):
        read(checkpoint, "w2")


def test_a_rewrite_between_batches(path):
    iterator = fstload.iterate(path, "cpu", budget=2 * SIZE)
    next(iterator)
    rewrite(path, tensors_of(2))
    with pytest.raises(fstload.Error, match=CHANGED):
        list(iterator)


def test_a_rewrite_during_a_load(path):
    pending = [tensors_of(2)]

    def rewrite_once(*_):
        if pending:
            rewrite(path, pending.pop())

    with pytest.raises(fstload.Error, match=CHANGED):
        fstload.load(path, "cpu", progress=rewrite_once)


@pytest.mark.parametrize("event", HARMLESS)
def test_other_events_are_harmless_before_the_first_read(path, event):
    checkpoint = fstload.open(path)
    HARMLESS[event](path)
    assert read(checkpoint, "w0") == read(checkpoint, "w7") == {1}
