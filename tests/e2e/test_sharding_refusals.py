"""Splits that a guess by names gets wrong. Each is made rightly, or refused with the remedies."""

import numpy as np
import pytest
from fragments import ATTENTION, LATER_K, LLAMA, MLP, NOVEL, PLAIN_ATTENTION, Fragment, K, O, Q
from sharding_oracle import E4M3


@pytest.fixture
def fragment(fst, tmp_path):
    return lambda config, shapes: Fragment(fst, tmp_path, config, shapes)


def codes(report):
    return {each["code"]: each["severity"] for each in report["diagnostics"]}


@pytest.mark.parametrize(
    "by_layer",
    [
        {"model_type": "mimo_v2_flash", "swa_num_key_value_heads": 4, "hybrid_layer_pattern": [0, 1]},
        {"num_key_value_heads": [2, 4]},
        {"num_key_value_heads_per_layer": [2, 4]},
        {"per_layer_config": {"01": {"num_key_value_heads": 4}}},
    ],
)
def test_key_value_heads_vary_by_layer(fragment, by_layer):
    model = fragment(NOVEL | by_layer, {K: (16, 64), LATER_K: (32, 64)})
    model.assert_last_rank({K: np.s_[8:], LATER_K: np.s_[24:]}, "--tp", 4)


def test_gemma_4s_global_heads_are_fewer_and_larger(fragment):
    text = LLAMA | {
        "model_type": "gemma4_text",
        "num_key_value_heads": 4,
        "head_dim": 8,
        "global_head_dim": 16,
    }
    text |= {"num_global_key_value_heads": 2, "attention_k_eq_v": True}
    text |= {"layer_types": ["sliding_attention", "full_attention"]}
    model = fragment({"model_type": "gemma4", "text_config": text}, {K: (32, 64), LATER_K: (32, 64)})
    model.assert_last_rank({K: np.s_[24:], LATER_K: np.s_[16:]}, "--tp", 4)


def test_gemma_3s_released_config_leaves_out_its_heads(fragment):
    config = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "hidden_size": 2560}}
    fragment(config, {K: (1024, 2)}).assert_last_rank({K: np.s_[768:]}, "--tp", 8)


@pytest.mark.parametrize("path", [["text_config"], ["llm_config"], ["thinker_config", "text_config"]])
def test_the_language_models_config_comes_first(fragment, path):
    config = NOVEL
    for key in reversed(path):
        config = {"model_type": "wrapper", "num_key_value_heads": 8, key: config}
    fragment(config, {K: (16, 64)}).assert_last_rank({K: np.s_[8:]}, "--tp", 8)


@pytest.mark.parametrize("names", [{"architectures": ["DeepseekV3ForCausalLM"]}, {"MODEL_TYPE": "Kimi_K2"}])
def test_a_family_is_known_by_either_name(fragment, names):
    q, kv = ATTENTION + "q_b_proj.weight", ATTENTION + "kv_b_proj.weight"
    model = fragment({"num_attention_heads": 8} | names, {q: (24, 4), kv: (32, 4), O: (4, 16)})
    model.assert_last_rank({q: np.s_[18:], kv: np.s_[24:], O: np.s_[:, 12:]}, "--tp", 4)


def test_linear_attention_is_split_part_by_part(fragment):
    qkv = "model.layers.0.linear_attn.in_proj_qkv.weight"
    config = {"model_type": "qwen3_5_moe_text", "linear_num_key_heads": 2, "linear_key_head_dim": 3}
    config |= {"linear_num_value_heads": 4, "linear_value_head_dim": 2}
    fragment(config, {qkv: (20, 4)}).assert_last_rank({qkv: np.r_[3:6, 9:12, 16:20]}, "--tp", 2)


def test_heads_of_an_unstated_size_need_queries_and_keys_to_agree(fragment):
    model = fragment(LLAMA, {Q: (128, 64), K: (32, 64)})
    model.assert_last_rank({Q: np.s_[96:], K: np.s_[16:]}, "--tp", 4)
    model.assert_refused(Q, "bears that out", "--tp", 4, "--exclude", K)


@pytest.mark.parametrize(
    ("config", "shapes", "tensor", "cause"),
    [
        (LLAMA | {"num_key_value_heads": None}, {}, K, "inside a head"),
        (LLAMA | {"num_key_value_heads": None, "hidden_size": None}, {}, K, "inside a head"),
        (LLAMA | {"num_key_value_heads": 4}, {}, K, "inside a head"),
        (LLAMA | {"head_dim": 8}, {Q: (128, 64)}, Q, "8 heads of 8"),
        ({"model_type": "llama"}, {}, Q, "num_attention_heads"),
        (NOVEL | {"swa_num_key_value_heads": 1}, {}, Q, "swa_num_key_value_heads"),
        (NOVEL | {"index_topk": 64}, {}, Q, "index_topk"),
        (NOVEL, {ATTENTION + "q_norm.weight": (64,)}, ATTENTION + "q_norm.weight", "all heads share"),
        (LLAMA, {ATTENTION + "sinks": (8,)}, ATTENTION + "sinks", "same block"),
        (LLAMA, {ATTENTION + "k_scale": (2,)}, ATTENTION + "k_scale", "same block"),
        (NOVEL, {ATTENTION + "out_proj.weight": (64, 64)}, ATTENTION + "out_proj.weight", "same block"),
        (NOVEL, {ATTENTION + "gate_proj.weight": (64, 64)}, ATTENTION + "gate_proj.weight", "lies beside"),
        (NOVEL, {MLP + "w1.weight": (32, 64), MLP + "w2.weight": (64, 16)}, MLP + "w2.weight", "fused"),
        (NOVEL, {"audio.0.attn.q_proj.weight": (64, 64)}, "audio.0.attn.q_proj.weight", "another stack"),
        (LLAMA, {MLP + "up_proj.q_weight": (np.int32, (8, 8))}, MLP + "up_proj.q_weight", "a format"),
        (LLAMA | {"quantization_config": {"quant_method": "HQQ"}}, {}, Q, "'hqq'"),
        (
            LLAMA | {"quantization_config": {"quant_method": "gptq", "checkpoint_format": "marlin"}},
            {},
            Q,
            "marlin",
        ),
    ],
)
def test_what_cannot_be_confirmed_is_refused(fragment, config, shapes, tensor, cause):
    fragment(config, PLAIN_ATTENTION | shapes).assert_refused(tensor, cause, "--tp", 2)


