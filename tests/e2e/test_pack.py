"""--save --pack, and loading what it writes."""

import hashlib
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import (
    BITS,
    has_direct_reads,
    needs_simulation,
    read_safetensors,
    simulated,
    summary,
    write_safetensors,
)
from packed_reader import FRAME, read_head, unpack
from packing import normal, packed, weights_in, write_llama
from saving import files, hidden, remarks, shard

SPECIAL = {  # NaNs with payloads, infinities, subnormals, zeros and the largest values
    "F8_E4M3": np.array([0x7F, 0xFF, 0x01, 0x87, 0x00, 0x80, 0x7E], np.uint8),
    "F16": np.array([0x7E01, 0xFC01, 0x7C00, 0xFC00, 0x0001, 0x83FF, 0x8000, 0x7BFF], np.uint16),
    "BF16": np.array([0x7FC1, 0xFF81, 0x7F80, 0xFF80, 0x0001, 0x807F, 0x8000, 0x7F7F], np.uint16),
    "F32": np.array([0x7FC00001, 0xFF800001, 0x7F800000, 0xFF800000, 1, 0x807FFFFF, 1 << 31], np.uint32),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    write_llama(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture(scope="module")
def packed_llama(fst, llama, tmp_path_factory):
    fst.report(llama, "--save", folder := tmp_path_factory.mktemp("packed"), "--pack")
    return folder


def size_packed(fst, tmp_path, tensors):
    """Packs the tensors, proves that they come back, and gives the packed size over the plain one."""
    source = write_safetensors(tmp_path / "in" / "model.safetensors", tensors, data_start=1)
    fst.report(source, "--save", tmp_path / "packed", "--pack")
    (tmp_path / "by-spec").write_bytes(unpack((tmp_path / "packed" / packed()).read_bytes()))
    fst.report(tmp_path / "packed", "--save", tmp_path / "again")
    for path in tmp_path / "by-spec", tmp_path / "again" / shard(0):
        assert read_safetensors(path) == read_safetensors(source)
    assert fst.tensors(tmp_path / "packed", "--verify", "full") == {0: summary(tensors)}
    return (tmp_path / "packed" / packed()).stat().st_size / (tmp_path / "again" / shard(0)).stat().st_size


def test_every_type_and_odd_size_comes_back(fst, tmp_path):
    rng, tensors = random.Random(0), {}
    for dtype, bits in BITS.items():
        for count in 0, 1, 7, 40_001:
            count *= 8 // math.gcd(bits, 8)
            data = bytes(rng.choices(b"\0\1" if dtype == "BOOL" else b"\0\1\x3c\xff", k=count * bits // 8))
            tensors[f"{dtype}.{count}"] = (dtype, [count], data)
    assert size_packed(fst, tmp_path, tensors) < 0.9


@pytest.mark.parametrize(("dtype", "most"), [("BF16", 0.68), ("F8_E4M3", 0.85), ("F16", 0.86), ("F32", 0.84)])
def test_normal_weights_shrink_and_special_values_survive(fst, tmp_path, dtype, most):
    values = np.frombuffer(normal(dtype, 8 * 8 * FRAME // BITS[dtype] + 5), SPECIAL[dtype].dtype).copy()
    values[::5003] = np.resize(SPECIAL[dtype], len(values[::5003]))
    assert size_packed(fst, tmp_path, {"w": (dtype, [len(values)], values.tobytes())}) < most


def test_noise_is_stored_plain(fst, tmp_path):
    tensors = {"w": ("BF16", [2 * FRAME + 1], random.Random(0).randbytes(4 * FRAME + 2))}
    assert size_packed(fst, tmp_path, tensors) < 1.0002
    assert not read_head((tmp_path / "packed" / packed()).read_bytes())[2]["method"].any()


@pytest.mark.parametrize("size", [0, 1, 16, FRAME - 1, FRAME, FRAME + 1])
def test_data_that_ends_anywhere_in_a_frame(fst, tmp_path, size):
    size_packed(fst, tmp_path, {"w": ("U8", [size], bytes(size))})


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--tp 4",
        "--tp 2 --layout vllm --pad-rows",
        "--dtype f32",
        "--quantize fp8 --scale tensor",
        "--tp 2 --quantize int8",
        "--exclude *.mlp.*",
    ],
)
def test_a_packed_save_holds_the_plain_one_and_loads_as_it_does(fst, llama, packed_llama, tmp_path, options):
    options = options.split()
    plain, resident, streamed, again = (tmp_path / name for name in "abcd")
    expected = fst.tensors(llama, *options, "--save", plain)
    fst.report(llama, *options, "--save", resident, "--pack")
    fst.report(
        llama, *options, "--save", streamed, "--pack", "--stream", "--threads", 5, "--chunk-size", "12K"
    )
    assert weights_in(resident) == weights_in(plain) and files(streamed) == files(resident)
    for name in "config.json", "tokenizer.json":
        assert files(resident)[name] == files(plain)[name]

    assert fst.tensors(packed_llama, *options, "--verify", "full") == expected
    assert fst.tensors(resident, "--save", again) == fst.tensors(plain, "--save", tmp_path / "plain-again")
    assert files(again) == files(tmp_path / "plain-again")


def test_files_of_format_version_1_still_load(fst, tmp_path):
    """These files are never written again. The checksums are zlib's, of the tensors that were packed."""
    expected = [
        {"noise": ("U8", [1001], "cc27c1b4")},
        {"fp8": ("F8_E4M3", [9, 1001], "9eb591d6")},
        {"bf16": ("BF16", [67, 1000], "261fac0c"), "empty": ("F32", [0, 4], "00000000")},
        {"f32": ("F32", [2503], "54c46ef4")},
    ]
    for method, tensors in enumerate(expected):
        path = Path(__file__).parents[1] / "data" / "packed-v1" / f"method-{method}.fstpack"
        assert set(read_head(path.read_bytes())[2]["method"]) == {method}
        (tmp_path / "by-spec").write_bytes(unpack(path.read_bytes()))
        assert fst.tensors(path)[0] == summary(read_safetensors(tmp_path / "by-spec")) == tensors


def test_the_report_gives_the_size_and_the_share(fst, llama, out):
    said = remarks(fst.report(llama, "--save", out, "--pack"))["saved"]
    content = (out / packed()).read_bytes()
    assert (
        f"{len(content) / 1000:.2f} kB in 1 file, packed to {len(content) / len(unpack(content)):.1%}" in said
    )


def test_pack_needs_save(fst, llama):
    assert "Add --save" in fst.error(2, llama, "--pack")


def test_ranks_pack_one_by_one_and_merge(fst, llama, tmp_path, out):
    fst.report(llama, "--tp", 2, "--save", tmp_path / "together", "--pack")
    for rank in 1, 0:
        fst.report(llama, "--tp", 2, "--rank", rank, "--stream", "--save", out, "--pack")
    assert files(out) == files(tmp_path / "together") and not hidden(out)
    for options in ("--tp", 2, "--rank", 1), ("--tp", 1), ("--tp", 4):
        assert fst.tensors(out, *options) == fst.tensors(llama, *options)
    fst.report(out, "--tp", 1, "--stream", "--save", tmp_path / "merged", "--pack")
    assert fst.tensors(tmp_path / "merged") == fst.tensors(llama)


@pytest.mark.parametrize("ranks", [[[]], [["--rank", 0], ["--rank", 1]]], ids=["whole", "by rank"])
def test_force_replaces_one_form_by_the_other(fst, llama, tmp_path, out, ranks):
    def save(folder, *options):
        for rank in ranks:
            fst.report(llama, "--tp", len(ranks), *rank, "--save", folder, *options)
        return files(folder)

    plain, fresh = save(out), save(tmp_path / "fresh", "--pack")
    assert shard(0) in fst.error(2, llama, "--save", out, "--pack")
    assert save(out, "--pack", "--force") == fresh
    assert packed() in fst.error(2, llama, "--save", out)
    assert save(out, "--force") == plain and not hidden(out)


def test_a_packed_input_is_never_replaced(fst, packed_llama):
    assert "over the input" in fst.error(2, packed_llama, "--save", packed_llama, "--force")


def test_folders_with_both_forms(fst, llama, packed_llama, tmp_path, out):
    other = summary(write_llama(tmp_path / "both", seed=1))
    shutil.copy(packed_llama / packed(), tmp_path / "both")
    assert fst.tensors(tmp_path / "both") == {0: other}
    assert "ranks" in remarks(fst.report(tmp_path / "both"))["variant-chosen"]
    assert fst.tensors(tmp_path / "both", "--variant", "ranks") == fst.tensors(llama)
    assert fst.tensors(packed_llama, "--variant", "default") == fst.tensors(llama)

    expected = fst.tensors(llama, "--tp", 2, "--save", out)
    fst.report(llama, "--tp", 2, "--save", tmp_path / "ranks", "--pack")
    assert fst.tensors(*sorted((tmp_path / "ranks").glob("*.fstpack"))) == expected
    shutil.move(tmp_path / "ranks" / packed(1), out)
    assert "one packed and one not" in fst.error(3, out)
    (out / shard(1)).unlink()
    assert fst.tensors(out) == expected
    assert "model-rank-1-part-*.fstpack" in fst.error(3, tmp_path / "ranks")


@pytest.mark.parametrize("name", ["model.fstpack", "model.safetensors"])
def test_a_renamed_file_is_known_by_its_contents(fst, llama, packed_llama, tmp_path, name):
    path = shutil.copy(packed_llama / packed(), tmp_path / name)
    assert fst.tensors(path) == fst.tensors(tmp_path) == fst.tensors(llama)


def test_a_manifest_of_the_plain_model_checks_the_packed_one(fst, llama, packed_llama, tmp_path):
    for options in [], ["--tp", 2]:
        fst.report(llama, *options, "--write-manifest", manifest := tmp_path / f"{len(options)}.json")
        assert "manifest-equal" in remarks(fst.report(packed_llama, *options, "--check", manifest))
    write_llama(tmp_path / "other", seed=1)
    fst.report(tmp_path / "other", "--write-manifest", tmp_path / "other.json")
    fst.error(4, packed_llama, "--check", tmp_path / "other.json")


def test_a_hub_snapshot_and_its_hashes(fst, llama, packed_llama, tmp_path):
    repository = tmp_path / "models--org--packed"
    snapshot = shutil.copytree(packed_llama, repository / "snapshots" / ("1" * 40))
    for folder in "blobs", "refs":
        (repository / folder).mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    blob = repository / "blobs" / hashlib.sha256((snapshot / packed()).read_bytes()).hexdigest()
    (snapshot / packed()).rename(blob)
    (snapshot / packed()).symlink_to(blob)
    env = {"HF_HUB_CACHE": str(tmp_path)}
    assert fst.tensors("org/packed", "--sha256", env=env) == fst.tensors(llama)
    (snapshot / packed()).unlink()
    (snapshot / packed()).symlink_to(blob.rename(blob.with_name("0" * 64)))
    assert "SHA-256" in fst.error(4, "org/packed", "--sha256", env=env)


def test_only_the_frames_that_are_needed_are_read(fst, tmp_path, out):
    write_llama(tmp_path, scale=16)
    fst.report(tmp_path, "--save", out, "--pack")
    whole, name = fst.report(out), "model.layers.0.self_attn.k_proj.weight"
    assert whole["bytes_read"] < 0.7 * whole["bytes_loaded"]
    for options in ["--include", name], ["--tp", 2, "--rank", 1, "--include", "*.up_proj.*"]:
        report = fst.report(out, *options)
        assert (
            0.6 * report["bytes_loaded"] < report["bytes_read"] < 0.7 * (report["bytes_loaded"] + 2 * FRAME)
        )


@pytest.mark.parametrize(
    "options",
    ["--io pread", "--io mmap", "--direct on", "--share on", "--chunk-size 4K", "--stream", "--verify off"],
)
def test_every_way_of_reading(fst, llama, packed_llama, out, options):
    if "direct" in options and not has_direct_reads(packed_llama / packed()):
        pytest.skip("needs a file system with direct reads")
    fst.report(packed_llama, *options.split(), "--save", out)
    assert read_safetensors(out / shard(0)) == read_safetensors(llama / "model.safetensors")


@needs_simulation
@pytest.mark.parametrize("io", ["auto", "gds"])
@pytest.mark.parametrize("more", ["", "--stream", "--quantize int8 --scale tensor"])
def test_several_simulated_gpus(fst, llama, packed_llama, tmp_path, out, io, more):
    options = ["--tp", 4, *more.split()]
    expected = fst.tensors(llama, *options, "--device", "cpu", "--save", tmp_path / "plain")
    on_gpus = ["--device", "cuda:0,1", "--io", io]
    assert fst.tensors(packed_llama, *options, *on_gpus, "--save", out, "--pack", env=simulated()) == expected
    assert fst.tensors(out, *on_gpus, env=simulated()) == expected


@needs_simulation
def test_an_upload_to_any_gpu_is_checked_where_plain_ranks_lie_beside_packed_ones(fst, tmp_path, out):
    """Every rank gets all of a tensor that no rule splits."""
    tensors = {"w": ("BF16", [5000], normal("BF16", 5000))}
    source = write_safetensors(tmp_path / "in" / "model.safetensors", tensors)
    (rules := tmp_path / "rules.json").write_text(
        '{"version": 1, "rules": [{"match": "w", "split": "replicate"}]}'
    )
    for rank, form in enumerate([[], ["--pack"]]):
        fst.report(source, "--tp", 2, "--rank", rank, "--rules", rules, "--save", out, *form)
    options = [out, "--tp", 4, "--rules", rules, "--device", "cuda:0,1", "--threads", 1]
    assert fst.tensors(*options, env=simulated()) == dict.fromkeys(range(4), summary(tensors))
    for device in 0, 1:
        assert "PCIe" in fst.error(4, *options, env=simulated(faulty_device=device, flipped_upload=1))


@needs_simulation
def test_slices_are_converted_from_a_plain_file_beside_a_packed_one(fst, tmp_path, out):
    tensors = {name: ("BF16", [8, 16384], normal("BF16", 8 * 16384)) for name in ("a.weight", "b.weight")}
    source = write_safetensors(tmp_path / "in" / "model.safetensors", tensors)
    fst.report(source, "--include", "b.*", "--save", out, "--pack")
    plain = write_safetensors(tmp_path / "a.safetensors", {"a.weight": tensors["a.weight"]})
    (rules := tmp_path / "rules.json").write_text(
        '{"version": 1, "rules": [{"match": ["a", "b"], "split": "row"}]}'
    )
    options = ["--tp", 2, "--rank", 1, "--rules", rules, "--dtype", "f32", "--device", "cuda:0"]
    both = plain, (out / packed()).rename(tmp_path / "b.fstpack")
    assert fst.tensors(*both, *options, env=simulated()) == fst.tensors(source, *options, env=simulated())
