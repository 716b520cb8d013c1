"""load_state_dict from files: straight into the parameters, or through PyTorch where that could differ."""

import gc
import os
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from fstload import _core
from fstload._checkpoint import Checkpoint
from fstload._dtypes import array_shape
from fstload._errors import StateDictError, UsageError
from fstload._options import OPENING, READING, Paths, Progress, each, stream_handle
from fstload._remote import without_secrets
from fstload._torch_memory import empty, load_plan, plan_one_rank, planned_tensors

Offered: TypeAlias = Mapping[str, _core.StoredTensor | _core.Tensor]

# Preparing the copies of more tensors than this takes so long that the first of them should load meanwhile.
_MANY_TENSORS = 1000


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
    if not isinstance(target, Module | Mapping):
        raise UsageError(f"load_into fills a torch.nn.Module or a state dict, not a {type(target).__name__}.")
    paths = each(path)
    options = {name: value for name, value in options.items() if value is not None}
    with ExitStack() as cleanup:
        with _collector_paused():
            tensors, hooked, source = _survey_and_open(target, paths, options)
            cleanup.enter_context(closing(source))
            offered = source.tensors
            absent = [name for name in tensors if name not in offered]
            unexpected = [name for name in offered if name not in tensors]
            # Hooks may supply or take any name in their module, so the verdict on those has to wait.
            keys = IncompatibleKeys(
                _untied(_outside(hooked, absent), tensors, offered), _outside(hooked, unexpected)
            )
            verdict = keys if strict else None
            if isinstance(source, _Stored) and len(tensors) > _MANY_TENSORS and not any(verdict or ()):
                source.start_early(tensors, hooked)
            fitting, others = _sort_out(tensors, offered, hooked)
            _raise_if_incompatible(
                target, paths, verdict, _mismatches(_outside(hooked, others), tensors, offered)
            )
            direct, indirect = _resolve_ties(tensors, fitting, others)
            _note_writes(tensors, direct)
            source.start(direct, indirect + [name for name in unexpected if name.startswith(hooked)])
        temporaries = source.finish(progress)
    if not hooked:
        with torch.no_grad():
            for name in indirect:
                tensors[name].copy_(temporaries.pop(name).reshape(tensors[name].shape))
        return keys

    assert isinstance(target, Module)
    # A plan makes its tensors on the GPU, but hooks may keep what they get, and load_file gives host memory.
    temporaries = {
        name: made.cpu() if name.startswith(hooked) else made for name, made in temporaries.items()
    }
    # What is in place already is copied onto itself, which PyTorch skips. Unexpected values are never read.
    unread = torch.empty(0, device="meta")
    state = {name: temporaries.get(name, tensors.get(name, unread)) for name in offered}
    missing, unexpected = target.load_state_dict(state, strict=False)
    keys = IncompatibleKeys(_untied(missing, tensors, offered), unexpected)
    _raise_if_incompatible(target, paths, keys if strict else None, [])
    return keys


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Our thousands of small objects can set off a full collection, which takes a tenth of a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _survey_and_open(
    target: Module | Mapping[str, torch.Tensor], paths: Paths, options: Mapping[str, object]
) -> "tuple[Mapping[str, Any], tuple[str, ...], _Stored | _Planned]":
    if not options.keys() <= OPENING | READING:
        tensors, hooked = _survey(target)
        return tensors, hooked, _Planned(paths, options, tensors)
    if isinstance(target, Mapping):
        return target, (), _Stored(paths, options)
    # Reading headers and making a transfer release the GIL, so they take no time beside the survey.
    first = _plain_memory("", next(Module.parameters(target), None))
    opened: Future[_Stored] = Future()

    def open_source() -> None:
        try:
            opened.set_result(_Stored(paths, options, first.device if first else None))
        except BaseException as error:
            opened.set_exception(error)

    threading.Thread(target=open_source, name="fstload-open").start()
    return *_survey(target), opened.result()


def _outside(prefixes: tuple[str, ...], names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith(prefixes)]


def _survey(target: Module | Mapping[str, torch.Tensor]) -> tuple[Mapping[str, Any], tuple[str, ...]]:
    """The tensors that load_state_dict fills, and the prefixes of the modules that take part in loading.

    state_dict() would not do: it is several times slower, and its hooks may hand out copies.
    """
    if isinstance(target, Mapping):
        return target, ()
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
        if parameters := members["_parameters"]:
            for name, parameter in parameters.items():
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


