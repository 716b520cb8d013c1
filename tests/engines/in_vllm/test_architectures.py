"""Every rank's parameters equal the default loader's, byte for byte."""

from itertools import product

import pytest
from architectures import MOE, SETTINGS, write_checkpoint
from harness import ALONE, EP2, PP2, TP2, assert_loads_as_default

from fstload.vllm.offline import Place

# Falcon joins its q, k and v with torch.cat, and Llama 4 picks a rank's experts with a tensor of indexes.
RECORDED = {"falcon": 0.7}
RECORDED_WITH_EP = {"llama4_text": 0.2}


@pytest.mark.parametrize("model_type", SETTINGS)
def test_tensor_parallel(checkpoint, model_type):
    for place in (ALONE, *TP2):
        assert_loads_as_default(checkpoint(model_type), place, RECORDED.get(model_type, 0.95))


@pytest.mark.parametrize("model_type", MOE)
def test_expert_parallel(checkpoint, model_type):
    for place in EP2:
        assert_loads_as_default(checkpoint(model_type), place, RECORDED_WITH_EP.get(model_type, 0.95))


# vLLM has no pipeline stages for Mamba 2.
@pytest.mark.parametrize("model_type", [each for each in SETTINGS if each != "mamba2"])
def test_pipeline_parallel(checkpoint, model_type):
    for place in PP2:
        assert_loads_as_default(checkpoint(model_type), place, RECORDED.get(model_type, 0.95))


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_all_kinds_of_parallelism_at_once(checkpoint, model_type):
    for rank, stage in product(range(2), range(2)):
        assert_loads_as_default(checkpoint(model_type), Place(2, rank, 2, stage, ep=model_type in MOE))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_cast(checkpoint, dtype):
    assert_loads_as_default(checkpoint("gpt2"), TP2[1], dtype=dtype)


def test_transformers_back_end(checkpoint):
    assert_loads_as_default(checkpoint("llama"), TP2[1], model_impl="transformers")


def test_pooling_model(checkpoint):
    assert_loads_as_default(checkpoint("qwen3"), TP2[1], runner="pooling")


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "llama4_text"])
def test_a_rank_of_eight_is_sent_only_what_it_keeps(tmp_path, model_type):
    experts = {"qwen3_moe": {"num_experts": 8}, "llama4_text": {"num_local_experts": 8}}.get(model_type, {})
    write_checkpoint(
        tmp_path, model_type, num_attention_heads=8, num_key_value_heads=8, vocab_size=512, **experts
    )
    for rank in (0, 5):
        loaded = assert_loads_as_default(tmp_path, Place(tp=8, rank=rank))
        totals = loaded.loader.totals
        kept = sum(parameter.nbytes for parameter in loaded.model.parameters())
        assert totals.sum_of("bytes_loaded") + totals.unrecorded_bytes <= 1.05 * kept
