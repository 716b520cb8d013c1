#!/usr/bin/env python3
"""Measures `--load-format fst` inside vLLM's own models. It needs none of vLLM's kernels.

race MODEL...     load_weights on a GPU, warm: fst, the default loader, the peers, and fst-load alone
ranks MODEL...    the bytes that one rank of several reads, is sent and keeps
python            the Python time that fst adds to each of as many tensors as DeepSeek-R1 has
"""

import argparse
import gc
import json
import math
import os
import resource
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import fstload
import fstload.vllm
from fstload._recording.mapped import mapped_tensors
from fstload.vllm.offline import Place, acting_as, build_model, configure, use_stand_in_platform

MIB = 1 << 20
Settings = dict[str, Any]


@cache
def start_vllm() -> None:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    use_stand_in_platform()
    fstload.vllm.register()


@contextmanager
def built(folder: str, place: Place, device: str) -> Iterator[tuple[torch.nn.Module, Any]]:
    config = configure(folder, place, dtype="bfloat16", max_model_len=128)
    with acting_as(place, config):
        yield build_model(config, device), config.model_config


def new_loader(load_format: str, **options: object) -> Any:
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import get_model_loader

    config = LoadConfig(load_format=load_format, use_tqdm_on_load=False, model_loader_extra_config=options)
    return get_model_loader(config)


def peer_settings() -> dict[str, list[Settings]]:
    """vLLM's own, and those that did best for warm files in scripts/race.py. Capitals are variables."""
    cpus = len(os.sched_getaffinity(0))
    buffered = {"FASTSAFETENSORS_ODIRECT": 0, "nogds": True}
    mapped = {"INSTANTTENSOR_BACKEND": "MMAP"}
    return {
        "fastsafetensors": [
            {**buffered, "max_threads": threads, "bbuf_size_kb": 2048 * threads, "queue_size": queue}
            for threads, queue in ((cpus, 0), (cpus, 2), (max(cpus * 3 // 4, 1), 2))
        ],
        "instanttensor": [
            mapped,
            mapped | {"INSTANTTENSOR_CONCURRENCY": max(cpus - 4, 1), "INSTANTTENSOR_CHUNK_SIZE": 2 * MIB},
            mapped | {"INSTANTTENSOR_CONCURRENCY": cpus, "INSTANTTENSOR_CHUNK_SIZE": MIB},
            {"INSTANTTENSOR_BACKEND": "BUFFERED"},
        ],
    }


@contextmanager
def tuned(settings: Settings) -> Iterator[None]:
    """vLLM passes few of fastsafetensors' settings on, and gives the peers only a CUDA platform's device."""
    from vllm.platforms import current_platform

    variables = {name: str(value) for name, value in settings.items() if name.isupper()}
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, variables))
        stack.enter_context(patch.object(type(current_platform), "is_cuda", lambda _: True))
        stack.enter_context(patch.object(type(current_platform), "current_device", lambda _: 0, create=True))
        if arguments := {name: value for name, value in settings.items() if name.islower()}:
            module = import_module("fastsafetensors.parallel_loader")
            loader = module.ParallelLoader
            stack.enter_context(
                patch.object(module, "ParallelLoader", lambda **own: loader(**own | arguments))
            )
        yield


class Race:
    """Every load starts from a pattern, and must end with the default loader's bytes."""

    def __init__(self, model: torch.nn.Module, model_config: Any, device: str) -> None:
        self._model, self._model_config, self._device = model, model_config, device
        self._expected: list[torch.Tensor] = []

    def run(self, load_format: str, settings: Settings | None = None, **options: object) -> float:
        parameters = [parameter.data.view(torch.uint8) for parameter in self._model.parameters()]
        for parameter in parameters:
            parameter.fill_(0x3C)
        gc.collect()
        with tuned(settings) if settings else ExitStack():
            seconds = self.time(load_format, **options)
        if not self._expected:
            self._expected = [parameter.clone() for parameter in parameters]
        if not all(map(torch.equal, parameters, self._expected)):
            raise SystemExit(f"{load_format} gave other bytes than the default loader")
        return seconds

    def time(self, load_format: str, **options: object) -> float:
        self._synchronize()
        start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_THREAD)
        self.loader = new_loader(load_format, **options)
        self.loader.load_weights(self._model, self._model_config)
        after = resource.getrusage(resource.RUSAGE_THREAD)
        self.thread_usage = (
            f"{after.ru_utime - before.ru_utime:.3f} s in user code, "
            f"{after.ru_stime - before.ru_stime:.3f} s in the kernel, "
            f"{after.ru_nvcsw - before.ru_nvcsw} waits, {after.ru_nivcsw - before.ru_nivcsw} preemptions"
        )
        self._synchronize()
        return time.perf_counter() - start

    def first_load(self) -> tuple[int, float]:
        """Its bytes and seconds. The driver counts the bytes, so they cover fst's own too."""
        torch.cuda.empty_cache()
        free = [torch.cuda.mem_get_info()[0]]
        done = threading.Event()

        def sample() -> None:
            while not done.wait(0.01):
                free.append(torch.cuda.mem_get_info()[0])

        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            seconds = self.time("fst")
        finally:
            done.set()
            sampler.join()
        return free[0] - min(free), seconds

    def _synchronize(self) -> None:
        if self._device != "cpu":
            torch.cuda.synchronize()


