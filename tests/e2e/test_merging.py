"""Saved ranks, merged into the original tensors and split again for other numbers of ranks."""

import json
import random
import struct

import pytest
import sharding_oracle as oracle
from checkpoints import assert_mentions, write_json
from harness import crc, listed, read_safetensors, summary, write_safetensors
from safetensors import safe_open
from saving import files, shard

K = "model.layers.0.self_attn.k_proj.weight"
NORM = "model.norm.weight"


def save(fst, source, folder, *options):
    fst.report(source, *options, "--stream", "--save", folder)
    return folder


def original(folder):
    return {0: summary(read_safetensors(*folder.glob("*.safetensors")))}


def rewrite(path, change):
    """Calls change(tensors, metadata), and writes the file again."""
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    length = struct.unpack("<Q", path.read_bytes()[:8])[0]
    header, found = json.loads(path.read_bytes()[8 : 8 + length]), read_safetensors(path)
    tensors = {name: found[name] for name in header if name in found}
    change(tensors, metadata)
    write_safetensors(path, tensors, metadata)


def change_value(path, name, with_checksum):
    def change(tensors, metadata):
        dtype, shape, data = tensors[name]
        tensors[name] = dtype, shape, data[:-1] + bytes([data[-1] ^ 1])
        if with_checksum:
            metadata[f"fst.crc32.{name}"] = crc(tensors[name][2])

    rewrite(path, change)


@pytest.mark.parametrize(
    ("family", "formats", "saved_with", "loaded_with"),
    [
        ("qwen2", ("bf16", "block", "tensor", "gptq", "awq", "packed"), "--tp 8", "--tp 2"),
        ("phi3", ("bf16", "block", "int8_group"), "--tp 4", "--tp 8 --pad-rows"),
        ("gpt2", (), "--tp 2", "--tp 4 --layout vllm"),
        ("deepseek_v3", ("block",), "--tp 4 --ep", "--tp 2 --layout vllm --pad-rows"),
        ("stacked", ("bf16", "channel"), "--tp 2 --ep", "--tp 4 --pad-rows"),
        ("stacked", ("bf16", "block"), "--tp 4", "--tp 2 --ep"),
        ("gpt_oss", ("packed",), "--tp 8", "--tp 2 --layout vllm"),
    ],
)
def test_ranks_give_back_the_original(fst, tmp_path, family, formats, saved_with, loaded_with):
    source = oracle.make_model(family, formats).write(tmp_path / "source")
    ranks = save(fst, source, tmp_path / "ranks", *saved_with.split())
    assert fst.tensors(ranks, "--tp", 1, "--chunk-size", "20KiB") == original(source)
    assert fst.tensors(ranks, *loaded_with.split()) == fst.tensors(source, *loaded_with.split())
    again = save(fst, ranks, tmp_path / "again", *loaded_with.replace("--layout vllm", "").split())
    assert fst.tensors(again, "--tp", 1) == original(source)


@pytest.fixture
def ranks(fst, model, tmp_path):
    """Each key-value head is on two of the four, and the last holds padding of the vocabulary."""
    return save(fst, model, tmp_path / "ranks", "--tp", 4)


def test_a_merged_save_holds_the_original_bytes(fst, model, ranks, tmp_path):
    for stream in ([], ["--stream"]):
        fst.report(ranks, "--tp", 1, *stream, "--save", tmp_path / "whole", "--force")
        assert read_safetensors(tmp_path / "whole" / shard(0)) == read_safetensors(
            model / "model.safetensors"
        )
    assert fst.tensors(tmp_path / "whole", "--tp", 2) == fst.tensors(model, "--tp", 2)


@pytest.mark.parametrize(
    "options",
    [
        "--tp 1 --rank 0",
        "--tp 2 --rank 1 --stream",
        "--tp 2 --include *.self_attn.* --exclude *.o_proj.*",
        "--tp 2 --dtype bf16 --verify full",
        "--tp 1 --layout vllm --verify full --io pread",
    ],
)
def test_options_mean_what_they_do_for_the_original(fst, model, ranks, tmp_path, options):
    expected = fst.tensors(model, *options.split(), "--write-manifest", tmp_path / "m.json")
    report = fst.report(ranks, *options.split(), "--check", tmp_path / "m.json")
    assert {rank["rank"]: listed(rank) for rank in report["ranks"]} == expected
    assert {"ranks-merged", "stored-checksums", "manifest-equal"} <= {
        d["code"] for d in report["diagnostics"]
    }


def test_a_launchers_processes_split_the_ranks_again(fst, model, ranks):
    second = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    assert fst.tensors(ranks, "--tp", 2, env=second) == fst.tensors(model, "--tp", 2, "--rank", 1)
    assert fst.tensors(ranks, "--tp", 1, env=second | {"WORLD_SIZE": "4"}) == original(model)


