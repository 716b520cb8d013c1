"""Conversions of checkpoints that other programs have quantised in ways of their own."""

import pytest
from checkpoints import assert_mentions, write_json
from harness import read_safetensors, write_safetensors
from saving import CONFIG, remarks, shard

UP, DOWN = (f"model.layers.0.mlp.{name}_proj." for name in ("up", "down"))
PLAIN = {DOWN + "weight": ("BF16", [8, 8], b"\x80\x3f" * 64)}
FP8 = {DOWN + "weight": ("F8_E4M3", [8, 8], bytes(64)), DOWN + "weight_scale": ("F32", [1], bytes(4))}


def write(folder, tensors, **quantization):
    write_safetensors(folder / "in" / "model.safetensors", tensors)
    write_json(folder / "in" / "config.json", CONFIG | {"quantization_config": quantization})
    return folder / "in"


def test_codes_in_a_tensor_of_floats_are_not_converted(fst, tmp_path, out):
    codes = {
        UP + "weight": ("BF16", [64, 1], bytes(range(128))),
        UP + "weight.absmax": ("F32", [4], bytes(16)),
    }
    model = write(tmp_path, codes | PLAIN, quant_method="bitsandbytes")
    fst.report(model, "--dtype", "f16", "--save", out)
    assert read_safetensors(out / shard(0)) == codes | {DOWN + "weight": ("F16", [8, 8], b"\x00\x3c" * 64)}
    for options in ["--dequantize"], ["--quantize", "fp8"]:
        assert UP + "weight" in fst.error(2, model, *options)


@pytest.mark.parametrize(("leaf", "dtype"), [("weight", "I8"), ("weight._data", "I8"), ("W_q", "U8")])
def test_codes_never_outlive_the_config_that_explains_them(fst, tmp_path, out, leaf, dtype):
    codes = {UP + leaf: (dtype, [8, 8], bytes(64))}
    model = write(tmp_path, codes | FP8, quant_method="fp8")
    assert UP + leaf in remarks(fst.report(model, "--dequantize"))["scale-missing"]
    assert UP + leaf in fst.error(2, model, "--dequantize", "--save", out)
    model = write(tmp_path, codes | PLAIN, quant_method="compressed-tensors")
    assert UP + leaf in fst.error(2, model, "--quantize", "fp8", "--save", out)


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "bitnet", "quantization_mode": "online"},
        {"quant_method": "compressed-tensors", "transform_config": {"apply": [{"location": "input"}]}},
    ],
    ids=["bitnet", "rotation"],
)
def test_a_config_that_acts_on_float_weights_is_not_replaced(fst, tmp_path, out, quantization):
    options = ("--quantize", "fp8", "--save", out)
    assert_mentions(fst.error(2, write(tmp_path, PLAIN, **quantization), *options), "quantization_config")
    fst.report(write(tmp_path, PLAIN, quant_method="fp8"), *options)  # left over from dequantising
