"""fstload for PyTorch. The tensors share the loaded memory, and devices mean what they do in PyTorch."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

import torch
from torch.utils.dlpack import from_dlpack

from fstload import DEFAULT_BUDGET, _core
from fstload._errors import UsageError, missing_file_as_such
from fstload._load_into import IncompatibleKeys, load_into
from fstload._options import Path, Paths, Progress
from fstload._results import Model, TensorIterator
from fstload._torch_memory import load_plan, plan_one_rank

__all__ = ["IncompatibleKeys", "iterate", "load", "load_file", "load_into", "state_dict"]


def load_file(
    filename: Path, device: str | int | torch.device = "cpu", *, backend: str = "mmap"
) -> dict[str, torch.Tensor]:
    """Replaces safetensors.torch.load_file. `backend` is accepted as it is there, and has no effect."""
    with missing_file_as_such(filename):
        return load(filename, device)


def load(
    path: "Paths | bytearray | memoryview",
    device: str | int | torch.device | None = None,
    *,
    allocator: Literal["fst", "torch"] = "fst",
    progress: Progress = None,
    **options: object,
) -> dict[str, torch.Tensor]:
    """As fstload.load, but gives one rank's state dict.

    `path` may also be the bytes of a file, as for safetensors.torch.load. The default device is then the CPU,
    and otherwise "auto". With allocator="torch" each tensor has its own memory, from PyTorch's allocator.
    """
    if allocator not in ("fst", "torch"):
        raise UsageError(f"allocator cannot be {allocator!r}: choose from fst, torch.")
    # No path has a null byte, and every file has one in the length of its header.
    if isinstance(path, bytearray | memoryview) or (isinstance(path, bytes) and b"\0" in path):
        with _as_file(path) as file:
            device = "cpu" if device is None else device
            return load(file, device, allocator=allocator, progress=progress, **options)
    *_, plan = plan_one_rank(path, {"device": device, **options})
    if allocator == "torch":
        return load_plan(plan, {}, progress)
    return state_dict(*Model(*plan.load(progress)).ranks.values())


def iterate(
    path: Paths,
    device: str | int | torch.device = "auto",
    *,
    budget: int | str = DEFAULT_BUDGET,
    **options: object,
) -> TensorIterator[torch.Tensor]:
    """As fstload.iterate, but yields one rank's PyTorch tensors."""
    *_, plan = plan_one_rank(path, {"device": device, **options})
    return TensorIterator(plan.iterate(str(budget)), _to_torch)


def state_dict(tensors: Mapping[str, _core.Tensor]) -> dict[str, torch.Tensor]:
    """The PyTorch tensors of a model from fstload.load, or of one of its ranks."""
    return {name: _to_torch(tensor) for name, tensor in tensors.items()}


@contextmanager
def _as_file(content: bytes | bytearray | memoryview) -> Iterator[str]:
    with open(os.memfd_create("fstload"), "wb") as file:
        file.write(content)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"


def _to_torch(tensor: _core.Tensor) -> torch.Tensor:
    # A bare capsule skips PyTorch's negotiation of streams, which costs ten times as much.
    capsule = tensor.__dlpack__()
    try:
        return from_dlpack(capsule)
    except (BufferError, RuntimeError) as error:
        raise UsageError(
            f"PyTorch {torch.__version__} cannot take {tensor!r}: {error}. Choose another device, exclude "
            "it, or use fstload.load and as_unsigned()."
        ) from error
