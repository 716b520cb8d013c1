"""What the tests of URLs share."""

import json
import random
import shutil

import pytest
from harness import Fst, summary, write_safetensors
from servers import Unruly, clean_environment


def write_wide_model(folder, layers=2, seed=0):
    """A Llama of 20 MiB a layer in a file for each, whose tensors span many requests. Gives the tensors."""
    config = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "vocab_size": 8}
    shapes = {f"self_attn.{name}_proj": (1024, 1024) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (2048, 1024), "mlp.up_proj": (2048, 1024), "mlp.down_proj": (1024, 2048)}
    source, tensors, weight_map = random.Random(seed), {}, {}
    for layer in range(layers):
        own = {
            f"model.layers.{layer}.{name}.weight": ("F16", shape, source.randbytes(2 * shape[0] * shape[1]))
            for name, shape in shapes.items()
        }
        path = write_safetensors(folder / f"model-{layer + 1:05}-of-{layers:05}.safetensors", own)
        tensors |= own
        weight_map |= dict.fromkeys(own, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "llama", "num_hidden_layers": layers})
    )
    (folder / "tokenizer.json").write_text("{}")
    return tensors


@pytest.fixture(scope="session")
def wide_original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    return folder, write_wide_model(folder)


@pytest.fixture
def site(tmp_path):
    """The folder that `server` serves."""
    (tmp_path / "site").mkdir()
    return tmp_path / "site"


@pytest.fixture
def wide(wide_original, site):
    """Puts the wide model at the top of the site, and gives what loading it must give."""
    shutil.copytree(wide_original[0], site, dirs_exist_ok=True)
    return {0: summary(wide_original[1])}


@pytest.fixture
def server(site):
    with Unruly(site) as running:
        yield running


@pytest.fixture
def client(server, tmp_path):
    """fst-load, for which S3 and the hub are `server`."""
    fst = Fst()
    fst.env = clean_environment(tmp_path / "home") | {
        "AWS_ENDPOINT_URL": server.url,
        "HF_ENDPOINT": server.url,
    }
    return fst
