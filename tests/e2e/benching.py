"""Runs fst-bench as a user would."""

import json
import os
import random
import subprocess
import time
from contextlib import contextmanager

import pytest
from harness import BIN, Fst, write_safetensors

QUICK = ["--runs", 1, "--warmup", 0, "--no-mmap", "--cache", "warm"]
LAYER_BYTES = 2 * 2 * 512 * 512


class Bench(Fst):
    program = BIN / "fst-bench"

    def report(self, *args, exit_code=0, **kwargs):
        done = self.run("--json", *args, **kwargs)
        assert done.returncode == exit_code, done.stderr
        return json.loads(done.stdout)

    @contextmanager
    def endless(self, folder, *args):
        """A benchmark that goes on until it is stopped, once its synthetic checkpoint is there."""
        with self.started(
            "--size", "2MB", "--dir", folder, "--runs", 10000, "--warmup", 10000, *args
        ) as process:
            while not list(folder.glob("*/config.json")):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.01)
            yield process


def write_llama(folder):
    tensors = {
        f"model.layers.{layer}.self_attn.{name}.weight": (
            "BF16",
            [512, 512],
            random.Random(layer).randbytes(1 << 19),
        )
        for layer in range(2)
        for name in ("q_proj", "o_proj")
    }
    write_safetensors(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "num_attention_heads": 8}))
    return folder


def on_disk(folder):
    """Skips the test where nothing can be evicted."""
    if subprocess.check_output(["stat", "-f", "-c", "%T", os.fspath(folder)], text=True).strip() == "tmpfs":
        pytest.skip("needs a temporary folder on a disk")
    return folder
