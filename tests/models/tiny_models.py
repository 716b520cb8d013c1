"""Tiny models of any type that transformers knows, made by shrinking its default config."""

import copy

import torch
import transformers

# Sizes that a wrong rule could confuse differ, and the two key-value heads are fewer than four ranks.
SIZES = {
    64: "hidden_size n_embd d_model dim emb_dim embed_dim word_embed_proj_dim out_hidden_size embedding_size "
    "hidden_size_global adapter_in_dim adapter_out_dim adapter_input_size text_hidden_size d_embed "
    "projector_hidden_size projection_hidden_size pronunciation_embed_dim shape_embed_dim "
    "vision_output_dim projector_input_dim projector_output_dim backbone_hidden_size",
    96: "intermediate_size ffn_dim n_inner ffn_hidden_size intermediate_size_mlp dense_intermediate_size "
    "d_ff encoder_ffn_dim decoder_ffn_dim d_inner dff dim_ff first_dense_intermediate_size "
    "projection_intermediate_size",
    24: "moe_intermediate_size expert_ffn_hidden_size q_lora_rank",
    40: "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size "
    "shared_experts_intermediate_size",
    8: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "attention_heads linear_num_value_heads linear_num_heads mamba_num_heads mamba_n_heads qk_rope_head_dim "
    "linear_key_head_dim ssm_state_size mamba_d_state state_size hidden_size_per_layer_input chunk_size "
    "mamba_chunk_size rotary_dim swa_num_attention_heads d_head hc_lowrank",
    16: "head_dim qk_nope_head_dim kv_lora_rank mamba_head_dim mamba_d_head index_head_dim o_lora_rank "
    "v_head_dim linear_value_head_dim linear_head_dim swa_head_dim dim_head",
    2: "num_key_value_heads num_experts_per_tok num_experts_per_token moe_topk moe_k num_kv_heads",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads n_groups "
    "o_groups index_n_heads num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "swa_num_key_value_heads",
    1: "n_group topk_group first_k_dense_replace num_dense_layers n_shared_experts bos_token_id eos_token_id "
    "depth decoder_start_token_id num_blocks",
    0: "pad_token_id num_kv_shared_layers",
    100: "vocab_size vocab_size_per_layer_input unpadded_vocab_size shape_vocab_size "
    "encoder_hash_byte_group_vocab",
}
SIZE_OF = {key: size for size, keys in SIZES.items() for key in keys.split()}
LAYERS = 4
TOKENS = 24

GEMMA4 = dict(global_head_dim=32, num_key_value_heads=4, num_global_key_value_heads=2, attention_k_eq_v=True)
GEMMA4_MOE = GEMMA4 | dict(enable_moe_block=True, top_k_experts=2)
DRAFT = dict(
    text_config=GEMMA4
    | dict(
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        vocab_size=100,
        num_attention_heads=8,
        head_dim=16,
        hidden_size_per_layer_input=0,
        vocab_size_per_layer_input=0,
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"],
    )
)
NOTE = dict(
    head_dim=24,
    per_layer_config={layer: dict(num_attention_heads=4, num_key_value_heads=4) for layer in (1, 3)},
)
SPARSE = dict(
    layer_types=["full_attention", "minimax_m3_sparse"] * 2,
    index_n_heads=2,
    index_block_size=4,
    index_topk_blocks=2,
)
INDEXER = dict(
    indexer_n_heads=4, indexer_kv_heads=1, indexer_head_dim=16, indexer_budget=8, indexer_compress_ratio=4
)
MROPE = dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 3, 3]))
HALF_MROPE = dict(rope_parameters=MROPE["rope_parameters"] | dict(mrope_section=[2, 1, 1]))
ZAMBA = dict(layers_block_type=["mamba", "hybrid"] * 2, num_key_value_heads=8, attention_hidden_size=128)

