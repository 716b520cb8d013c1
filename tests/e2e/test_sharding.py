"""Every rank's tensors against slices that NumPy takes, for each family, format and layout."""

import functools

import numpy as np
import pytest
import sharding_oracle as oracle
from harness import listed
from sharding_oracle import FAMILIES, MOE_FAMILIES, SCALED

TP_SIZES = (1, 2, 4, 8)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.lru_cache(maxsize=1)
    def make(family, formats=oracle.FORMATS):
        model = oracle.make_model(family, formats)
        return model, model.write(tmp_path_factory.mktemp(family), data_start=len(family) % 8)

    return make


def check(fst, folder, model, tp, *options, ep=False, vllm=False, pad=False):
    options += ("--ep",) * ep + ("--layout", "vllm") * vllm + ("--pad-rows",) * pad
    report = fst.report(folder, "--tp", tp, *options)
    assert [rank["rank"] for rank in report["ranks"]] == list(range(tp))
    for rank in report["ranks"]:
        expected = oracle.rank_tensors(model, tp, rank["rank"], ep, vllm)
        assert listed(rank) == oracle.checksums(expected), f"rank {rank['rank']} of {tp} with {options}"
        strides = {t["name"]: t["row_stride"] for t in rank["tensors"] if t.get("row_stride")}
        assert strides == (oracle.row_strides(expected) if pad else {})
    return report


@pytest.mark.parametrize("family", FAMILIES)
def test_each_rank_gets_its_slice(fst, checkpoint, family):
    model, folder = checkpoint(family)
    for tp in TP_SIZES:
        chunks = ("--chunk-size", "12KiB") * (tp == 4)
        for ep in (False, True) if family in MOE_FAMILIES and tp > 1 else (False,):
            report = check(fst, folder, model, tp, *chunks, ep=ep, pad=tp in (1, 4))
            assert report["unmatched_bytes"] == 0
            if family != "consolidated":
                check(fst, folder, model, tp, *chunks, ep=ep, vllm=True, pad=tp != 2)


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_one_rank_alone_equals_that_rank_among_all(fst, checkpoint, family):
    model, folder = checkpoint(family)
    for ep in (False, True):
        got = fst.tensors(folder, "--tp", 4, "--rank", 3, *["--ep"] * ep)
        assert got == {3: oracle.checksums(oracle.rank_tensors(model, 4, 3, ep))}


@pytest.mark.parametrize("family", ["consolidated", "gpt2", "deepseek_v3"])
def test_casts_spare_scales_and_quantised_weights(fst, checkpoint, family):
    model, folder = checkpoint(family)
    model = oracle.converted(model, oracle.cast(np.float16))
    check(fst, folder, model, 1, "--dtype", "f16")
    check(fst, folder, model, 4, "--dtype", "f16", vllm=family != "consolidated", pad=True)


@pytest.mark.parametrize("family", ["phi3", "deepseek_v3", "stacked"])
def test_fnuz_and_dequantising_combine_with_sharding(fst, checkpoint, family):
    model, folder = checkpoint(family, ("bf16", *SCALED))
    for convert, options in (
        (oracle.to_fnuz(model), ("--fp8", "fnuz")),
        (oracle.dequantize, ("--dequantize",)),
    ):
        changed = oracle.converted(model, convert)
        check(fst, folder, changed, 2, *options, ep=family in MOE_FAMILIES, pad=True)
        check(fst, folder, changed, 8, *options, "--chunk-size", "20KiB", vllm=True, pad=True)


@pytest.mark.parametrize("family", ["phi3", "gpt2", "deepseek_v3", "stacked", "gpt_oss"])
def test_quantising_takes_scales_before_the_cut(fst, checkpoint, family):
    model, folder = checkpoint(family, ("bf16", "f32"))
    for name, dtype, largest, scale, tp, layout in (
        ("fp8", oracle.E4M3, 448, "channel", 4, {"vllm": True, "pad": True}),
        ("int8", np.int8, 127, "channel", 2, {}),
        ("fp8-fnuz", oracle.FNUZ, 240, "tensor", 2, {"vllm": True, "ep": family in MOE_FAMILIES}),
    ):
        changed = oracle.converted(model, oracle.quantize(dtype, largest, scale == "tensor"))
        check(
            fst, folder, changed, tp, "--quantize", name, "--scale", scale, "--chunk-size", "20KiB", **layout
        )


def test_saved_ranks_are_padded_and_dequantised_but_not_split_again(fst, checkpoint, tmp_path):
    model, folder = checkpoint("qwen3_moe", ("bf16", "block", "channel"))
    fst.report(folder, "--tp", 2, "--layout", "vllm", "--save", tmp_path / "ranks")
    check(fst, tmp_path / "ranks", model, 2, vllm=True, pad=True)
    dequantised = oracle.converted(model, oracle.dequantize)
    check(fst, tmp_path / "ranks", dequantised, 2, "--dequantize", vllm=True, pad=True)
