"""Packed models and shards load as the default loader loads their sources, and that loader takes none."""

import shutil

import pytest
import torch
from architectures import rewrite, write_checkpoint
from harness import ALONE, EP2, TP2, assert_same, flip_last_byte, load
from quantizations import write_quantized

import fstload
from fstload.vllm import shard


def pack(source, folder, **options):
    fstload.load(source, "cpu", save=folder, pack=True, **options)
    return folder


def assert_packed_loads(source, folder, place):
    ours = load(pack(source, folder), "fst", place)
    assert_same(ours, load(source, "auto", place))
    return ours.loader.totals


@pytest.mark.parametrize(("model_type", "place"), [("llama", TP2[1]), ("qwen3_moe", EP2[0]), ("gpt2", ALONE)])
def test_fst_makes_the_copies(checkpoint, tmp_path, model_type, place):
    totals = assert_packed_loads(checkpoint(model_type), tmp_path, place)
    assert totals.sum_of("bytes_loaded") > 0 == totals.unrecorded_bytes


def test_a_model_whose_code_needs_the_data(checkpoint, tmp_path):
    assert assert_packed_loads(checkpoint("falcon"), tmp_path, TP2[0]).unrecorded


@pytest.mark.parametrize("scheme", ["fp8", "gptq"])
def test_quantised_layers_are_found(tmp_path, scheme):
    assert_packed_loads(write_quantized(tmp_path / "source", "llama", scheme), tmp_path / "packed", TP2[0])


def test_a_head_that_differs_from_its_tied_embedding_is_found(tmp_path):
    def add_head(name, tensor):
        return {name: tensor} | ({"lm_head.weight": tensor * 2} if "embed_tokens" in name else {})

    source = rewrite(write_checkpoint(tmp_path / "source", "qwen2"), add_head)
    assert_packed_loads(source, tmp_path / "packed", ALONE)


def test_damage_and_manifests(checkpoint, tmp_path):
    fstload.load(checkpoint("llama"), "cpu", write_manifest=tmp_path / "manifest.json")
    folder = pack(checkpoint("llama"), tmp_path / "packed")
    load(folder, "fst", extra={"check": str(tmp_path / "manifest.json")})
    flip_last_byte(folder / "model-rank-0-part-0.fstpack")
    with pytest.raises(fstload.IntegrityError, match="fstpack"):
        load(folder, "fst")


@pytest.mark.parametrize("has_head", [False, True])
def test_the_default_loader_takes_no_other_file_for_the_model(checkpoint, tmp_path, has_head):
    source = shutil.copytree(checkpoint("llama"), tmp_path / "source")
    if has_head:
        torch.save({}, source / "head.pt")
    folder = pack(source, tmp_path / "packed")
    with pytest.raises((FileNotFoundError, RuntimeError), match=r"only-fst|Cannot find any"):
        load(folder, "auto", extra={"enable_weights_track": False})
    assert_same(load(folder, "fst"), load(source, "auto"))


@pytest.mark.filterwarnings("ignore:The save is not a whole model")
@pytest.mark.parametrize("options", [{"tp": 2}, {"exclude": ["*.mlp.*"]}], ids=str)
def test_the_plug_in_takes_no_ranks_of_fst_load_and_no_part(checkpoint, tmp_path, options):
    with pytest.raises(fstload.UsageError, match=r"own rules|only a part"):
        load(pack(checkpoint("llama"), tmp_path, **options), "fst", TP2[0])


def test_shards_pack_and_unpack(checkpoint, tmp_path):
    source, packed, plain = checkpoint("qwen3_moe"), tmp_path / "packed", tmp_path / "plain"
    assert shard.main([str(source), str(packed), "--tp", "2", "--ep", "--pack"]) == 0
    assert list(tmp_path.iterdir()) == [packed] and not list(packed.glob(".*"))
    assert sorted(path.suffix for path in packed.glob("model-rank-*")) == [".fstpack"] * 2
    fstload.load(packed, "cpu", save=plain)
    for place in EP2:
        reference = load(source, "auto", place, pattern=None)
        for folder, load_format in (packed, "fst"), (plain, "fst"), (plain, "sharded_state"):
            assert_same(load(folder, load_format, place), reference)
    with pytest.raises(ValueError, match="Could not find"):
        load(packed, "sharded_state", EP2[0])
    with pytest.raises(fstload.UsageError, match=r"fst\.vllm\.experts 'whole'"):
        load(packed, "fst", TP2[0])
