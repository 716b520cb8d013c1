"""--quantize, bit for bit against PyTorch, and its output in a real FP8 matrix product."""

import pytest
import torch
from torch_oracle import QUANTIZED, assert_same, bits, convert, every_code, llama, quantize, write_tensors

LAYER = "model.layers.0."
each_target = pytest.mark.parametrize("target", QUANTIZED)
each_scale = pytest.mark.parametrize("scale", ["channel", "tensor"])


def quantized_model(tensors, target, scale):
    """Quantises the projections of [out, in] weights."""
    result = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        result[name], scales = quantize(tensors[name], target, (1,) if scale == "channel" else (0, 1))
        result[f"{name}_scale"] = scales if scale == "channel" else scales.reshape(1)
    return result


def hard_weights(target):
    dtype, limit = QUANTIZED[target]
    levels = every_code(dtype).float().nan_to_num(0).clamp(-limit, limit).unique()
    centres = bits(torch.cat([levels, (levels[1:] + levels[:-1]) / 2]))
    ties = (
        torch.cat([centres - 1, centres, centres + 1]).view(torch.float32).nan_to_num(0).clamp(-limit, limit)
    )
    rows = torch.randn(9, 77)
    rows[0], rows[1], rows[2], rows[3] = 0, -0.0, torch.nan, torch.inf
    rows[4, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    rows[5] *= 1e-42
    rows[6] *= 1e-37
    rows[7, 0] = torch.finfo(torch.float32).max
    weights = [
        rows,
        torch.zeros(3, 5),
        torch.full((2, 3), 1e-44),
        # With the limit as its peak, a row's scale is 1 and its ties are exact.
        ties[None],
        ties * torch.rand(50, 1),
        every_code(torch.float16).reshape(256, 256),
        every_code(torch.float16).reshape(256, 256).T,
        every_code(torch.bfloat16).reshape(64, 1024),
        torch.randn(1001, 1003) * 2.0 ** torch.randint(-12, 2, (1001, 1003)),
        torch.randn(3, 50_001),
        torch.randn(5001, 1).half(),
        torch.randn(33, 35, dtype=torch.float64),
    ]
    return {f"model.layers.{i}.mlp.up_proj.weight": weight for i, weight in enumerate(weights)}


@each_target
@each_scale
def test_quantize_gives_pytorchs_bits(fst, tmp_path, target, scale):
    config, _ = llama(64, 64, 2, 2)
    tensors = hard_weights(target)
    folder = write_tensors(tmp_path / "in" / "model.safetensors", tensors, config | {"num_hidden_layers": 12})
    _, [quantized] = convert(fst, folder, "--quantize", target, "--scale", scale)
    assert_same(quantized, quantized_model(tensors, target, scale))


def test_only_linear_weights_are_quantized_and_the_report_measures_them(fst, tmp_path):
    config, tensors = llama(96, 160, 4, 2)
    tensors[f"{LAYER}mlp.gate.weight"] = torch.randn(8, 96).bfloat16()
    tensors[f"{LAYER}self_attn.q_proj.bias"] = torch.randn(96).bfloat16()
    tensors[f"{LAYER}mlp.up_proj.weight"][:, 0] *= 30
    folder = write_tensors(tmp_path / "in" / "model.safetensors", tensors, config)
    report, [quantized] = convert(fst, folder, "--quantize", "int8")
    expected = quantized_model(tensors, "int8", "channel")
    assert_same(quantized, expected)

    errors = {
        name: float((expected[name] * expected[f"{name}_scale"] - t.double()).norm() / t.double().norm())
        for name, t in tensors.items()
        if f"{name}_scale" in expected
    }
    assert report["quantization"] == {
        "tensors": 7,
        "bytes_saved": sum(t.nbytes for t in tensors.values()) - sum(t.nbytes for t in expected.values()),
        "worst_tensor": max(errors, key=errors.get),
        "worst_relative_error": pytest.approx(max(errors.values()), rel=1e-3),
    }


def rank_of(model, rank, tp, kv_heads):
    """A rank's slices of a Llama. Scales follow their weight's rows, and are otherwise whole."""
    result = {}
    for name, t in model.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            result[name] = t.chunk(tp, 1)[rank]
        elif t.dim() == 1 or "o_proj" in name or "down_proj" in name:
            result[name] = t
        else:
            pieces = min(tp, kv_heads) if "k_proj" in name or "v_proj" in name else tp
            result[name] = t.chunk(pieces)[rank * pieces // tp]
    return result


def fused(model):
    result = dict(model)
    for whole, pieces in {
        "self_attn.qkv": ["self_attn.q", "self_attn.k", "self_attn.v"],
        "mlp.gate_up": ["mlp.gate", "mlp.up"],
    }.items():
        for kind in "weight", "weight_scale":
            parts = [result.pop(f"{LAYER}{piece}_proj.{kind}") for piece in pieces]
            result[f"{LAYER}{whole}_proj.{kind}"] = torch.cat([bits(t) for t in parts]).view(parts[0].dtype)
    return result


@each_scale
@pytest.mark.parametrize(
    ("target", "tp", "options"),
    [
        ("int8", 4, ()),
        ("fp8", 4, ("--stream",)),
        ("fp8", 2, ("--pad-rows",)),
        ("fp8-fnuz", 2, ("--layout", "vllm", "--pad-rows")),
        ("fp8-fnuz", 4, ("--layout", "vllm", "--pad-rows", "--stream")),
        ("int8", 4, ("--rank", 3)),
    ],
    ids=str,
)
def test_scales_are_taken_before_the_cut(fst, tmp_path, scale, target, tp, options):
    config, tensors = llama(512, 1024, 8, 2)
    folder = write_tensors(tmp_path / "in" / "model.safetensors", tensors, config)
    report, ranks = convert(fst, folder, "--quantize", target, "--scale", scale, "--tp", tp, *options)
    whole = quantized_model(tensors, target, scale)
    assert len(ranks) == (1 if "--rank" in options else tp)
    for entry, got in zip(report["ranks"], ranks, strict=True):
        expected = rank_of(whole, entry["rank"], tp, kv_heads=2)
        assert_same(got, fused(expected) if "vllm" in options else expected)


@pytest.mark.parametrize(("target", "tp"), [("fp8", 1), ("int8", 2)])
def test_gpt2s_output_channels_are_columns(fst, tmp_path, target, tp):
    torch.manual_seed(4)
    config = {"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 1, "vocab_size": 128}
    shapes = {
        "attn.c_attn": (64, 192),
        "attn.c_proj": (64, 64),
        "mlp.c_fc": (64, 256),
        "mlp.c_proj": (256, 64),
    }
    tensors = {f"h.0.{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    folder = write_tensors(tmp_path / "in" / "model.safetensors", tensors, config)

    def cut(name, t, rank):
        if "c_proj" in name:
            return t.chunk(tp)[rank] if len(t) > 1 else t
        segments = bits(t).chunk(3 if "c_attn" in name else 1, 1)
        return torch.cat([segment.chunk(tp, 1)[rank] for segment in segments], 1).view(t.dtype)

    for layout in "hf", "vllm":
        _, ranks = convert(fst, folder, "--quantize", target, "--tp", tp, "--layout", layout, "--guess")
        for rank, got in enumerate(ranks):
            expected = {}
            for name, weight in tensors.items():
                for key, t in zip((name, f"{name}_scale"), quantize(weight, target, (0,)), strict=True):
                    expected[key] = cut(name, t, rank).T if layout == "vllm" else cut(name, t, rank)
            assert_same({name.removeprefix("transformer."): t for name, t in got.items()}, expected)


@pytest.mark.skipif(
    not (torch.version.cuda and torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)),
    reason="needs PyTorch with a CUDA GPU that computes in FP8",
)
@each_scale
def test_scaled_mm_on_saved_weights_matches_the_bf16_product(fst, tmp_path, scale):
    config, tensors = llama(1024, 2816, 8, 2)
    folder = write_tensors(tmp_path / "in" / "model.safetensors", tensors, config)
    _, [saved] = convert(fst, folder, "--quantize", "fp8", "--scale", scale, chunk_size="1M")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight, weight_scale = saved[name].cuda(), saved[f"{name}_scale"].cuda()
        x = torch.randn(64, weight.shape[1]).bfloat16()
        codes, x_scale = (t.cuda() for t in quantize(x, "fp8", (1,) if scale == "channel" else (0, 1)))
        # It takes a row-major and a column-major matrix, with [M, 1] and [1, N] scales or two single ones.
        scales = (
            (x_scale, weight_scale.reshape(1, -1))
            if scale == "channel"
            else (x_scale.reshape(()), weight_scale.reshape(()))
        )
        product = torch._scaled_mm(codes, weight.T, *scales, out_dtype=torch.bfloat16).float()
        exact = (x.cuda() @ tensors[name].cuda().T).float()
        error = float((product - exact).norm() / exact.norm())
        print(f"{name}, a scale a {scale}: relative error {error:.4f}")
        # Three bits of mantissa give each operand an error of about 2.7%, and their product about 3.8%.
        assert error < 0.05