# What shrinking alone leaves impossible, or leaves out.
CHANGES = {
    "cohere_compass_text": dict(rope_parameters=dict(full_attention=MROPE["rope_parameters"])),
    "dbrx": dict(attn_config=dict(rope_theta=1e4, clip_qkv=8.0)),
    "dory": dict(
        num_hidden_layers=8, n_input_layers=2, n_recurrent_layers=4, n_output_layers=2, layer_types=None
    ),
    "dots3_note": dict(text_config=NOTE),
    "dots3_note_text": NOTE,
    "emu3": dict(
        vocabulary_map={}, vq_config=dict(base_channels=32, channel_multiplier=[1, 2], codebook_size=8)
    ),
    "falcon_h1": dict(mamba_d_ssm=128),
    "gemma4": dict(text_config=GEMMA4_MOE),
    "gemma4_unified_assistant": DRAFT,
    "gemma4_text": GEMMA4_MOE,
    "gemma4_unified": dict(text_config=GEMMA4),
    "gemma4_unified_text": GEMMA4,
    "glm4v": dict(text_config=MROPE | dict(hidden_size=128)),
    "glm_ocr": dict(text_config=MROPE | dict(hidden_size=128)),
    "glm4v_moe": dict(text_config=HALF_MROPE | dict(head_dim=16)),
    "glm5_next": dict(text_config=dict(qk_rope_head_dim=0)),
    "gpt_neo": dict(attention_types=[[["global", "local"], 2]], attention_layers=["global", "local"] * 2),
    "helium": dict(head_dim=8),
    "kolibri1_1": dict(index_layers=None, kv_source_layers=None, index_num_heads=2),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * 2),
    "minimax": dict(block_size=8),
    "minimax_m3_vl": dict(text_config=SPARSE),
    "minimax_m3_vl_text": SPARSE,
    "qwen3_vl": dict(text_config=MROPE),
    "qwen3_vl_moe": dict(text_config=MROPE),
    "qwen4_exp": dict(text_config=INDEXER),
    "qwen4_exp_text": INDEXER,
    "reformer": dict(is_decoder=True, axial_pos_embds_dim=[32, 32]),
    "zamba": ZAMBA | dict(attention_head_dim=16),
    "zamba2": ZAMBA | dict(attention_head_dim=16, hybrid_layer_ids=[1, 3]),
    "zaya": dict(num_experts_per_tok=1),
}


def shrunk(settings):
    layers = settings.get("num_hidden_layers")
    small = {}
    for key, value in settings.items():
        if key in SIZE_OF and (value is None or type(value) is int):
            small[key] = SIZE_OF[key]
        elif isinstance(value, dict) and key.endswith("_config"):
            small[key] = shrunk(value)
        elif isinstance(value, list) and len(value) == layers:
            kinds = [SIZE_OF[key]] if key in SIZE_OF else list(dict.fromkeys(value))
            small[key] = [kinds[layer % len(kinds)] for layer in range(LAYERS)]
        else:
            small[key] = value
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = small.get("num_attention_heads")
        for derived in ("head_dim", "qk_head_dim"):
            small.pop(derived, None)
    small.pop("per_layer_config", None)
    return small


def merged(settings, changes):
    return settings | {
        key: merged(settings[key], value) if isinstance(settings.get(key), dict) and value else value
        for key, value in changes.items()
    }


def tiny_model(model_type, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    settings = merged(merged(shrunk(kind().to_dict()), CHANGES.get(model_type, {})), changes)
    config = kind.from_dict(copy.deepcopy(settings))
    multimodal = kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    return auto.from_config(config, dtype=torch.float32).eval()


def sample_input(model):
    """Keywords for a forward pass that goes through every layer of the language model."""
    inputs = dict(input_ids=torch.randint(3, 90, (1, TOKENS)), use_cache=False)
    if model.config.model_type == "mllama":
        inputs["cross_attention_states"] = torch.randn(1, 5, 64)
    if model.config.model_type.endswith("_assistant"):  # it attends to another model's keys and values
        shapes = dict(sliding_attention=(1, 4, TOKENS, 16), full_attention=(1, 2, TOKENS, 32))
        inputs["shared_kv_states"] = {kind: torch.randn(2, *shape).unbind() for kind, shape in shapes.items()}
        inputs["inputs_embeds"] = torch.randn(1, 1, 128)
    return inputs
