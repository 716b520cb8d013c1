"""A small model to save, and ways to look at what was saved."""

import json
import resource
import shutil
import subprocess

import numpy as np
import pytest
from harness import write_safetensors

CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 50,
    "torch_dtype": "float16",
}
SHAPES = {
    "model.embed_tokens.weight": (50, 64),
    "model.layers.0.self_attn.q_proj.weight": (64, 64),
    "model.layers.0.self_attn.k_proj.weight": (32, 64),
    "model.layers.0.self_attn.v_proj.weight": (32, 64),
    "model.layers.0.self_attn.o_proj.weight": (64, 64),
    "model.layers.0.mlp.gate_proj.weight": (128, 64),
    "model.layers.0.mlp.up_proj.weight": (128, 64),
    "model.layers.0.mlp.down_proj.weight": (64, 128),
    "model.norm.weight": (64,),
}


def write_model(folder, seed=0):
    random = np.random.default_rng(seed)
    tensors = {
        "odd": ("U8", [3], b"abc"),
        "empty": ("F32", [0, 4], b""),
        "step": ("I64", [], bytes(range(8))),
    }
    for name, shape in SHAPES.items():
        tensors[name] = ("F16", shape, random.normal(size=shape).astype(np.float16).tobytes())
    write_safetensors(folder / "model.safetensors", tensors, data_start=3)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text(f'{{"seed": {seed}}}')
    return folder


def shard(rank):
    return f"model-rank-{rank}-part-0.safetensors"


def files(folder):
    """The bytes of every file that isn't hidden."""
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}


def hidden(out):
    return list(out.parent.rglob(".*"))


def limit(kind, most):
    return lambda: resource.setrlimit(kind, (most, most))


def tree(folder):
    """The bytes of every file at any depth, hidden or not, by its path within the folder."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def remarks(report):
    """The text of each diagnostic, by its code."""
    return {one["code"]: one["text"] for one in report["diagnostics"]}


def require_strace():
    command = ["strace", "-e", "trace=none", "true"]
    if not shutil.which("strace") or subprocess.run(command, check=False, capture_output=True).returncode:
        pytest.skip("needs strace, and permission to trace")
