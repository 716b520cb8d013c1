"""Writes one rank's tensors in the format of `fst-load --save`, which docs/saved-ranks.md describes."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from fstload._dtypes import stored_name
from fstload._errors import UsageError

_DATA_ALIGNMENT = 4096
_RUN_BYTES = 64 << 20


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def checksum(tensor: torch.Tensor) -> str:
    crc = 0
    for run in _runs(tensor):
        crc = zlib.crc32(run, crc)
    return f"{crc:08x}"


def write_rank(
    folder: Path, rank: int, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str], part_bytes: int
) -> None:
    """`metadata` is what all ranks share."""
    checksums = {name: checksum(tensor) for name, tensor in tensors.items()}
    parts = _parts(tensors, part_bytes)
    shared = {"format": "pt", "fst.version": "1", **metadata, "fst.rank": str(rank)}
    shared |= {"fst.parts": str(len(parts)), "fst.rank_digest": digest(checksums)}
    for number, names in enumerate(parts):
        # Widest first aligns every tensor to its element size, with no gaps, which the format forbids.
        part = {name: tensors[name] for name in sorted(names, key=lambda name: -tensors[name].itemsize)}
        own = {"fst.part": str(number), **{f"fst.crc32.{name}": checksums[name] for name in part}}
        with open(folder / f"model-rank-{rank}-part-{number}.safetensors", "xb") as file:
            file.write(_header(part, shared | own))
            for tensor in part.values():
                file.writelines(_runs(tensor))
            file.flush()
            os.fsync(file.fileno())


def _parts(tensors: Mapping[str, torch.Tensor], part_bytes: int) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    used = 0
    for name, tensor in tensors.items():
        if parts[-1] and used + tensor.nbytes > part_bytes:
            parts.append([])
            used = 0
        parts[-1].append(name)
        used += tensor.nbytes
    return parts


def _header(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> bytes:
    header: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for name, tensor in tensors.items():
        dtype, shape = stored_name(tensor.dtype), list(tensor.shape)
        if dtype is None:
            raise UsageError(
                f"safetensors has no type for {name!r}, a {tensor.dtype}. Serve the model unsharded."
            )
        if dtype == "F4":
            shape[-1] *= 2
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _DATA_ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def _runs(tensor: torch.Tensor) -> Iterator[memoryview]:
    """The bytes in row-major order. A strided tensor is gathered a few rows at a time."""
    tensor = tensor.detach()
    pieces = [tensor] if tensor.is_contiguous() else tensor.chunk(1 + tensor.nbytes // _RUN_BYTES)
    for piece in pieces:
        if piece.numel():
            yield piece.contiguous().as_strided((piece.numel(),), (1,)).view(torch.uint8).numpy().data
