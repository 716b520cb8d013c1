"""Gives a tiny checkpoint the tensors and the config of a quantised one. The values are random bytes."""

import re

import torch
from architectures import rewrite, write_checkpoint

LINEAR = re.compile(r"(.*(_proj|_proj_with_mqa|\.w[123]))\.weight")
FP8 = torch.float8_e4m3fn
GROUP = 64


def noise(dtype, *shape):
    return torch.randint(0, 120, (*shape, dtype.itemsize), dtype=torch.uint8).view(dtype).reshape(shape)


def scales(dtype, *shape):
    return (torch.rand(shape) + 0.5).to(dtype)


def fp8(rows, columns):
    return dict(
        weight=noise(FP8, rows, columns),
        weight_scale=scales(torch.float32),
        input_scale=scales(torch.float32),
    )


def fp8_block(rows, columns):
    blocks = (-(-rows // 128), -(-columns // 128))
    return dict(weight=noise(FP8, rows, columns), weight_scale_inv=scales(torch.float32, *blocks))


def int8(rows, columns):
    return dict(weight=noise(torch.int8, rows, columns), weight_scale=scales(torch.bfloat16, rows, 1))


def int4_packed(rows, columns):
    return dict(
        weight_packed=noise(torch.int32, rows, columns // 8),
        weight_scale=scales(torch.bfloat16, rows, columns // GROUP),
        weight_shape=torch.tensor([rows, columns]),
    )


def gptq(rows, columns):
    return dict(
        qweight=noise(torch.int32, columns // 8, rows),
        qzeros=noise(torch.int32, columns // GROUP, rows // 8),
        scales=scales(torch.float16, columns // GROUP, rows),
        g_idx=torch.arange(columns, dtype=torch.int32) // GROUP,
    )


def awq(rows, columns):
    return dict(
        qweight=noise(torch.int32, columns, rows // 8),
        qzeros=noise(torch.int32, columns // GROUP, rows // 8),
        scales=scales(torch.float16, columns // GROUP, rows),
    )


def compressed(format, weights, activations=None):
    group = dict(targets=["Linear"], weights=weights, input_activations=activations)
    ignore = ["lm_head", "re:.*gate$"]
    return dict(quant_method="compressed-tensors", format=format, config_groups={"0": group}, ignore=ignore)


INT8 = dict(num_bits=8, type="int", symmetric=True)
INT4 = dict(num_bits=4, type="int", symmetric=True, strategy="group", group_size=GROUP)
SCHEMES = {
    "fp8": (fp8, dict(quant_method="fp8", activation_scheme="static")),
    "fp8-block": (
        fp8_block,
        dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128]),
    ),
    "int8": (
        int8,
        compressed(
            "int-quantized", INT8 | dict(strategy="channel"), INT8 | dict(strategy="token", dynamic=True)
        ),
    ),
    "int4-packed": (int4_packed, compressed("pack-quantized", INT4)),
    "gptq": (gptq, dict(quant_method="gptq", bits=4, group_size=GROUP, desc_act=False, sym=True)),
    "awq": (awq, dict(quant_method="awq", bits=4, group_size=GROUP, zero_point=True, version="gemm")),
}


def write_quantized(folder, model_type, scheme):
    torch.manual_seed(0)
    # Heads as wide as a block, so that two ranks can share them out.
    write_checkpoint(
        folder, model_type, **({"head_dim": 128} if model_type in ("llama", "qwen3_moe") else {})
    )
    if scheme == "mxfp4":
        unquantized = [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ]
        config = dict(quant_method="mxfp4", modules_to_not_convert=unquantized)
        return rewrite(folder, mxfp4_experts, quantization_config=config)
    tensors_of, config = SCHEMES[scheme]

    def edit(name, tensor):
        if not (match := LINEAR.fullmatch(name)):
            return {name: tensor}
        return {f"{match[1]}.{part}": value for part, value in tensors_of(*tensor.shape).items()}

    return rewrite(folder, edit, quantization_config=config)


def mxfp4_experts(name, tensor):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: tensor}
    experts, columns, rows = tensor.shape
    return {
        f"{name}_blocks": noise(torch.uint8, experts, rows, columns // 32, 16),
        f"{name}_scales": noise(torch.uint8, experts, rows, columns // 32),
    }
