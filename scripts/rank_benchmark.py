#!/usr/bin/env python3
"""Measures a process for each rank, as engines load, beside one process that loads every rank.

Workers that have started PyTorch and the GPU load at one signal. A load's time is the slowest worker's, and
its CPU time and its bytes from the disk are the sums. Every way must give the tensors of its comparison,
so the vocabulary must need no padding.
"""

import argparse
import gc
import json
import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from racing.cache import PageCache
from safetensors import safe_open

import fstload
import fstload.torch

Tensors = dict[str, torch.Tensor]
Load = Callable[[], Any]


@dataclass(frozen=True)
class Model:
    folder: str
    tp: int
    ep: bool


@dataclass
class Way:
    label: str
    method: str  # of Worker
    workers: int
    options: dict[str, Any] = field(default_factory=dict)
    gives: str = ""  # Ways with the same word here must give the same tensors.


class Sample(NamedTuple):
    seconds: float
    cpu_seconds: float
    disk_bytes: int


def fingerprint(tensors: Tensors) -> dict[str, int]:
    """A weighted sum of bytes spread over each tensor, which a wrong slice changes."""
    sums = {}
    for name, tensor in tensors.items():
        some = tensor.reshape(-1).view(torch.uint8)[::251]
        sums[name] = (some * torch.arange(1, len(some) + 1, device=some.device)).sum()
    return {name: int(total) for name, total in sums.items()}


class Worker:
    """Each method prepares a way of loading, and gives the part that is timed."""

    def __init__(self, rank: int, device: str, engine: ExitStack) -> None:
        self._rank, self._device = rank, device
        self._engine = engine
        self._built: tuple[torch.nn.Module, Any] | None = None

    def whole(self, model: Model) -> Load:
        return lambda: fstload.load(model.folder, self._device)

    def every_rank(self, model: Model, repeats: int = 1) -> Load:
        return lambda: fstload.load(
            model.folder, ",".join([self._device] * repeats), tp=model.tp, ep=model.ep
        )

    def own_rank(self, model: Model, **options: Any) -> Load:
        place: dict[str, Any] = {"tp": model.tp, "ep": model.ep, "rank": self._rank}
        return lambda: fstload.torch.load(model.folder, self._device, **place, **options)

    def safetensors(self, model: Model) -> Load:
        """As engines do by default. The slices' shapes come from fst's plan, outside the clock."""
        plan = fstload.load(model.folder, "cpu", tp=model.tp, ep=model.ep, rank=self._rank, dry_run=True)
        shapes = {name: tensor.shape for name, tensor in plan.items()}
        torch.empty(plan.report["bytes_loaded"] * 5 // 4, dtype=torch.uint8, device=self._device)

        def load() -> Tensors:
            kept = {}
            for path in sorted(Path(model.folder).glob("*.safetensors")):
                with safe_open(path, "pt") as file:
                    for name in filter(shapes.__contains__, file.keys()):
                        tensor = file.get_tensor(name)
                        for axis, (whole, part) in enumerate(zip(tensor.shape, shapes[name], strict=True)):
                            if part < whole:  # Ranks beyond the number of parts repeat them.
                                tensor = tensor.narrow(
                                    axis, self._rank * whole // part // model.tp * part, part
                                )
                        kept[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device)
                        kept[name].copy_(tensor)
            return kept

        return load

    def vllm(self, model: Model, load_format: str, **options: Any) -> Load:
        from vllm_benchmark import built, new_loader, start_vllm

        from fstload.vllm.offline import Place

        if self._built is None:
            start_vllm()
            place = Place(tp=model.tp, rank=self._rank, ep=model.ep)
            self._built = self._engine.enter_context(built(model.folder, place, self._device))
        network, config = self._built
        parameters = {name: parameter.data for name, parameter in network.named_parameters()}
        for parameter in parameters.values():
            parameter.zero_()

        def load() -> Tensors:
            new_loader(load_format, **options).load_weights(network, config)
            return parameters

        return load

    def serve(self, director: Connection) -> None:
        while True:
            model, way, proves = director.recv()
            load = getattr(self, way.method)(model, **way.options)
            self._meet(director)
            sample, tensors = self._time(load)
            self._meet(director)  # What follows would disturb those that are still loading.
            director.send((sample, fingerprint(tensors) if proves else None))
            del load, tensors
            gc.collect()

    def _meet(self, director: Connection) -> None:
        self._synchronize()
        director.send(None)
        director.recv()

    def _time(self, load: Load) -> tuple[Sample, Any]:
        start, cpu = time.perf_counter(), time.process_time()
        blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        tensors = load()
        self._synchronize()
        disk_bytes = 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - blocks)
        return Sample(time.perf_counter() - start, time.process_time() - cpu, disk_bytes), tensors

    def _synchronize(self) -> None:
        if self._device != "cpu":
            torch.cuda.synchronize()


