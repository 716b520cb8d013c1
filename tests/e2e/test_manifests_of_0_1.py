"""A manifest that release 0.1 wrote still checks, though its options now give other tensors, or none."""

import json

import numpy as np
import pytest
from harness import listed, summary, write_safetensors
from sharding_oracle import BF16, stored

LAYER = "model.layers.0."
BIAS = LAYER + "mlp.gate.e_score_correction_bias"
QUERY, LATENT_QUERY, OUT = (f"{LAYER}self_attn.{name}_proj.weight" for name in ("q", "q_b", "out"))
VALUES = np.linspace(7, 7.1, 16, dtype=np.float32).reshape(4, 4)


def write_model(folder, model_type, tensors):
    write_safetensors(folder / "model.safetensors", {name: stored(each) for name, each in tensors.items()})
    config = {"model_type": model_type, "num_attention_heads": 2, "hidden_size": 4}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def checksums(tensors):
    return summary({name: stored(each) for name, each in tensors.items()})


def write_manifest(path, settings, *ranks, **more):
    entries = [
        {"rank": rank, "name": name, "dtype": dtype, "shape": shape, "crc32": crc}
        for rank, tensors in enumerate(ranks)
        for name, (dtype, shape, crc) in checksums(tensors).items()
    ]
    head = {"format": "fst-manifest", "version": 1, "settings": settings}
    path.write_text(json.dumps(head | more | {"tensors": entries}))
    return path


def codes(report):
    return {each["code"] for each in report["diagnostics"]}


@pytest.mark.parametrize("more", [(), ("--stream",)])
def test_a_rounded_router_bias_checks_and_is_loaded_unrounded(fst, tmp_path, more):
    folder = write_model(tmp_path / "model", "deepseek_v3", {BIAS: VALUES[0]})
    recorded = {"dtype": "bf16"}, {BIAS: VALUES[0].astype(BF16)}
    options = folder, "--dtype", "bf16", *more, "--check", write_manifest(tmp_path / "old.json", *recorded)
    report = fst.report(*options)
    assert {"manifest-equal", "manifest-of-0.1"} <= codes(report)
    assert listed(report["ranks"][0]) == checksums({BIAS: VALUES[0]})
    assert BIAS in fst.error(4, *options[:-1], write_manifest(tmp_path / "new.json", *recorded, planner=2))
    write_model(folder, "deepseek_v3", {BIAS: VALUES[0] + 1})
    assert BIAS in fst.error(4, *options)


def test_a_layer_that_was_left_whole_checks_and_is_now_split(fst, tmp_path):
    folder = write_model(tmp_path / "model", "kimi_k2", {LATENT_QUERY: VALUES})
    manifest = write_manifest(tmp_path / "old.json", {"tp": "2"}, *[{LATENT_QUERY: VALUES}] * 2)
    got = fst.tensors(folder, "--tp", 2, "--rank", 1, "--check", manifest)
    assert got == {1: checksums({LATENT_QUERY: VALUES[2:]})}
    assert "manifest-of-0.1" not in codes(fst.report(folder, "--tp", 2, "--guess", "--check", manifest))


def test_a_split_that_is_now_refused_checks_and_is_not_stored_again(fst, tmp_path):
    folder = write_model(tmp_path / "model", "opt", {QUERY: VALUES, OUT: VALUES})
    ranks = [{QUERY: half, OUT: VALUES} for half in np.split(VALUES, 2)]
    options = folder, "--tp", 2, "--check", write_manifest(tmp_path / "old.json", {"tp": "2"}, *ranks)
    assert {"manifest-equal", "load-of-0.1"} <= codes(fst.report(*options))
    for storing in ("--save", "--write-manifest"):
        assert OUT in fst.error(2, *options, storing, tmp_path / "stored")
    write_model(folder, "opt", {QUERY: VALUES, OUT: VALUES + 1})
    assert OUT in fst.error(4, *options)


def test_a_fault_in_a_part_of_the_config_that_was_not_read_stops_no_check(fst, tmp_path):
    folder = write_model(tmp_path / "model", "llama", {QUERY: VALUES})
    (folder / "config.json").write_text(json.dumps({"num_attention_heads": 2, "hidden_size": "4"}))
    manifest = write_manifest(
        tmp_path / "old.json", {"tp": "2"}, *[{QUERY: half} for half in np.split(VALUES, 2)]
    )
    assert "hidden_size" in fst.error(3, folder, "--tp", 2)
    assert {"manifest-equal", "load-of-0.1"} <= codes(fst.report(folder, "--tp", 2, "--check", manifest))


def test_a_new_manifest_of_a_guess_needs_the_guess(fst, tmp_path):
    folder = write_model(tmp_path / "model", "opt", {QUERY: VALUES, OUT: VALUES})
    manifest = tmp_path / "new.json"
    fst.report(folder, "--tp", 2, "--guess", "--write-manifest", manifest)
    fst.report(folder, "--tp", 2, "--guess", "--check", manifest)
    assert OUT in fst.error(2, folder, "--tp", 2, "--check", manifest)
