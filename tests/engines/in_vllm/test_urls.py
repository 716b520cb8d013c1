"""A URL as vLLM's model."""

import os
import pickle
import runpy
import shutil
from pathlib import Path

import pytest
from harness import ALONE, TP2, assert_same, flip_last_byte, load

import fstload
from fstload.vllm import urls
from fstload.vllm.offline import configure
from fstload.vllm.shard import main as write_shards

servers = runpy.run_path(str(Path(__file__).parents[2] / "e2e" / "servers.py"))
URL = "s3://bucket/llama"


@pytest.fixture
def llama(checkpoint, tmp_path, monkeypatch):
    """The folder that URL names."""
    with servers["Unruly"](tmp_path) as server:
        environment = servers["clean_environment"](tmp_path / "home") | {"AWS_ENDPOINT_URL": server.url}
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        yield shutil.copytree(checkpoint("llama"), tmp_path / "llama")


@pytest.mark.parametrize("place", [ALONE, TP2[1]])
def test_a_url_loads_as_its_folder(llama, tmp_path, place):
    ours = load(URL, "fst", place)
    assert_same(ours, load(llama, "auto", place))
    assert [(report["io"], report["proof"]) for report in ours.loader.totals.reports] == [
        ("http", "checksummed")
    ]
    assert ours.config.model_config.served_model_name == URL
    # Only the weights' version is kept, and none of their bytes.
    assert [path.suffix for path in (tmp_path / "home").rglob("*.safetensors*")] == [".record"]


def test_a_worker_learns_the_url_from_its_config(llama):
    from vllm.model_executor.model_loader import get_model_loader

    config = configure(URL, ALONE, load_format="fst")
    sent = pickle.dumps(config.load_config)
    urls.remote_models.clear()
    get_model_loader(pickle.loads(sent))
    assert urls.remote_models[config.model_config.model].url == URL


def test_a_web_server_serves_while_the_hub_is_offline(llama, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    url = os.environ["AWS_ENDPOINT_URL"] + "/llama"
    assert configure(url, ALONE, load_format="fst").model_config.served_model_name == url


def test_a_download_is_finished_by_one_rank_and_used_by_the_next_start(llama, tmp_path):
    extra = {"download": str(tmp_path / "kept")}
    load(URL, "fst", TP2[0], extra)
    assert (tmp_path / "kept/model.safetensors").read_bytes() == (llama / "model.safetensors").read_bytes()
    again = load(URL, "fst", TP2[1], extra)
    assert_same(again, load(llama, "auto", TP2[1]))
    assert again.loader.totals.sum_of("bytes_fetched") == 0


def test_a_manifest_is_checked(llama, tmp_path):
    fstload.load(llama, "cpu", write_manifest=tmp_path / "manifest.json")
    flip_last_byte(llama / "model.safetensors")
    with pytest.raises(fstload.IntegrityError):
        load(URL, "fst", extra={"check": {URL: str(tmp_path / "manifest.json")}})


def test_weights_that_changed_since_the_config_was_read_are_refused(llama):
    with pytest.raises(fstload.CheckpointError, match="changed on the server"):
        load(URL, "fst", prepare=lambda model: flip_last_byte(llama / "model.safetensors"))


def test_packed_models_and_shards(llama, tmp_path):
    fstload.load(llama, "cpu", save=tmp_path / "packed", pack=True)
    assert_same(load("s3://bucket/packed", "fst"), load(llama, "auto"))
    assert write_shards([str(llama), str(tmp_path / "shards"), "--tp", "2", "--dtype", "bfloat16"]) == 0
    assert_same(load("s3://bucket/shards", "fst", TP2[1]), load(tmp_path / "shards", "fst", TP2[1]))
