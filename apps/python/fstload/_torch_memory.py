"""Tensors from PyTorch's allocator, for fst to fill."""

from collections.abc import Mapping, Sequence

import torch

from fstload import _core
from fstload._dtypes import array_name, array_shape
from fstload._errors import UsageError
from fstload._options import Paths, Progress, device_in_torch, open_and_choose, stream_handle
from fstload._results import warn


def torch_dtype(tensor: _core.StoredTensor | _core.Tensor) -> torch.dtype:
    dtype = getattr(torch, array_name(tensor.dtype), None)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(
            f"PyTorch {torch.__version__} cannot take {tensor!r}, as it lacks the type. Exclude it, or read "
            "it as U8 with fstload.open."
        )
    return dtype


def torch_device(device: str) -> str:
    """PyTorch calls an AMD GPU "cuda" too."""
    return device.replace("rocm", "cuda")


def empty(
    tensor: _core.StoredTensor | _core.Tensor, device: str, shape: Sequence[int] | None = None
) -> torch.Tensor:
    shape = array_shape(tensor) if shape is None else shape
    return torch.empty(shape, dtype=torch_dtype(tensor), device=torch_device(device))


def plan_one_rank(
    path: Paths, options: Mapping[str, object]
) -> tuple[_core.Checkpoint, _core.Options, _core.Plan]:
    if options.get("stream"):
        raise UsageError("stream keeps no tensors, so there is no state dict. Use fstload.load, or iterate.")
    device = options["device"]
    device = device_in_torch("auto" if device is None else device)
    checkpoint, parsed = open_and_choose(path, {**options, "device": device})
    plan = _core.plan(checkpoint, parsed)
    if (count := plan.rank_count()) > 1:
        raise UsageError(
            f"this would load {count} ranks, and a state dict holds one. Give rank=R, or use fstload.load "
            "and fstload.torch.state_dict(model.ranks[R])."
        )
    return checkpoint, parsed, plan


def planned_tensors(plan: _core.Plan) -> dict[str, _core.Tensor]:
    """Of a plan for one rank."""
    (tensors,) = plan.dry_run()[1].values()
    return tensors


def load_plan(
    plan: _core.Plan, given: Mapping[str, _core.Destination], progress: Progress
) -> dict[str, torch.Tensor]:
    """Loads into the given destinations, and every other tensor into a new allocation, which it returns."""
    made, destinations, device = {}, [], "cpu"
    for name, tensor in planned_tensors(plan).items():
        device = tensor.device
        if name in given:
            destinations.append(given[name])
            continue
        if tensor.row_stride:
            *outer, columns = array_shape(tensor)
            memory = empty(tensor, device, (*outer, tensor.row_stride // torch_dtype(tensor).itemsize))
            memory.view(torch.uint8)[..., columns * memory.itemsize :] = 0  # as in fst's own memory
            made[name] = memory[..., :columns]
        else:
            made[name] = memory = empty(tensor, device)
        destinations.append(_core.destination(memory, name, stream_handle))
    warn(plan.load_into(destinations, stream_handle(device), progress).warnings)
    return made
