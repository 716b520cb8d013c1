"""Small checkpoints in the layouts that people have."""

import json
import random

from harness import listed, write_safetensors

INDEX = "model.safetensors.index.json"


def weights(*names, seed=0):
    """Tensors whose bytes depend on the name and the seed, so that a checksum tells which copy was loaded."""
    return {name: ("F16", [2, 4], random.Random(f"{name}{seed}").randbytes(16)) for name in names}


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2))
    return path


def write_sharded(folder, tensors, shard="model-{:05}-of-{:05}.safetensors", index=INDEX):
    """Writes a shard for each tensor, and the index unless it is None. Gives the shards' paths."""
    weight_map = {name: shard.format(i + 1, len(tensors)) for i, name in enumerate(tensors)}
    if index:
        total_size = sum(len(tensor[2]) for tensor in tensors.values())
        write_json(folder / index, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
    return [write_safetensors(folder / file, {name: tensors[name]}) for name, file in weight_map.items()]


def load(fst, *args, **kwargs):
    """What harness.summary gives for the loaded tensors, and the notes and warnings as one text."""
    report = fst.report(*args, **kwargs)
    (rank,) = report["ranks"]
    return listed(rank), "\n".join(report["notes"] + report["warnings"])


def assert_mentions(message, *parts):
    assert [str(part) for part in parts if str(part) not in message] == [], message


def resaved(text):
    """The same JSON as editors and other tools save it."""
    content = json.loads(text)
    return {
        "bom": b"\xef\xbb\xbf" + text.encode(),
        "crlf": text.replace("\n", "\r\n").encode(),
        "compact": json.dumps(content, separators=(",", ":")).encode(),
        "loose": b"\n\n" + json.dumps(content, indent="\t", sort_keys=True).encode() + b" \n\n",
        "capitals": json.dumps({key.upper(): value for key, value in content.items()}).encode(),
    }
