"""What every tensor must be, computed on the CPU from the files with zlib, NumPy and PyTorch."""

import mmap
import os
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from .checkpoint import TORCH_DTYPES, Checkpoint, Stored
from .job import Expected, Slice

PIECE = 4 << 20


def zero_padded(tensor: torch.Tensor, dim: int, length: int) -> torch.Tensor:
    if tensor.shape[dim] == length:
        return tensor
    shape = list(tensor.shape)
    shape[dim] = length - shape[dim]
    return torch.cat([tensor, tensor.new_zeros(shape)], dim)


def expect(mapped: mmap.mmap, stored: Stored, part: Slice | None, cast: bool) -> Expected:
    data = torch.from_numpy(np.frombuffer(mapped, np.uint8, stored.size, stored.start))
    shape = list(stored.shape)
    if part:
        elements = data.view(*shape, getattr(torch, TORCH_DTYPES[stored.dtype]).itemsize)
        kept = elements[(slice(None),) * part.dim + (slice(part.start, part.start + part.length),)]
        data = zero_padded(kept, part.dim, part.length).reshape(-1)
        shape[part.dim] = part.length
    crc = total = 0
    for start in range(0, len(data), PIECE):
        piece = data[start : start + PIECE].contiguous()
        if cast:
            piece = piece.view(torch.bfloat16).to(torch.float16).view(torch.uint8)
        crc = zlib.crc32(piece.numpy().data, crc)
        total += int(zero_padded(piece, 0, -(-len(piece) // 8) * 8).numpy().view(np.uint64).sum())
    return Expected("F16" if cast else stored.dtype, shape, len(data), f"{crc:08x}", total % 2**64)


def compute(
    checkpoint: Checkpoint, slices: dict[int, dict[str, Slice]], cast: bool
) -> dict[int, dict[str, Expected]]:
    """The tensors of each rank in `slices`."""
    torch.set_num_threads(1)
    maps = {}
    for file in checkpoint.files:
        with file.open("rb") as source:
            maps[file.name] = mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_COPY)
    largest_first = sorted(checkpoint.tensors.items(), key=lambda item: -item[1].size)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        futures = {
            rank: {n: pool.submit(expect, maps[t.file], t, parts.get(n), cast) for n, t in largest_first}
            for rank, parts in slices.items()
        }
    return {rank: {name: f.result() for name, f in tensors.items()} for rank, tensors in futures.items()}
