"""One run of a Python contestant, in a process of its own."""

import gc
import os
import pickle
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from .checkpoint import TORCH_DTYPES
from .job import Job, Record
from .loaders import LOADERS
from .reference import zero_padded


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize(device)


def start_runtime(device: str) -> None:
    """Creates the context, and loads the kernels that copy and cast."""
    if device != "cpu":
        torch.cuda.set_device(device)
    torch.ones(8, dtype=torch.bfloat16).to(device).clone().to(torch.float16)
    synchronize(device)


def word_sum(tensor: torch.Tensor) -> torch.Tensor:
    """The sum of the bytes as 64-bit words, wrapping around, computed where the tensor is."""
    if tensor.numel() == 0:
        return tensor.new_zeros((), dtype=torch.int64)
    data = tensor.contiguous().view(-1).view(torch.uint8)
    if data.data_ptr() % 8 or data.storage_offset() % 8:
        data = data.clone()
    return zero_padded(data, 0, -(-len(data) // 8) * 8).view(torch.int64).sum()


def describe(tensors: dict[str, torch.Tensor], device: str) -> dict[str, list[Any]]:
    if strays := [name for name, tensor in tensors.items() if tensor.device != torch.device(device)]:
        raise ValueError(f"{strays[0]!r} is not on {device}")
    dtypes = {getattr(torch, torch_name): name for name, torch_name in TORCH_DTYPES.items()}
    sums = torch.stack([word_sum(tensor) for tensor in tensors.values()]).tolist()
    return {
        name: [dtypes[tensor.dtype], list(tensor.shape), total % 2**64]
        for (name, tensor), total in zip(tensors.items(), sums, strict=True)
    }


def peak_resident_bytes() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def run(job: Job) -> Record:
    if set(job.cpus) != os.sched_getaffinity(0):
        os.sched_setaffinity(0, job.cpus)
        torch.set_num_threads(len(job.cpus))
    os.environ.update({key: str(value) for key, value in job.settings.items() if key.isupper()})
    start_runtime(job.device)
    load = LOADERS[job.loader](job, **{key: value for key, value in job.settings.items() if key.islower()})
    gc.freeze()  # a collection inside the clock would otherwise copy every page shared with the fork server

    with ExitStack() as stack:
        started = time.monotonic()
        tensors = {name: tensor.to(torch.float16) if job.cast else tensor for name, tensor in load(stack)}
        synchronize(job.device)
        stopped = time.monotonic()
        host_bytes = peak_resident_bytes()

    check_started = time.monotonic()
    found = describe(tensors, job.device)
    return {
        "load_s": stopped - started,
        "host_bytes": host_bytes,
        "found": found,
        "check_started": check_started,
        "check_s": time.monotonic() - check_started,
    }


if __name__ == "__main__":
    exchange = Path(sys.argv[1])
    exchange.write_bytes(pickle.dumps(run(pickle.loads(exchange.read_bytes()))))
