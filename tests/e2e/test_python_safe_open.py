"""safe_open, and the other doors that stand in for safetensors', against safetensors."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from harness import DEVICE

pytest.importorskip("fstload", exc_type=ModuleNotFoundError)

import safetensors.torch
import torch

import fstload.torch

TORCH_DEVICE = torch.device(DEVICE.replace("rocm", "cuda"))
TENSORS = {
    "cube": torch.arange(120.0).view(4, 5, 6),
    "scalar": torch.tensor(7),
    "empty": torch.zeros(0, 3),
    "flags": torch.tensor([True, False]),
    "brain": torch.tensor([1.5, -2, 3]).bfloat16(),
}
at = np.s_
INDICES = [
    *(at[:], at[...], at[()], at[2], at[-1], at[1, 2, 3], at[1:3], at[:, 1:-1], at[::2, ::3, 1::4], at[3:1]),
    *(at[..., 2], at[1, ..., ::2], at[None], at[:, None, 2, ..., None], at[-99:99], at[::99], at[9:]),
    *(at[np.int64(1)], at[[0, 2]], at[:, []], at[True]),
]


@pytest.fixture
def path(tmp_path):
    safetensors.torch.save_file(TENSORS, tmp_path / "m.safetensors", {"format": "pt"})
    return tmp_path / "m.safetensors"


def contents(state):
    return {name: (t.dtype, t.shape, t.tolist()) for name, t in state.items()}


def test_a_handle_answers_as_safetensors_does(path):
    with fstload.safe_open(path, "pt", TORCH_DEVICE) as ours, safetensors.safe_open(path, "pt") as theirs:
        for method in ("keys", "offset_keys", "metadata"):
            assert getattr(ours, method)() == getattr(theirs, method)()
        for name in TENSORS:
            one, other = ours.get_slice(name), theirs.get_slice(name)
            assert (one.get_shape(), one.get_dtype()) == (other.get_shape(), other.get_dtype())
            assert ours.get_tensor(name).device == TORCH_DEVICE
        assert contents({name: ours.get_tensor(name) for name in TENSORS}) == contents(TENSORS)
        assert contents(ours.get_tensors()) == contents(TENSORS)
        cube = ours.get_slice("cube")
    assert torch.equal(cube[1].cpu(), TENSORS["cube"][1])
    with pytest.raises(fstload.UsageError, match="closed"):
        ours.keys()


def test_slices_equal_indexing(path):
    tensor = fstload.safe_open(path, "pt", TORCH_DEVICE).get_slice("cube")
    array = fstload.safe_open(path, "numpy").get_slice("cube")
    for index in INDICES:
        assert torch.equal(tensor[index].cpu(), TENSORS["cube"][index]), index
    for index in (*INDICES, at[::-2]):
        assert np.array_equal(array[index], TENSORS["cube"].numpy()[index]), index
    for index in (at[4], at[:, -6], at[0, 0, 0, 0], at[..., ...]):
        with pytest.raises(IndexError, match="'cube'"):
            tensor[index]


def test_numpy_gets_its_own_types_and_those_of_ml_dtypes(path):
    arrays = fstload.safe_open(path, "np").get_tensors()
    assert {name: a.tolist() for name, a in arrays.items()} == {n: t.tolist() for n, t in TENSORS.items()}
    assert [arrays[name].dtype for name in ("brain", "flags", "cube")] == [ml_dtypes.bfloat16, bool, "f4"]


def test_threads_share_a_handle_and_a_failure_does_not_spoil_it(path):
    handle = fstload.safe_open(path, "pt", TORCH_DEVICE)
    os.rename(path, path.with_suffix(".away"))
    with pytest.raises(fstload.Error):
        handle.get_tensor("cube")
    os.rename(path.with_suffix(".away"), path)
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda i: handle.get_slice("cube")[i % 4], range(40)))
    assert torch.equal(torch.stack(rows).cpu(), TENSORS["cube"].repeat(10, 1, 1))


def test_a_relative_path_outlasts_a_change_of_directory(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    handle, checkpoint = fstload.safe_open(path.name, "pt"), fstload.open(".")
    monkeypatch.chdir("/")
    checkpoint.read_into([("cube", cube := torch.zeros(4, 5, 6))])
    assert torch.equal(handle.get_tensor("cube"), TENSORS["cube"]) and torch.equal(cube, TENSORS["cube"])


def test_only_a_few_idle_handles_keep_a_transfer(path):
    def transfers():
        return sum(type(thing) is fstload.Transfer for thing in gc.get_objects())

    before = transfers()
    handles = [fstload.safe_open(path, "pt", TORCH_DEVICE) for _ in range(12)]
    for handle in handles * 2:
        assert torch.equal(handle.get_tensor("cube").cpu(), TENSORS["cube"])
    assert transfers() <= before + 4


def test_wrong_requests_are_refused(path):
    with pytest.raises(FileNotFoundError, match="absent"):
        fstload.safe_open(path.with_name("absent"), "pt")
    with pytest.raises(fstload.UsageError, match="does not contain tensor 'absent'"):
        fstload.safe_open(path, "pt").get_tensor("absent")
    with pytest.raises(fstload.UsageError, match="framework cannot be 'tf'"):
        fstload.safe_open(path, "tf")
    with pytest.raises(fstload.UsageError, match="NumPy's arrays cannot be on"):
        fstload.safe_open(path, "np", "cuda:0")


def test_load_takes_a_files_bytes(path):
    blob = path.read_bytes()
    for content in (blob, bytearray(blob), memoryview(blob)):
        state = fstload.torch.load(content)
        assert contents(state) == contents(TENSORS) and state["cube"].device.type == "cpu"
    assert fstload.torch.load(blob, DEVICE)["cube"].device == TORCH_DEVICE
    assert contents(fstload.torch.load(os.fsencode(path), DEVICE)) == contents(TENSORS)
    with pytest.raises(fstload.CheckpointError):
        fstload.torch.load(blob[:-1])
