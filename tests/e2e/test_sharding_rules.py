"""A user's own rules, and the requests that can't be met."""

import json
from pathlib import Path

import numpy as np
import sharding_oracle as oracle
from sharding_oracle import BF16, Model

BUILT_IN = Path(__file__).parents[2] / "lib" / "plan" / "rules"


def expected(model, tp):
    return {rank: oracle.checksums(oracle.rank_tensors(model, tp, rank)) for rank in range(tp)}


def novel_model():
    model = Model({"model_type": "novel", "num_attention_heads": 4})
    model.linear("blocks.0.mix_in", 48, 16, "column", "channel", True, ((4, None), (1, None), (1, None)))
    model.linear("blocks.0.mix_out", 16, 32, "row", "bf16", True)
    model.linear("blocks.0.up_proj", 32, 16, "whole", "bf16")
    model.linear("blocks.0.down_proj", 16, 32, "row", "bf16")
    model.add("blocks.0.remix_in.weight", BF16, (8, 10))
    return model


def test_a_users_rules_come_first_however_they_were_saved(fst, tmp_path):
    model = novel_model()
    folder = model.write(tmp_path / "model")
    rules = {
        "version": 1,
        "rules": [
            {"match": "blocks.*.mix_in", "split": "column", "segments": [4, 1, 1]},
            {"match": ["mix_out.weight"], "split": "row"},
            {"match": "up_proj", "split": "replicate"},
        ],
    }
    clean, typed = tmp_path / "clean.json", tmp_path / "typed.json"
    clean.write_text(json.dumps(rules))
    text = json.dumps(rules, indent=2).replace("split", "Split").replace("column", "COLUMN")
    typed.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n\r\n").encode())

    manifest = tmp_path / "manifest.json"
    report = fst.report(folder, "--tp", 2, "--rules", clean, "--write-manifest", manifest)
    assert report["unmatched_bytes"] == 8 * 10 * 2
    assert fst.tensors(folder, "--tp", 2, "--rules", typed, "--check", manifest) == expected(model, 2)


def test_a_packed_head_is_padded_in_tokens(fst, tmp_path):
    model = Model({"model_type": "llama"})
    model.linear("lm_head", 72, 16, "vocabulary", "awq")
    got = fst.tensors(model.write(tmp_path), "--tp", 4)
    for rank in range(4):
        slices = {}
        for name, tensor in model.tensors.items():
            padded = np.pad(tensor.data, ((0, 0), (0, tensor.data.shape[1] * (128 - 72) // 72)))
            slices[name] = oracle.Tensor(np.split(padded, 4, axis=1)[rank])
        assert got[rank] == oracle.checksums(slices)


def test_the_family_decides_the_axes_of_stacked_experts(fst, tmp_path):
    model = Model({"model_type": "llama4", "text_config": {"model_type": "llama4_text"}})
    model.add("0.experts.gate_up_proj", BF16, (3, 16, 16), "column", 2, 1, ((1, None),) * 2)
    model.add("0.experts.down_proj", BF16, (3, 8, 16), "row", 2, 1)
    assert fst.tensors(model.write(tmp_path), "--tp", 2) == expected(model, 2)
    model.config = {"model_type": "novel"}
    assert fst.report(model.write(tmp_path), "--tp", 2)["unmatched_bytes"] == 3 * 24 * 16 * 2


def test_a_built_in_file_is_a_valid_rules_file(fst, tmp_path):
    model = oracle.make_model("gpt2")
    model.config["model_type"] = "renamed"
    folder = model.write(tmp_path)
    assert "'renamed' is not built in" in json.dumps(fst.report(folder, "--tp", 2, "--dry-run"))
    assert fst.tensors(folder, "--tp", 2, "--rules", BUILT_IN / "gpt2.json") == expected(model, 2)


def test_an_impossible_split_lists_the_sizes_that_work(fst, tmp_path):
    folder = oracle.make_model("llama", ("block",)).write(tmp_path)
    message = fst.error(2, folder, "--tp", 16)
    assert "model.layers.0." in message
    assert message.endswith("TP sizes that work: 1, 2, 4, 8.")


def test_dequantising_lifts_the_need_for_whole_blocks(fst, tmp_path):
    model = Model({"model_type": "llama", "quantization_config": {"weight_block_size": [16, 16]}})
    model.linear("up_proj", 24, 40, "column", "block")
    model.linear("down_proj", 40, 24, "row", "block")
    folder = model.write(tmp_path)
    assert "inside a quantisation block of 16" in fst.error(2, folder, "--tp", 2)
    got = fst.tensors(folder, "--tp", 2, "--dequantize", "--include", "*.weight")
    assert got == expected(oracle.converted(model, oracle.dequantize), 2)


def test_a_scale_is_doubled_even_without_its_weight(fst, tmp_path):
    model = Model({})
    model.linear("a", 4, 4, "whole", "channel")
    model.linear("b", 4, 8, "whole", "int8_group")
    got = fst.tensors(model.write(tmp_path), "--fp8", "fnuz", "--include", "*scale")[0]
    model.tensors["a.weight_scale"].data *= np.float32(2)
    assert got == oracle.checksums({name: t for name, t in model.tensors.items() if name.endswith("scale")})
