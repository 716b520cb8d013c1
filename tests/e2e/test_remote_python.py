"""URLs at each door of the Python package."""

import os
import signal
import threading

import pytest
from harness import DEVICE, crc
from saving import files, write_model
from servers import SECRET, cut

pytest.importorskip("fstload", exc_type=ModuleNotFoundError)

import torch
import transformers
from safetensors.torch import load_file

import fstload.torch
from fstload.transformers import from_pretrained


@pytest.fixture(autouse=True)
def environment(client, monkeypatch):
    for name, value in client.env.items():
        monkeypatch.setenv(name, value)


def checksums(tensors):
    return {name: crc(it.cpu().reshape(-1).view(torch.uint8).numpy()) for name, it in tensors.items()}


def test_every_door(site):
    expected = load_file(write_model(site) / "model.safetensors")
    filled = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    fstload.torch.load_into(filled, "hf://org/name")
    with fstload.safe_open("s3://bucket/model.safetensors", "pt") as file:
        opened = file.get_tensors()
    loaded = fstload.torch.load("s3://bucket", DEVICE)
    iterated = dict(fstload.torch.iterate("hf://org/name", DEVICE))
    assert all(checksums(each) == checksums(expected) for each in (filled, opened, loaded, iterated))


def test_a_mismatch_names_the_url_without_its_secrets(server, site):
    write_model(site)
    url = server.url.replace("//", f"//me:{SECRET}@") + f"/?sig={SECRET}"
    with pytest.raises(fstload.StateDictError, match=server.url) as raised:
        fstload.torch.load_into({"absent": torch.zeros(1)}, url)
    assert SECRET not in str(raised.value)


def test_an_iterator_keeps_what_it_reads(site, wide, tmp_path):
    for _ in fstload.iterate("s3://bucket", "cpu", budget="12MiB", download=tmp_path / "kept"):
        pass
    assert files(tmp_path / "kept") == files(site)


def test_blocks_that_are_lost_from_an_open_download_are_fetched_again(wide, tmp_path):
    checkpoint = fstload.open("s3://bucket", download=tmp_path / "kept")
    name, into = "model.layers.0.mlp.up_proj.weight", torch.zeros(2048, 1024, dtype=torch.float16)
    checkpoint.read_into([(name, into)])
    (unfinished,) = (tmp_path / "kept").glob("*.incomplete")
    # As when it is removed, and the next one gets the same inode and its last block first.
    size = unfinished.stat().st_size
    os.truncate(unfinished, 0)
    os.truncate(unfinished, size)
    checkpoint.read_into([(name, into)])
    assert checksums({name: into}) == {name: wide[0][name][2]}


def test_a_forked_child_has_connections_of_its_own(server, wide):
    name = "model.layers.1.mlp.up_proj.weight"
    checkpoint = fstload.open("s3://bucket")
    ports_of_parent = {request.port for request in server.requests}
    server.requests.clear()
    into = bytearray(2048 * 1024 * 2)
    if (child := os.fork()) == 0:
        try:
            checkpoint.read_into([(name, torch.frombuffer(into, dtype=torch.float16).view(2048, 1024))])
        finally:
            os._exit(crc(into) != wide[0][name][2])
    assert os.waitpid(child, 0)[1] == 0
    assert ports_of_parent.isdisjoint(request.port for request in server.requests)


def test_ctrl_c_while_opening(server, wide):
    main = threading.main_thread().ident
    server.meddle = lambda request, reply: signal.pthread_kill(main, signal.SIGINT) or cut(reply, "silent")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fstload.open("s3://bucket", timeout=80_000)
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("downloads", [False, True])
def test_from_pretrained(server, site, tmp_path, downloads):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    original = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **sizes))
    original.save_pretrained(site, max_shard_size=4000)
    options = {"download": tmp_path / "kept"} if downloads else {}
    model = from_pretrained(transformers.AutoModelForCausalLM, f"{server.url}?sig={SECRET}", **options)
    assert checksums(model.state_dict()) == checksums(original.state_dict())
    assert model.name_or_path == server.url
    assert not downloads or files(tmp_path / "kept") == files(site)
    assert not list((tmp_path / "home").rglob("*.safetensors"))
