#!/usr/bin/env python3
"""Times the ways of filling a PyTorch model from a checkpoint in the page cache, against fst-load itself.

Each way runs in a process of its own, after imports and the GPU runtime's start, and its first call there
is timed. The ways take turns. Exits 1 if two of them that should agree give different weights.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from racing.checkpoint import TORCH_DTYPES

if TYPE_CHECKING:
    import torch

WAYS = {
    "dict": "load_into a state dict",
    "module": "load_into a module",
    "fstload": "fstload.transformers.from_pretrained",
    "transformers": "transformers' from_pretrained",
}


def module_of(state: "dict[str, torch.Tensor]") -> "torch.nn.Module":
    """A tree of modules with these parameters, one for each part of their names."""
    import torch

    root = torch.nn.Module()
    for name, tensor in state.items():
        *path, last = name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        module.register_parameter(last, torch.nn.Parameter(tensor, tensor.is_floating_point()))
    return root


def prepare(way: str, folder: Path, device: str) -> Callable[[], Any]:
    """Does what a program has done before it loads, and gives the load, which returns what it filled."""
    import torch

    import fstload.torch

    if way in ("dict", "module"):
        stored = fstload.open(folder).tensors.values()
        dtypes = {name: getattr(torch, torch_name) for name, torch_name in TORCH_DTYPES.items()}
        state = {t.name: torch.zeros(t.shape, dtype=dtypes[t.dtype], device=device) for t in stored}
        target = state if way == "dict" else module_of(state)

        def fill() -> Any:
            fstload.torch.load_into(target, folder)
            return target

        return fill

    from transformers import AutoConfig, AutoModelForCausalLM

    from fstload.transformers import from_pretrained

    # transformers imports a model's code at first use, which is no part of loading.
    AutoModelForCausalLM._model_mapping[type(AutoConfig.from_pretrained(folder))]
    if way == "fstload":
        return lambda: from_pretrained(AutoModelForCausalLM, folder, device=device)
    return lambda: AutoModelForCausalLM.from_pretrained(
        folder, device_map=None if device == "cpu" else device
    )


def fingerprint(filled: Any) -> int:
    """Depends on every name, and on the sum of each tensor's bytes."""
    import torch

    state = filled if isinstance(filled, dict) else filled.state_dict()
    sums = {}
    for name, tensor in state.items():
        parts = tensor.reshape(-1).view(torch.uint8).split(1 << 26)  # a sum widens what it adds to 64 bits
        sums[name] = sum(int(part.sum()) for part in parts)
    return zlib.crc32(json.dumps(sums, sort_keys=True).encode())


def measure(way: str, folder: Path, device: str) -> dict[str, float]:
    import torch

    import fstload.torch

    def used_bytes() -> int:
        free, total = (0, 0) if device == "cpu" else torch.cuda.mem_get_info(device)
        return total - free

    def synchronize() -> None:
        if device != "cpu":
            torch.cuda.synchronize(device)

    synchronize()
    # fst-load's figure leaves out the start of fst's side of the runtime too.
    smallest = min(fstload.open(folder).tensors.values(), key=lambda tensor: tensor.nbytes)
    fstload.torch.load(folder, device, names=[smallest.name])
    load = prepare(way, folder, device)
    synchronize()
    before, start = used_bytes(), time.perf_counter()
    filled = load()
    synchronize()
    result = {"seconds": time.perf_counter() - start}
    seen = [used_bytes()]
    result["fingerprint"] = fingerprint(filled)
    if way in ("dict", "module") and device != "cpu":
        # Asking the driver could slow a load down, so memory is watched during a second one.
        torch.cuda.empty_cache()
        fstload.torch.load_into(filled, folder, progress=lambda *_: seen.append(used_bytes()))
    return result | {"added_bytes": max(seen) - before}


def output_of(*command: object) -> Any:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(done.args)} failed:\n{done.stderr}")
    return json.loads(done.stdout)


def print_table(results: dict[str, list[dict[str, float]]]) -> None:
    medians = {way: statistics.median(run["seconds"] for run in runs) for way, runs in results.items()}
    print("| way | seconds (range) | of fst-load's rate | device memory added, MiB |\n|---|---|---|---|")
    for way, runs in results.items():
        times = [run["seconds"] for run in runs]
        added = f"{max(run['added_bytes'] for run in runs) / 2**20:,.0f}" if way in WAYS else ""
        print(
            f"| {WAYS.get(way, way)} | {medians[way]:.3f} ({min(times):.3f}-{max(times):.3f}) "
            f"| {medians['fst-load'] / medians[way]:.0%} | {added} |"
        )
    if {"fstload", "transformers"} <= medians.keys():
        print(f"\nfrom_pretrained is {medians['transformers'] / medians['fstload']:.1f} times as fast.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="CHECKPOINT_DIR")
    parser.add_argument("--device", default="cuda:0", help="as PyTorch names it (default: cuda:0)")
    parser.add_argument("--runs", type=int, default=3, help="processes for each way (default: 3)")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS), help="(default: all)")
    parser.add_argument("--child", choices=WAYS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    folder, device = arguments.folder, arguments.device
    if arguments.child:
        print(json.dumps(measure(arguments.child, folder, device)))
        return

    import fstload

    place = device.replace("cuda", "rocm") if os.path.exists("/dev/kfd") else device
    command = [Path(fstload.__file__).with_name("bin") / "fst-load", folder, "--device", place, "--json"]
    output_of(*command, "--direct", "off")  # fills the page cache
    results: dict[str, list[dict[str, float]]] = {way: [] for way in ("fst-load", *arguments.ways)}
    for _ in range(arguments.runs):
        results["fst-load"].append({"seconds": output_of(*command)["seconds"]["load"]})
        for way in arguments.ways:
            results[way].append(
                output_of(sys.executable, __file__, folder, "--device", device, "--child", way)
            )
    print_table(results)
    for pair in (("dict", "module"), ("fstload", "transformers")):
        if len({run["fingerprint"] for way in pair for run in results.get(way, [])}) > 1:
            sys.exit(f"The weights differ among the runs of {' and '.join(pair)}.")


if __name__ == "__main__":
    main()
