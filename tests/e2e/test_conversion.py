"""Casts, FP8 for MI300 and dequantisation, bit for bit against PyTorch."""

import pytest
import torch
from harness import needs_simulation, simulated
from torch_oracle import CASTS, DTYPES, assert_same, bits, convert, every_code, llama, write_tensors

E4M3, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
BLOCK_CONFIG = {
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
}


def around_ties(dtype):
    """Each value of a 16-bit type, each midpoint between two, and the F32 values next to those."""
    values = every_code(dtype).double()
    values = values[values.isfinite()].unique()
    past_largest = (values[-1:] - values[-2:-1]) / 2 + values[-1:]
    centres = bits(torch.cat([values, (values[1:] + values[:-1]) / 2, past_largest, -past_largest]).float())
    return torch.cat([centres - 1, centres, centres + 1]).view(torch.float32)


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    torch.manual_seed(1)
    ties = torch.cat([around_ties(torch.float16), around_ties(torch.bfloat16)])
    special = [
        0.0,
        -0.0,
        torch.inf,
        -torch.inf,
        torch.nan,
        5e-324,
        1e-46,
        1e-45,
        3.4028235e38,
        3.5e38,
        -1e308,
    ]
    tensors = {
        "every_f16": every_code(torch.float16).reshape(256, 256),
        "every_bf16": every_code(torch.bfloat16),
        "odd": torch.arange(-3, 4, dtype=torch.int8),
        "f32_ties": ties,
        "f32_bits": torch.randint(-(2**31), 2**31, (1001, 1003)).int().view(torch.float32),
        "f32_normal": torch.randn(1_000_003),
        "f64_special": torch.tensor(special, dtype=torch.float64),
        # Rounding through F32 lands these on a tie.
        "f64_ties": torch.cat([ties[::7].double() * (1 + 2.0**-40), ties[::7].double() * (1 - 2.0**-40)]),
        "f64_wide": torch.randn(1_000_001, dtype=torch.float64)
        * 2.0 ** torch.randint(-160, 127, (1_000_001,)),
        "scalar": torch.tensor(1 / 3),
        "integers": torch.arange(5, dtype=torch.int32),
    }
    return write_tensors(tmp_path_factory.mktemp("casts") / "in" / "model.safetensors", tensors), tensors


@pytest.mark.parametrize("target", CASTS)
def test_casts_give_pytorchs_bits(fst, floats, target):
    folder, tensors = floats
    _, [cast] = convert(fst, folder, "--dtype", target)
    # PyTorch 2.13 rounds F64 through F32 by itself, and 2.16 doesn't.
    assert_same(
        cast,
        {name: t.float().to(CASTS[target]) if t.is_floating_point() else t for name, t in tensors.items()},
    )


def test_a_cast_leaves_fp8_weights_and_their_scales_alone(fst, tmp_path):
    kept = {
        "a.weight": every_code(E4M3).reshape(2, 128),
        "a.weight_scale": torch.rand(2, 1),
        "a.input_scale": torch.tensor(0.1),
        "b.weight": every_code(E4M3).reshape(2, 128),
        "b.weight_scale_inv": torch.rand(1, 1),
    }
    bias = torch.rand(2)
    folder = write_tensors(tmp_path / "in" / "model.safetensors", {**kept, "a.bias": bias}, BLOCK_CONFIG)
    assert_same(convert(fst, folder, "--dtype", "f16")[1][0], {**kept, "a.bias": bias.half()})


def test_overflows_are_counted_and_their_tensors_named(fst, tmp_path):
    tensors = {
        "loud": torch.tensor([65520.0, -1e9, torch.inf, torch.nan, 1.0] * 3001),
        "quiet": torch.tensor([65519.0, torch.inf, -torch.inf, torch.nan]),
    }
    folder = write_tensors(tmp_path / "in" / "model.safetensors", tensors)
    [warning] = convert(fst, folder, "--dtype", "f16")[0]["warnings"]
    assert "loud" in warning and "quiet" not in warning and "6002" in warning.replace(",", "")
    assert not convert(fst, folder, "--dtype", "bf16")[0]["warnings"]


def test_fnuz_keeps_every_value_and_doubles_scales_in_any_file(fst, tmp_path):
    torch.manual_seed(2)
    codes = bits(every_code(E4M3)).repeat(130).view(E4M3).reshape(130, 256)
    weights = {f"{layer}.weight": codes for layer in "abcde"}
    scales = {
        "a.weight_scale": torch.tensor(0.3),
        "a.input_scale": torch.tensor([0.7]),
        "b.weight_scale": torch.rand(130, 1).bfloat16(),
        "c.weight_scale": (torch.rand(130, 1) * 1e-4).half(),
        "d.weight_scale_inv": torch.rand(2, 2),
        "e.weight_scale_inv": torch.tensor([[0, 1], [127, 253]], dtype=torch.uint8).view(DTYPES["F8_E8M0"]),
    }
    others = {"f.weight": torch.ones(2, 2, dtype=torch.int8), "f.weight_scale": torch.rand(2, 1)}
    write_tensors(tmp_path / "in" / "model-00001-of-00002.safetensors", scales)
    folder = write_tensors(
        tmp_path / "in" / "model-00002-of-00002.safetensors", weights | others, BLOCK_CONFIG
    )

    halved = {name: (t.float() / 2).to(FNUZ) for name, t in weights.items()}
    doubled = {name: (t.float() * 2).to(t.dtype) for name, t in scales.items()}
    assert torch.equal(halved["a.weight"].float().nan_to_num(7) * 2, codes.float().nan_to_num(14))
    assert_same(convert(fst, folder, "--fp8", "fnuz")[1][0], halved | doubled | others)
    assert_same(convert(fst, folder)[1][0], weights | scales | others)