def test_one_process_or_several_write_the_same_files(fst, model, ranks, tmp_path):
    for name, source, options in (("a", ranks, ["--tp", 2]), ("b", tmp_path / "a", ["--dtype", "f32"])):
        for rank in (1, 0):
            save(fst, source, tmp_path / f"{name}-by-rank", *options, "--rank", rank)
        assert files(save(fst, source, tmp_path / name, *options)) == files(tmp_path / f"{name}-by-rank")
    assert fst.tensors(tmp_path / "b-by-rank", "--tp", 1) == fst.tensors(model, "--dtype", "f32")


@pytest.mark.parametrize(
    ("family", "form", "conversion"),
    [
        ("phi3", "bf16", "--quantize int8"),
        ("qwen3_moe", "bf16", "--quantize fp8 --scale tensor"),
        ("stacked", "block", "--dequantize"),
        ("phi3", "tensor", "--fp8 fnuz"),
    ],
)
def test_tensors_that_were_converted_when_saved(fst, tmp_path, family, form, conversion):
    source = oracle.make_model(family, (form,)).write(tmp_path / "source")
    ranks = save(fst, source, tmp_path / "ranks", "--tp", 4, "--guess", *conversion.split())
    for tp in (1, 2):
        assert fst.tensors(ranks, "--tp", tp) == fst.tensors(source, "--tp", tp, *conversion.split())


def test_empty_shares_and_packed_types_under_a_users_rules(fst, tmp_path):
    noise = random.Random(1).randbytes
    tensors = {
        "uneven.weight": ("I16", [5, 3], noise(30)),
        "nibbles.weight": ("F4", [3, 16], noise(24)),
        "nothing.weight": ("F32", [0, 8], b""),
        "tokens.weight": ("U8", [3, 2], noise(6)),
    }
    source = write_safetensors(tmp_path / "source/model.safetensors", tensors).parent
    write_json(source / "config.json", {"intermediate_size": 5})
    rules = [
        {"match": "uneven", "split": "column", "segments": ["intermediate"]},
        {"match": ["nibbles", "nothing"], "split": "row"},
        {"match": "tokens", "split": "vocabulary"},
    ]
    options = ["--rules", write_json(tmp_path / "rules.json", {"rules": rules})]
    ranks = save(fst, source, tmp_path / "ranks", "--tp", 4, *options)
    assert fst.tensors(ranks)[3]["uneven.weight"][1] == [0, 3]
    assert fst.tensors(ranks, "--tp", 1, "--verify", "full") == original(source)
    again = save(fst, ranks, tmp_path / "again", "--tp", 8, *options)
    assert fst.tensors(again) == fst.tensors(source, "--tp", 8, *options)
    assert fst.tensors(again, "--tp", 1) == original(source)


@pytest.mark.parametrize("name", [K, NORM, "step", "model.embed_tokens.weight"])
def test_damage_is_found_in_spare_copies_and_padding_too(fst, ranks, out, name):
    change_value(ranks / shard(3), name, with_checksum=False)
    assert_mentions(fst.error(4, ranks, "--tp", 1, "--save", out), name, shard(3))
    assert not out.exists()


def test_one_rank_checks_what_it_reads(fst, ranks):
    change_value(ranks / shard(2), K, with_checksum=False)
    assert_mentions(fst.error(4, ranks, "--tp", 2, "--rank", 1), K, shard(2))


@pytest.mark.parametrize("name", [K, NORM])
def test_copies_that_disagree_are_of_different_saves(fst, ranks, name):
    change_value(ranks / shard(1), name, with_checksum=True)
    for options in (["--tp", 1], [], ["--rank", 1]):
        assert_mentions(fst.error(3, ranks, *options), name, shard(0), shard(1), "different saves")


def test_every_rank_is_needed(fst, ranks):
    (ranks / shard(3)).unlink()
    for options in (["--tp", 1], ["--tp", 2, "--rank", 0]):
        message = fst.error(3, ranks, *options)
        assert "all of rank 3" in message and "--rank" not in message


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors, metadata: tensors.pop(NORM),
        lambda tensors, metadata: metadata.pop(f"fst.origin.{K}"),
        lambda tensors, metadata: metadata.update({f"fst.origin.{K}": "32,64;1,1024,1024,1024,0,1024"}),
        lambda tensors, metadata: metadata.update({f"fst.origin.{K}": f"32,64;{2**56},1,0,{2**56},0,1"}),
        lambda tensors, metadata: metadata.update({f"fst.origin.{K}": ";;"}),
    ],
    ids=["tensor-lost", "origin-lost", "origin-moved", "origin-too-large", "origin-malformed"],
)
def test_a_damaged_record_stops_only_the_merge(fst, ranks, change):
    rewrite(ranks / shard(1), change)
    assert "fst.origins" in fst.error(3, ranks, "--tp", 1)
    assert len(fst.tensors(ranks)) == 4


