"""What was saved or recorded, put to further use: nothing is done twice, and nothing is lost."""

import json
import os

import pytest
import torch
from checkpoints import assert_mentions, write_json
from harness import write_safetensors, write_sparse
from safetensors import safe_open
from saving import shard
from torch_oracle import llama, read_rank, write_tensors

Q = "model.layers.0.self_attn.q_proj"
K_SCALE = "model.layers.0.self_attn.k_scale"


def write(folder, config, tensors):
    return write_tensors(folder / "model.safetensors", tensors, config)


@pytest.fixture
def model(tmp_path):
    config, tensors = llama(64, 128, 4, 2)
    return write(tmp_path / "model", config, tensors | {K_SCALE: torch.tensor(1.0)})


@pytest.mark.parametrize("options", ["--tp 2", "--tp 2 --rank 1", "--layout vllm"])
def test_a_conversion_saved_whole_can_be_sharded(fst, model, tmp_path, options):
    fst.report(model, "--quantize", "fp8", "--save", tmp_path / "fp8")
    assert fst.tensors(tmp_path / "fp8", *options.split()) == fst.tensors(
        model, "--quantize", "fp8", *options.split()
    )


def test_a_launcher_shards_what_was_saved_whole(fst, model, tmp_path):
    fst.report(model, "--save", tmp_path / "whole")
    second = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    assert fst.tensors(tmp_path / "whole", "--tp", 2, env=second) == fst.tensors(
        model, "--tp", 2, "--rank", 1
    )


def test_a_ranks_file_is_not_taken_for_a_whole_model(fst, model, tmp_path):
    fst.report(model, "--tp", 2, "--save", tmp_path / "ranks")
    assert "whole weights" in fst.error(2, tmp_path / "ranks" / shard(1), "--quantize", "fp8")
    assert "already split" in fst.error(2, tmp_path / "ranks" / shard(1), "--tp", 2)


@pytest.mark.parametrize(
    "first", ["--fp8 fnuz", "--quantize fp8-fnuz", "--quantize fp8-fnuz --fp8 fnuz", "--quantize fp8"]
)
def test_cache_scales_are_doubled_exactly_once(fst, model, tmp_path, first):
    fst.report(model, *first.split(), "--save", tmp_path / "a")
    fst.report(tmp_path / "a", "--save", tmp_path / "b")
    fst.report(tmp_path / "b", "--fp8", "fnuz", "--save", tmp_path / "c")
    assert read_rank(tmp_path / "c")[K_SCALE] == 2


def test_weights_that_were_transposed_are_quantised_by_their_new_rows(fst, tmp_path):
    config = {"model_type": "gpt2", "n_embd": 16, "n_head": 2}
    gpt2 = write(tmp_path / "gpt2", config, {"h.0.mlp.c_fc.weight": torch.randn(16, 64)})
    fst.report(gpt2, "--layout", "vllm", "--save", tmp_path / "saved")
    at_once = fst.tensors(gpt2, "--layout", "vllm", "--quantize", "int8")
    assert [shape for _, shape, _ in at_once[0].values()] == [[64, 16], [64, 1]]
    assert fst.tensors(tmp_path / "saved", "--quantize", "int8") == at_once


def test_ranks_that_hold_different_experts_save_the_same_config(fst, tmp_path):
    names = [f"model.layers.0.mlp.experts.{e}.{p}_proj" for e in range(4) for p in ("up", "down")]
    config = {"model_type": "qwen3_moe", "hidden_size": 32, "num_attention_heads": 2, "num_experts": 4}
    moe = write(tmp_path / "moe", config, {f"{name}.weight": torch.randn(32, 32) for name in names})
    rule = {"match": ["experts.#.down_proj"], "split": "row", "experts": "numbered", "linear": False}
    (tmp_path / "rules.json").write_text(json.dumps({"rules": [rule]}))
    options = ["--tp", 2, "--ep", "--quantize", "fp8", "--rules", tmp_path / "rules.json"]
    for rank in (0, 1):
        report = fst.report(moe, *options, "--rank", rank, "--save", tmp_path / "out")
        assert report["quantization"]["tensors"] == 4
    saved = json.loads((tmp_path / "out/config.json").read_text())
    assert saved["quantization_config"]["ignore"] == ["lm_head", *names[1::2]]


