"""A checkpoint's tensors as ordinary CPU tensors, which cost nothing until their data is used."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch

from fstload import Checkpoint, StoredTensor
from fstload._dtypes import array_shape
from fstload._recording.interception import unobserved
from fstload._remote import is_url
from fstload._torch_memory import torch_dtype

_torch_types: dict[str, torch.dtype] = {}

# Making a few in a row, while the code for it is in the processor's cache, takes much less time.
_MADE_TOGETHER = 64


def can_be_mapped(stored: StoredTensor) -> bool:
    return not stored.packed and not is_url(stored.file)


def names_by_file(checkpoint: Checkpoint) -> Iterator[list[str]]:
    """Where two tensors fill the same memory the later one counts, so the order is the one that engines read
    in: by file, with the numbers in their names compared as numbers, and then by name.
    """
    by_file: dict[str, list[str]] = defaultdict(list)
    for name, stored in checkpoint.tensors.items():
        by_file[stored.file].append(name)
    return (sorted(by_file[file]) for file in sorted(by_file, key=_numbered))


def mapped_tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, torch.Tensor]]:
    for names in names_by_file(checkpoint):
        yield from chain.from_iterable(mapped_groups(checkpoint, names))


def mapped_groups(
    checkpoint: Checkpoint, names: Sequence[str], on_mapping: Callable[[object], None] = lambda _: None
) -> Iterator[list[tuple[str, torch.Tensor]]]:
    """Of one file. Each tensor has a storage of its own in a private mapping, so writing changes no file."""
    tensors = checkpoint.tensors
    with unobserved():
        on_mapping(mapping := _map(tensors[names[0]].file))
    for start in range(0, len(names), _MADE_TOGETHER):
        with unobserved():
            group = [
                (name, _tensor_in(mapping, tensors[name])) for name in names[start : start + _MADE_TOGETHER]
            ]
        yield group


def mapped_tensor(stored: StoredTensor) -> torch.Tensor:
    return _tensor_in(_map(stored.file), stored)


def _map(file: str) -> Any:
    """Unlike Python's mmap, this keeps no file open."""
    size = os.path.getsize(file)
    return torch.from_file(file, shared=False, size=size, dtype=torch.uint8, device="cpu").numpy().data


def _numbered(path: str) -> list[Any]:
    return [int(run) if index % 2 else run for index, run in enumerate(re.split(r"([0-9]+)", path))]


def _tensor_in(mapping: Any, stored: StoredTensor) -> torch.Tensor:
    kind, shape = stored.dtype, array_shape(stored)
    dtype = _torch_types.get(kind) or _torch_types.setdefault(kind, torch_dtype(stored))
    count = stored.nbytes // dtype.itemsize
    if count == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(mapping, dtype=dtype, count=count, offset=stored.offset)
    if len(shape) > 1:
        return flat.resize_(*shape)  # which, unlike view, makes no second tensor
    return flat if shape else flat[0]
