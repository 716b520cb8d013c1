"""Tiny checkpoints of real architectures. transformers lays out the tensors, and their values are random."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

TEXT = dict(
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    vocab_size=500,  # vLLM pads it
    max_position_embeddings=256,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
HEADS = TEXT | dict(head_dim=64)
EQUAL_HEADS = TEXT | dict(num_key_value_heads=4)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=256)
LOCAL_EXPERTS = dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=256)
ROUTED = dict(n_routed_experts=4, n_shared_experts=1, num_experts_per_tok=2, moe_intermediate_size=256)
ROUTED |= dict(first_k_dense_replace=1, n_group=1, topk_group=1)
LATENT = dict(kv_lora_rank=512, qk_rope_head_dim=64, qk_nope_head_dim=128, v_head_dim=128)
TOWER = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2)
TOWER_PREFIX = "vision_tower.vision_model."

# By model_type.
DENSE = {
    "llama": TEXT,
    "mistral": HEADS,
    "qwen2": TEXT | dict(tie_word_embeddings=True),
    "qwen3": HEADS,
    "phi": TEXT,
    "phi3": TEXT,
    "gemma": HEADS,
    "gemma2": HEADS,
    "gemma3_text": HEADS,
    "granite": TEXT,
    "olmo2": TEXT,
    "cohere": TEXT,
    "stablelm": TEXT,
    "starcoder2": TEXT,
    "gpt2": TEXT,
    "gpt_neox": EQUAL_HEADS,
    "opt": EQUAL_HEADS | dict(ffn_dim=512, word_embed_proj_dim=256),
    "bloom": EQUAL_HEADS,
    "falcon": EQUAL_HEADS,
    "mamba2": dict(hidden_size=128, num_hidden_layers=2, vocab_size=500, num_heads=4, n_groups=2),
}
MOE = {
    "mixtral": HEADS | LOCAL_EXPERTS,
    "qwen2_moe": TEXT | EXPERTS | dict(shared_expert_intermediate_size=256),
    "qwen3_moe": HEADS | EXPERTS,
    "olmoe": EQUAL_HEADS | dict(num_experts=4, num_experts_per_tok=2),
    "granitemoe": TEXT | LOCAL_EXPERTS,
    "glm4_moe": HEADS | ROUTED | dict(first_k_dense_replace=0),
    "deepseek_v2": EQUAL_HEADS | ROUTED | LATENT | dict(q_lora_rank=None),
    "deepseek_v3": EQUAL_HEADS | ROUTED | LATENT | dict(q_lora_rank=128, topk_method="noaux_tc"),
    "gpt_oss": HEADS | LOCAL_EXPERTS,
    "llama4_text": HEADS | LOCAL_EXPERTS | dict(num_experts_per_tok=1, intermediate_size_mlp=512),
}
MULTIMODAL = {
    "gemma3": dict(
        text_config=HEADS,
        vision_config=TOWER | dict(image_size=28, patch_size=14),
        mm_tokens_per_image=4,
    ),
    "qwen2_vl": dict(
        text_config=TEXT | dict(rope_parameters=dict(rope_type="default", mrope_section=[8, 12, 12])),
        vision_config=dict(depth=2, embed_dim=64, hidden_size=256, num_heads=2),
    ),
    "llava": dict(
        text_config=TEXT | dict(model_type="llama", architectures=["LlamaForCausalLM"]),
        vision_config=TOWER | dict(model_type="clip_vision_model", image_size=28, patch_size=14),
        image_token_index=499,
    ),
}
SETTINGS = DENSE | MOE | MULTIMODAL


def write_checkpoint(folder, model_type, seed=0, **changes):
    config = transformers.AutoConfig.for_model(
        model_type, **json.loads(json.dumps(SETTINGS[model_type] | changes))
    )
    is_multimodal = model_type in MULTIMODAL
    auto = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    model = auto.from_config(config, dtype=torch.bfloat16)
    # transformers starts norms and biases at one value, which would hide a slice in the wrong place.
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.1, generator=generator)
    model.save_pretrained(folder)
    if is_multimodal:  # The released checkpoints have a level that transformers has since dropped.
        rewrite(
            folder,
            lambda name, tensor: {re.sub(r"^vision_tower\.(?!vision_model)", TOWER_PREFIX, name): tensor},
        )
    return folder


def rewrite(folder, edit, **config):
    """`edit(name, tensor)` gives the tensors that take one's place."""
    path = folder / "model.safetensors"
    tensors = {}
    for name, tensor in load_file(path).items():
        tensors |= {new: value.clone() for new, value in edit(name, tensor).items()}
    save_file(tensors, path, metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder
