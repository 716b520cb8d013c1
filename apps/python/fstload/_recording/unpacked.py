"""Packed or remote tensors as ordinary CPU tensors. No mapping can show them, so fst reads them on demand."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fstload import Checkpoint, Transfer
from fstload._dtypes import array_shape
from fstload._recording.interception import unobserved
from fstload._torch_memory import empty, torch_dtype

_BATCH_BYTES = 256 << 20
_NO_ACCESS, _ANY_ACCESS = 0, mmap.PROT_READ | mmap.PROT_WRITE

_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class _Unread(NamedTuple):
    checkpoint: Checkpoint
    name: str


def checked_on_cpu(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options for reading, without those that a verified read to the CPU can't take."""
    return {
        name: value for name, value in options.items() if name != "verify" and (name, value) != ("io", "gds")
    }


class Unpacker:
    """Makes the tensors, and keeps none alive. Memory is known by the address of its storage."""

    def __init__(self, options: Mapping[str, Any], on_freed: Callable[[int], None]) -> None:
        self._options = checked_on_cpu(options)
        self._on_freed = on_freed
        self._storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._unread: dict[int, _Unread] = {}
        self._transfer: tuple[Checkpoint, Transfer] | None = None

    def tensors(
        self, checkpoint: Checkpoint, names: Sequence[str], may_put_off: Callable[[], bool], few_bytes: int
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """While `may_put_off`, a tensor of more than `few_bytes` must be given to `fill` before any use."""
        stored = checkpoint.tensors
        with unobserved():
            ready = self.read(checkpoint, [name for name in names if stored[name].nbytes <= few_bytes])
        for index, name in enumerate(names):
            with unobserved():
                if name not in ready and may_put_off():
                    ready[name] = self._unread_tensor(checkpoint, name)
                elif name not in ready:
                    ready |= self.read(checkpoint, _batch(checkpoint, names, index, few_bytes))
                self._watch(ready[name].untyped_storage())
            yield name, ready.pop(name)

    def read(self, checkpoint: Checkpoint, names: Sequence[str]) -> dict[str, torch.Tensor]:
        tensors = {name: empty(checkpoint.tensors[name], "cpu") for name in names}
        self._read_into(checkpoint, tensors)
        return tensors

    def fill(self, address: int) -> None:
        """Reads the tensor at this address, if that has been put off."""
        unread = self._unread.get(address)
        if unread is None or (storage := self._storages[address]()) is None:
            return
        _protect(address, storage.nbytes(), _ANY_ACCESS)
        stored = unread.checkpoint.tensors[unread.name]
        memory = torch.empty(0, dtype=torch_dtype(stored), device="cpu").set_(storage)
        self._read_into(unread.checkpoint, {unread.name: memory.view(array_shape(stored))})
        del self._unread[address]  # only now, in case the model's code catches an error

    def fill_all(self) -> None:
        for address in list(self._unread):
            self.fill(address)

    def close(self) -> None:
        """What is still unread belongs to a load that failed. A traceback may yet print it."""
        for address in list(self._unread):
            if (reference := self._storages.get(address)) and (storage := reference()) is not None:
                _protect(address, storage.nbytes(), _ANY_ACCESS)
        self._unread.clear()
        self._storages.clear()
        self._transfer = None

    def _unread_tensor(self, checkpoint: Checkpoint, name: str) -> torch.Tensor:
        """Its memory is closed, so that a use which nobody sees is a crash, and not a model full of zeros."""
        stored = checkpoint.tensors[name]
        memory = mmap.mmap(-1, stored.nbytes, mmap.MAP_PRIVATE)
        tensor = torch.frombuffer(memory, dtype=torch_dtype(stored)).resize_(array_shape(stored))
        _protect(tensor.data_ptr(), stored.nbytes, _NO_ACCESS)
        self._unread[tensor.data_ptr()] = _Unread(checkpoint, name)
        return tensor

    def _watch(self, storage: torch.UntypedStorage) -> None:
        def forget(_: object) -> None:
            self._storages.pop(address, None)
            self._unread.pop(address, None)
            self._on_freed(address)

        if address := storage.data_ptr():
            self._storages[address] = weakref.ref(storage, forget)

    def _read_into(self, checkpoint: Checkpoint, tensors: Mapping[str, torch.Tensor]) -> None:
        if not (copies := [(name, tensor) for name, tensor in tensors.items() if tensor.numel()]):
            return
        if self._transfer is None or self._transfer[0] is not checkpoint:
            self._transfer = checkpoint, checkpoint.transfer("cpu", **self._options)
        self._transfer[1].add(copies)
        self._transfer[1].wait()


def _batch(checkpoint: Checkpoint, names: Sequence[str], start: int, few_bytes: int) -> list[str]:
    batch, size = [], 0
    for index in range(start, len(names)):
        if size >= _BATCH_BYTES:
            break
        if (own := checkpoint.tensors[names[index]].nbytes) > few_bytes:
            batch.append(names[index])
            size += own
    return batch


def _protect(address: int, size: int, access: int) -> None:
    if _mprotect(address, size, access) != 0:
        raise OSError(ctypes.get_errno(), f"mprotect: {os.strerror(ctypes.get_errno())}")
