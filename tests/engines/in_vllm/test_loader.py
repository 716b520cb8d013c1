"""What the plug-in keeps of the default loader, and what it adds."""

import json
import logging
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from architectures import rewrite, write_checkpoint
from harness import ALONE, PP2, TP2, assert_loads_as_default, assert_same, flip_last_byte, load
from safetensors.torch import load_file, save_file

import fstload
from fstload.vllm.offline import acting_as

NORM = "model.norm.weight"


@pytest.fixture
def llama(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama"), tmp_path / "llama")


@pytest.fixture
def log(monkeypatch):
    """A filter, since vLLM removes handlers when it sets logging up."""
    lines = []
    monkeypatch.setattr(
        logging.getLogger("vllm.fstload"), "filters", [lambda it: lines.append(it.getMessage())]
    )
    return lines


def test_a_rank_logs_one_line(llama, log):
    load(llama, "fst", TP2[1])
    (line,) = log
    assert re.fullmatch(
        r"fst: rank \d loaded 1\.\d\d MB in [\d.]+ s \([\d.]+ GB/s\), read .*, proof: \w+", line
    )


def test_options_reach_the_transfer(llama):
    loaded = assert_loads_as_default(llama, extra={"io": "pread", "chunk-size": "64KiB", "verify": "full"})
    (report,) = loaded.loader.totals.reports
    assert (report["io"], report["chunk_size"], report["proof"]) == ("pread", 65536, "recomputed")


@pytest.mark.parametrize(("extra", "words"), [({"tp": 2}, "no option tp"), ({"io": "tape"}, "tape")])
def test_bad_options_are_refused(llama, extra, words):
    with pytest.raises(fstload.UsageError, match=words):
        load(llama, "fst", extra=extra)


def test_a_manifest_is_checked_even_where_another_rank_reads(llama, tmp_path, log):
    manifest = str(tmp_path / "manifest.json")
    fstload.load(llama, "cpu", write_manifest=manifest)
    assert_loads_as_default(llama, TP2[0], extra={"check": manifest})
    assert "manifest" in log[0]
    flip_last_byte(llama / "model.safetensors")
    for check in (manifest, {str(llama): manifest}):
        with pytest.raises(fstload.IntegrityError, match=NORM):
            load(llama, "fst", TP2[0], extra={"check": check})
    load(llama, "fst", extra={"check": {str(llama): None}})
    with pytest.raises(fstload.UsageError, match="names only other"):
        load(llama, "fst", extra={"check": {"other": manifest}})


@pytest.mark.parametrize("model_type", ["llama", "falcon"])  # PyTorch reads Falcon's query_key_value
def test_stored_checksums_of_whole_tensors_are_checked(checkpoint, tmp_path, model_type):
    fstload.load(checkpoint(model_type), "cpu", save=tmp_path)
    assert_same(load(tmp_path, "fst", TP2[0]), load(checkpoint(model_type), "auto", TP2[0]))
    stored = next(t for name, t in fstload.open(tmp_path).tensors.items() if re.search("q_proj|query", name))
    with open(stored.file, "r+b") as file:
        file.seek(stored.offset)
        file.write(b"fst!")
    for place in (ALONE, TP2[0]):
        with pytest.raises(fstload.IntegrityError, match=stored.name):
            load(tmp_path, "fst", place)


def test_the_index_chooses_files_and_decides_between_duplicates(checkpoint, llama):
    tensors = load_file(llama / "model.safetensors")
    save_file({NORM: torch.zeros(256)}, llama / "unlisted.safetensors")
    head = {"lm_head.weight": tensors.pop("lm_head.weight")}
    save_file(head | {NORM: torch.zeros(256)}, llama / "z.safetensors")
    save_file(tensors, llama / "a.safetensors")
    (llama / "model.safetensors").unlink()
    with pytest.raises(fstload.CheckpointError, match="no index says which"):
        load(llama, "fst")
    files = dict.fromkeys(tensors, "a.safetensors") | dict.fromkeys(head, "z.safetensors")
    (llama / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same(load(llama, "fst"), load(checkpoint("llama"), "auto"))


def test_missing_weights_are_noticed(llama):
    rewrite(llama, lambda name, tensor: {} if name == NORM else {name: tensor})
    with pytest.raises(ValueError, match=f"not initialized from checkpoint.*{NORM}"):
        load(llama, "fst")
    load(llama, "fst", extra={"enable_weights_track": False})


def test_secondary_weights(llama, tmp_path):
    from vllm.model_executor.model_loader import DefaultModelLoader

    rewrite(llama, lambda name, tensor: {} if name == NORM else {name: tensor})
    (second := tmp_path / "second").mkdir()
    save_file({"norm.weight": torch.randn(256)}, second / "model.safetensors")

    def add_source(model):
        model.secondary_weights = [DefaultModelLoader.Source(str(second), None, prefix="model.")]

    assert len(assert_loads_as_default(llama, prepare=add_source).loader.totals.reports) == 2


@pytest.mark.parametrize("place", [ALONE, TP2[1]])
def test_a_draft_model_with_a_manifest_of_its_own(llama, tmp_path, place):
    draft = write_checkpoint(tmp_path / "eagle", "llama", seed=1, num_hidden_layers=1)
    dropped = ("input_layernorm", NORM, "lm_head")
    joining = {"fc.weight": torch.randn(256, 512, dtype=torch.bfloat16)}

    def as_eagle(name, tensor):
        return joining if any(word in name for word in dropped) else {name.removeprefix("model."): tensor}

    rewrite(draft, as_eagle)
    manifest = str(tmp_path / "manifest.json")
    fstload.load(draft, "cpu", write_manifest=manifest)
    extra = {"check": {str(llama): None, str(draft): manifest}}
    speculation = dict(method="eagle", model=str(draft), num_speculative_tokens=2)
    loaded = assert_loads_as_default(llama, place, extra=extra, speculative_config=speculation)
    assert "Eagle" in type(loaded.model).__name__
    flip_last_byte(draft / "model.safetensors")
    with pytest.raises(fstload.IntegrityError):
        load(llama, "fst", place, extra=extra, speculative_config=speculation)


@pytest.mark.parametrize(
    ("place", "extra", "share"),
    [
        (ALONE, {}, "auto"),
        (TP2[1], {}, "on"),
        (PP2[0], {}, "on"),
        (TP2[1], {"share": "off"}, "off"),
        (TP2[1], {"direct": "ON"}, "auto"),
    ],
)
def test_several_ranks_share_their_reads_unless_told_otherwise(llama, place, extra, share):
    (report,) = load(llama, "fst", place, extra=extra).loader.totals.reports
    assert report["share"] == share


def test_other_formats_are_left_to_vllm(checkpoint, llama, log):
    torch.save(load_file(llama / "model.safetensors"), llama / "pytorch_model.bin")
    (llama / "model.safetensors").unlink()
    assert_same(load(llama, "fst"), load(checkpoint("llama"), "auto"))
    assert "vLLM reads it itself, unverified" in log[0]
    with pytest.raises(fstload.UnavailableError, match="cannot make the checks"):
        load(llama, "fst", extra={"check": "manifest.json"})


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3_moe"])
@pytest.mark.parametrize("door", ["load_weights", "get_all_weights", "reload_model"])
def test_reloading(checkpoint, tmp_path, monkeypatch, model_type, door):
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
    from vllm.model_executor.model_loader import DefaultModelLoader

    if not hasattr(DefaultModelLoader, door):
        pytest.skip(f"this vLLM has no {door}")
    # A reload ends by repacking each layer, with kernels that are not installed.
    for method in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod, UnquantizedFusedMoEMethod):
        monkeypatch.setattr(method, "process_weights_after_loading", lambda *_: None)
    monkeypatch.setattr(
        "vllm.model_executor.layers.vocab_parallel_embedding.dispatch_cpu_unquantized_gemm",
        lambda *_, **__: None,
    )
    write_checkpoint(tmp_path, model_type, seed=1)
    results = [load(checkpoint(model_type), load_format, TP2[1]) for load_format in ("fst", "auto")]
    before = {name: tensor.clone() for name, tensor in results[0].tensors.items()}
    for each in results:
        model_config = each.config.model_config
        model_config.model = str(tmp_path)
        with acting_as(TP2[1], each.config):
            if door == "load_weights":
                each.loader.load_weights(each.model, model_config)
            elif door == "get_all_weights":
                each.model.load_weights(each.loader.get_all_weights(model_config, each.model))
            else:
                each.loader.reload_model(each.config, model_config, each.model)
    assert_same(*results)
    assert not torch.equal(results[0].tensors[NORM], before[NORM])
    if door == "load_weights":
        assert results[0].loader.totals.unrecorded == {}


def test_a_release_that_does_not_fit_is_refused_only_when_fst_is_chosen(llama, monkeypatch):
    from vllm.model_executor.model_loader import DefaultModelLoader

    original = DefaultModelLoader._prepare_weights
    monkeypatch.setattr(
        DefaultModelLoader, "_prepare_weights", lambda *given, **named: original(*given, **named)
    )
    with pytest.raises(fstload.UnavailableError, match=r"does not fit vLLM .*_prepare_weights.*tested with"):
        load(llama, "fst")
    load(llama, "auto")


def test_the_entry_point_imports_neither_vllm_nor_pytorch():
    code = "import sys, fstload.vllm; print([name for name in ('vllm', 'torch') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], env=os.environ, text=True) == "[]\n"


def test_every_option_for_reading_works(llama):
    extra = dict(io="pread", direct="off", threads=2, chunk_size="64KiB", queue_depth=2, verify="fast")
    extra |= dict(verbose=False, allow_trailing_bytes=True, check_finite=True)
    assert_loads_as_default(llama, extra=extra)


def test_an_index_that_must_decide_but_lacks_a_tensor_is_refused(llama):
    tensors, down = load_file(llama / "model.safetensors"), "model.layers.0.mlp.down_proj.weight"
    (llama / "model.safetensors").rename(llama / "a.safetensors")
    save_file({NORM: tensors[NORM]}, llama / "b.safetensors")
    weight_map = {name: "a.safetensors" for name in tensors if name != down} | {NORM: "b.safetensors"}
    (llama / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(fstload.CheckpointError, match=down):
        load(llama, "fst")


def test_a_missing_numbered_file_is_refused_without_an_index(llama):
    (llama / "model.safetensors").rename(llama / "model-00001-of-00002.safetensors")
    with pytest.raises(fstload.CheckpointError, match="only 1 of the 2 files"):
        load(llama, "fst")
