"""load_state_dict from files: straight into the parameters, or through PyTorch where that could differ."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from fstload import _core
from fstload._checkpoint import Checkpoint
from fstload._dtypes import array_shape
from fstload._errors import StateDictError, UsageError
from fstload._options import OPENING, READING, Paths, Progress, each, stream_handle
from fstload._torch_memory import empty, load_plan, plan_one_rank, planned_tensors


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def load_into(
    target: Module | Mapping[str, torch.Tensor],
    path: Paths,
    *,
    strict: bool = True,
    progress: Progress = None,
    **options: object,
) -> IncompatibleKeys:
    """Fills a module's parameters and buffers, or a state dict's tensors, in place, as load_state_dict would.

    Of tied weights, the checkpoint need hold only one. Keyword options are those of fstload.load.
    """
    tensors, hooked = _survey(target)
    options = {name: value for name, value in options.items() if value is not None}
    source = (
        _Stored(path, options) if options.keys() <= OPENING | READING else _Planned(path, options, tensors)
    )
    offered = source.tensors
    routes = _Routes(tensors, offered, hooked)
    keys = IncompatibleKeys(routes.untied(routes.absent), [name for name in offered if name not in tensors])
    # Hooks may supply or take any name, so with them the verdict has to wait.
    _raise_if_incompatible(target, path, keys if strict and not hooked else None, routes.mismatches)

    for_hooks = [name for name in keys.unexpected_keys if name.startswith(hooked)]
    try:
        temporaries = source.load(routes.direct, routes.indirect + for_hooks, progress)
    finally:
        # Autograd must learn of the writes, or it would use a graph that was made with the old values.
        torch.autograd.graph.increment_version([tensors[name] for name in routes.direct])
    if not hooked:
        with torch.no_grad():
            for name in routes.indirect:
                tensors[name].copy_(temporaries.pop(name).reshape(tensors[name].shape))
        return keys

    assert isinstance(target, Module)
    # What is in place already is copied onto itself, which PyTorch skips. Unexpected values are never read.
    unread = torch.empty(0, device="meta")
    state = {name: temporaries.get(name, tensors.get(name, unread)) for name in offered}
    missing, unexpected = target.load_state_dict(state, strict=False)
    keys = IncompatibleKeys(routes.untied(missing), unexpected)
    _raise_if_incompatible(target, path, keys if strict else None, [])
    return keys


def _survey(target: Module | Mapping[str, torch.Tensor]) -> tuple[Mapping[str, Any], tuple[str, ...]]:
    """The tensors that load_state_dict fills, and the prefixes of the modules that take part in loading.

    state_dict() would not do: it is several times slower, and its hooks may hand out copies.
    """
    if isinstance(target, Mapping):
        return target, ()
    if not isinstance(target, Module):
        raise UsageError(f"load_into fills a torch.nn.Module or a state dict, not a {type(target).__name__}.")
    tensors: dict[str, torch.Tensor] = {}
    hooked = [""] if getattr(target.load_state_dict, "__func__", None) is not Module.load_state_dict else []
    plain_types: set[type] = set()

    def visit(module: Module, prefix: str) -> None:
        if (kind := type(module)) not in plain_types:
            if (
                kind._load_from_state_dict is Module._load_from_state_dict
                and kind.set_extra_state is Module.set_extra_state
            ):
                plain_types.add(kind)
            else:
                hooked.append(prefix)
        # Module's __getattr__ makes every attribute slower to reach than an item of this.
        members = module.__dict__
        if (
            members["_load_state_dict_pre_hooks"]
            or members["_load_state_dict_post_hooks"]
            or "_load_from_state_dict" in members
        ):
            hooked.append(prefix)
        for name, parameter in members["_parameters"].items():
            if parameter is not None:
                tensors[prefix + name] = parameter
        if buffers := members["_buffers"]:
            for name, buffer in buffers.items():
                if buffer is not None and name not in module._non_persistent_buffers_set:
                    tensors[prefix + name] = buffer
        if children := members["_modules"]:
            for name, child in children.items():
                if child is not None:
                    visit(child, f"{prefix}{name}.")

    visit(target, "")
    return tensors, tuple(hooked)


class _Routes:
    """Which way each of the target's tensors is filled."""

    def __init__(
        self,
        tensors: Mapping[str, Any],
        offered: Mapping[str, _core.StoredTensor | _core.Tensor],
        hooked: tuple[str, ...],
    ) -> None:
        self.direct: dict[str, _core.Destination] = {}  # written by fst
        self.indirect: list[str] = []  # copied by PyTorch from a temporary, in the target's order
        self.absent: list[str] = []
        self.mismatches: list[str] = []
        self._tensors = tensors
        self._last_name_at: dict[int, str] = {}
        indirect_addresses = set()
        for name, tensor in tensors.items():
            if (source := offered.get(name)) is None:
                self.absent.append(name)
                continue
            destination = _plain_memory(name, tensor)
            if destination is None and getattr(tensor, "is_meta", False) and not is_lazy(tensor):
                raise UsageError(
                    f"{name!r} is on the meta device. Give the model memory first, with to_empty()."
                )
            address = destination.address if destination else 0
            tied = self._last_name_at.get(address)
            if address:
                self._last_name_at[address] = name
            is_hooked = hooked and name.startswith(hooked)
            if (
                destination
                and destination.takes(source)
                and not is_hooked
                and address not in indirect_addresses
            ):
                if tied and destination.is_same_view(self.direct[tied]):
                    del self.direct[tied]  # the last name wins, as in load_state_dict
                self.direct[name] = destination
                continue
            if not is_hooked:
                self._check(name, tensor, source)
            self.indirect.append(name)
            indirect_addresses.add(address)

    def untied(self, missing: list[str]) -> list[str]:
        """The names without those whose memory is filled under another name."""
        lacking = set(missing)

        def is_filled(name: str) -> bool:
            own = _plain_memory(name, self._tensors.get(name))
            other_name = self._last_name_at.get(own.address) if own else None
            if own is None or other_name is None or other_name in lacking:
                return False
            other = _plain_memory(other_name, self._tensors[other_name])
            return other is not None and own.is_same_view(other)

        return [name for name in missing if not is_filled(name)]

    def _check(self, name: str, tensor: object, source: _core.StoredTensor | _core.Tensor) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise UsageError(f"{name!r} is a {type(tensor).__name__}, not a tensor. Pass the module instead.")
        shape = array_shape(source)
        if shape != tensor.shape and not (tensor.dim() == 0 and shape == (1,)):
            self.mismatches.append(
                f"size mismatch for {name}: copying a param with shape {torch.Size(shape)} from checkpoint, "
                f"the shape in current model is {tensor.shape}."
            )


