"""A program written for release 0.1, which uses every public name of that release's fstload.

It is frozen: if it stops passing, mend the module and not this file. It writes into the working directory.
"""

import os
import struct
import warnings
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy
import torch
from safetensors.torch import save_file

import fstload
import fstload.torch

UP = "model.layers.0.mlp.up_proj.weight"
STATE = {UP: torch.arange(8.0).reshape(4, 2), "digits": torch.tensor(list(b"123456789"), dtype=torch.uint8)}
FILE = Path("model/model.safetensors")


def equal(state, wanted=STATE):
    return state.keys() == wanted.keys() and all(
        state[name].dtype == tensor.dtype and torch.equal(state[name], tensor)
        for name, tensor in wanted.items()
    )


def raised(kind, function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except kind as error:
        return error
    raise AssertionError(f"{function} did not raise {kind}")


def use_models():
    assert isinstance(fstload.__version__, str)
    model = fstload.load("model", "cpu")
    assert isinstance(model, fstload.Model) and isinstance(model, Mapping) and "2 tensors" in repr(model)
    assert len(model) == 2 and set(model) == set(dict(model.items())) == set(model.ranks[0]) == set(STATE)
    assert model.report["bytes_loaded"] == 41 and model.report["proof"] in ("checksummed", "verified")
    assert model.report["gb_per_s"] > 0 and "41 B" in model.summary
    raised(KeyError, model.__getitem__, "absent")

    tensor = model["digits"]
    del model
    assert isinstance(tensor, fstload.Tensor) and "digits" in repr(tensor)
    assert (tensor.name, tensor.dtype, tensor.shape, tensor.device) == ("digits", "U8", (9,), "cpu")
    assert (tensor.rank, tensor.nbytes, tensor.crc32) == (0, 9, zlib.crc32(b"123456789"))
    assert not tensor.row_stride and tensor.__dlpack_device__() == (1, 0)
    assert numpy.from_dlpack(tensor).tobytes() == b"123456789"
    assert torch.equal(torch.utils.dlpack.from_dlpack(tensor.__dlpack__()), STATE["digits"])

    bits = fstload.load(path=[FILE], device=torch.device("cpu"), dtype=torch.bfloat16)[UP].as_unsigned()
    assert numpy.from_dlpack(bits).tolist() == STATE[UP].bfloat16().view(torch.int16).tolist()
    planned = fstload.load(os.fsencode(FILE), "cpu", dry_run=True, dtype=numpy.float16)
    assert (planned[UP].dtype, planned[UP].shape, planned[UP].crc32) == ("F16", (4, 2), None)


def use_options():
    split = fstload.load("model", ["cpu"], tp=2, ep=True, layout="hf", rules=None, save="saved", force=True)
    raised(fstload.UsageError, len, split)
    second = {UP: STATE[UP][2:], "digits": STATE["digits"]}
    assert equal(fstload.torch.state_dict(tensors=split.ranks[1]), second)
    assert equal(fstload.torch.load("saved", "cpu", rank=1), second)
    reading = {"io": "pread", "direct": "off", "threads": 2, "chunk_size": "2MiB", "queue_depth": 2}
    fstload.load(FILE, "cpu", stream=True, write_manifest=Path("manifest.json"), **reading)
    checks = {
        "check": "manifest.json",
        "verify": "full",
        "check_finite": True,
        "sha256": False,
        "min_gbps": 0,
    }
    assert fstload.load(FILE, "cpu", allow_trailing_bytes=True, **checks).report["proof"] == "recomputed"
    converting = {"quantize": "int8", "scale": "tensor", "fp8": "keep", "dequantize": False, "pad_rows": True}
    assert fstload.load("model", "cpu", variant=None, **converting)[UP].dtype == "I8"
    assert list(fstload.load(FILE, "cpu", include=["dig*", UP], exclude="*.weight")) == ["digits"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fstload.load(FILE, "cpu", exclude="absent")
    assert [warning.category for warning in caught] == [fstload.LoadWarning]
    assert issubclass(fstload.LoadWarning, UserWarning)


def use_iterators():
    with fstload.iterate(path=FILE, device="cpu", budget=fstload.DEFAULT_BUDGET) as tensors:
        assert isinstance(tensors, fstload.TensorIterator) and isinstance(tensors, Iterator)
        assert equal(fstload.torch.state_dict(dict(tensors)))
        assert tensors.report["bytes_loaded"] == 41
    assert equal(dict(fstload.torch.iterate(path=FILE, device="cpu", budget=1)))
    weights = fstload.torch.iterate(FILE, "cpu", budget="1MiB", dtype="f32")
    name, tensor = next(weights)
    weights.close()
    assert torch.equal(tensor, STATE[name]) and next(weights, None) is None


def use_torch():
    assert equal(fstload.torch.load_file(FILE))
    assert equal(fstload.torch.load_file(filename=str(FILE), device="cpu", backend="mmap"))
    assert equal(fstload.torch.load(path="model", device=torch.device("cpu")))
    assert equal(fstload.torch.load(os.fsencode(FILE), "cpu"))
    assert equal(fstload.torch.state_dict(fstload.load(FILE, "cpu")))


def use_progress():
    size = 10**12  # it takes no space, and can't be read before the first call
    header = b'{"a":{"dtype":"U8","shape":[%d],"data_offsets":[0,%d]}}' % (size, size)
    os.truncate("long", Path("long").write_bytes(struct.pack("<Q", len(header)) + header) + size)

    def cancel(stage, done_bytes, total_bytes):
        raise InterruptedError(stage == "loading" and done_bytes < total_bytes)

    options = {"stream": True, "chunk_size": "16MiB", "progress": cancel}
    assert raised(InterruptedError, fstload.load, "./long", "cpu", **options).args == (True,)
    assert equal(fstload.torch.load(FILE, "cpu", progress=lambda stage, done_bytes, total_bytes: None))


def use_errors():
    Path("other.json").write_text(Path("manifest.json").read_text().replace("cbf43926", "00000000"))
    for code, kind, options in [
        (1, fstload.SystemFailureError, {"write_manifest": "absent/manifest.json"}),
        (2, fstload.UsageError, {"no_such_option": 1}),
        (3, fstload.CheckpointError, {"path": "./absent"}),
        (4, fstload.IntegrityError, {"check": "other.json"}),
        (5, fstload.UnavailableError, {"io": "gds"}),
        (6, fstload.TooSlowError, {"min_gbps": 1000}),
    ]:
        error = raised(kind, fstload.load, **{"path": FILE, "device": "cpu", **options})
        assert isinstance(error, fstload.Error) and error.exit_code == code and str(error)
    assert issubclass(fstload.SystemFailureError, OSError) and issubclass(fstload.UsageError, ValueError)
    missing = raised(fstload.MissingFileError, fstload.torch.load_file, "./absent")
    assert isinstance(missing, FileNotFoundError) and isinstance(missing, fstload.CheckpointError)


if __name__ == "__main__":
    FILE.parent.mkdir()
    save_file(STATE, FILE)
    FILE.with_name("config.json").write_text('{"model_type": "llama", "num_attention_heads": 2}')
    for use in (use_models, use_options, use_iterators, use_torch, use_progress, use_errors):
        use()
