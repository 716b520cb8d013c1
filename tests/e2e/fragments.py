"""A few tensors of a model, for tests of how they are split."""

import json
import zlib

import numpy as np
from harness import write_safetensors
from sharding_oracle import stored

ATTENTION, MLP = "model.layers.0.self_attn.", "model.layers.0.mlp."
Q, K, V, O = (f"{ATTENTION}{name}_proj.weight" for name in "qkvo")  # noqa: E741
LATER_K = "model.layers.1.self_attn.k_proj.weight"
LLAMA = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 2}
NOVEL = LLAMA | {"model_type": "novel"}
PLAIN_ATTENTION = {Q: (64, 64), K: (16, 64), V: (16, 64), O: (64, 64)}


class Fragment:
    """Some tensors of a model, given by their shapes, or by a type and a shape."""

    def __init__(self, fst, folder, config, shapes):
        random = np.random.default_rng(17)
        self.fst, self.folder, self.tensors = fst, folder, {}
        for name, shape in shapes.items():
            dtype, shape = shape if shape and isinstance(shape[0], type) else (np.float32, shape)
            self.tensors[name] = random.uniform(1, 100, shape).astype(dtype)
        write_safetensors(folder / "model.safetensors", {n: stored(t) for n, t in self.tensors.items()})
        (folder / "config.json").write_text(json.dumps(config))

    def rules(self, **document):
        (self.folder / "rules.json").write_text(json.dumps(document))
        return "--rules", self.folder / "rules.json"

    def assert_last_rank(self, expected, *options):
        """`expected` gives each tensor's index. The result is the report."""
        report = self.fst.report(self.folder, *options)
        got = {each["name"]: (each["shape"], each["crc32"]) for each in report["ranks"][-1]["tensors"]}
        for name, index in expected.items():
            piece = np.ascontiguousarray(self.tensors[name][index])
            assert got[name] == (list(piece.shape), f"{zlib.crc32(piece.tobytes()):08x}"), name
        return report

    def assert_refused(self, tensor, cause, *options):
        message = self.fst.error(2, self.folder, *options)
        for words in (f"'{tensor}'", cause, "--rules", "--load-format fst"):
            assert words in message
