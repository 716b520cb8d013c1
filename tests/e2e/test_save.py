"""--save: what it writes, what it refuses to overwrite, and how its files load again."""

import json
import os
import re
import resource
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from checkpoints import INDEX
from harness import crc, read_safetensors, summary, write_safetensors
from safetensors import safe_open
from saving import CONFIG, files, hidden, limit, shard, write_model

FIXTURE = Path(__file__).parent / "fixtures" / "saved-v1"


def metadata(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def test_the_reference_reads_what_was_loaded(fst, model, out):
    loaded = fst.tensors(model, "--tp", 4, "--save", out)
    assert sorted(os.listdir(out)) == ["config.json", *map(shard, range(4)), INDEX, "tokenizer.json"]
    for rank in range(4):
        path = out / shard(rank)
        tensors, notes = read_safetensors(path), metadata(path)
        assert summary(tensors) == loaded[rank]
        assert (8 + struct.unpack("<Q", path.read_bytes()[:8])[0]) % 4096 == 0
        assert re.fullmatch("[0-9a-f]+", notes.pop("fst.rank_digest"))
        assert "tp=4" in notes.pop("fst.settings")
        assert {key: value for key, value in notes.items() if not key.startswith("fst.origin")} == {
            "format": "pt",
            "fst.version": "1",
            "fst.tp": "4",
            "fst.rank": str(rank),
            "fst.part": "0",
            "fst.parts": "1",
            "fst.set": metadata(out / shard(0))["fst.set"],
            **{f"fst.crc32.{name}": crc(data) for name, (_, _, data) in tensors.items()},
        }
    assert fst.tensors(out) == loaded
    assert fst.tensors(out, "--rank", 2) == {2: loaded[2]}
    assert not hidden(out)


def test_one_rank_saves_the_source_bytes(fst, model, out):
    fst.report(model, "--save", f"{out}/")
    assert read_safetensors(out / shard(0)) == read_safetensors(model / "model.safetensors")


@pytest.mark.parametrize(
    "options",
    [("--tp", 4), ("--tp", 2, "--layout", "vllm", "--dtype", "bf16"), ("--quantize", "int8")],
    ids=str,
)
def test_streamed_and_unverified_saves_equal_a_resident_one(fst, model, tmp_path, options):
    fst.report(model, *options, "--save", tmp_path / "a")
    fst.report(model, *options, "--save", tmp_path / "b", "--stream", "--chunk-size", "4K", "--threads", 3)
    fst.report(model, *options, "--save", tmp_path / "c", "--stream", "--verify", "off")
    assert files(tmp_path / "a") == files(tmp_path / "b") == files(tmp_path / "c")


def test_many_ranks_need_few_descriptors(fst, tmp_path, out):
    source = write_safetensors(tmp_path / "in" / "model.safetensors", {"w": ("U8", [5], b"hello")})
    (source.parent / "config.json").write_text(
        json.dumps({**CONFIG, "num_attention_heads": 128, "head_dim": 1})
    )
    fst.report(
        source,
        "--tp",
        128,
        "--save",
        out,
        "--device",
        "cpu",
        "--threads",
        2,
        preexec_fn=limit(resource.RLIMIT_NOFILE, 100),
    )
    assert [read_safetensors(out / shard(rank)) for rank in range(128)] == [read_safetensors(source)] * 128


@pytest.mark.parametrize("stream", [(), ("--stream",)], ids=["resident", "stream"])
def test_padded_rows_are_saved_dense_and_padded_again(fst, model, out, stream):
    name = "model.layers.0.mlp.gate_proj.weight"
    tensors = {
        name: ("F8_E4M3", [8, 512], os.urandom(4096)),
        f"{name}_scale": ("F32", [], struct.pack("f", 2)),
    }
    write_safetensors(model / "model.safetensors", tensors)
    fst.report(model, "--pad-rows", "--save", out, *stream)
    assert read_safetensors(out / shard(0)) == tensors
    dense, padded = (fst.report(out, *options)["ranks"][0] for options in [(), ("--pad-rows",)])
    assert padded["memory_bytes"] - dense["memory_bytes"] == 8 * 256
    assert fst.tensors(out, "--pad-rows") == {0: summary(tensors)}


def test_a_flipped_byte_fails_its_stored_checksum(fst, model, out):
    fst.report(model, "--tp", 2, "--save", out)
    data = bytearray((out / shard(1)).read_bytes())
    length = struct.unpack("<Q", data[:8])[0]
    name = "model.layers.0.mlp.up_proj.weight"
    data[8 + length + json.loads(data[8 : 8 + length])[name]["data_offsets"][0] + 100] ^= 1
    (out / shard(1)).write_bytes(data)
    for options in [(), ("--stream",), ("--dtype", "f32"), ("--save", out.parent / "again")]:
        assert name in fst.error(4, out, *options)
    assert os.listdir(out.parent) == ["out"]


def test_a_folder_saved_by_vllm_loads(fst, tmp_path):
    ranks = {rank: {"qkv_proj.weight": ("U8", [2, 2], bytes([rank] * 4))} for rank in range(2)}
    for rank, tensors in ranks.items():
        write_safetensors(tmp_path / shard(rank), tensors)
    assert fst.tensors(tmp_path) == {rank: summary(tensors) for rank, tensors in ranks.items()}


def test_a_version_1_folder_loads(fst):
    """Saved by fst-load --tp 2 from a 2 x 4 down_proj and a norm, both of bytes counting from 0."""
    ranks = fst.tensors(FIXTURE)
    for rank in 0, 1:
        columns = np.arange(8, dtype=np.uint8).reshape(2, 4)[:, 2 * rank : 2 * rank + 2]
        assert ranks[rank] == {
            "model.layers.0.mlp.down_proj.weight": ("U8", [2, 2], crc(columns.tobytes())),
            "model.norm.weight": ("U8", [2], crc(b"\0\1")),
        }


def test_config_and_tokenizer_files_are_copied_as_they_are(fst, model, tmp_path, out):
    (model / "config.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(CONFIG, indent=1).encode() + b"\r\n")
    (tmp_path / "blob").write_bytes(b"\0\xff pieces")
    (model / "tokenizer.model").symlink_to(tmp_path / "blob")
    wanted = ["config.json", "tokenizer.json", "tokenizer.model", "merges.txt", "generation_config.json"]
    for name in [*wanted[3:], "pytorch_model.bin", "pytorch_model.bin.index.json"]:
        (model / name).write_text("{}")
    fst.report(model, "--save", out)
    assert sorted(os.listdir(out)) == sorted([*wanted, shard(0), INDEX])
    for name in wanted:
        assert (out / name).read_bytes() == (model / name).read_bytes() and not (out / name).is_symlink()


def test_the_config_follows_a_chain_of_conversions(fst, model, tmp_path):
    def convert(source, name, *options):
        fst.report(source, *options, "--save", tmp_path / name)
        return json.loads((tmp_path / name / "config.json").read_text())

    (model / "config.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(CONFIG, indent=1).encode() + b"\r\n")
    assert convert(model, "cast", "--dtype", "f32") == {**CONFIG, "torch_dtype": "float32"}

    scheme = convert(model, "int8", "--quantize", "int8", "--scale", "tensor")["quantization_config"]
    weights = scheme["config_groups"]["group_0"]["weights"]
    assert (scheme["format"], weights["type"], weights["strategy"]) == ("int-quantized", "int", "tensor")

    config = convert(model, "fp8", "--quantize", "fp8", "--tp", 2)
    scheme = config.pop("quantization_config")
    weights = scheme["config_groups"]["group_0"]["weights"]
    assert config == CONFIG
    assert (scheme["quant_method"], scheme["format"]) == ("compressed-tensors", "float-quantized")
    assert weights == {
        "num_bits": 8,
        "type": "float",
        "strategy": "channel",
        "symmetric": True,
        "dynamic": False,
    }
    assert scheme["ignore"] == ["lm_head", "model.embed_tokens"]

    assert convert(tmp_path / "fp8", "fnuz", "--fp8", "fnuz")["quantization_config"] == {
        **scheme,
        "fmt": "e4m3fnuz",
    }
    assert convert(tmp_path / "fnuz", "plain", "--dequantize") == {**CONFIG, "torch_dtype": "bfloat16"}
    notes = metadata(tmp_path / "plain" / shard(1))
    assert notes["fst.tp"] == "2" and re.search("quantize.*fnuz.*dequantize", notes["fst.settings"])


def test_a_manifest_that_has_no_place_is_refused_before_the_save(fst, model, tmp_path, out):
    assert "doesn't exist" in fst.error(
        1, model, "--save", out, "--write-manifest", tmp_path / "pla" / "m.json"
    )
    assert "is a folder" in fst.error(2, model, "--save", out, "--write-manifest", out)
    assert not out.parent.exists()
    fst.report(model, "--save", out, "--write-manifest", out / "m.json")
    assert "m.json" in files(out)


def test_a_dry_run_writes_nothing(fst, model, out):
    fst.report(model, "--save", out, "--dry-run")
    assert not out.parent.exists()


@pytest.mark.parametrize("subfolder", [False, True], ids=["flat", "with a subfolder"])
def test_force_replaces_output_and_nothing_else(fst, model, tmp_path, out, subfolder):
    fst.report(model, "--tp", 4, "--save", out)
    (out / "notes.txt").write_text("mine")
    (out / "link").symlink_to("nowhere")
    out.chmod(0o750)
    if subfolder:
        inode = write_model(out / "sub").stat().st_ino
    before = files(out)
    newer = write_model(tmp_path / "newer", seed=1)
    assert "--force" in fst.error(2, newer, "--tp", 2, "--save", out)
    assert files(out) == before

    fst.report(newer, "--tp", 2, "--save", tmp_path / "fresh")
    fst.report(newer, "--tp", 2, "--save", out, "--force")
    assert files(out) == {**files(tmp_path / "fresh"), "notes.txt": b"mine"}
    assert os.readlink(out / "link") == "nowhere" and out.stat().st_mode & 0o777 == 0o750
    assert not subfolder or (files(out / "sub"), (out / "sub").stat().st_ino) == (files(model), inode)
    assert not hidden(out)


def test_a_different_config_in_the_folder_needs_force(fst, model, out):
    out.mkdir(parents=True)
    (out / "config.json").write_text("{}")
    assert "config.json" in fst.error(2, model, "--save", out)
    assert files(out) == {"config.json": b"{}"}


def test_the_working_directory_and_a_link_stay_what_they_are(fst, model, tmp_path, out):
    out.mkdir(parents=True)
    inode = out.stat().st_ino
    fst.report(model, "--save", ".", cwd=out)
    assert out.stat().st_ino == inode and shard(0) in files(out)
    (tmp_path / "link").symlink_to(out)
    fst.report(model, "--tp", 2, "--save", tmp_path / "link", "--force")
    assert (tmp_path / "link").is_symlink() and shard(1) in files(out)


def test_the_input_is_never_overwritten(fst, model, tmp_path, out):
    fst.report(model, "--save", out)
    before = files(out), files(model)
    (tmp_path / "alias").symlink_to(out)
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "model.safetensors").symlink_to(out / shard(0))
    borrower = write_model(tmp_path / "borrower")
    (borrower / "config.json").unlink()
    (borrower / "config.json").symlink_to(out / "config.json")
    for source, target in [
        (model, model),
        (model / "model.safetensors", model),
        (out, out / ".." / "out"),
        (out, tmp_path / "alias"),
        (tmp_path / "links", out),
        (borrower, out),
    ]:
        assert "input" in fst.error(2, source, "--dtype", "f32", "--save", target, "--force")
    assert "not a folder" in fst.error(2, model, "--save", model / "model.safetensors", "--force")
    assert (files(out), files(model)) == before


def test_ranks_saved_by_separate_processes_equal_one_save(fst, model, tmp_path, out):
    def save_each_rank(tp, *options):
        options = (model, "--tp", tp, "--quantize", "fp8", *options)
        commands = [fst.command(*options, "--rank", rank, "--save", out) for rank in range(tp)]
        processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for command in commands]
        assert [process.wait() for process in processes] == [0] * tp
        fst.report(*options, "--save", tmp_path / f"whole{tp}")
        assert files(out) == files(tmp_path / f"whole{tp}") and not hidden(out)

    save_each_rank(4)
    save_each_rank(2, "--force")


@pytest.mark.parametrize("difference", [("--layout", "vllm"), ("--exclude", "odd")], ids=str)
def test_ranks_of_different_saves_do_not_mix_unnoticed(fst, model, out, difference):
    fst.report(model, "--tp", 2, "--rank", 0, "--save", out)
    assert "rank 1" in fst.error(3, out)
    other = (model, "--tp", 2, "--rank", 1, *difference, "--save", out)
    assert "--force" in fst.error(2, *other)
    fst.report(*other, "--force")
    fst.error(3, out)
