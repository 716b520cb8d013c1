"""What `--quantize --save` writes gives the original's logits in transformers, and its weights in vLLM.

With FST_TEST_ALL_TYPES=1, every model type that docs/conversion.md lists is tried in every format.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from architectures import TOWER, TOWER_PREFIX, rewrite
from harness import ALONE, TP2, load
from tiny_models import tiny_model

ROOT = Path(__file__).parents[3]
FST_LOAD = Path(os.environ.get("FST_BIN", ROOT / "build" / "bin")) / "fst-load"

# A whole block, and parts of the layers that vLLM fuses.
KEPT = "*.1.* *.k_proj.* *.w1.* *.in_proj_z.* *.q_a_proj.* *.mlp.up_proj.* *shared_expert*.gate_proj.*"
FORMATS = {
    "fp8": ["fp8"],
    "fp8-tensor": ["fp8", "--scale=tensor"],
    "fp8-kept": ["fp8", *(f"--keep-dtype={pattern}" for pattern in KEPT.split())],
    "fp8-one-block": ["fp8", "--keep-dtype=*.[023].*"],
    "fp8-fnuz": ["fp8-fnuz"],
    "int8": ["int8"],
    "int8-tensor": ["int8", "--scale=tensor"],
}
CASES = {
    "llama": ["fp8", "fp8-fnuz", "int8", "int8-tensor"],
    "qwen3_moe": ["fp8", "fp8-tensor", "fp8-kept", "int8"],
    "gpt_oss": ["fp8"],
    "gemma3": ["fp8-kept"],
    "gemma4_text": ["fp8-one-block"],
}
if os.environ.get("FST_TEST_ALL_TYPES"):
    listed = (ROOT / "docs" / "conversion.md").read_text().split("### Model types")[1].split("\n## ")[0]
    CASES = dict.fromkeys(re.findall(r"`([a-z0-9_]+)`", listed), FORMATS)

NOT_IN_VLLM = {"bamba", "diffllama", "falcon_mamba", "jamba", "mamba", "minimax", "xglm"}
# What vLLM reads of a released config, and transformers leaves out.
ROUTED = dict(topk_method="noaux_tc", first_k_dense_replace=1)
MROPE = dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1]))
CHANGES = {
    "afmoe": dict(score_func="sigmoid", route_norm=True, n_group=1, topk_group=1),
    "deepseek_v3": ROUTED,
    "falcon": dict(ffn_hidden_size=256),
    "gemma4": dict(vision_config=TOWER | dict(num_key_value_heads=2, head_dim=32)),
    "glm4_moe": dict(head_dim=16),
    "glm4_moe_lite": ROUTED | dict(mlp_layer_types=["dense", "sparse", "sparse", "sparse"]),
    "glm4v_moe": dict(text_config=dict(use_qk_norm=False)),
    "gpt_oss": dict(intermediate_size=128),
    "granitemoehybrid": dict(layer_types=["mamba", "attention"] * 2),
    "lfm2": dict(block_dim=64, conv_dim=64, block_ff_dim=96, layer_types=["conv", "full_attention"] * 2),
    "minimax_m2": dict(rotary_dim=8, scoring_func="sigmoid", use_routing_bias=True),
    "qwen2_5_vl": dict(text_config=MROPE),
    "qwen2_vl": dict(text_config=MROPE),
    "qwen3_vl_moe": dict(text_config=dict(norm_topk_prob=True)),
    "sarvam_mla": ROUTED,
}


def relative_error(got, wanted, dim=None):
    return (got.float() - wanted.float()).norm(dim=dim) / wanted.float().norm(dim=dim).clamp(min=1e-9)


def write_original(folder, model_type):
    torch.manual_seed(0)
    model = tiny_model(model_type, **CHANGES.get(model_type, {})).bfloat16()
    for name, parameter in model.named_parameters():
        if name.endswith("q_norm.weight"):  # a gain of 0.2, or attention among random keys is chaotic
            parameter.data -= 0.8
    model.save_pretrained(folder)
    # vLLM takes only the released names and shapes.
    if model_type in ("gemma3", "llava"):
        rewrite(folder, lambda name, t: {re.sub(r"^vision_tower\.(?!vision_model)", TOWER_PREFIX, name): t})
    if model_type == "qwen3_vl_moe":
        rewrite(folder, lambda name, t: {name: t.mT.contiguous() if ".experts." in name else t})
    return type(model), torch.randint(3, 90, (4, 16))


def run_in_transformers(kind, folder, tokens):
    """The first forward pass decompresses the parameters."""
    model, problems = kind.from_pretrained(folder, dtype=torch.bfloat16, output_loading_info=True)
    assert not any(problems.values()), problems
    with torch.no_grad():
        return model(input_ids=tokens, use_cache=False).logits, dict(model.named_parameters())


def weights_in_vllm(folder, place):
    """The parameters by name, each multiplied by its scales."""
    model = load(folder, "auto", place, max_model_len=64).model
    weights = {name: parameter.data for name, parameter in model.named_parameters()}
    for name in [name for name, weight in weights.items() if weight.dtype.itemsize == 1]:
        scale = weights.pop(f"{name}_scale")
        if scale.dim() == 1:  # one for each of the fused layers
            widths = model.get_submodule(name.removesuffix(".weight")).logical_widths
            scale = scale.repeat_interleave(torch.tensor(widths))[:, None]
        weights[name] = weights[name].float() * scale
    return weights


def assert_close(weights, originals, case):
    # FP8 has three bits of mantissa, which give an error of about 2.7%.
    wrong = [name for name, t in originals.items() if not relative_error(weights[name], t) < 0.05]
    assert wrong == [], case


@pytest.mark.parametrize("model_type", CASES)
def test_a_quantized_save_is_the_same_model(tmp_path, model_type):
    source = tmp_path / "original"
    kind, tokens = write_original(source, model_type)
    logits, parameters = run_in_transformers(kind, source, tokens)
    places = [] if model_type in NOT_IN_VLLM else [ALONE, TP2[1]]
    in_vllm = {place: weights_in_vllm(source, place) for place in places}

    for case in CASES[model_type]:
        out = tmp_path / case
        command = [FST_LOAD, source, "--device=cpu", "--json", "--save", out, "--quantize", *FORMATS[case]]
        done = subprocess.run(command, capture_output=True, text=True)
        if "int8" in case and "no INT8 model that has experts" in done.stderr:
            assert done.returncode == 2 and not out.exists()
            continue
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["quantization"]["tensors"] > 0

        new_logits, new_parameters = run_in_transformers(kind, out, tokens)
        assert_close(new_parameters, parameters, case)
        # The median passes over the few tokens that choose another expert.
        assert relative_error(new_logits, logits, dim=-1).median() < 0.2, case
        for place in places:
            assert_close(weights_in_vllm(out, place), in_vllm[place], (case, place))
