"""Options that choose no tensor pass no check, and replace nothing."""

import pytest
from checkpoints import assert_mentions, write_json
from harness import write_safetensors
from saving import files, hidden

NOTHING = [
    "--exclude *",
    "--include *.norm.* --exclude *.weight",
    "--exclude * --tp 2 --rank 1",
    "--exclude * --dtype f32 --stream",
    "--exclude * --layout vllm",
]


@pytest.mark.parametrize("nothing", NOTHING)
def test_checks_and_writes_of_nothing_are_refused(fst, model, out, nothing):
    manifest = out / "manifest.json"
    fst.report(model, "--save", out, "--write-manifest", manifest)
    before = files(out)
    for work in [
        ["--check", manifest],
        ["--write-manifest", manifest],
        ["--save", out, "--force"],
        ["--check-finite"],
        ["--verify", "full"],
    ]:
        assert_mentions(fst.error(2, model, *nothing.split(), *work), "choose no tensor", work[0])
    assert files(out) == before and not hidden(out)
    assert not any(fst.tensors(model, *nothing.split()).values())  # a plain load claims nothing


def test_a_rank_may_have_none_of_the_chosen_experts(fst, tmp_path, out):
    shapes = {"gate_proj": [8, 4], "up_proj": [8, 4], "down_proj": [4, 8]}
    experts = {
        f"model.layers.0.mlp.experts.{expert}.{name}.weight": ("F16", shape, bytes([expert + 1]) * 64)
        for expert in range(2)
        for name, shape in shapes.items()
    }
    model, manifest = tmp_path / "model", tmp_path / "manifest.json"
    write_safetensors(model / "model.safetensors", experts)
    write_json(model / "config.json", {"model_type": "qwen3_moe", "hidden_size": 4, "num_experts": 2})
    split = [model, "--tp", 2, "--ep"]
    fst.report(*split, "--save", out, "--write-manifest", manifest)
    for source in [split, [out]]:
        checking = [*source, "--rank", 1, "--check", manifest]
        assert fst.tensors(*checking, "--include", "*.experts.0.*") == {1: {}}
        assert "choose no tensor" in fst.error(2, *checking, "--exclude", "*")


def test_python_refuses_to_check_no_names(model, out):
    fstload = pytest.importorskip("fstload", exc_type=ModuleNotFoundError)
    assert len(fstload.load(model, "cpu", names=[])) == 0
    with pytest.raises(fstload.UsageError, match="choose no tensor"):
        fstload.load(model, "cpu", names=[], save=out)
    with pytest.raises(fstload.UsageError, match="choose no tensor"):
        fstload.iterate(model, "cpu", names=[], check_finite=True)
    assert not out.parent.exists()
