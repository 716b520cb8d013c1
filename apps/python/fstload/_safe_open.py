"""safetensors' safe_open, over a transfer for each handle in use."""

import math
import numbers
import operator
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from fstload._checkpoint import Checkpoint, Copy, Transfer
from fstload._core import StoredTensor
from fstload._dtypes import array_name, array_shape
from fstload._errors import UsageError, missing_file_as_such
from fstload._options import Path, device_in_torch

# Makes an array of a shape for a tensor. Gives it, the destination that fills it, and the type to read as.
Allocate: TypeAlias = Callable[[StoredTensor, Sequence[int]], tuple[Any, Any, str | None]]

# An idle transfer holds a thread and staging memory, and a program may keep hundreds of shards open.
_KEPT_TRANSFERS = 4
_recent_readers: "dict[weakref.ref[_Reader], None]" = {}


class View(NamedTuple):
    offset: int
    shape: Sequence[int]
    strides: Sequence[int] | None


class safe_open:
    """Replaces safetensors.safe_open for PyTorch and NumPy. `backend` is accepted, and has no effect."""

    def __init__(
        self, filename: Path, framework: str, device: Any = "cpu", *, backend: str = "mmap", **options: object
    ) -> None:
        if backend not in ("mmap", "pread"):
            raise UsageError(f"backend cannot be {backend!r}: choose from mmap, pread.")
        device, allocate = _allocator(framework, "cpu" if device is None else device)
        with missing_file_as_such(filename):
            self._reader: _Reader | None = _Reader(Checkpoint(filename, **options), device, allocate)

    def keys(self) -> list[str]:
        """The names, sorted."""
        return sorted(self._open().checkpoint.tensors)

    def offset_keys(self) -> list[str]:
        """The names, in the order of their bytes."""
        return list(self._open().checkpoint.tensors)

    def metadata(self) -> dict[str, str] | None:
        return self._open().checkpoint.metadata

    def get_tensor(self, name: str) -> Any:
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, Any]:
        """Every tensor, as one load."""
        reader = self._open()
        tensors = reader.checkpoint.tensors
        return reader.read({name: View(0, array_shape(tensor), None) for name, tensor in tensors.items()})

    def get_slice(self, name: str) -> "Slice":
        reader = self._open()
        if name not in reader.checkpoint.tensors:
            raise UsageError(f"{reader.checkpoint.files[0]} does not contain tensor {name!r}; see keys().")
        return Slice(reader, reader.checkpoint.tensors[name])

    def __enter__(self) -> "safe_open":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._reader is not None:
            self._reader.release()
        self._reader = None

    def _open(self) -> "_Reader":
        if self._reader is None:
            raise UsageError("the file is closed. Use it inside its `with` block.")
        return self._reader


class Slice:
    """A tensor that is read when it is indexed, and only as far as the index chooses."""

    def __init__(self, reader: "_Reader", tensor: StoredTensor) -> None:
        self._reader = reader
        self._tensor = tensor

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def get_dtype(self) -> str:
        return self._tensor.dtype

    def __getitem__(self, index: Any) -> Any:
        items = index if isinstance(index, tuple) else (index,)
        if not all(map(_gives_a_view, items)):
            return self[...][index]
        name = self._tensor.name
        return self._reader.read({name: _view(self._tensor, items)})[name]