def command_seconds(folder: str, device: str) -> float:
    """Without the start of the GPU's runtime, which vLLM has behind it."""
    seconds = json.loads(subprocess.check_output(["fst-load", folder, "--device", device, "--json"]))[
        "seconds"
    ]
    return float(seconds["load"])


def show(label: str, times: list[float], remark: str = "") -> float:
    median = statistics.median(times)
    print(f"  {label:<24} {median:6.3f} s ({min(times):.3f}-{max(times):.3f}) {remark}", flush=True)
    return median


def race(folder: str, options: argparse.Namespace) -> None:
    print(folder)
    with built(folder, Place(), options.device) as (model, model_config):
        contest = Race(model, model_config, options.device)
        show("default", [contest.run("auto")])
        if options.device != "cpu":
            extra, seconds = contest.first_load()
            print(f"  fst's first load takes {seconds:.3f} s, and {extra / MIB:.0f} MiB more of the device")
        show("fst-load", alone := [command_seconds(folder, options.device) for _ in range(options.runs)])
        ours = show("fst", [contest.run("fst") for _ in range(options.runs)])
        print(f"  fst takes {ours / statistics.median(alone):.2f} times fst-load's time")
        print(f"  its transfer: {[report['seconds'] for report in contest.loader.totals.reports]}")
        print(f"  its loading thread: {contest.thread_usage}")
        for text in options.also:
            show("fst", [contest.run("fst", **json.loads(text)) for _ in range(options.runs)], text)
            print(f"  its loading thread: {contest.thread_usage}")
        for peer, candidates in peer_settings().items():
            if options.device == "cpu" or find_spec(peer) is None:
                print(f"  {peer} skipped: it needs a GPU, and to be installed")
                continue
            race_peer(partial(contest.run, peer), peer, candidates, options.runs, ours)


def race_peer(
    run: Callable[[Settings], float], peer: str, candidates: list[Settings], runs: int, ours: float
) -> None:
    trials: list[tuple[float, Settings]] = []
    for settings in candidates:
        try:
            # The first load of a process opens the peer's libraries.
            trials.append((min(run(settings) for _ in range(1 if trials else 2)), settings))
        except Exception as error:  # One setting that a peer refuses must not end the race.
            print(f"  {peer} failed with {settings}: {error}")
    if trials:
        best = min(trials, key=lambda trial: trial[0])[1]
        theirs = show(peer, [run(best) for _ in range(runs)], json.dumps(best))
        print(f"  fst is {theirs / ours:.2f} times as fast as {peer}", flush=True)


def ranks(folder: str, options: argparse.Namespace) -> None:
    for rank in (0, options.tp - 1):
        with built(folder, Place(tp=options.tp, rank=rank), options.device) as (model, model_config):
            loader = new_loader("fst")
            loader.load_weights(model, model_config)
        totals, kept = loader.totals, sum(parameter.nbytes for parameter in model.parameters())
        # On the CPU nothing is sent: bytes are received where they are kept.
        sent = sum(report["bytes_sent"] or report["bytes_loaded"] for report in totals.reports)
        received = sent + totals.unrecorded_bytes
        print(
            f"{folder}, rank {rank} of {options.tp}: keeps {kept / 1e6:.1f} MB, receives "
            f"{received / kept:.3f} times that, and reads {totals.sum_of('bytes_read') / kept:.3f} times that"
        )