def _sort_out(
    tensors: Mapping[str, Any], offered: Offered, hooked: tuple[str, ...]
) -> tuple[dict[str, _core.Destination], dict[str, _core.Destination | None]]:
    """The offered tensors that fst can write itself, and the others, with their memory if it is plain."""
    fitting: dict[str, _core.Destination] = {}
    others: dict[str, _core.Destination | None] = {}
    tensor_types = {kind for kind in set(map(type, tensors.values())) if issubclass(kind, torch.Tensor)}
    for name, tensor in tensors.items():
        if (source := offered.get(name)) is None:
            continue
        if type(tensor) not in tensor_types:
            raise UsageError(f"{name!r} is a {type(tensor).__name__}, not a tensor. Pass the module instead.")
        destination = _plain_memory(name, tensor)
        if destination and destination.takes(source) and not (hooked and name.startswith(hooked)):
            fitting[name] = destination
        elif tensor.is_meta and not is_lazy(tensor):
            raise UsageError(f"{name!r} is on the meta device. Give the model memory first, with to_empty().")
        elif not destination and not name.startswith(hooked) and _exceeds_storage(tensor):
            raise UsageError(f"the storage of {name!r} was freed or shrunk. Allocate it first.")
        else:
            others[name] = destination
    return fitting, others


