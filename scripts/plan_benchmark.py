#!/usr/bin/env python3
"""Times `fst-load --dry-run` on checkpoints with very many tensors, and reports its peak memory.

The checkpoints are sparse files: DeepSeek-R1's 689 GB take up only the space of their headers.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import struct
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

Entry = tuple[str, str, list[int]]  # name, dtype, shape
ITEM_BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}
SMALL_COUNTS = (10_000, 100_000, 1_000_000)
R1_CONFIG = {
    "model_type": "deepseek_v3",
    "num_attention_heads": 128,
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "n_routed_experts": 256,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def fp8_linear(name: str, outputs: int, inputs: int) -> Iterator[Entry]:
    yield f"{name}.weight", "F8_E4M3", [outputs, inputs]
    yield f"{name}.weight_scale_inv", "F32", [math.ceil(outputs / 128), math.ceil(inputs / 128)]


def r1_mlp(name: str, inner: int) -> Iterator[Entry]:
    yield from fp8_linear(f"{name}.gate_proj", inner, 7168)
    yield from fp8_linear(f"{name}.up_proj", inner, 7168)
    yield from fp8_linear(f"{name}.down_proj", 7168, inner)


def r1_tensors() -> Iterator[Entry]:
    for name in (
        "model.embed_tokens",
        "lm_head",
        "model.layers.61.embed_tokens",
        "model.layers.61.shared_head.head",
    ):
        yield f"{name}.weight", "BF16", [129280, 7168]
    for name in (
        "model.norm",
        "model.layers.61.enorm",
        "model.layers.61.hnorm",
        "model.layers.61.shared_head.norm",
    ):
        yield f"{name}.weight", "BF16", [7168]
    yield "model.layers.61.eh_proj.weight", "BF16", [7168, 14336]
    for number in range(62):
        layer = f"model.layers.{number}"
        yield f"{layer}.input_layernorm.weight", "BF16", [7168]
        yield f"{layer}.post_attention_layernorm.weight", "BF16", [7168]
        yield f"{layer}.self_attn.q_a_layernorm.weight", "BF16", [1536]
        yield f"{layer}.self_attn.kv_a_layernorm.weight", "BF16", [512]
        yield from fp8_linear(f"{layer}.self_attn.q_a_proj", 1536, 7168)
        yield from fp8_linear(f"{layer}.self_attn.q_b_proj", 24576, 1536)
        yield from fp8_linear(f"{layer}.self_attn.kv_a_proj_with_mqa", 576, 7168)
        yield from fp8_linear(f"{layer}.self_attn.kv_b_proj", 32768, 512)
        yield from fp8_linear(f"{layer}.self_attn.o_proj", 7168, 16384)
        if number < 3:
            yield from r1_mlp(f"{layer}.mlp", 18432)
            continue
        yield f"{layer}.mlp.gate.weight", "BF16", [256, 7168]
        yield f"{layer}.mlp.gate.e_score_correction_bias", "F32", [256]
        yield from r1_mlp(f"{layer}.mlp.shared_experts", 2048)
        for expert in range(256):
            yield from r1_mlp(f"{layer}.mlp.experts.{expert}", 2048)


def write_sparse(path: Path, entries: list[Entry]) -> int:
    """Gives the bytes of data. Headers aren't padded, as R1's aren't."""
    header, offset = {}, 0
    for name, dtype, shape in entries:
        end = offset + math.prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(path, 8 + len(text) + offset)
    return offset


def write_checkpoints(root: Path) -> None:
    for count in SMALL_COUNTS:
        write_sparse(
            root / f"{count}.safetensors", [(f"t.{i}.weight", "BF16", [8, 16]) for i in range(count)]
        )
    folder = root / "r1"
    folder.mkdir(exist_ok=True)
    entries, size = list(r1_tensors()), 0
    files: dict[str, str] = {}
    for part in range(163):
        name = f"model-{part + 1:05}-of-000163.safetensors"
        held = entries[part * len(entries) // 163 : (part + 1) * len(entries) // 163]
        size += write_sparse(folder / name, held)
        files |= {entry[0]: name for entry in held}
    assert (len(files), size) == (91_991, 688_574_839_360), "these are not R1's tensors"
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}, indent=2))
    (folder / "config.json").write_text(json.dumps(R1_CONFIG))


def measure(command: list[str]) -> tuple[float, float]:
    """The whole process's seconds and peak resident MiB."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        raise SystemExit(f"{' '.join(command)} failed with exit code {process.returncode}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fst-load", default=str(Path(__file__).parents[1] / "build" / "bin" / "fst-load"))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--dir", help="where to put the checkpoints, on a file system with sparse files")
    args = parser.parse_args()

    cases = [(f"{count:,} small tensors", f"{count}.safetensors", "") for count in SMALL_COUNTS]
    for options in (
        "",
        "--tp 8",
        "--tp 8 --rank 3",
        "--tp 8 --ep",
        "--tp 8 --layout vllm --pad-rows --fp8 fnuz",
    ):
        cases.append(("DeepSeek-R1", "r1", options))
    with tempfile.TemporaryDirectory(dir=args.dir) as root:
        # A child's peak memory starts from its parent's, so this process must stay small.
        writer = multiprocessing.Process(target=write_checkpoints, args=(Path(root),))
        writer.start()
        writer.join()
        if writer.exitcode != 0:
            raise SystemExit("could not write the checkpoints")
        print("| checkpoint | options | median s | best s | peak MiB |\n|---|---|---|---|---|")
        for label, path, options in cases:
            command = [
                args.fst_load,
                "--dry-run",
                "--json",
                "--device",
                "cpu",
                f"{root}/{path}",
                *options.split(),
            ]
            seconds, memory = zip(*(measure(command) for _ in range(args.runs)), strict=True)
            figures = f"{statistics.median(seconds):.3f} | {min(seconds):.3f} | {max(memory):.0f}"
            print(f"| {label} | {options} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
