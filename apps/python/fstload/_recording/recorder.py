"""Turns each `parameter.copy_(view of a checkpoint's tensor)` into a copy that fst makes."""

import gc
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from fstload import Checkpoint
from fstload._recording.interception import intercept, unobserved
from fstload._recording.mapped import can_be_mapped, mapped_groups, mapped_tensor, names_by_file
from fstload._recording.queue import Copy, CopyQueue
from fstload._recording.unpacked import Unpacker
from fstload._recording.views import View, through_clone

# Loaders write single scales and shapes several times over, and compare them in between. Each time would make
# them wait for everything that is under way.
_LARGEST_SCALAR_BYTES = 16

_DEVICE_TYPES = ("cuda", "cpu")  # A ROCm build calls its GPUs "cuda" too.
_CAST_TARGETS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
_address_of = torch.Tensor.data_ptr


@dataclass
class Totals:
    """What a recording did."""

    reports: list[dict[str, Any]] = field(default_factory=list)  # of each transfer, as `fst-load --json`
    # The tensors whose data PyTorch used itself, by checkpoint, and the bytes of the views that it used.
    unrecorded: dict[Checkpoint, set[str]] = field(default_factory=dict)
    unrecorded_bytes: int = 0
    handed_over: bool = False  # to code whose work can't be seen, which ended the recording

    def sum_of(self, key: str) -> int:
        return sum(int(report[key]) for report in self.reports)


class _Source(NamedTuple):
    """A tensor that was handed out."""

    checkpoint: Checkpoint
    name: str
    dtype: torch.dtype


class _Clone(NamedTuple):
    """Memory that should hold a view of a source, and has not been filled."""

    source: _Source
    dtype: torch.dtype
    original: View
    steps: tuple[int, ...]  # its own strides, for the shape of `original`
    storage: "weakref.ref[torch.UntypedStorage]"