def test_saving_beside_other_weights_is_refused(fst, model, tmp_path):
    write_safetensors(tmp_path / "other/model.safetensors", {"w": ("U8", [1], b"x")})
    assert "in place of the saved ranks" in fst.error(2, model, "--save", tmp_path / "other", "--force")
    assert [path.name for path in (tmp_path / "other").iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("layout", "choice"),
    [
        ("--quantize fp8", "--exclude *.q_proj.weight"),
        ("--quantize fp8", "--include *.q_proj.weight"),
        ("--layout vllm", "--exclude *.[qkv]_proj.*"),
        ("--layout vllm --quantize int8", "--include *.[qkv]_proj.*"),
    ],
)
def test_a_manifest_does_not_miss_what_was_left_out_under_another_name(fst, model, tmp_path, layout, choice):
    fst.report(model, *layout.split(), "--write-manifest", tmp_path / "m.json")
    report = fst.report(model, *layout.split(), *choice.split(), "--check", tmp_path / "m.json")
    assert any("not chosen" in line for line in report["checks"])


@pytest.mark.parametrize("pattern", ["*.[qkv]_proj.*", "*.qkv_proj.*"])
def test_a_manifest_misses_a_fused_tensor_by_either_name(fst, tmp_path, pattern):
    config, tensors = llama(64, 128, 4, 2)
    second = {
        name.replace("layers.0", "layers.1"): t.clone() for name, t in tensors.items() if "layers" in name
    }
    config["num_hidden_layers"] = 2
    options = ["--layout", "vllm"]
    fst.report(
        write(tmp_path / "two", config, tensors | second), *options, "--write-manifest", tmp_path / "m.json"
    )
    lacking = write(tmp_path / "one", config, tensors)
    message = fst.error(4, lacking, *options, "--include", pattern, "--check", tmp_path / "m.json")
    assert "layers.1.self_attn.qkv_proj.weight" in message


def test_rules_that_are_not_consulted_are_not_recorded(fst, model, tmp_path):
    (tmp_path / "rules.json").write_text(json.dumps({"rules": [{"match": ["q_proj"], "split": "column"}]}))
    fst.report(model, "--rules", tmp_path / "rules.json", "--write-manifest", tmp_path / "m.json")
    assert fst.report(model, "--check", tmp_path / "m.json")["checks"]


@pytest.mark.parametrize("leaf", ["SCB", "weight.absmax"])
def test_fusing_never_drops_a_layers_own_scales(fst, tmp_path, leaf):
    config, tensors = llama(64, 128, 4, 4)
    for layer in (Q.replace("q_", f"{letter}_") for letter in "qkv"):
        tensors |= {
            f"{layer}.weight": torch.ones(64, 64, dtype=torch.int8),
            f"{layer}.{leaf}": torch.rand(64),
        }
    assert leaf in fst.error(2, write(tmp_path / "bnb", config, tensors), "--layout", "vllm")


def test_a_folder_named_twice_is_loaded_once(fst, model):
    assert fst.tensors(model, f"{model}/") == fst.tensors(model)


def test_fixed_rules_never_complete_a_state_that_vllm_would_accept(fst, tmp_path):
    config, tensors = llama(64, 128, 4, 4)
    tensors["model.layers.0.self_attn.attn._prob_scale"] = torch.tensor(1.0)
    assert "a state of its own" in fst.error(
        2, write(tmp_path / "model", config, tensors), "--layout", "vllm"
    )


def own_metadata(path):
    with safe_open(path, "numpy") as file:
        return {name: value for name, value in file.metadata().items() if not name.startswith("fst.")}


def test_the_sources_metadata_is_kept_through_every_save(fst, tmp_path):
    first = {"format": "np", "licence": 'a "free"\none é', "step": "1", "fst.cache_scales": "fnuz"}
    for number, metadata in enumerate([first, {"step": "2", "author": "b"}], 1):
        path = tmp_path / f"model/model-0000{number}-of-00002.safetensors"
        write_safetensors(path, {f"w{number}": ("U8", [1], b"x")}, metadata)
    fst.report(tmp_path / "model", "--save", tmp_path / "a")
    fst.report(tmp_path / "a", "--save", tmp_path / "b")
    kept = {"format": "pt", "licence": first["licence"], "step": "1", "author": "b"}
    for saved in (tmp_path / "a" / shard(0), tmp_path / "b" / shard(0)):
        assert own_metadata(saved) == kept
        assert saved.read_bytes().count(b'"fst.set"') == 1 and b"fnuz" not in saved.read_bytes()


