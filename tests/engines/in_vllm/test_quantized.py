"""Quantised checkpoints load as the default loader loads them."""

import pytest
from harness import ALONE, EP2, TP2, assert_loads_as_default
from quantizations import SCHEMES, write_quantized


@pytest.mark.parametrize("scheme", SCHEMES)
def test_dense(tmp_path, scheme):
    write_quantized(tmp_path, "llama", scheme)
    for place in (ALONE, *TP2):
        assert_loads_as_default(tmp_path, place)


@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [*(("qwen3_moe", scheme) for scheme in SCHEMES), ("deepseek_v3", "fp8-block"), ("gpt_oss", "mxfp4")],
)
def test_experts(tmp_path, model_type, scheme):
    write_quantized(tmp_path, model_type, scheme)
    for place in (ALONE, *TP2, *EP2):
        assert_loads_as_default(tmp_path, place)
