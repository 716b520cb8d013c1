"""What `fst-load --save` writes without --tp loads with vLLM's default loader, and nothing less does."""

import json
import shutil

import pytest
from architectures import HEADS, rewrite
from harness import ALONE, TP2, assert_same, load

import fstload

MISTRAL_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"},
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}
MISTRAL_PARAMS = {
    "dim": HEADS["hidden_size"],
    "n_layers": HEADS["num_hidden_layers"],
    "head_dim": HEADS["head_dim"],
    "hidden_dim": HEADS["intermediate_size"],
    "n_heads": HEADS["num_attention_heads"],
    "n_kv_heads": HEADS["num_key_value_heads"],
    "vocab_size": HEADS["vocab_size"],
    "max_position_embeddings": 256,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
}


def assert_loads_as_source(saved, source, place=ALONE):
    reference = load(source, "auto", place)
    for load_format in ("auto", "fst"):
        assert_same(load(saved, load_format, place), reference)


@pytest.mark.parametrize(("model_type", "place"), [("llama", ALONE), ("qwen3_moe", TP2[1])])
def test_a_save_loads_as_its_source(checkpoint, tmp_path, model_type, place):
    fstload.load(checkpoint(model_type), "cpu", save=tmp_path)
    assert_loads_as_source(tmp_path, checkpoint(model_type), place)


def test_mistrals_own_format(checkpoint, tmp_path):
    def rename(name, tensor):
        for theirs, mistrals in MISTRAL_NAMES.items():
            name = name.replace(theirs, mistrals)
        return {name: tensor}

    source = rewrite(shutil.copytree(checkpoint("mistral"), tmp_path / "source"), rename)
    (source / "model.safetensors").rename(source / "consolidated.safetensors")
    (source / "config.json").unlink()
    (source / "params.json").write_text(json.dumps(MISTRAL_PARAMS))
    fstload.load(source, "cpu", save=tmp_path / "saved")
    assert_loads_as_source(tmp_path / "saved", source)


@pytest.mark.filterwarnings("ignore:The save is not a whole model")
@pytest.mark.parametrize("options", [{"tp": 2}, {"exclude": ["*.experts.1.*"]}], ids=str)
def test_the_default_loader_takes_no_ranks_and_no_part(checkpoint, tmp_path, options):
    fstload.load(checkpoint("qwen3_moe"), "cpu", save=tmp_path, **options)
    with pytest.raises((FileNotFoundError, RuntimeError), match=r"load-this-folder|Cannot find any"):
        load(tmp_path, "auto")