def test_what_cannot_be_exact_is_refused_with_a_remedy(fst, model, ranks, tmp_path):
    fused = save(fst, model, tmp_path / "fused", "--tp", 2, "--layout", "vllm")
    assert_mentions(fst.error(2, fused, "--tp", 1), "fused", "original checkpoint")
    for rank in (0, 1):
        write_safetensors(tmp_path / "vllm" / shard(rank), {"w": ("U8", [1], b"x")})
    assert_mentions(fst.error(2, tmp_path / "vllm", "--tp", 4, "--rank", 1), "by vLLM", "original checkpoint")

    quantized = save(fst, model, tmp_path / "quantized", "--tp", 2, "--quantize", "int8")
    for number, (source, option) in enumerate(
        [(ranks, ["--quantize", "int8"]), (quantized, ["--dequantize"])]
    ):
        assert_mentions(fst.error(2, source, "--tp", 1, *option), option[0], "--tp 1 --save")
        whole = save(fst, source, tmp_path / f"whole-{number}", "--tp", 1)
        assert fst.tensors(whole, *option)[0][K][:2] == (["I8", "BF16"][number], [32, 64])


def as_release_0_1_saved(ranks, source, tp):
    """Takes the origins out of the files, and gives them the id that 0.1 made of the source's header."""
    with safe_open(ranks / shard(0), "numpy") as file:
        items = [tp, file.metadata()["fst.settings"]]
    for name, (dtype, shape, _) in source.items():
        items += [name, dtype, len(shape), *shape]
    state = 0xCBF29CE484222325
    for item in items:
        text = item.encode() if isinstance(item, str) else b""
        for byte in struct.pack("<Q", len(text) or item) + text:
            state = (state ^ byte) * 0x100000001B3 % 2**64

    def change(tensors, metadata):
        for key in [key for key in metadata if key.startswith("fst.origin")]:
            del metadata[key]
        metadata["fst.set"] = f"{state:016x}"

    for rank in range(tp):
        rewrite(ranks / shard(rank), change)
    return ranks


@pytest.mark.parametrize(
    ("family", "form", "options"),
    [
        ("qwen2", "bf16", "--dtype f32"),
        ("gpt2", "", ""),
        ("deepseek_v3", "block", "--ep"),
        ("gpt_oss", "packed", ""),
    ],
)
def test_ranks_of_release_0_1_merge_if_their_id_confirms_the_shapes(fst, tmp_path, family, form, options):
    model = oracle.make_model(family, (form,))
    tensors = {name: oracle.stored(model.tensors[name].data) for name in sorted(model.tensors)}
    if "--dtype" in options:
        del tensors["model.rotary_emb.inv_freq"]  # a cast hides which types were mixed
    source = write_safetensors(tmp_path / "source/model.safetensors", tensors).parent
    write_json(source / "config.json", model.config | {"vocab_size": oracle.VOCAB})
    ranks = as_release_0_1_saved(
        save(fst, source, tmp_path / "ranks", "--tp", 4, *options.split()), tensors, 4
    )
    expected = fst.tensors(source, *options.split())
    assert fst.tensors(ranks, "--tp", 1) == expected
    assert fst.tensors(save(fst, ranks, tmp_path / "again", "--tp", 2), "--tp", 1) == expected

    # The padding would hide that the last token is lost.
    write_json(ranks / "config.json", model.config | {"vocab_size": oracle.VOCAB - 1})
    assert_mentions(fst.error(2, ranks, "--tp", 1), "release 0.1", "original checkpoint")
    assert len(fst.tensors(ranks)) == 4


def test_python_merges_too(model, ranks):
    pytest.importorskip("fstload", exc_type=ModuleNotFoundError)
    import safetensors.torch

    import fstload.torch

    expected = safetensors.torch.load_file(model / "model.safetensors")
    for merged in (
        fstload.torch.load(ranks, "cpu", tp=1),
        dict(fstload.torch.iterate(ranks, tp=1, device="cpu")),
    ):
        assert merged.keys() == expected.keys()
        assert all(merged[name].equal(tensor) for name, tensor in expected.items())
    assert fstload.torch.load(ranks, "cpu", tp=2, rank=1)[K].equal(expected[K][16:])
    target = {K: expected[K].new_zeros(32, 64)}
    fstload.torch.load_into(target, ranks, tp=1, strict=False)
    assert target[K].equal(expected[K])
    with pytest.raises(fstload.UsageError, match="tp"):  # and not one rank's slice
        fstload.safe_open(ranks, "pt", tp=1, rank=0).get_tensor(K)
