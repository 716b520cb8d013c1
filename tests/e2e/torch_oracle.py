"""PyTorch's side of the conversion tests: checkpoints as tensors, and what each conversion should give."""

import json

import torch
from harness import read_safetensors, write_safetensors

torch.set_num_threads(1)  # its threads spin while they wait, which is slow on a busy machine

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
CASTS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
QUANTIZED = {
    "fp8": (torch.float8_e4m3fn, 448),
    "fp8-fnuz": (torch.float8_e4m3fnuz, 240),
    "int8": (torch.int8, 127),
}
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor):
    return tensor.contiguous().view(INTEGERS[tensor.element_size()])


def every_code(dtype):
    return torch.arange(256**dtype.itemsize).to(INTEGERS[dtype.itemsize]).view(dtype)


def write_tensors(path, tensors, config=None):
    """Starts the data at an odd offset, so that elements straddle chunks."""
    raw = {name: (NAMES[t.dtype], t.shape, bits(t).numpy().tobytes()) for name, t in tensors.items()}
    write_safetensors(path, raw, data_start=3)
    if config:
        (path.parent / "config.json").write_text(json.dumps(config))
    return path.parent


def read_rank(folder, rank=0):
    tensors = read_safetensors(*folder.glob(f"model-rank-{rank}-part-*.safetensors"))
    return {
        name: torch.frombuffer(bytearray(data), dtype=DTYPES[dtype]).reshape(shape)
        if data
        else torch.empty(shape, dtype=DTYPES[dtype])
        for name, (dtype, shape, data) in tensors.items()
    }


def convert(fst, source, *options, chunk_size="12K"):
    """The report and each rank's tensors, from a load in small chunks that --verify full agrees with."""
    out = source.with_name(f"{source.name}-out")
    report = fst.report(
        source, *options, "--chunk-size", chunk_size, "--verify", "full", "--save", out, "--force"
    )
    return report, [read_rank(out, rank["rank"]) for rank in report["ranks"]]


def assert_same(actual, expected):
    """Two {name: tensor} have the same bits, except that any NaN stands for any other."""
    assert sorted(actual) == sorted(expected)
    for name, wanted in expected.items():
        got = actual[name]
        assert (name, got.dtype, got.shape) == (name, wanted.dtype, wanted.shape)
        wrong = bits(got) != bits(wanted)
        got, wanted = (bits(t)[wrong].view(t.dtype).double() for t in (got, wanted))
        real = ~(got.isnan() & wanted.isnan())
        assert not real.any(), f"{name}: {real.sum()} differ, {got[real][:4]} instead of {wanted[real][:4]}"


def quantize(weight, target, dims):
    """The codes, and a scale for each slice along `dims`."""
    dtype, limit = QUANTIZED[target]
    values = weight.float()
    peak = values.nan_to_num(0, 0, 0).abs().amax(dims, keepdim=True)
    scale = (peak / torch.full_like(peak, limit)).clamp(min=torch.finfo(torch.float32).tiny)
    scale[peak == 0] = 1
    # Clamped before the cast, where PyTorch's versions disagree about overflow.
    ratio = (values / scale.expand_as(values).contiguous()).clamp(-limit, limit)
    return (ratio.nan_to_num(0).round() if dtype == torch.int8 else ratio).to(dtype), scale


def llama(hidden, intermediate, heads, kv_heads):
    """The config and BF16 tensors of a one-layer model, whose rows differ in magnitude."""
    config = {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": 1,
        "vocab_size": 128,
    }
    kv = hidden // heads * kv_heads
    shapes = {
        "model.embed_tokens": (128, hidden),
        "model.layers.0.self_attn.q_proj": (hidden, hidden),
        "model.layers.0.self_attn.k_proj": (kv, hidden),
        "model.layers.0.self_attn.v_proj": (kv, hidden),
        "model.layers.0.self_attn.o_proj": (hidden, hidden),
        "model.layers.0.mlp.gate_proj": (intermediate, hidden),
        "model.layers.0.mlp.up_proj": (intermediate, hidden),
        "model.layers.0.mlp.down_proj": (hidden, intermediate),
        "lm_head": (128, hidden),
    }
    torch.manual_seed(0)
    tensors = {
        f"{name}.weight": torch.randn(shape) * torch.rand(shape[0], 1) for name, shape in shapes.items()
    }
    tensors["model.norm.weight"] = torch.randn(hidden)
    return config, {name: tensor.bfloat16() for name, tensor in tensors.items()}