def work(rank: int, options: argparse.Namespace, director: Connection) -> None:
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // options.tp, 1))
    with ExitStack() as engine, suppress(EOFError):
        Worker(rank, options.device, engine).serve(director)


class Director:
    def __init__(self, options: argparse.Namespace) -> None:
        context = multiprocessing.get_context("spawn")
        self._workers: list[Connection] = []
        self._processes: list[multiprocessing.process.BaseProcess] = []
        self._expected: dict[str, object] = {}
        for rank in range(options.tp):
            ours, theirs = context.Pipe()
            self._processes.append(context.Process(target=work, args=(rank, options, theirs), daemon=True))
            self._processes[-1].start()
            theirs.close()
            self._workers.append(ours)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        for process in self._processes:
            process.join()

    def run(self, model: Model, way: Way, proves: bool = False) -> Sample:
        workers = self._workers[: way.workers]
        for worker in workers:
            worker.send((model, way, proves))
        for _ in ("ready", "done"):
            try:
                for worker in workers:
                    worker.recv()
            except EOFError:
                time.sleep(1)
                codes = [process.exitcode for process in self._processes]
                raise SystemExit(f"A worker ended during {way.label}; exit codes: {codes}") from None
            for worker in workers:
                worker.send(None)
        samples, fingerprints = zip(*(worker.recv() for worker in workers), strict=True)
        if proves and self._expected.setdefault(way.gives, fingerprints) != fingerprints:
            raise SystemExit(f"{way.label} gave other tensors of {model.folder} than its comparison")
        seconds, cpu_seconds, disk_bytes = zip(*samples, strict=True)
        return Sample(max(seconds), sum(cpu_seconds), sum(disk_bytes))


def ways_of(options: argparse.Namespace, warm: bool) -> Iterable[Way]:
    tp = options.tp
    yield Way("one process", "every_rank", 1)
    for extra in map(json.loads, ["{}", *options.also]):
        yield Way(f"fst's workers {json.dumps(extra) if extra else ''}", "own_rank", tp, extra, "slices")
    if not options.only_fst:
        yield Way("safetensors' workers", "safetensors", tp, gives="slices")
    if options.vllm:
        yield Way("vLLM's ranks, fst", "vllm", tp, {"load_format": "fst"}, "parameters")
    if options.vllm and not options.only_fst:
        yield Way("vLLM's ranks, default", "vllm", tp, {"load_format": "auto"}, "parameters")
    if warm:
        yield Way("one rank alone", "own_rank", 1)
    if warm and options.device != "cpu":
        yield Way("no TP", "whole", 1)
        yield Way("one process, its device named 4 times", "every_rank", 1, {"repeats": 4})


def measure(director: Director, model: Model, options: argparse.Namespace, warm: bool) -> None:
    files = sorted(Path(model.folder).glob("*.safetensors"))
    size = sum(file.stat().st_size for file in files)
    ways, cache = list(ways_of(options, warm)), PageCache()
    samples: list[list[Sample]] = [[] for _ in ways]
    if warm:
        cache.arrange(files, [])
        for way in ways:
            director.run(model, way, proves=bool(way.gives))
    for _ in range(options.runs if warm else options.cold_runs):
        for way, taken in zip(ways, samples, strict=True):
            if not warm:
                cache.arrange([], files)
            taken.append(director.run(model, way))
    print(f"{model.folder}{' --ep' * model.ep}, {size / 1e9:.2f} GB, {'warm' if warm else 'cold'}")
    for way, taken in zip(ways, samples, strict=True):
        times, cpu_seconds, disk_bytes = zip(*taken, strict=True)
        # A disk's speed drifts, so each time is compared with that of the same round.
        ratio = statistics.median(
            own.seconds / first.seconds for own, first in zip(taken, samples[0], strict=True)
        )
        print(
            f"  {statistics.median(times):6.3f} s ({min(times):.3f}-{max(times):.3f})",
            f"{ratio:5.2f}x one process, {statistics.median(cpu_seconds):5.1f} CPU-s,",
            f"{max(disk_bytes) / size:.2f}x from disk  {way.label}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL[:ep]", help=":ep keeps each expert on one rank")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tp", type=int, default=8)
    parser.add_argument("--runs", type=int, default=5, help="warm rounds")
    parser.add_argument("--cold-runs", type=int, default=3, help="cold rounds")
    parser.add_argument("--vllm", action="store_true", help="also load into vLLM's own model")
    parser.add_argument("--only-fst", action="store_true", help="leave out the other loaders")
    parser.add_argument(
        "--also", action="append", default=[], metavar="JSON", help="fst's options to try too"
    )
    options = parser.parse_args()
    for text in options.models:
        model = Model(text.removesuffix(":ep"), options.tp, text.endswith(":ep"))
        # New workers, since PyTorch keeps the device memory that the last model used.
        with closing(Director(options)) as director:
            if options.runs > 0:
                measure(director, model, options, warm=True)
            if options.cold_runs > 0:
                measure(director, model, options, warm=False)


if __name__ == "__main__":
    main()
