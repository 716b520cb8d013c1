"""A model that spans several frames, and ways to look at packed saves."""

import json
import struct
import zlib

import numpy as np
from harness import write_safetensors
from packed_reader import padded, unpack
from saving import CONFIG, SHAPES, files

SCALE = 4  # times the small model's sizes


def normal(dtype, count, seed=0):
    """The bytes of weights as training leaves them. The narrow types are cut from wider ones, not rounded."""
    values = np.random.default_rng(seed).normal(scale=0.02, size=count).astype(np.float32)
    if dtype == "BF16":
        return (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    if dtype == "F8_E4M3":  # scaled to fill the type's range, as a quantiser does
        bits = (values * (448 / np.abs(values).max()) * 2.0**-120).astype(np.float32).view(np.uint32)
        return (bits >> 24 & 0x80 | bits >> 20 & 0x7F).astype(np.uint8).tobytes()
    return values.astype({"F16": np.float16, "F32": np.float32}[dtype]).tobytes()


def write_llama(folder, scale=SCALE, seed=0):
    """Gives the tensors. The vocabulary needs padding, and two tensors have odd sizes."""
    tensors = {
        "odd": ("U8", [3], b"abc"),
        "empty": ("F32", [0, 4], b""),
        "step": ("I64", [], bytes(range(8))),
    }
    for number, (name, small) in enumerate(SHAPES.items()):
        shape = [scale * size for size in small]
        tensors[name] = ("BF16", shape, normal("BF16", np.prod(shape), [seed, number]))
    write_safetensors(folder / "model.safetensors", tensors, data_start=3)
    sizes = {key: scale * CONFIG[key] for key in ("hidden_size", "intermediate_size", "vocab_size")}
    (folder / "config.json").write_text(json.dumps(CONFIG | sizes | {"torch_dtype": "bfloat16"}))
    (folder / "tokenizer.json").write_text(f'{{"seed": {seed}}}')
    return tensors


def packed(rank=0):
    return f"model-rank-{rank}-part-0.fstpack"


def weights_in(folder):
    """The bytes of the saved weights, by the names and with the contents that they have when not packed."""
    return {
        name.replace(".fstpack", ".safetensors"): unpack(content) if name.endswith(".fstpack") else content
        for name, content in files(folder).items()
        if name.startswith("model-rank-")
    }


def assemble(data_bytes, header, table, frames, padding=b"\0"):
    """A packed file whose head has the right checksum, whatever it says."""
    head = struct.pack("<Q", data_bytes) + header + table.tobytes()
    head = head.ljust(padded(len(head)), padding)
    return b"FSTPACK\n" + struct.pack("<II", 1, zlib.crc32(head)) + head + frames