def write_narrow_deepseek(folder: Path, layers: int) -> None:
    """DeepSeek-R1's tensors, as narrow as its FP8 blocks allow. The data is a hole."""
    hidden, inner, experts = 640, 128, 256
    header: dict[str, object] = {}
    end = 0

    def add(name: str, *shape: int, dtype: str = "BF16") -> None:
        nonlocal end
        start, end = end, end + math.prod(shape) * {"F8_E4M3": 1, "BF16": 2, "F32": 4}[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}

    def linear(name: str, rows: int, columns: int) -> None:
        add(f"{name}.weight", rows, columns, dtype="F8_E4M3")
        add(f"{name}.weight_scale_inv", -(-rows // 128), -(-columns // 128), dtype="F32")

    attention = {"q_a_proj": (128, hidden), "q_b_proj": (384, 128), "kv_a_proj_with_mqa": (576, hidden)}
    attention |= {"kv_b_proj": (512, 512), "o_proj": (hidden, 256)}
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    norms |= {"self_attn.q_a_layernorm": 128, "self_attn.kv_a_layernorm": 512}
    for layer in (f"model.layers.{number}" for number in range(layers)):
        for name, shape in attention.items():
            linear(f"{layer}.self_attn.{name}", *shape)
        for name, size in norms.items():
            add(f"{layer}.{name}.weight", size)
        add(f"{layer}.mlp.gate.weight", experts, hidden)
        add(f"{layer}.mlp.gate.e_score_correction_bias", experts, dtype="F32")
        for expert in ("shared_experts", *(f"experts.{number}" for number in range(experts))):
            linear(f"{layer}.mlp.{expert}.gate_proj", inner, hidden)
            linear(f"{layer}.mlp.{expert}.up_proj", inner, hidden)
            linear(f"{layer}.mlp.{expert}.down_proj", hidden, inner)
    add("model.embed_tokens.weight", 512, hidden)
    add("model.norm.weight", hidden)
    add("lm_head.weight", 512, hidden)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    config: Settings = dict(architectures=["DeepseekV3ForCausalLM"], model_type="deepseek_v3", vocab_size=512)
    config |= dict(hidden_size=hidden, num_hidden_layers=layers, num_attention_heads=2, num_key_value_heads=2)
    config |= dict(n_routed_experts=experts, moe_intermediate_size=inner, first_k_dense_replace=0)
    config |= dict(q_lora_rank=128, topk_method="noaux_tc")
    blocks = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
    (folder / "config.json").write_text(json.dumps(config | dict(quantization_config=blocks)))


def python_time(options: argparse.Namespace) -> None:
    """Counts the loading thread's CPU time, which leaves out the reading and other programs."""

    def cost(work: Callable[[], object]) -> float:
        gc.collect()
        start = time.thread_time()
        work()
        return time.thread_time() - start

    with tempfile.TemporaryDirectory() as folder:
        write_narrow_deepseek(Path(folder), options.layers)
        count = len(fstload.open(folder).tensors)
        model: Any
        with built(folder, Place(), options.device) as (model, model_config):
            model_alone, default, ours = [], [], []
            for _ in range(options.runs):
                tensors = list(mapped_tensors(fstload.open(folder)))
                with patch.object(torch.Tensor, "copy_", lambda destination, _: destination):
                    model_alone.append(cost(partial(model.load_weights, tensors)))
                    del tensors
                    default.append(cost(partial(new_loader("auto").load_weights, model, model_config)))
                ours.append(cost(partial(new_loader("fst").load_weights, model, model_config)))
    print(f"{count} tensors; microseconds a tensor, the least of {options.runs} runs")
    for label, times in (
        ("the model's load_weights, given the tensors, without the copies", model_alone),
        ("the default loader, without the copies", default),
        ("fst", ours),
    ):
        print(f"  {min(times) / count * 1e6:6.1f}  {label}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["race", "ranks", "python"])
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--tp", type=int, default=8, help="for ranks")
    parser.add_argument("--layers", type=int, default=59, help="for python; each has 1,558 tensors")
    parser.add_argument(
        "--also", action="append", default=[], metavar="JSON", help="fst's options to race too"
    )
    options = parser.parse_args()
    start_vllm()
    if options.measure == "python":
        python_time(options)
    for folder in options.models:
        {"race": race, "ranks": ranks}[options.measure](folder, options)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