@pytest.mark.parametrize("option", [("--fp8", "fnuz"), ("--dequantize",)], ids=str)
def test_an_fp8_weight_without_a_scale_is_refused(fst, tmp_path, option):
    write_tensors(tmp_path / "model.safetensors", {"lone.weight": every_code(E4M3).reshape(16, 16)})
    message = fst.error(2, tmp_path, *option)
    assert "lone.weight" in message and "scale" in message


def random_codes(dtype, *shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8).view(dtype)


def dequantized(weight, scale, dtype, block=None):
    scale = scale.float()
    if block:
        scale = scale.repeat_interleave(block, -2).repeat_interleave(block, -1)
        scale = scale[..., : weight.shape[-2], : weight.shape[-1]]
    return (weight.float() * scale).to(dtype)


@pytest.mark.parametrize("target", [None, "f16", "f32"])
def test_dequantize_gives_pytorchs_bits(fst, tmp_path, target):
    torch.manual_seed(3)
    dtype = CASTS[target or "bf16"]
    weights, scales, expected = {}, {}, {}
    for code_type in ["F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ", "I8"]:
        codes = bits(every_code(DTYPES[code_type])).repeat(301, 1).view(DTYPES[code_type])
        ragged = random_codes(DTYPES[code_type], 301, 333)
        exponents = torch.randint(100, 140, (3, 3), dtype=torch.uint8).view(DTYPES["F8_E8M0"])
        for kind, (weight, scale, block) in {
            "scalar": (codes, torch.tensor(0.0123), None),
            "tensor": (ragged, torch.tensor([3.7]).half(), None),
            "channel": (codes, torch.rand(301, 1) * 2.0 ** torch.arange(-173, 128)[:, None], None),
            "channel_bf16": (ragged, torch.rand(301, 1).bfloat16(), None),
            "long_rows": (random_codes(DTYPES[code_type], 3, 30_001), torch.rand(3, 1), None),
            "block": (random_codes(DTYPES[code_type], 256, 384), torch.rand(2, 3), 128),
            "partial_block": (ragged, torch.rand(3, 3), 128),
            "e8m0_block": (ragged, exponents, 128),
            "stack": (random_codes(DTYPES[code_type], 3, 130, 140), torch.rand(3, 2, 2), 128),
        }.items():
            name = f"{code_type}.{kind}.weight"
            weights[name] = weight
            scales[f"{name}_scale_inv" if block else f"{name}_scale"] = scale
            expected[name] = dequantized(weight, scale, dtype, block)
    write_tensors(tmp_path / "in" / "model-00001-of-00002.safetensors", weights)
    folder = write_tensors(tmp_path / "in" / "model-00002-of-00002.safetensors", scales, BLOCK_CONFIG)
    _, [plain] = convert(fst, folder, "--dequantize", *(["--dtype", target] if target else []))
    assert_same(plain, expected)