def test_a_guess_and_rules_get_past_a_refusal(fragment):
    out, norm = ATTENTION + "out_proj.weight", ATTENTION + "sub_norm.weight"
    model = fragment(NOVEL, {Q: (64, 64), out: (64, 64), norm: (8,)})
    report = model.assert_last_rank({Q: np.s_[32:], out: ...}, "--tp", 2, "--guess")
    assert codes(report)["split-guessed"] == "warning"
    rules = model.rules(rules=[{"match": "out_proj", "split": "row"}])
    report = model.assert_last_rank({Q: np.s_[32:], out: np.s_[:, 32:], norm: ...}, "--tp", 2, *rules)
    assert codes(report)["member-replicated"] == "warning"
    model.assert_refused(
        out, "same block", "--tp", 2, *model.rules(rules=[{"match": "q_proj", "split": "column"}])
    )


def test_rules_can_name_a_family_and_its_sizes(fragment):
    qkv = ATTENTION + "qkv_proj.weight"
    model = fragment({"model_type": "novel", "attn": {"groups": 2, "each": 2}, "head_dim": 3}, {qkv: (24, 4)})
    rules = model.rules(family="phi3", sizes={"heads": "attn.groups * attn.each", "kv_heads": "attn.groups"})
    model.assert_last_rank({qkv: np.r_[9:12, 15:18, 21:24]}, "--tp", 4, *rules)
    assert "not built in" in model.fst.error(2, model.folder, "--tp", 2, *model.rules(family="novel"))
    circle = model.rules(family="phi3", sizes={"heads": "a", "a": "heads"})
    assert "in a circle" in model.fst.error(2, model.folder, "--tp", 2, *circle)


def test_rules_can_say_what_a_second_head_count_means(fragment):
    config = NOVEL | {"local_kv_heads": 4, "layer_types": ["global", "local"]}
    model = fragment(config, {K: (16, 64), LATER_K: (32, 64)})
    model.assert_refused(K, "local_kv_heads", "--tp", 4)
    rules = model.rules(sizes={"kv_heads": {"if": {"layer_types": "local"}, "then": "local_kv_heads"}})
    model.assert_last_rank({K: np.s_[8:], LATER_K: np.s_[24:]}, "--tp", 4, *rules)


def test_a_block_that_stays_whole_gets_a_warning(fragment):
    mixer = "model.layers.0.mixer.in_proj.weight"
    report = fragment(NOVEL, PLAIN_ATTENTION | {mixer: (8, 64)}).assert_last_rank({mixer: ...}, "--tp", 2)
    assert codes(report)["block-replicated"] == "warning"
    assert "'model.layers.0.mixer'" in report["warnings"][0]


def test_square_stacks_that_may_lie_either_way_are_refused(fragment):
    up = MLP + "experts.gate_up_proj"
    model = fragment(LLAMA | {"model_type": "qwen3_vl_moe"}, {up: (2, 64, 64)})
    model.assert_refused(up, "[E, out, in] or as [E, in, out]", "--tp", 2)
    model.assert_last_rank({up: np.s_[1:]}, "--tp", 2, "--ep")


def test_a_smoothing_factor_follows_its_layers_inputs(fragment):
    shapes = {}
    for layer in (MLP + "up_proj.", MLP + "down_proj."):
        shapes |= {
            layer + "weight": (np.int8, (8, 8)),
            layer + "weight_scale": (8,),
            layer + "pre_quant_scale": (8,),
        }
    expected = {MLP + "up_proj.pre_quant_scale": ..., MLP + "down_proj.pre_quant_scale": np.s_[4:]}
    fragment(LLAMA, shapes).assert_last_rank(expected, "--tp", 2)


def test_experts_that_cannot_be_cut_can_be_dealt_out(fragment):
    shapes = {}
    for expert in range(4):
        weight = f"{MLP}experts.{expert}.up_proj.weight"
        shapes |= {weight: (E4M3, (256, 128)), weight + "_scale_inv": (2, 1)}
    model = fragment(LLAMA | {"model_type": "qwen3_moe"}, shapes)
    assert "would work with --ep" in model.fst.error(2, model.folder, "--tp", 4)
    assert "--ep" not in model.fst.error(2, model.folder, "--tp", 8)
    model.assert_last_rank({weight: ...}, "--tp", 4, "--ep")


def test_a_tied_head_keeps_its_bias(fragment):
    shapes = {"model.embed_tokens.weight": (64, 8), "lm_head.weight": (64, 8), "lm_head.bias": (64,)}
    model = fragment({"model_type": "phi", "tie_word_embeddings": True}, shapes)
    report = model.assert_last_rank({"lm_head.bias": ...}, "--layout", "vllm")
    assert len(report["ranks"][0]["tensors"]) == 2
