"""What a quantised save leaves alone or refuses. tests/engines tries such saves in the engines themselves."""

import json
import re

import pytest
import torch
from torch_oracle import llama, read_rank, write_tensors

LAYER = "model.layers.0."
EXPERTS = {
    f"{LAYER}mlp.experts.{e}.{p}_proj.weight": (64, 64) for e in (0, 1) for p in ("gate", "up", "down")
}


def model_with(folder, shapes, model_type="llama"):
    config, tensors = llama(64, 128, 4, 2)
    tensors |= {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    return write_tensors(folder / "in" / "model.safetensors", tensors, config | {"model_type": model_type})


def is_ignored(folder, module):
    ignore = json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]
    return any(re.match(entry[3:], module) if entry[:3] == "re:" else entry == module for entry in ignore)


@pytest.mark.parametrize(
    ("model_type", "shapes", "options"),
    [
        ("qwen3_moe", EXPERTS, "--scale tensor"),
        ("gpt_oss", {f"{LAYER}mlp.experts.down_proj": (2, 64, 64)}, ""),
        ("qwen3_5_moe", {f"{LAYER}mlp.experts.down_proj": (2, 64, 64)}, ""),
        ("llava", {"vision_tower.encoder.layers.0.self_attn.q_proj.weight": (8, 8)}, ""),
        ("qwen3_next", {"mtp.layers.0.mlp.up_proj.weight": (8, 8)}, ""),
        ("llama", {f"{LAYER}mlp.new_proj.weight": (8, 8)}, ""),
    ],
)
def test_what_an_engine_cannot_load_stays_unquantized(fst, tmp_path, model_type, shapes, options):
    folder, out = model_with(tmp_path, shapes, model_type), tmp_path / "out"
    report = fst.report(folder, "--quantize", "fp8", *options.split(), "--save", out)
    [warning] = [found for found in report["diagnostics"] if found["severity"] == "warning"]
    assert warning["code"] == "left-unquantized" and warning["tensor"] in shapes
    assert report["quantization"]["tensors"] == 7
    saved = read_rank(out)
    assert all(saved[name].dtype == torch.bfloat16 for name in shapes)
    for name, tensor in saved.items():
        if tensor.dtype != torch.float32 and tensor.dim() > 1:
            assert is_ignored(out, name.removesuffix(".weight")) == (tensor.dtype == torch.bfloat16), name


def test_layers_that_vllm_fuses_are_kept_together(fst, tmp_path):
    folder, out = model_with(tmp_path, EXPERTS, "qwen3_moe"), tmp_path / "out"
    keep = ["--keep-dtype", "*.k_proj.weight", "--keep-dtype", "*.experts.1.down_proj.*"]
    [warning] = fst.report(folder, "--quantize", "fp8", *keep, "--save", out)["warnings"]
    assert "7 weights" in warning and "fuses" in warning
    quantized = {name.removeprefix(LAYER) for name, t in read_rank(out).items() if t.dtype.itemsize == 1}
    assert quantized == {"self_attn.o_proj.weight", *(f"mlp.{p}_proj.weight" for p in ("gate", "up", "down"))}
    assert is_ignored(out, "layers.0.self_attn.q_proj")  # as AutoModel calls it


@pytest.mark.parametrize(
    ("model_type", "shapes", "target", "cause"),
    [
        ("gpt2", {}, "fp8", "'gpt2'"),
        ("llama4_text", {}, "fp8", "'llama4_text'"),
        ("invented_tomorrow", {}, "int8", "'invented_tomorrow'"),
        ("qwen3_moe", EXPERTS, "int8", "INT8"),
    ],
)
def test_a_model_that_the_engines_may_not_load_is_refused(fst, tmp_path, model_type, shapes, target, cause):
    options = model_with(tmp_path, shapes, model_type), "--quantize", target
    message = fst.error(2, *options, "--save", tmp_path / "out")
    assert cause in message and "--guess" in message and not (tmp_path / "out").exists()

    report = fst.report(*options, "--save", tmp_path / "out", "--guess")
    assert "quantization-unproven" in [found["code"] for found in report["diagnostics"]]
    assert fst.tensors(tmp_path / "out") == fst.tensors(*options)
    assert cause in fst.error(2, tmp_path / "out", "--save", tmp_path / "again")
    fst.report(tmp_path / "out", "--dequantize", "--save", tmp_path / "again")


def test_a_save_does_not_mix_two_quantizations(fst, tmp_path):
    config, tensors = llama(64, 128, 4, 2)
    name = f"{LAYER}mlp.down_proj.weight"
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(1, 1)}
    folder = write_tensors(tmp_path / "in" / "model.safetensors", tensors, config)
    options = folder, "--quantize", "fp8", "--keep-dtype", name
    assert fst.report(*options)["quantization"]["tensors"] == 6
    assert "quantised already" in fst.error(2, *options, "--save", tmp_path / "out")


def test_no_file_of_an_old_quantization_is_saved(fst, tmp_path):
    stale = [
        "hf_quant_config.json",
        "quantize_config.json",
        "Quant_Config.json",
        "recipe.yaml",
        "quant_log.csv",
    ]
    fst.report(model_with(tmp_path, {}), "--quantize", "fp8", "--save", tmp_path / "fp8")
    for name in [*stale, "generation_config.json"]:
        (tmp_path / "fp8" / name).write_text("{}")
    fst.report(tmp_path / "fp8", "--dequantize", "--save", tmp_path / "plain")
    fst.report(tmp_path / "fp8", "--save", tmp_path / "same")
    assert [name for name in stale if (tmp_path / "plain" / name).exists()] == []
    assert (tmp_path / "plain" / "generation_config.json").exists()
    assert all((tmp_path / "same" / name).exists() for name in stale)


def test_quantized_ranks_are_merged_by_the_same_rules(fst, tmp_path):
    folder = model_with(tmp_path, EXPERTS | {f"{LAYER}mlp.gate.weight": (2, 64)}, "qwen3_moe")
    for scale in "channel", "tensor":
        fst.report(folder, "--quantize", "fp8", "--scale", scale, "--tp", 2, "--save", tmp_path / scale)
    assert "--scale channel" in fst.error(2, tmp_path / "tensor", "--tp", 1, "--save", tmp_path / "merged")

    fst.report(tmp_path / "channel", "--tp", 1, "--save", tmp_path / "merged")
    fst.report(folder, "--quantize", "fp8", "--save", tmp_path / "whole")
    merged, whole = (
        json.loads((tmp_path / name / "config.json").read_text()) for name in ("merged", "whole")
    )
    assert merged == whole