def _plain_memory(name: str, tensor: object) -> _core.Destination | None:
    if not isinstance(tensor, torch.Tensor):
        return None
    try:
        return _core.destination(tensor, name, stream_handle)
    except UsageError:
        return None


class _Stored:
    """The checkpoint's tensors as they are. They can go to any device, layout and type that a copy can."""

    def __init__(self, path: Paths, options: Mapping[str, object]) -> None:
        self._checkpoint = Checkpoint(path, **options)
        self.tensors = self._checkpoint.tensors

    def load(
        self, direct: Mapping[str, _core.Destination], indirect: Collection[str], progress: Progress
    ) -> dict[str, torch.Tensor]:
        temporaries = {name: empty(self.tensors[name], "cpu") for name in indirect}
        copies: defaultdict[str, list[tuple[str, object]]] = defaultdict(list)
        for copy in direct.items():
            copies[copy[1].device].append(copy)
        if temporaries:
            copies["cpu"] += temporaries.items()
        with ExitStack() as stack:
            transfers = [stack.enter_context(self._checkpoint.transfer(device)) for device in copies]
            for transfer, batch in zip(transfers, copies.values(), strict=True):
                transfer.add(batch)
            for transfer in transfers:
                transfer.wait(progress)
        return temporaries


class _Planned:
    """The tensors that options such as tp or quantize make, on the target's first GPU if it has one."""

    def __init__(self, path: Paths, options: Mapping[str, object], targets: Mapping[str, Any]) -> None:
        devices = (tensor.device for tensor in targets.values() if isinstance(tensor, torch.Tensor))
        device = next((device for device in devices if device.type == "cuda"), "cpu")
        self._checkpoint, self._options, self._plan = plan_one_rank(path, {"device": device, **options})
        self.tensors = planned_tensors(self._plan)

    def load(
        self, direct: Mapping[str, _core.Destination], indirect: Collection[str], progress: Progress
    ) -> dict[str, torch.Tensor]:
        wanted = {*direct, *indirect}
        plan = self._plan
        if unwanted := self.tensors.keys() - wanted:
            chosen = self._options.names
            candidates = self._checkpoint.names() if chosen is None else chosen
            self._options.names = [name for name in candidates if name not in unwanted]
            # A wanted tensor may be made from an unwanted one, as a scale is from its weight.
            with suppress(UsageError):
                smaller = _core.plan(self._checkpoint, self._options)
                kept = planned_tensors(smaller)
                if all(name in kept and _alike(kept[name], self.tensors[name]) for name in wanted):
                    plan = smaller
        return load_plan(plan, direct, progress)


def _alike(one: _core.Tensor, other: _core.Tensor) -> bool:
    return (one.dtype, one.shape, one.row_stride) == (other.dtype, other.shape, other.row_stride)


def _raise_if_incompatible(
    target: object, path: Paths, keys: IncompatibleKeys | None, mismatches: list[str]
) -> None:
    lines = [
        f"{kind} key(s) in state_dict: " + ", ".join(f'"{name}"' for name in names) + ". "
        for kind, names in zip(("Missing", "Unexpected"), keys or (), strict=False)
        if names
    ]
    remedy = [] if mismatches else ["Give strict=False to load the rest."]
    if lines or mismatches:
        files = ", ".join(map(os.fsdecode, each(path)))
        title = f"Error(s) in loading state_dict for {type(target).__name__} from {files}:"
        raise StateDictError("\n\t".join([title, *lines, *mismatches, *remedy]))