def _exceeds_storage(tensor: torch.Tensor) -> bool:
    """copy_ does not check this."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return False
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    end = (tensor.storage_offset() + last + 1) * tensor.itemsize
    return tensor.numel() > 0 and bool(end > tensor.untyped_storage().nbytes())


def _mismatches(names: Iterable[str], tensors: Mapping[str, torch.Tensor], offered: Offered) -> list[str]:
    lines = []
    for name in names:
        tensor, shape = tensors[name], array_shape(offered[name])
        if shape != tensor.shape and not (shape == (1,) and tensor.dim() == 0):
            lines.append(
                f"size mismatch for {name}: copying a param with shape {torch.Size(shape)} from checkpoint, "
                f"the shape in current model is {tensor.shape}."
            )
    return lines


def _untied(missing: list[str], tensors: Mapping[str, Any], offered: Offered) -> list[str]:
    """The names without those whose memory is filled under another name."""
    memory = {
        name: own for name in missing if (own := _plain_memory(name, tensors.get(name))) and own.address
    }
    if not memory:
        return missing
    # Only a tensor of the same shape can be tied, and the checkpoint knows shapes sooner than PyTorch does.
    shapes = {tuple(tensors[name].shape) for name in memory}
    lacking, filled = set(missing), defaultdict(list)
    for name, source in offered.items():
        may_be_tied = name in tensors and name not in lacking and array_shape(source) in shapes
        if may_be_tied and (other := _plain_memory(name, tensors[name])):
            filled[other.address].append(other)
    tied = {name for name, own in memory.items() if any(map(own.is_same_view, filled[own.address]))}
    return [name for name in missing if name not in tied]


def _resolve_ties(
    names: Collection[str],
    fitting: Mapping[str, _core.Destination],
    others: Mapping[str, _core.Destination | None],
) -> tuple[dict[str, _core.Destination], list[str]]:
    """What fst is to write, and what PyTorch is to copy from temporaries afterwards.

    Of names for the same bytes the last wins, as in load_state_dict.
    """
    memory = {name: own for name in names if (own := fitting.get(name) or others.get(name))}
    direct, late = dict(fitting), set(others)
    for group in _overlapping(memory):
        if all(name in fitting and memory[name].is_same_view(memory[group[0]]) for name in group):
            for name in group[:-1]:
                del direct[name]
        else:
            late.update(group[1:])
    indirect = [name for name in names if name in late]
    for name in indirect:
        direct.pop(name, None)
    return direct, indirect


def _overlapping(memory: Mapping[str, _core.Destination]) -> list[list[str]]:
    """The groups of names whose ranges of addresses overlap, each in the order of `memory`."""
    names = list(memory)
    groups: list[list[int]] = []
    end = 0
    for address, at, extent in sorted(
        (own.address, at, own.extent) for at, own in enumerate(memory.values())
    ):
        if address >= end:
            groups.append([])
        groups[-1].append(at)
        end = max(end, address + extent)
    return [[names[at] for at in sorted(group)] for group in groups if len(group) > 1]


def _note_writes(tensors: Mapping[str, torch.Tensor], names: Iterable[str]) -> None:
    """Tells autograd, which would otherwise use a graph that was made with the old values."""
    torch.autograd.graph.increment_version([tensors[name] for name in names])


def _plain_memory(name: str, tensor: object) -> _core.Destination | None:
    try:
        return _core.destination(tensor, name, stream_handle)
    except UsageError:
        return None


class _Stored:
    """The checkpoint's tensors as they are. They can go to any device, layout and type that a copy can."""

    def __init__(self, path: Paths, options: Mapping[str, object], likely_device: str | None = None) -> None:
        self._checkpoint = Checkpoint(path, **options)
        self._transfers = {likely_device: self._checkpoint.transfer(likely_device)} if likely_device else {}
        self.tensors = self._checkpoint.tensors
        self._started: set[str] = set()
        self._temporaries: dict[str, torch.Tensor] = {}

    def start_early(self, targets: Mapping[str, Any], hooked: tuple[str, ...]) -> None:
        """Starts on the first bytes if they all fit. A step keeps the bus busy while the next is made."""
        total_bytes = sum(tensor.nbytes for tensor in self.tensors.values())
        offered = (name for name in targets if name in self.tensors)
        first, first_bytes = {}, 0
        for wanted_bytes in (total_bytes // 32, total_bytes // 5):
            while first_bytes < wanted_bytes and (name := next(offered, None)) is not None:
                first[name] = targets[name]
                first_bytes += self.tensors[name].nbytes
            fitting, others = _sort_out(first, self.tensors, hooked)
            if others:
                return
            direct, _ = _resolve_ties(first, fitting, others)
            _note_writes(first, direct)
            self._add_new(direct)
            self._started = set(direct)

    def start(self, direct: Mapping[str, _core.Destination], indirect: Collection[str]) -> None:
        self._temporaries = made = {name: empty(self.tensors[name], "cpu") for name in indirect}
        self._add_new(direct)
        self._started = set()
        self._add((name, _core.destination(tensor, name, stream_handle)) for name, tensor in made.items())

    def finish(self, progress: Progress) -> dict[str, torch.Tensor]:
        self._wait(progress)
        temporaries, self._temporaries = self._temporaries, {}
        return temporaries

    def close(self) -> None:
        try:
            if self._started:  # the load was refused after an early start, which must leave whole tensors
                self._wait(None)
        finally:
            for transfer in self._transfers.values():
                transfer.close()

    def _add_new(self, direct: Mapping[str, _core.Destination]) -> None:
        if not self._started <= direct.keys():  # a tied name is to overwrite one of them
            self._wait(None)
        self._add(copy for copy in direct.items() if copy[0] not in self._started)

    def _add(self, copies: Iterable[tuple[str, _core.Destination]]) -> None:
        by_device = defaultdict(list)
        for copy in copies:
            by_device[copy[1].device].append(copy)
        for device, batch in by_device.items():
            if device not in self._transfers:
                self._transfers[device] = self._checkpoint.transfer(device)
            self._transfers[device].add(batch)

    def _wait(self, progress: Progress) -> None:
        for transfer in self._transfers.values():
            transfer.wait(progress)


class _Planned:
    """The tensors that options such as tp or quantize make, on the target's first GPU if it has one."""

    def __init__(self, path: Paths, options: Mapping[str, object], targets: Mapping[str, Any]) -> None:
        devices = (tensor.device for tensor in targets.values() if isinstance(tensor, torch.Tensor))
        device = next((device for device in devices if device.type == "cuda"), "cpu")
        self._checkpoint, self._options, self._plan = plan_one_rank(path, {"device": device, **options})
        self.tensors = planned_tensors(self._plan)
        self._direct: Mapping[str, _core.Destination] = {}

    def start(self, direct: Mapping[str, _core.Destination], indirect: Collection[str]) -> None:
        self._direct = direct
        wanted = {*direct, *indirect}
        if unwanted := self.tensors.keys() - wanted:
            chosen = self._options.names
            candidates = self._checkpoint.names() if chosen is None else chosen
            self._options.names = [name for name in candidates if name not in unwanted]
            # A wanted tensor may be made from an unwanted one, as a scale is from its weight.
            with suppress(UsageError):
                smaller = _core.plan(self._checkpoint, self._options)
                kept = planned_tensors(smaller)
                if all(name in kept and _alike(kept[name], self.tensors[name]) for name in wanted):
                    self._plan = smaller

    def finish(self, progress: Progress) -> dict[str, torch.Tensor]:
        return load_plan(self._plan, self._direct, progress)

    def close(self) -> None:
        """A plan leaves nothing running."""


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
        files = ", ".join(without_secrets(os.fsdecode(one)) for one in each(path))
        title = f"Error(s) in loading state_dict for {type(target).__name__} from {files}:"
        raise StateDictError("\n\t".join([title, *lines, *mismatches, *remedy]))
