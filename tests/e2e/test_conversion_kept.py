"""What --dtype and --quantize leave alone: what the engines keep in F32, and what --keep-dtype names."""

import json

import pytest
import torch
from tiny_models import tiny_model
from torch_oracle import CASTS, assert_same, convert, llama, quantize, write_tensors

LAYER = "model.layers.0."
BIAS = torch.tensor([7.001, 7.004, 7.008, 7.012])  # BF16 rounds them all to 7


def diagnostics(report, code):
    return [found for found in report["diagnostics"] if found["code"] == code]


@pytest.mark.parametrize("target", ["bf16", "f16"])
@pytest.mark.parametrize("config", [None, "{ broken", '{"model_type": "new"}'])
def test_router_biases_and_rates_of_decay_stay_f32_in_any_model(fst, tmp_path, config, target):
    names = (
        "mlp.gate.e_score_correction_bias mlp.expert_bias moe.router_bias mixer.A_log mixer.D mixer.dt_bias"
    )
    kept = {LAYER + name: BIAS for name in names.split()}
    others = {LAYER + name: BIAS for name in ("mlp.up_proj.bias", "mlp.gate.weight", "norm.weight", "3D")}
    folder = write_tensors(tmp_path / "in" / "model.safetensors", kept | others)
    expected = kept | {name: t.to(CASTS[target]) for name, t in others.items()}
    if config:
        (folder / "config.json").write_text(config)
    report = fst.report(folder, "--dtype", target, "--verify", "full")
    plain = write_tensors(tmp_path / "right" / "model.safetensors", expected)
    assert fst.tensors(folder, "--dtype", target) == fst.tensors(plain)
    [note] = diagnostics(report, "kept-f32")
    assert note["severity"] == "note" and note["tensor"] in kept and "6 tensors" in note["text"]


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "deepseek_v3"},
        {"Model_Type": "DeepSeek_V3"},
        {"model_type": "new", "architectures": ["DeepseekV3ForCausalLM"]},
        {"model_type": "new", "thinker_config": {"text_config": {"model_type": "glm4v_moe_text"}}},
    ],
    ids=str,
)
def test_a_family_keeps_its_own_tensors(fst, tmp_path, config):
    tensors = {f"{LAYER}mlp.{name}.weight": torch.randn(4, 8) for name in ("gate", "gate_proj")}
    folder = write_tensors(tmp_path / "in" / "model.safetensors", tensors, config)
    cast = f"{LAYER}mlp.gate_proj.weight"
    assert_same(convert(fst, folder, "--dtype", "bf16")[1][0], tensors | {cast: tensors[cast].bfloat16()})


def test_a_kept_tensor_loses_no_digit_whatever_its_type(fst, tmp_path):
    tensors = {"a.A_log": BIAS.double(), "b.A_log": BIAS.half(), "c.A_log": BIAS.bfloat16()}
    folder = write_tensors(tmp_path / "in" / "model.safetensors", tensors)
    assert_same(
        convert(fst, folder, "--dtype", "bf16")[1][0],
        tensors | {"a.A_log": BIAS, "b.A_log": BIAS.half().float()},
    )
    assert not diagnostics(fst.report(folder, "--dtype", "f32"), "kept-f32")


def test_keep_dtype_spares_tensors_a_cast_and_quantising(fst, tmp_path):
    config, tensors = llama(64, 128, 4, 2)
    folder = write_tensors(tmp_path / "in" / "model.safetensors", tensors, config)
    keep = ["--keep-dtype", "*.o_proj.*", "--keep-dtype", "model.norm.weight", "--keep-dtype", "down_proj"]
    kept = {name: tensors[name] for name in (f"{LAYER}self_attn.o_proj.weight", "model.norm.weight")}
    expected = {name: t.float() for name, t in tensors.items()} | kept
    report, [cast] = convert(fst, folder, "--dtype", "f32", *keep)
    assert_same(cast, expected)
    [warning] = report["warnings"]
    assert "'down_proj' matches no tensor" in warning and "o_proj" not in warning

    for name in [name for name in tensors if "_proj" in name and name not in kept]:
        expected[name], expected[f"{name}_scale"] = quantize(tensors[name], "fp8", (1,))
    assert_same(convert(fst, folder, "--dtype", "f32", "--quantize", "fp8", *keep)[1][0], expected)
    saved = json.loads((tmp_path / "in-out" / "config.json").read_text())
    assert f"{LAYER}self_attn.o_proj" in saved["quantization_config"]["ignore"]


def test_the_config_names_no_type_that_every_tensor_was_spared(fst, tmp_path):
    config, tensors = llama(64, 128, 4, 2)
    folder = write_tensors(tmp_path / "in" / "model.safetensors", tensors, config | {"dtype": "bfloat16"})
    convert(fst, folder, "--dtype", "f16", "--keep-dtype", "*")
    assert json.loads((tmp_path / "in-out" / "config.json").read_text())["dtype"] == "bfloat16"


def test_keep_dtype_from_python(tmp_path):
    fstload = pytest.importorskip("fstload.torch", exc_type=ModuleNotFoundError)
    tensors = {name: BIAS for name in ("a", "b", "c", "gate.e_score_correction_bias")}
    folder = write_tensors(tmp_path / "model.safetensors", tensors)
    for keep, cast in (("a", "bc"), (["a", "[b]"], "c")):
        loaded = fstload.load(folder, device="cpu", dtype=torch.bfloat16, keep_dtype=keep)
        assert_same(loaded, tensors | {name: BIAS.bfloat16() for name in cast})


@pytest.mark.parametrize(
    ("model_type", "target"), [("deepseek_v3", "bf16"), ("deepseek_v4", "bf16"), ("gpt_oss", "f16")]
)
def test_transformers_gets_the_same_model_from_a_cast_save(fst, tmp_path, model_type, target):
    model = tiny_model(model_type)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_()
    model.save_pretrained(tmp_path / "in")
    fst.report(tmp_path / "in", "--dtype", target, "--save", tmp_path / "out")
    original, saved = (
        type(model).from_pretrained(tmp_path / name, dtype=CASTS[target]).state_dict()
        for name in ("in", "out")
    )
    assert_same(saved, original)
    assert {torch.float32, CASTS[target]} <= {tensor.dtype for tensor in original.values()}
