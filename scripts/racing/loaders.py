"""How each Python contestant is called.

Each function imports its library and starts its runtime, outside the clock, and returns the load to time.
A load puts its clean-up on the stack, which unwinds after the clock stops and before the tensors are
checked: nobody is timed for tearing down, and a tensor that the caller does not own fails the check.
"""

import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from importlib import import_module
from typing import Any

import torch

from .job import Job
from .reference import zero_padded

Tensors = Iterable[tuple[str, torch.Tensor]]
Load = Callable[[ExitStack], Tensors]
ITERATOR_BUDGET = 4 << 30


def reserve(job: Job) -> None:
    """Grows PyTorch's pool in one step, which spares a loader a cudaMalloc for each tensor."""
    if job.device != "cpu":
        torch.empty(job.size, dtype=torch.uint8, device=job.device)


def safetensors(job: Job, backend: str, threads: int) -> Load:
    safe_open = import_module("safetensors").safe_open

    def fetch(file: Any, name: str) -> tuple[str, torch.Tensor]:
        if part := job.slices.get(name):
            whole = file.get_slice(name)
            stop = min(part.start + part.length, whole.get_shape()[part.dim])
            kept = whole[(slice(None),) * part.dim + (slice(min(part.start, stop), stop),)]
            tensor = zero_padded(kept, part.dim, part.length)
        else:
            tensor = file.get_tensor(name)
        if job.device == "cpu" and backend == "mmap" and not job.cast:
            # So far it is a view of the page cache, of which nothing has been read.
            return name, tensor.clone(memory_format=torch.contiguous_format)
        return name, tensor.contiguous()

    def load(stack: ExitStack) -> Tensors:
        reserve(job)
        files = [stack.enter_context(safe_open(f, "pt", job.device, backend=backend)) for f in job.files]
        run = stack.enter_context(ThreadPoolExecutor(threads)).map if threads > 1 else map
        return run(lambda item: fetch(*item), [(file, name) for file in files for name in file.offset_keys()])

    return load


def fastsafetensors(job: Job, **arguments: Any) -> Load:
    file_loader = import_module("fastsafetensors").SafeTensorsFileLoader

    # The first loader of a process opens the GPU runtime's libraries.
    file_loader(None, job.device, nogds=True, bbuf_size_kb=8, max_threads=1).close()

    # ParallelLoader is this same loader, a file at a time, with a clone of every tensor on top.
    def load(stack: ExitStack) -> Tensors:
        loader = stack.enter_context(closing(file_loader(None, job.device, **arguments)))
        loader.add_filenames({0: job.files})
        buffers = stack.enter_context(closing(loader.copy_files_to_device(allow_inflight=True)))
        if job.cast:
            reserve(job)
        # Each tensor is waited for, and shares the ownership of its file's buffer.
        yield from buffers.iter_local_tensors(loader.get_keys())

    return load


def instanttensor(job: Job, **arguments: Any) -> Load:
    safe_open = import_module("instanttensor").safe_open

    def load(stack: ExitStack) -> Tensors:
        # Its ring buffer is reused, so a tensor must be copied out; a cast is such a copy already.
        file = stack.enter_context(safe_open(job.files, "pt", job.device, copy=not job.cast, **arguments))
        reserve(job)
        yield from file.tensors()

    return load


def runai(job: Job) -> Load:
    new_streamer = import_module("runai_model_streamer").SafetensorsStreamer

    def load(stack: ExitStack) -> Tensors:
        streamer = stack.enter_context(new_streamer())
        streamer.stream_files(job.files, device=job.device, owned=True)
        reserve(job)
        yield from streamer.get_tensors()

    return load


def start_fstload(device: str) -> Any:
    """A load of one byte starts the plug-in's runtime and loads its kernels, as was done for PyTorch's."""
    header = b'{"byte":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    with tempfile.NamedTemporaryFile(suffix=".safetensors", buffering=0) as file:
        file.write(len(header).to_bytes(8, "little") + header + b"x")
        import_module("fstload").load(file.name, torch.device(device))
    return import_module("fstload.torch")


def fstload_torch(job: Job) -> Load:
    module = start_fstload(job.device)
    return lambda _: module.load(job.paths, job.device).items()


def fstload_iterator(job: Job) -> Load:
    module = start_fstload(job.device)
    return lambda _: module.iterate(job.paths, job.device, budget=ITERATOR_BUDGET)


LOADERS: dict[str, Callable[..., Load]] = {
    "safetensors": safetensors,
    "fastsafetensors": fastsafetensors,
    "instanttensor": instanttensor,
    "runai": runai,
    "fstload": fstload_torch,
    "fstload-iterator": fstload_iterator,
}
