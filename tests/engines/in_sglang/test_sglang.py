"""The SGLang plug-in, against SGLang's default loader."""

import json
import logging
import os
import shutil
import subprocess
import sys

import pytest
import sglang_rank
import torch
from architectures import write_checkpoint
from quantizations import write_quantized
from safetensors.torch import load_file, save_file
from sglang_rank import assert_loads_as_default, assert_same, load, update

import fstload

DENSE = "llama mistral qwen2 qwen3 phi3 gemma gemma3_text granite olmo2 cohere stablelm starcoder2 gpt2 opt"
MOE = "mixtral qwen2_moe qwen3_moe olmoe granitemoe glm4_moe llama4_text"
YARN = dict(rope_type="yarn", factor=2.0, original_max_position_embeddings=128, rope_theta=10000.0)


@pytest.fixture(scope="module", autouse=True)
def rank(entry_points, checkpoint, tmp_path_factory):
    sglang_rank.start(checkpoint("llama"), tmp_path_factory.mktemp("ranks") / "rendezvous")


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    # SGLang needs these of the released config, and transformers doesn't write them.
    released = dict(rope_parameters=YARN, moe_layer_freq=1, scoring_func="sigmoid")
    return write_checkpoint(tmp_path_factory.mktemp("deepseek"), "deepseek_v3", **released)


@pytest.fixture
def llama(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama"), tmp_path / "llama")


@pytest.mark.parametrize("model_type", [*DENSE.split(), *MOE.split(), "llava"])
def test_parameters_are_the_default_loaders(checkpoint, model_type):
    assert assert_loads_as_default(checkpoint(model_type)) > 0.95


@pytest.mark.parametrize("scheme", ["fp8", "fp8-block"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_fp8(tmp_path, model_type, scheme):
    write_quantized(tmp_path, model_type, scheme)
    assert assert_loads_as_default(tmp_path) > 0.95


def test_deepseek_keeps_out_of_its_thread_pool(deepseek):
    assert assert_loads_as_default(deepseek) > 0.8  # It joins q_a_proj and kv_a_proj itself.


def test_a_model_that_takes_all_tensors_first_is_left_to_pytorch_and_the_log_says_so(checkpoint, caplog):
    with caplog.at_level(logging.INFO, "sglang.fstload"):
        assert assert_loads_as_default(checkpoint("gpt_oss")) == 0
    assert "proof: none; PyTorch read" in caplog.text
    with pytest.raises(fstload.UnavailableError, match="cannot verify any"):
        load(checkpoint("gpt_oss"), "fst", {"verify": "full"})


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "gpt_oss"])
def test_a_packed_model_loads_with_fst_alone(checkpoint, tmp_path, model_type):
    source = shutil.copytree(checkpoint(model_type), tmp_path / "source")
    torch.save({}, source / "head.pt")
    fstload.load(source, "cpu", save=tmp_path / "packed", pack=True)
    ours = load(tmp_path / "packed", "fst")
    assert_same(ours, load(source, "auto"))
    assert (ours.loader.totals.unrecorded_bytes == 0) == (model_type != "gpt_oss")
    with pytest.raises((FileNotFoundError, RuntimeError), match=r"only-fst|Cannot find any"):
        load(tmp_path / "packed", "auto")


def test_two_ranks_with_whole_experts(checkpoint, deepseek, entry_points, tmp_path):
    folders = [checkpoint("qwen3_moe"), checkpoint("llama"), deepseek]
    environment = os.environ | {"PYTHONPATH": f"{entry_points}:{os.environ['PYTHONPATH']}"}
    ranks = [
        subprocess.Popen(
            [sys.executable, sglang_rank.__file__, str(rank), "2", "2", tmp_path / "rendezvous", *folders],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    for process in ranks:
        output, _ = process.communicate(timeout=600)
        assert process.returncode == 0
        assert min(json.loads(output.splitlines()[-1])) > 0.7


def damage(folder):
    with open(folder / "model.safetensors", "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"fst!")


def test_a_manifest_is_checked(llama, tmp_path):
    extra = {"check": str(tmp_path / "manifest.json"), "threads": 1}
    fstload.load(llama, "cpu", write_manifest=extra["check"])
    assert_loads_as_default(llama, extra)
    damage(llama)
    with pytest.raises(fstload.IntegrityError, match=r"model\.norm\.weight"):
        load(llama, "fst", extra)


def test_updates_and_their_rollbacks_keep_the_servers_options(llama, tmp_path):
    tuned, misshapen = (shutil.copytree(llama, tmp_path / name) for name in ("tuned", "misshapen"))
    weights = load_file(llama / "model.safetensors")
    save_file({name: 2 * each for name, each in weights.items()}, tuned / "model.safetensors")
    save_file(weights | {"model.norm.weight": torch.zeros(7)}, misshapen / "model.safetensors")
    manifests = {str(misshapen): None}
    for folder in (llama, tuned):
        manifests[str(folder)] = f"{folder}.json"
        fstload.load(folder, "cpu", write_manifest=f"{folder}.json")
    served = load(llama, "fst")

    assert update(served, llama, tuned, {"check": manifests})[0]
    assert_same(served, load(tuned, "auto"))
    damage(llama)
    succeeded, message = update(served, tuned, llama, {"check": manifests})
    assert not succeeded and "differ from the manifest" in message
    assert_same(served, load(tuned, "auto"))
    succeeded, message = update(served, llama, misshapen, {"check": manifests})
    assert not succeeded and "Rollback failed" in message and "differ from the manifest" in message


def test_other_formats_are_left_to_sglang(checkpoint, llama, caplog):
    torch.save(load_file(llama / "model.safetensors"), llama / "pytorch_model.bin")
    (llama / "model.safetensors").unlink()
    assert_same(load(llama, "fst"), load(checkpoint("llama"), "auto"))
    assert "SGLang reads it itself, unverified" in caplog.text
    with pytest.raises(fstload.UnavailableError, match="cannot make the checks"):
        load(llama, "fst", {"check": "manifest.json"})


def test_what_would_load_wrongly_is_refused(llama, tmp_path):
    fstload.load(llama, "cpu", tp=2, save=tmp_path / "ranks")
    with pytest.raises(fstload.UsageError, match="is a saved rank"):
        load(tmp_path / "ranks", "fst")
    with pytest.raises(fstload.UsageError, match="no option tp"):
        load(llama, "fst", {"tp": 2})
    (llama / "model.safetensors").rename(llama / "consolidated.safetensors")
    with pytest.raises(fstload.UsageError, match="--load-format mistral"):
        load(llama, "fst")


def test_a_family_that_expects_mistrals_names_is_refused_beside_hugging_faces_files(llama):
    loaded = load(llama, "fst")
    folder = shutil.copytree(llama, llama.with_name("Mistral-Small-4"))
    (folder / "params.json").write_text("{}")
    succeeded, message = update(loaded, llama, folder, {})
    assert not succeeded and "--load-format mistral" in message


def test_a_release_that_does_not_fit_is_refused_only_when_fst_is_chosen(llama, monkeypatch):
    monkeypatch.delattr("sglang.srt.model_loader.loader.loaded_checkpoint_files")
    load(llama, "auto")
    with pytest.raises(fstload.UnavailableError, match=r"does not fit SGLang .* no loaded_checkpoint_files"):
        load(llama, "fst")
