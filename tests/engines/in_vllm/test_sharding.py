"""Each rank of `--tp` holds the very values that vLLM's own loader puts into that rank's parameters."""

import re

import pytest
import torch
from architectures import rewrite
from harness import load
from numbered import LARGEST_EXACT_FLOAT, held_numbers, load_ranks, save_numbered
from tiny_models import tiny_model

from fstload.vllm.offline import Place

# With what vLLM reads of a released config, and transformers leaves out.
ROUTED = dict(topk_method="noaux_tc", first_k_dense_replace=1)
FAMILIES = {
    "deepseek_v2": {},
    "deepseek_v3": ROUTED,
    "flex_olmo": {},
    "gemma": {},
    "gemma2": {},
    "gemma3_text": {},
    "gemma4_text": {},
    "glm4": {},
    "glm4_moe": dict(head_dim=16),
    "glm4_moe_lite": ROUTED | dict(mlp_layer_types=["dense", "sparse", "sparse", "sparse"]),
    "gpt2": {},
    "llama": {},
    "llama4_text": {},
    "minimax_m2": dict(rotary_dim=8, scoring_func="sigmoid", use_routing_bias=True),
    "mistral": {},
    "mixtral": {},
    "nemotron_h": dict(layers_block_type=["mamba", "attention", "mlp"]),
    "olmo": {},
    "olmo2": {},
    "olmo3": {},
    "olmoe": {},
    "phi": {},
    "phimoe": {},
    "qwen2": {},
    "qwen2_moe": {},
    "qwen3": {},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "qwen3_moe": {},
    "qwen3_next": {},
    "qwen3_vl": {},
    "qwen3_vl_moe": dict(text_config=dict(norm_topk_prob=True)),
}
# fst leaves towers whole. vLLM keeps Gemma 4's scalars in buffers, and Mamba's A in place of its logarithm.
NOT_COMPARED = re.compile(r"visual\.|layer_scalar|mixer\.A_log")


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_rank_holds_what_vllms_does(tmp_path, model_type):
    save_numbered(tiny_model(model_type, **FAMILIES[model_type]), tmp_path)
    if model_type == "qwen3_vl_moe":  # vLLM takes only the released stacks, which are [E, in, out]
        rewrite(tmp_path, lambda name, each: {name: each.mT.contiguous() if ".experts." in name else each})
    (whole,), _ = load_ranks(tmp_path, 1)
    for tp, rank in ((2, 1), (4, 1)):
        ours = held_numbers(load_ranks(tmp_path, tp, rank=rank)[0][0].values())
        model = load(tmp_path, "auto", Place(tp, rank), pattern=0, dtype="float32", max_model_len=64).model
        theirs = held_numbers(each.data.clamp(0, LARGEST_EXACT_FLOAT - 1) for each in model.parameters())
        differing = [
            name
            for name, numbers in whole.items()
            if not NOT_COMPARED.search(name) and not torch.equal(ours[numbers.long()], theirs[numbers.long()])
        ]
        assert differing == [], f"rank {rank} of {tp}"
