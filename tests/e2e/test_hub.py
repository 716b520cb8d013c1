"""The local Hugging Face cache, and --sha256."""

import hashlib
import os
import random

import pytest
from checkpoints import assert_mentions, load, weights, write_sharded
from harness import summary, write_safetensors, write_sparse

OLD, NEW = "1" * 40, "2abc" * 10
UNSET = dict.fromkeys(["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"], "")


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def damage(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


class Cache:
    """org/name with two snapshots, of which main is the newer."""

    def __init__(self, home):
        self.root = home / ".cache" / "huggingface" / "hub"
        self.repository = self.root / "models--Org--name"
        self.env = {"HF_HUB_CACHE": str(self.root)}
        (self.repository / "blobs").mkdir(parents=True)
        (self.repository / "refs" / "pr").mkdir(parents=True)
        (self.repository / "refs" / "main").write_text(NEW)
        (self.repository / "refs" / "pr" / "7").write_text(OLD + "\r\n")
        for commit in [OLD, NEW]:
            snapshot = self.repository / "snapshots" / commit
            self.shards = write_sharded(snapshot, weights("a", "b", seed=commit))
            for file in list(snapshot.iterdir()):
                blob = file.rename(self.repository / "blobs" / sha256(file))
                file.symlink_to(os.path.relpath(blob, snapshot))


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path)


def expected(commit):
    return summary(weights("a", "b", seed=commit))


def test_names_and_revisions(fst, cache):
    for path, commit in {
        "Org/name": NEW,
        "org/NAME": NEW,
        "Org/name@pr/7": OLD,
        "Org/name@1111111": OLD,
        cache.repository: NEW,
        cache.repository / "snapshots" / OLD: OLD,
    }.items():
        assert load(fst, path, env=cache.env)[0] == expected(commit), path
    assert_mentions(fst.error(3, "Org/name@v9", env=cache.env), "'v9'", OLD, NEW)
    assert_mentions(fst.error(3, "Org/other", env=cache.env), cache.root, "hf download Org/other")


def test_each_variable_beats_those_after_it(fst, cache, tmp_path):
    places = {
        "HF_HUB_CACHE": cache.root,
        "HUGGINGFACE_HUB_CACHE": cache.root,
        "HF_HOME": cache.root.parent,
        "XDG_CACHE_HOME": tmp_path / ".cache",
        "HOME": tmp_path,
    }
    for i, (variable, place) in enumerate(places.items()):
        env = UNSET | dict.fromkeys(list(places)[i:], str(tmp_path / "elsewhere")) | {variable: str(place)}
        assert load(fst, "--device", "cpu", "Org/name", env=env)[0] == expected(NEW), variable


def test_a_real_path_beats_the_cache(fst, cache, tmp_path):
    write_safetensors(tmp_path / "Org" / "name" / "model.safetensors", weights("local"))
    assert load(fst, "Org/name", env=cache.env, cwd=tmp_path)[0] == summary(weights("local"))


def test_downloads_pinned_to_a_commit(fst, cache, tmp_path):
    (cache.repository / "refs" / "main").unlink()
    assert_mentions(fst.error(3, "Org/name", env=cache.env), "more than one snapshot", OLD, NEW)
    (cache.repository / "snapshots" / NEW).rename(tmp_path / "removed")
    tensors, remarks = load(fst, "Org/name", env=cache.env)
    assert tensors == expected(OLD)
    assert OLD in remarks


def test_a_pruned_blob_is_shown(fst, cache):
    blob = cache.shards[0].resolve()
    blob.unlink()
    assert_mentions(fst.error(3, "Org/name", env=cache.env), cache.shards[0].name, f"../../blobs/{blob.name}")


def test_sha256_comes_from_the_first_link_into_the_cache(fst, cache, tmp_path):
    blob = cache.shards[0].resolve()
    shared = cache.root / "blobs" / "ee" / ("e" * 64)
    shared.parent.mkdir(parents=True)
    blob.symlink_to(blob.rename(shared))
    assert "SHA-256 of 2 files" in " ".join(fst.report("Org/name", "--sha256", env=cache.env)["checks"])

    damage(shared)
    message = fst.error(4, "Org/name", "--sha256", env=cache.env)
    assert_mentions(message, cache.shards[0].name, blob.name, sha256(shared))
    assert cache.shards[1].name not in message
    (tmp_path / "mine.safetensors").symlink_to(cache.shards[0])
    assert blob.name in fst.error(4, tmp_path / "mine.safetensors", "--sha256")


def test_sha256_of_a_local_dir_download(fst, tmp_path):
    size = 2 * 2**20 + 5
    hashed = write_safetensors(
        tmp_path / "unet" / "a.safetensors", {"a": ("U8", [size], random.Random(0).randbytes(size))}
    )
    small = write_safetensors(tmp_path / "unet" / "small.safetensors", weights("b"))
    write_safetensors(tmp_path / "unet" / "own.safetensors", weights("c"))
    records = tmp_path / ".cache" / "huggingface" / "download" / "unet"
    records.mkdir(parents=True)
    for path, etag in {hashed: sha256(hashed), small: "f" * 40}.items():
        (records / f"{path.name}.metadata").write_text(f"{NEW}\n{etag}\n1700000000.5\n")

    assert "SHA-256 of 1 file" in " ".join(fst.report(hashed, "--sha256")["checks"])
    message = fst.error(5, tmp_path / "unet", "--sha256")
    assert_mentions(message, "no SHA-256", "2 of 3 files", "small.safetensors", "own.safetensors")
    assert hashed.name not in message
    damage(hashed)
    assert_mentions(fst.error(4, tmp_path / "unet", "--sha256"), hashed, sha256(hashed))


def test_sha256_with_nothing_recorded_reads_and_writes_nothing(fst, tmp_path):
    path = write_sparse(tmp_path / "m.safetensors", {"w": ("U8", [1 << 42])})
    outputs = ["--save", tmp_path / "saved", "--write-manifest", tmp_path / "manifest.json"]
    assert_mentions(fst.error(5, path, "--sha256", "--stream", *outputs), "no SHA-256", path)
    assert list(tmp_path.iterdir()) == [path]