class _Reader:
    """Keeps a transfer between reads, since starting one costs more than reading a small tensor."""

    _transfer: Transfer | None

    def __init__(self, checkpoint: Checkpoint, device: str, allocate: Allocate) -> None:
        self.checkpoint = checkpoint
        self._device = device
        self._allocate = allocate
        self._start_afresh()

    def read(self, views: Mapping[str, View]) -> dict[str, Any]:
        arrays, copies = {}, []
        for name, view in views.items():
            arrays[name], destination, dtype = self._allocate(self.checkpoint.tensors[name], view.shape)
            if math.prod(view.shape):
                copies.append(Copy(name, destination, *view, dtype))
        with self._own_lock():
            # A transfer that fails is not put back, so that the next read can succeed.
            transfer, self._transfer = self._transfer or self.checkpoint.transfer(self._device), None
            try:
                transfer.add(copies)
                transfer.wait()
            except BaseException:
                transfer.close()
                raise
            self._transfer = transfer
        self._note_use()
        return arrays

    def release(self) -> None:
        """Frees the transfer's threads and memory. A slice that outlives its handle starts another."""
        with self._own_lock():
            self._transfer = None

    def _note_use(self) -> None:
        """Drops all but the latest readers' transfers. No lock is needed, as a read takes its own out."""
        own = weakref.ref(self)
        _recent_readers.pop(own, None)
        _recent_readers[own] = None
        for oldest in list(_recent_readers.copy())[:-_KEPT_TRANSFERS]:
            _recent_readers.pop(oldest, None)
            if (reader := oldest()) is not None:
                reader._transfer = None

    def _own_lock(self) -> threading.Lock:
        if self._process != os.getpid():  # as in a DataLoader's worker
            self._start_afresh()
        return self._lock

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._transfer = None
        self._process = os.getpid()


def _allocator(framework: str, device: Any) -> tuple[str, Allocate]:
    if framework in ("pt", "torch", "pytorch"):
        from fstload._torch_memory import empty

        place = device_in_torch(device)

        def allocate(tensor: StoredTensor, shape: Sequence[int]) -> tuple[Any, Any, None]:
            array = empty(tensor, place, shape)
            return array, array, None

        return place, allocate
    if framework not in ("np", "numpy"):
        raise UsageError(f"framework cannot be {framework!r}: choose pt or numpy, or use fstload.load.")
    if str(device) != "cpu":
        raise UsageError(f"NumPy's arrays cannot be on {device!r}. Choose the CPU, or the framework pt.")
    return "cpu", _allocate_in_numpy


def _allocate_in_numpy(tensor: StoredTensor, shape: Sequence[int]) -> tuple[Any, Any, str]:
    import numpy

    try:
        array = numpy.empty(shape, array_name(tensor.dtype))
    except TypeError:
        raise UsageError(
            f"NumPy has no type for {tensor!r}. Import ml_dtypes for BF16 and FP8, or use the framework pt."
        ) from None
    # NumPy does not export ml_dtypes' types through DLPack, so the bytes go as unsigned integers.
    return array, array.view(f"u{array.itemsize}"), f"U{8 * array.itemsize}"


def _gives_a_view(item: object) -> bool:
    """Lists, masks and negative steps are left to the array's own library."""
    if isinstance(item, slice):
        return item.step is None or operator.index(item.step) > 0
    return item is None or item is ... or (isinstance(item, numbers.Integral) and not isinstance(item, bool))


def _view(tensor: StoredTensor, items: Sequence[Any]) -> View:
    sizes = array_shape(tensor)
    unindexed = len(sizes) - sum(item is not None and item is not ... for item in items)
    if unindexed < 0 or items.count(...) > 1:
        raise IndexError(f"too many indices for {tensor!r}.")
    at = items.index(...) if ... in items else len(items)
    offset, shape, strides, axis = 0, [], [], 0
    for item in (*items[:at], *[slice(None)] * unindexed, *items[at + 1 :]):
        if item is None:
            shape.append(1)
            strides.append(0)
            continue
        size, stride = sizes[axis], math.prod(sizes[axis + 1 :])
        if isinstance(item, slice):
            chosen = range(size)[item]
            offset += chosen.start * stride
            shape.append(len(chosen))
            strides.append(min(chosen.step, size) * stride)  # a longer step is never taken
        elif -size <= item < size:
            offset += int(item) % size * stride
        else:
            raise IndexError(f"index {item} is out of bounds for dimension {axis} of {tensor!r}.")
        axis += 1
    return View(offset, shape, strides)