class Recorder:
    """Runs loading code that was written for real tensors, and makes its copies with fst.

        with recorder.recording():
            model.load_weights(recorder.tensors(checkpoint))

    The tensors that the code gets are real: they map the files. So whatever it does with them gives the right
    result, and all that is left to get right is the work that we put off. Three rules see to that:

    - Once anything else has used a tensor's data, and so may have changed it, its copies are PyTorch's.
    - Before anything else uses memory that copies are owed to, they are completed.
    - A clone, such as `contiguous` and `to` make, is mostly a step on the way to a parameter, so its copies
      come from the checkpoint too. It is filled before anything else uses it, or if it is kept.

    The tensors of a packed or remote file map nothing, and are themselves filled by the last rule.
    """

    def __init__(self, options: Mapping[str, Any], defers_clones: bool = True) -> None:
        """`options` are those of `Checkpoint.transfer`."""
        self.totals = Totals()
        self._options = options
        self._defers, self._defers_clones = True, defers_clones
        self._queues: dict[torch.device, CopyQueue] = {}
        # Memory is known by the address of its storage.
        self._sources: dict[int, _Source] = {}
        self._mappings: list[object] = []  # kept, so that nothing else gets a source's address
        self._used: set[int] = set()
        self._clones: dict[int, _Clone] = {}
        self._owed: dict[int, torch.Tensor] = {}
        self._unpacker = Unpacker(options, self._forget_source)
        self._is_recording = False

    def tensors(self, checkpoint: Checkpoint) -> Iterator[tuple[str, torch.Tensor]]:
        for names in names_by_file(checkpoint):
            if not can_be_mapped(checkpoint.tensors[names[0]]):
                yield from self._unpacked_tensors(checkpoint, names)
                continue
            for group in mapped_groups(checkpoint, names, self._mappings.append):
                for name, tensor in group:
                    if address := _address_of(tensor):
                        self._sources[address] = _Source(checkpoint, name, tensor.dtype)
                yield from group
        # Code that finishes the parameters after its loop may use a kernel whose reads we can't see.
        with unobserved():
            self._complete_copies()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Every copy is complete and verified when the block ends. If it raises, the copying has stopped."""
        self._is_recording = True
        try:
            with intercept(self), _no_full_collections():
                yield
            self._catch_up()
            self.totals.reports += [queue.report for queue in self._queues.values()]
        finally:
            self._is_recording = False
            self._unpacker.close()
            for queue in self._queues.values():
                queue.close()
            for state in (self._queues, self._sources, self._mappings, self._used, self._clones, self._owed):
                state.clear()

    def stop_deferring(self) -> None:
        """Completes what was put off, and leaves all later copies to PyTorch."""
        self._catch_up()
        self._defers = False

    def take_copy(self, destination: torch.Tensor, source: torch.Tensor) -> bool:
        """This runs for every tensor, so it asks PyTorch for each fact only once."""
        target = _storage_address(destination)
        if not target or target in self._sources or target in self._clones:
            return False
        size, dtype, shape, device = destination.nbytes, source.dtype, destination.shape, destination.device
        if size <= _LARGEST_SCALAR_BYTES:
            return False
        if dtype is not destination.dtype and destination.dtype not in _CAST_TARGETS:
            return False
        found = self._origin_of(source if source.shape == shape else source.expand(shape), shape)
        if found is None:
            return False
        (checkpoint, name, stored_dtype), offset, view_shape, strides = found
        queue = self._queues.get(device)
        if queue is None or queue.checkpoint is not checkpoint:
            if device.type not in _DEVICE_TYPES:
                return False
            queue = self._open_queue(checkpoint, device)
        # An alias, since the code may go on to reshape its own tensor, or to give it other memory.
        alias = destination.data if view_shape is shape else destination.data.view(view_shape)
        self._owed[target] = alias
        queue.push((name, alias, offset, view_shape, strides, None if dtype is stored_dtype else dtype), size)
        return True

    def take_clone(self, source: torch.Tensor, keywords: dict[str, Any]) -> torch.Tensor | None:
        keywords = {name: value for name, value in keywords.items() if name != "non_blocking"}
        is_plain = keywords.get("dtype") in (None, source.dtype) and not keywords.get("pin_memory")
        if not (is_plain and self._defers_clones):
            return None
        found = self._origin_of(source, source.shape)
        if found is None or source.nbytes <= _LARGEST_SCALAR_BYTES:
            return None
        clone = torch.empty_like(source, **keywords)
        address = _storage_address(clone)
        if not address or clone.device.type not in _DEVICE_TYPES:
            return None
        storage = weakref.ref(clone.untyped_storage(), lambda _: self._clones.pop(address, None))
        origin, view = found[0], View(*found[1:])
        self._clones[address] = _Clone(origin, source.dtype, view, clone.view(view.shape).stride(), storage)
        return clone

    def before_use(self, tensor: torch.Tensor) -> None:
        if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
            self.before_hand_over()  # A subclass may wrap any memory.
            return
        address = _storage_address(tensor)
        if address in self._owed:
            self._complete_copies()
        elif address in self._clones:
            self._fill(self._clones.pop(address))
        elif address in self._sources:
            self._unpacker.fill(address)
            self._used.add(address)
            self._count_unrecorded(*self._sources[address][:2], tensor.nbytes)

    def before_hand_over(self) -> None:
        self.stop_deferring()
        self.totals.handed_over = True

    def _unpacked_tensors(
        self, checkpoint: Checkpoint, names: list[str]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in self._unpacker.tensors(
            checkpoint, names, lambda: self._is_recording and self._defers, _LARGEST_SCALAR_BYTES
        ):
            if address := _address_of(tensor):
                self._sources[address] = _Source(checkpoint, name, tensor.dtype)
            yield name, tensor

    def _forget_source(self, address: int) -> None:
        self._sources.pop(address, None)
        self._used.discard(address)

    def _origin_of(
        self, tensor: torch.Tensor, shape: Sequence[int]
    ) -> tuple[_Source, int, Sequence[int], Sequence[int]] | None:
        """The source that is known to equal the tensor, and the offset, shape and strides of that view."""
        address = _storage_address(tensor)
        if not address or address in self._used or not self._defers:
            return None
        offset: Any = tensor.storage_offset()
        if (source := self._sources.get(address)) is not None:
            return source, offset, shape, tensor.stride()
        clone = self._clones.get(address)
        if clone is None or clone.dtype.itemsize != tensor.itemsize:
            return None
        original = through_clone(clone.original, clone.steps, View(offset, shape, tensor.stride()))
        return None if original is None else (clone.source, *original)

    def _catch_up(self) -> None:
        while self._clones:
            self._fill(self._clones.popitem()[1])
        self._unpacker.fill_all()
        self._complete_copies()

    def _complete_copies(self) -> None:
        for queue in self._queues.values():
            queue.wait()
        self._owed.clear()

    def _fill(self, clone: _Clone) -> None:
        if (storage := clone.storage()) is not None:
            memory = torch.empty(0, dtype=clone.dtype, device=storage.device)
            memory.set_(storage, 0, clone.original.shape, clone.steps)
            self._copy_with_torch(
                clone.source.checkpoint, (clone.source.name, memory, *clone.original, clone.dtype)
            )

    def _copy_with_torch(self, checkpoint: Checkpoint, copy: Copy) -> None:
        name, destination, offset, shape, strides, dtype = copy
        # From a new mapping, since the code may have changed its own tensor in the meantime.
        stored = checkpoint.tensors[name]
        whole = (
            mapped_tensor(stored) if can_be_mapped(stored) else self._unpacker.read(checkpoint, [name])[name]
        )
        view = torch.empty(0, dtype=dtype or whole.dtype, device="cpu")
        view.set_(whole.untyped_storage(), offset, shape, strides)
        with torch.inference_mode():  # in which any tensor may be written, whichever mode it was made in
            destination.copy_(view)
        self._count_unrecorded(checkpoint, name, view.nbytes)

    def _open_queue(self, checkpoint: Checkpoint, device: torch.device) -> CopyQueue:
        """A device has one at a time, which bounds the staging memory and orders the copies."""
        if earlier := self._queues.get(device):
            earlier.wait()
            self.totals.reports.append(earlier.report)
            self._queues.pop(device).close()
        queue = CopyQueue(checkpoint, device, self._options, partial(self._copy_with_torch, checkpoint))
        self._queues[device] = queue
        return queue

    def _count_unrecorded(self, checkpoint: Checkpoint, name: str, size: int) -> None:
        self.totals.unrecorded.setdefault(checkpoint, set()).add(name)
        self.totals.unrecorded_bytes += size


@contextmanager
def _no_full_collections() -> Iterator[None]:
    """One walks all of an engine's objects, for as long as a whole load takes. Young garbage still goes."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _storage_address(tensor: torch.Tensor) -> int:
    """0 for a tensor that is empty or is not plain memory."""
    if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
        return 0
    try:
        address = _address_of(tensor)
    except RuntimeError:  # sparse
        return 0
    offset: Any = tensor.storage_offset()
    return address - offset * tensor.itemsize if address and offset else address
