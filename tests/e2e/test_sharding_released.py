"""Checkpoints as they are released or quantised, which differ from what transformers saves."""

import ml_dtypes
import numpy as np
import pytest
from fragments import LATER_K, LLAMA, MLP, NOVEL, PLAIN_ATTENTION, Fragment, K, O, Q
from harness import listed
from sharding_oracle import E4M3

UP, DOWN, STACK = MLP + "up_proj.", MLP + "down_proj.", MLP + "experts.down_proj"


@pytest.fixture
def fragment(fst, tmp_path):
    return lambda config, shapes: Fragment(fst, tmp_path, config, shapes)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_experts_that_mlx_stacks_are_not_cut_like_one_matrix(fragment, model_type):
    gate = MLP + "switch_mlp.gate_proj.weight"
    model = fragment(LLAMA | {"model_type": model_type}, {gate: (4, 32, 64)})
    model.assert_refused(gate, "for a matrix", "--tp", 2)


def test_a_borrowed_model_type_does_not_hide_a_fused_layer(fragment):
    model = fragment(LLAMA, {UP + "weight": (32, 64), DOWN + "weight": (64, 16)})
    model.assert_refused(DOWN + "weight", "fused", "--tp", 2)


@pytest.mark.parametrize(
    ("model_type", "weight", "shape", "scale", "scale_shape"),
    [
        ("llama", DOWN + "weight", (E4M3, (256, 512)), DOWN + "weight_scale", (2, 1, 4, 1)),  # ModelOpt
        ("llama", UP + "weight", (E4M3, (32, 64)), UP + "weight_scale", (1, 32)),
        ("llama", DOWN + "weight", (np.uint8, (64, 64)), DOWN + "scale", (256, 1)),
        ("llama", UP + "qweight", (np.int32, (64, 128)), UP + "scales", (64, 8)),  # AWQ's GEMV
        ("llama4", STACK, (E4M3, (2, 128, 64)), STACK + "_scale", (2, 64, 1)),  # FBGEMM
        (
            "mixtral",
            MLP + "experts.gate_up_proj",
            (E4M3, (2, 8, 64)),
            MLP + "experts.gate_up_proj_scale",
            (16,),
        ),
    ],
)
def test_scales_must_lie_as_their_weight_does(fragment, model_type, weight, shape, scale, scale_shape):
    model = fragment(LLAMA | {"model_type": model_type}, {weight: shape, scale: scale_shape})
    model.assert_refused(scale, "follow its weight", "--tp", 2)


def test_a_packed_stack_must_lie_the_way_round_that_its_family_has(fragment):
    stack = MLP + "experts.gate_up_proj"
    config = LLAMA | {"model_type": "llama4"}
    model = fragment(config, {stack: (np.uint8, (2, 32, 96)), stack + "_weight_scale": (2, 4, 96)})
    model.assert_last_rank({stack: np.s_[:, :, np.r_[24:48, 72:96]]}, "--tp", 2)
    model = fragment(config, {stack: (np.uint8, (2, 96, 32)), stack + "_weight_scale": (2, 96, 4)})
    model.assert_refused(stack, "hidden size", "--tp", 2)


def test_deepseek_v4s_experts_hold_fp4_in_i8(fragment):
    up, down = (f"layers.0.ffn.experts.0.{name}." for name in ("w1", "w2"))
    shapes = {up + "weight": (np.int8, (128, 32)), up + "scale": (ml_dtypes.float8_e8m0fnu, (128, 2))}
    shapes |= {down + "weight": (np.int8, (64, 64)), down + "scale": (ml_dtypes.float8_e8m0fnu, (64, 4))}
    blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    model = fragment({"model_type": "deepseek_v4", "quantization_config": blocks}, shapes)
    expected = {up + "scale": np.s_[64:], down + "weight": np.s_[:, 32:], down + "scale": np.s_[:, 2:]}
    model.assert_last_rank(expected, "--tp", 2)


def test_a_deepseek_without_latent_attention(fragment):
    text = LLAMA | {"model_type": None, "architectures": ["DeepseekV2ForCausalLM"]}
    text |= {"use_mla": False, "qk_nope_head_dim": 0, "qk_rope_head_dim": 0, "v_head_dim": 0}
    model = fragment({"model_type": "deepseek_vl_v2", "language_config": text}, PLAIN_ATTENTION)
    model.assert_last_rank({Q: np.s_[48:], K: np.s_[8:], O: np.s_[:, 48:]}, "--tp", 4)


def test_mimos_layers_for_further_tokens_have_a_sliding_window(fragment):
    draft = K.replace("model.", "model.mtp.")
    config = LLAMA | {"model_type": "mimo_v2_flash", "head_dim": 8, "swa_num_key_value_heads": 4}
    model = fragment(config | {"hybrid_layer_pattern": [0, 1]}, {K: (16, 64), draft: (32, 64)})
    model.assert_last_rank({K: np.s_[8:], draft: np.s_[24:]}, "--tp", 4)


@pytest.mark.parametrize("tower", ["sound_encoder.encoder", "model.vision_embed_tokens.img_processor", "vpm"])
def test_a_tower_stays_whole(fragment, tower):
    query = f"{tower}.layers.0.self_attn.q_proj.weight"
    fragment(LLAMA, {Q: (64, 64), query: (48, 48)}).assert_last_rank({Q: np.s_[32:], query: ...}, "--tp", 2)


def test_a_guess_gives_what_release_0_1_gave(fragment):
    bias = MLP + "gate.e_score_correction_bias"
    model = fragment(NOVEL | {"num_key_value_heads_per_layer": [2, 4]}, {LATER_K: (32, 64), bias: (4,)})
    model.assert_last_rank({LATER_K: np.s_[16:]}, "--tp", 4, "--guess")
    report = model.fst.report(model.folder, "--tp", 4, "--guess", "--dtype", "bf16")
    assert listed(report["ranks"][0])[bias][0] == "BF16"