def test_metadata_that_is_stale_or_too_large_is_left_out(fst, tmp_path):
    metadata = {"format": "mlx", "_quantization_metadata": "{}", "thumbnail": "\1" * 3_000_000, "title": "t"}
    weight = ("F8_E4M3", [1, 1], b"\x38")
    tensors = {"fc.weight": weight, "fc.weight_scale": ("F32", [], bytes(4))}
    source = write_safetensors(tmp_path / "in/model.safetensors", tensors, metadata)
    report = fst.report(source, "--dequantize", "--save", tmp_path / "out")
    left_out = [d["text"] for d in report["diagnostics"] if d["code"] == "metadata-left-out"]
    assert_mentions(" ".join(left_out), "_quantization_metadata", "thumbnail")
    assert own_metadata(tmp_path / "out" / shard(0)) == {"format": "mlx", "title": "t"}


def assert_ranks_do_not_mix(fst, one, other, out):
    fst.report(one, "--tp", 2, "--rank", 0, "--save", out)
    assert "--force" in fst.error(2, other, "--tp", 2, "--rank", 1, "--save", out)
    fst.report(other, "--tp", 2, "--rank", 1, "--save", out, "--force")
    for options in ([], ["--rank", 0], ["--rank", 1], ["--tp", 1]):
        assert "different saves" in fst.error(3, out, *options)
    fst.report(other, "--tp", 2, "--rank", 0, "--save", out, "--force")
    assert fst.tensors(out) == fst.tensors(other, "--tp", 2)


@pytest.mark.parametrize("saved_first", [[], ["--tp", 2]], ids=["original", "ranks"])
def test_ranks_of_fine_tunes_that_differ_in_one_value_do_not_mix(fst, tmp_path, saved_first):
    config, tensors = llama(64, 128, 4, 2)
    folders = [write(tmp_path / "base", config, tensors)]
    tensors[f"{Q}.weight"][13, 7] += 1
    folders.append(write(tmp_path / "tuned", config, tensors))
    if saved_first:
        for folder in folders:
            fst.report(folder, *saved_first, "--save", f"{folder}-ranks")
        folders = [f"{folder}-ranks" for folder in folders]
    assert_ranks_do_not_mix(fst, *folders, tmp_path / "out")


def test_every_tensor_of_a_large_checkpoint_is_sampled(fst, tmp_path):
    """The change is in the last row of the last tensor, and there is too much to read it all."""
    tensors = {f"model.layers.{n}.mlp.up_proj.weight": ("U8", [2, 50_000]) for n in range(3000)}
    paths = []
    for name in ("base", "tuned"):
        write_json(tmp_path / name / "config.json", {"model_type": "llama", "num_attention_heads": 2})
        paths.append(write_sparse(tmp_path / name / "model.safetensors", tensors))
    with paths[1].open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"x")
    options = ["--tp", 2, "--stream", "--write-manifest", tmp_path / "m.json"]
    fst.report(paths[0], *options, "--rank", 0)
    assert "still lacks rank 0" in " ".join(fst.report(paths[1], *options, "--rank", 1)["checks"])


def test_ranks_that_record_nothing_of_their_values_do_not_mix_when_saved_again(fst, tmp_path):
    for name in ("base", "tuned"):
        for rank in (0, 1):  # as vLLM saves them
            write_safetensors(tmp_path / name / shard(rank), {"w": ("U8", [2], f"{name[0]}{rank}".encode())})
    fst.report(tmp_path / "base", "--rank", 0, "--save", tmp_path / "out")
    fst.report(tmp_path / "tuned", "--rank", 1, "--save", tmp_path / "out", "--force")
    assert "different saves" in fst.error(3, tmp_path / "out")
    (tmp_path / "base" / shard(0)).unlink()  # a host that holds only its own rank
    fst.report(tmp_path / "base", "--rank", 1, "--save", tmp_path / "out", "--force")
    assert len(fst.tensors(tmp_path / "out")) == 2
