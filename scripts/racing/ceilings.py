"""What the hardware can do, measured without any contestant's code."""

import mmap
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import torch

from .job import Record

BLOCKS_AND_DEPTHS = [(512 << 10, 64), (1 << 20, 16), (2 << 20, 32), (4 << 20, 8), (16 << 20, 16)]
PROBE_SECONDS = 0.4


def host_to_device(device: str) -> Record:
    copies = 16
    source = torch.ones(256 << 20, dtype=torch.uint8).pin_memory()
    target = source.to(device)
    rates = []
    for _ in range(3):
        started = time.monotonic()
        for _ in range(copies):
            target.copy_(source, non_blocking=True)
        torch.cuda.synchronize(device)
        rates.append(copies * len(source) / 1e9 / (time.monotonic() - started))
    return {"gb_per_s": max(rates), "samples": rates, "device": torch.cuda.get_device_name(device)}


def read_directly(descriptors: list[int], block: int, depth: int, seconds: float) -> Record:
    """Reads the files in order, `depth` blocks at a time, to their end or for `seconds`."""
    pieces = iter([(fd, offset) for fd in descriptors for offset in range(0, os.fstat(fd).st_size, block)])
    memory = mmap.mmap(-1, block * depth, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)  # contiguous memory makes for fewer, larger requests
    memory.write(bytes(len(memory)))

    def reads(slot: int) -> Iterator[int]:
        buffer = memoryview(memory)[slot * block : (slot + 1) * block]
        for fd, offset in pieces:
            yield os.preadv(fd, [buffer], offset)
            if time.monotonic() - started > seconds:
                break

    started = time.monotonic()
    with ThreadPoolExecutor(depth) as pool:
        total = sum(pool.map(lambda slot: sum(reads(slot)), range(depth)))
    return {"block": block, "depth": depth, "gb_per_s": total / 1e9 / (time.monotonic() - started)}


def disk(files: list[Path], probes: list[Record] | None) -> Record:
    """The best of a few short probes is repeated over all the files, since a disk may allow a short burst."""
    with ExitStack() as stack:
        descriptors = [os.open(file, os.O_RDONLY | os.O_DIRECT) for file in files]
        for fd in descriptors:
            stack.callback(os.close, fd)
            os.fdatasync(fd)
        probes = probes or [read_directly(descriptors, *shape, PROBE_SECONDS) for shape in BLOCKS_AND_DEPTHS]
        best = max(probes, key=lambda probe: probe["gb_per_s"])
        return read_directly(descriptors, best["block"], best["depth"], float("inf")) | {"probes": probes}
