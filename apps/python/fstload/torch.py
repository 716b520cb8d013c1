"""fstload for PyTorch. The tensors share the loaded memory, and devices mean what they do in PyTorch."""

import os
from collections.abc import Callable, Mapping

import torch
from torch.utils.dlpack import from_dlpack

from fstload import DEFAULT_BUDGET, _core
from fstload._errors import CheckpointError, MissingFileError, UsageError
from fstload._options import Path, Paths, device_in_torch, make_plan
from fstload._results import Model, TensorIterator

__all__ = ["iterate", "load", "load_file", "state_dict"]


def load_file(
    filename: Path, device: str | int | torch.device = "cpu", *, backend: str = "mmap"
) -> dict[str, torch.Tensor]:
    """Replaces safetensors.torch.load_file. `backend` is accepted as it is there, and has no effect."""
    try:
        return load(filename, device)
    except CheckpointError as error:
        if os.path.exists(filename):
            raise
        raise MissingFileError(*error.args) from None


def load(
    path: Paths,
    device: str | int | torch.device = "auto",
    *,
    progress: Callable[[str, int, int], object] | None = None,
    **options: object,
) -> dict[str, torch.Tensor]:
    """As fstload.load, but gives one rank's state dict."""
    model = Model(*_plan_one_rank(path, device, options).load(progress))
    return state_dict(*model.ranks.values())


def iterate(
    path: Paths,
    device: str | int | torch.device = "auto",
    *,
    budget: int | str = DEFAULT_BUDGET,
    **options: object,
) -> TensorIterator[torch.Tensor]:
    """As fstload.iterate, but yields one rank's PyTorch tensors."""
    return TensorIterator(_plan_one_rank(path, device, options).iterate(str(budget)), _to_torch)


def state_dict(tensors: Mapping[str, _core.Tensor]) -> dict[str, torch.Tensor]:
    """The PyTorch tensors of a model from fstload.load, or of one of its ranks."""
    return {name: _to_torch(tensor) for name, tensor in tensors.items()}


def _plan_one_rank(path: Paths, device: object, options: Mapping[str, object]) -> _core.Plan:
    if options.get("stream"):
        raise UsageError("stream keeps no tensors, so there is no state dict. Use fstload.load, or iterate.")
    plan = make_plan(path, {"device": device_in_torch("auto" if device is None else device), **options})
    if (count := plan.rank_count()) > 1:
        raise UsageError(
            f"this would load {count} ranks, and a state dict holds one. Give rank=R, or use fstload.load "
            "and fstload.torch.state_dict(model.ranks[R])."
        )
    return plan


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