@pytest.mark.parametrize("options", [("--tp", 4), ("--tp", 2, "--layout", "vllm", "--stream")], ids=str)
def test_dequantizing_while_sharding_equals_sharding_the_dequantized(fst, tmp_path, options):
    """The cuts fall inside blocks, which only matters while there are blocks."""
    config, plain = llama(192, 320, 4, 2)
    quantized = dict(plain)
    for name in [name for name in plain if "_proj" in name]:
        quantized[name] = (plain[name].float() * 50).to(E4M3)
        quantized[f"{name}_scale_inv"] = scale = torch.rand([-(-n // 128) for n in plain[name].shape])
        plain[name] = dequantized(quantized[name], scale, torch.bfloat16, 128)
    write_tensors(tmp_path / "plain" / "model.safetensors", plain, config)
    write_tensors(tmp_path / "fp8" / "model.safetensors", quantized, config | BLOCK_CONFIG)
    converted = fst.tensors(
        tmp_path / "fp8", *options, "--dequantize", "--chunk-size", "4K", "--verify", "full"
    )
    assert converted == fst.tensors(tmp_path / "plain", *options)


DOWN = "model.layers.0.mlp.down_proj."
INT8_LAYER = {f"{DOWN}weight": torch.full((8, 64), 2).char(), f"{DOWN}weight_scale": torch.full((8,), 0.25)}


@pytest.mark.parametrize(
    "name",
    [
        f"{DOWN}pre_quant_scale",
        f"{DOWN}input_quantizer._pre_quant_scale",
        f"{DOWN}smooth_scale",
        f"{DOWN}input_scale",
        f"{DOWN}rotation_input.weight",
        f"{DOWN}weight_offset",
        "model.layers.0.mlp.down_proj_smooth_scale",
    ],
)
def test_a_weight_that_needs_more_than_its_scale_is_not_dequantized(fst, tmp_path, name):
    folder = write_tensors(tmp_path / "model.safetensors", INT8_LAYER | {name: torch.full((64,), 4.0)})
    for choice in (), ("--exclude", name):
        message = fst.error(2, folder, "--dequantize", *choice)
        assert name in message and f"{DOWN}weight" in message and "smoothing" in message


def test_rotations_that_only_the_config_tells_of_are_refused(fst, tmp_path):
    def config(location):
        transforms = {"config_groups": {"r": {"type": "hadamard", "apply": [{"location": location}]}}}
        return {"quantization_config": {"quant_method": "compressed-tensors", "transform_config": transforms}}

    path = tmp_path / "model.safetensors"
    assert "rotate" in fst.error(2, write_tensors(path, INT8_LAYER, config("input")), "--dequantize")
    fst.report(write_tensors(path, INT8_LAYER, config("weight_input")), "--dequantize")


def test_what_only_describes_a_layer_does_not_stop_dequantizing(fst, tmp_path):
    others = {
        f"{DOWN}{leaf}": torch.ones(1)
        for leaf in ("bias", "input_scale_ub", "weight_quantizer._amax", "k_scale")
    }
    tensors = INT8_LAYER | others | {f"{DOWN}input_scale": torch.tensor(0.5)}
    folder = write_tensors(tmp_path / "in" / "model.safetensors", tensors)
    _, [plain] = convert(fst, folder, "--dequantize", "--dtype", "f32")
    assert_same(plain, others | {f"{DOWN}weight": torch.full((8, 64), 0.5)})


@pytest.mark.parametrize("length", [0, 2])
def test_comfyuis_markers_go_with_the_scales(fst, tmp_path, length):
    weight = torch.ones(4, 8).to(E4M3)
    tensors = {
        "q.weight": weight,
        "q.scale_weight": torch.tensor(0.25),
        "q.comfy_quant": torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8),
        "model.scaled_fp8": torch.zeros(length).to(E4M3),
        "empty": torch.zeros(0, 4).to(E4M3),
    }
    folder = write_tensors(tmp_path / "in" / "model.safetensors", tensors)
    _, [plain] = convert(fst, folder, "--dequantize", "--dtype", "f32")
    assert_same(plain, {"q.weight": torch.full((4, 8), 0.25), "empty": tensors["empty"]})
    assert fst.tensors(folder, "--fp8", "fnuz")[0]["model.scaled_fp8"][0] == "F8_E4M3FNUZ"


@pytest.mark.parametrize(
    ("scheme", "leaf", "block"),
    [
        ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, "weight_scale_inv", (1, 32)),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, "weight_scale", (1, 32)),
        ({"quant_method": "compressed-tensors", "format": "mxfp8-quantized"}, "weight_scale", (1, 32)),
        ({"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}, "scale", (128, 128)),
    ],
    ids=str,
)
def test_u8_scales_are_exponents_if_the_config_says_so(fst, tmp_path, scheme, leaf, block):
    torch.manual_seed(5)
    weight = random_codes(E4M3, 256, 384)
    exponents = torch.randint(0, 256, (256 // block[0], 384 // block[1]), dtype=torch.uint8)
    tensors = {f"{DOWN}weight": weight, DOWN + leaf: exponents}
    folder = write_tensors(tmp_path / "in" / "model.safetensors", tensors)
    assert "U8" in fst.error(2, folder, "--dequantize")

    write_tensors(folder / "model.safetensors", tensors, {"quantization_config": scheme})
    scale = (
        exponents.view(DTYPES["F8_E8M0"])
        .float()
        .repeat_interleave(block[0], 0)
        .repeat_interleave(block[1], 1)
    )
    _, [plain] = convert(fst, folder, "--dequantize", "--dtype", "f32")
    assert_same(plain, {f"{DOWN}weight": weight.float() * scale})


@needs_simulation
def test_only_a_second_reading_verifies_a_conversion(fst, tmp_path):
    config, tensors = llama(64, 128, 4, 2)
    options = write_tensors(tmp_path / "model.safetensors", tensors, config), "--device", "cuda:0"
    fst.env = simulated()
    assert fst.report(*options, "--dtype", "bf16")["proof"] == "verified"  # which changes nothing
    for conversion in ("--dtype", "f32"), ("--quantize", "fp8"), ("--dtype", "f16", "--stream"):
        assert fst.report(*options, *conversion)["proof"] == "checksummed"
        text = fst.run(*options, *conversion).stdout
        assert "checksummed" in text and "verified" not in text
        assert fst.report(*options, *conversion, "--verify", "full")["proof"] == "recomputed"
