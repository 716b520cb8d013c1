"""Which files of a folder are loaded, and what is said about the others."""

import os
import resource
import tempfile
from pathlib import Path

import pytest
from checkpoints import INDEX, assert_mentions, load, resaved, weights, write_json, write_sharded
from harness import Fst, summary, write_safetensors
from saving import limit

ABC = weights("a", "b", "c")
OTHER = weights("a", "b", "c", seed=1)


def test_every_way_of_naming_a_model(fst, tmp_path):
    folder = tmp_path / "my módel 模型"
    shards = write_sharded(folder, ABC)
    (folder / "._model.safetensors").write_bytes(b"\0\5\x16\7")
    write_safetensors(folder / ".trash" / "model.safetensors", OTHER)
    for paths in [[f"{folder}/"], [folder / INDEX], [*shards, shards[0]]]:
        assert load(fst, *paths)[0] == summary(ABC)
    assert load(fst, INDEX, cwd=folder)[0] == summary(ABC)
    assert load(fst, shards[1])[0] == summary(weights("b"))


def test_the_index_decides_and_the_rest_is_reported(fst, tmp_path):
    write_safetensors(tmp_path / "one.safetensors", weights("a") | weights("b", "unlisted", seed=1))
    write_safetensors(tmp_path / "sub" / "any name", weights("b", "c"))
    write_safetensors(tmp_path / "model.safetensors", OTHER)
    (tmp_path / "two.safetensors.incomplete").write_bytes(b"x")
    weight_map = {"a": "one.safetensors", "b": "sub/any name", "c": "./sub/x/../any name"}
    write_json(tmp_path / INDEX, {"metadata": {"total_size": 999}, "weight_map": weight_map})
    tensors, remarks = load(fst, tmp_path)
    assert tensors == summary(ABC)
    assert_mentions(remarks, "stale", "'b' in one.safetensors", "'unlisted'", "'model.safetensors'")
    assert "transformers would load 'model.safetensors'" in remarks
    assert_mentions(
        remarks, "total_size says 999 bytes, but the tensors have 48", "two.safetensors.incomplete"
    )


def test_all_missing_shards_are_listed_at_once(fst, tmp_path):
    shards = write_sharded(tmp_path, weights(*map(str, range(60))))
    for shard in shards[1:]:
        shard.unlink()
    shards[1].symlink_to("../blobs/gone")
    message = fst.error(3, tmp_path)
    assert_mentions(
        message, "59 are missing", "dangling link to ../blobs/gone", *(s.name for s in shards[1:])
    )
    assert shards[0].name not in message


@pytest.mark.parametrize(
    ("index", "single"),
    [
        (INDEX, "model.safetensors"),
        ("model.safetensors.index.fp16.json", "model.fp16.safetensors"),
        ("diffusion_pytorch_model.safetensors.index.json", "diffusion_pytorch_model.safetensors"),
        ("consolidated.safetensors.index.json", "consolidated.safetensors"),
    ],
)
def test_a_complete_file_beats_an_index_whose_shards_are_gone(fst, tmp_path, index, single):
    pattern = single.replace(".safetensors", "-{:05}-of-{:05}.safetensors")
    write_safetensors(tmp_path / single, ABC)
    for shard in write_sharded(tmp_path, OTHER, pattern, index):
        shard.unlink()
        tensors, remarks = load(fst, tmp_path)
        assert tensors == summary(ABC)
        assert_mentions(remarks, index, "earlier save", single)
    assert "3 are missing" in fst.error(3, tmp_path / index)


def test_a_file_that_may_be_only_a_part_does_not_excuse_missing_shards(fst, tmp_path):
    shards = write_sharded(tmp_path, ABC)
    quantized = weights("a", "b.packed", "c.packed")
    write_safetensors(tmp_path / "model.safetensors", quantized)
    for shard in shards[1:]:
        shard.unlink()
    assert_mentions(fst.error(3, tmp_path), shards[1].name, "lacks tensor 'b'")
    shards[0].unlink()
    assert load(fst, tmp_path)[0] == summary(quantized)
    for part in weights("a", "c"), weights("head"):
        write_safetensors(tmp_path / "model.safetensors", part)
        assert_mentions(fst.error(3, tmp_path), "3 are missing", "'model.safetensors' can't stand in")


def test_a_stale_index_points_to_what_is_there(fst, tmp_path):
    for shard in write_sharded(tmp_path, ABC):
        shard.unlink()
    write_safetensors(tmp_path / "other.safetensors", ABC)
    assert_mentions(fst.error(3, tmp_path), "may be stale", "'other.safetensors'")


def test_a_tensor_missing_from_its_shard(fst, tmp_path):
    shards = write_sharded(tmp_path, ABC)
    write_safetensors(shards[1], weights("z"))
    assert f"'b' is not in {shards[1].name}" in fst.error(3, tmp_path)


def test_without_an_index(fst, tmp_path):
    shards = write_sharded(tmp_path, ABC, shard="llama-3.1-{:05}-of-{:06}.safetensors", index=None)
    assert load(fst, tmp_path)[0] == summary(ABC)
    stale = write_safetensors(tmp_path / "old.sft", weights("c", seed=1))
    assert_mentions(fst.error(3, tmp_path), "'c'", stale, shards[2])
    shards[0].unlink()
    shards[2].unlink()
    assert_mentions(fst.error(3, tmp_path), "are missing", shards[0].name, shards[2].name)


@pytest.mark.parametrize("total", [2, 3])
def test_shards_counted_from_zero(fst, tmp_path, total):
    for i, name in enumerate(ABC):
        write_safetensors(tmp_path / f"model-{i:05}-of-{total:05}.safetensors", weights(name))
    assert load(fst, tmp_path)[0] == summary(ABC)


def test_an_index_cannot_lead_out_of_its_folder(fst, tmp_path):
    outside = write_safetensors(tmp_path / "outside.safetensors", weights("a"))
    for file in [str(outside), "../outside.safetensors", "sub/../../outside.safetensors"]:
        index = write_json(tmp_path / "model" / INDEX, {"weight_map": {"a": file}})
        assert_mentions(fst.error(3, index.parent), file, "outside the model's folder")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ('{"weight_map": {\n"a": "x"\n"b": "x"}}', "near line 3"),
        ('{"metadata": {"total_size": NaN}}', "it has NaN"),
        ('{"error": "Entry not found"}', "no weight_map"),
        ('{"weight_map": {"a": 1}}', "'a' is not a file name"),
        ('{"weight_map": {"a": ".x/y"}}', "is hidden"),
        ('{"weight_map": {"a": "x", "a": "y"}}', "from both 'x' and 'y'"),
        ('{"a":' * 99 + "1" + "}" * 99, "limit of 64"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=range(9),
)
def test_a_broken_index(fst, tmp_path, text, cause):
    (tmp_path / INDEX).write_text(text)
    assert_mentions(fst.error(3, tmp_path), INDEX, cause)


def test_an_oversized_index_is_refused_unread(fst, tmp_path):
    (tmp_path / INDEX).touch()
    os.truncate(tmp_path / INDEX, 2**28 + 1)
    assert f"over the limit of {2**28}" in fst.error(3, tmp_path)


def test_index_and_config_as_people_save_them(fst, tmp_path):
    write_sharded(tmp_path, ABC, shard="w{}{}.safetensors", index="w.safetensors.index.json")
    write_sharded(tmp_path, OTHER)
    index = tmp_path / "w.safetensors.index.json"
    config = write_json(tmp_path / "config.json", {"transformers_weights": index.name})
    for index_bytes, config_bytes in zip(
        resaved(index.read_text()).values(), resaved(config.read_text()).values(), strict=True
    ):
        index.write_bytes(index_bytes)
        config.write_bytes(config_bytes)
        assert load(fst, tmp_path)[0] == summary(ABC)


def test_transformers_weights_stays_in_the_folder(fst, tmp_path):
    write_safetensors(tmp_path / "outside.safetensors", ABC)
    config = write_json(tmp_path / "m" / "config.json", {"transformers_weights": "../outside.safetensors"})
    assert_mentions(fst.error(3, config.parent), config, "outside the model's folder")


def test_a_broken_config_does_not_stop_a_plain_load(fst, tmp_path):
    write_sharded(tmp_path, ABC)
    (tmp_path / "config.json").write_text('{"hidden_size": ')
    tensors, remarks = load(fst, tmp_path)
    assert tensors == summary(ABC)
    assert "config.json is not valid JSON" in remarks


def test_mistral_loads_one_set_and_says_which(fst, tmp_path):
    shards = write_sharded(tmp_path, ABC)
    write_safetensors(tmp_path / "consolidated.safetensors", weights("wq"))
    tensors, remarks = load(fst, tmp_path)
    assert tensors == summary(ABC)
    assert_mentions(remarks, INDEX, "skipping 'consolidated'")
    assert load(fst, tmp_path, "--variant", "Consolidated")[0] == summary(weights("wq"))
    for shard in shards:
        shard.unlink()
    assert "also offers 'consolidated'" in fst.error(3, tmp_path)
    (tmp_path / INDEX).unlink()
    assert load(fst, tmp_path)[0] == summary(weights("wq"))


def test_variants_in_every_naming(fst, tmp_path):
    namings = {
        "default": ("model.safetensors-{:05}-of-{:05}.safetensors", INDEX),
        "fp16": ("model.fp16-{:05}-of-{:05}.safetensors", "model.safetensors.index.fp16.json"),
        "bf16": ("model-{:05}-of-{:05}.bf16.safetensors", "model.safetensors.bf16.index.json"),
        "consolidated": ("consolidated-{:05}-of-{:05}.safetensors", "consolidated.safetensors.index.json"),
        "mine": ("model.mine-{:05}-of-{:05}.safetensors", None),
    }
    for variant, (shard, index) in namings.items():
        write_sharded(tmp_path, weights("a", "b", seed=variant), shard, index)
    for variant in namings:
        assert load(fst, tmp_path, "--variant", variant)[0] == summary(weights("a", "b", seed=variant))
    assert_mentions(fst.error(3, tmp_path, "--variant", "fp8"), "no variant 'fp8'", *namings)


def test_several_variants_and_no_default_need_a_choice(fst, tmp_path):
    write_safetensors(tmp_path / "model.fp16.safetensors", ABC)
    assert load(fst, tmp_path)[0] == summary(ABC)
    write_safetensors(tmp_path / "model.bf16.safetensors", OTHER)
    assert_mentions(fst.error(2, tmp_path), "'bf16', 'fp16'", "--variant")


def test_an_adapter_is_not_merged_with_its_base(fst, tmp_path):
    lora = weights("base_model.model.q_proj.lora_A.weight")
    write_safetensors(tmp_path / "adapter_model.safetensors", lora)
    assert load(fst, tmp_path)[0] == summary(lora)
    write_sharded(tmp_path, ABC, index=None)
    tensors, remarks = load(fst, tmp_path)
    assert tensors == summary(ABC)
    assert "skipping 'adapter'" in remarks
    assert load(fst, tmp_path, "--variant", "adapter")[0] == summary(lora)


def test_a_diffusers_pipeline(fst, tmp_path):
    classes = {
        "unet": "UNet2DModel",
        "text_encoder": "CLIPTextModel",
        "vae": "AutoencoderKL",
        "scheduler": "DDIMScheduler",
        "safety_checker": None,
    }
    write_json(
        tmp_path / "model_index.json",
        {"_class_name": "P"} | {k: [v and "lib", v] for k, v in classes.items()},
    )
    write_json(tmp_path / "scheduler" / "scheduler_config.json", {})
    stem = "diffusion_pytorch_model"
    write_sharded(
        tmp_path / "unet", ABC, stem + "-{:05}-of-{:05}.safetensors", stem + ".safetensors.index.json"
    )
    write_safetensors(tmp_path / "unet" / f"{stem}.fp16.safetensors", OTHER)
    write_safetensors(tmp_path / "text_encoder" / "model.safetensors", weights("a", seed=2))
    write_safetensors(tmp_path / "vae_old" / f"{stem}.safetensors", ABC)
    write_safetensors(tmp_path / "all-in-one.safetensors", ABC)

    def pipeline(unet):
        return summary(
            {f"unet.{k}": v for k, v in unet.items()} | {"text_encoder.a": weights("a", seed=2)["a"]}
        )

    tensors, remarks = load(fst, tmp_path)
    assert tensors == pipeline(ABC)
    assert_mentions(remarks, "'vae_old'", "'all-in-one.safetensors'", "no safetensors files: 'vae'")
    assert "'scheduler'" not in remarks
    tensors, remarks = load(fst, tmp_path, "--variant", "fp16")
    assert tensors == pipeline(OTHER)
    assert "no variant 'fp16' of 'text_encoder'" in remarks
    assert "no component has the variant 'bf16'" in fst.error(3, tmp_path, "--variant", "bf16")


@pytest.mark.parametrize(
    ("file", "hint"),
    [
        ("pytorch_model.bin", "another format"),
        ("model.safetensors.incomplete", "is unfinished"),
        ("run/model.safetensors", "below it ('run')"),
    ],
)
def test_a_folder_without_weights(fst, tmp_path, file, hint):
    write_safetensors(tmp_path / file, ABC)
    assert_mentions(fst.error(3, tmp_path), "no .safetensors file", hint)


def test_paths_that_are_no_files(fst, tmp_path):
    assert "no such file" in fst.error(3, tmp_path / "absent.safetensors")
    (tmp_path / "link.safetensors").symlink_to("gone")
    assert "dangling link to gone" in fst.error(3, tmp_path)
    for name in ["model.safetensors", INDEX]:
        os.mkfifo(tmp_path / name)
        assert "is a pipe (FIFO)" in fst.error(3, tmp_path / name)
    assert "is a device" in fst.error(3, "/dev/zero")


def test_2000_shards_with_256_descriptors(fst, tmp_path):
    tensors = weights(*map(str, range(2000)))
    write_sharded(tmp_path, tensors)
    limited = load(fst, tmp_path, preexec_fn=limit(resource.RLIMIT_NOFILE, 256))
    assert limited[0] == summary(tensors)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a command as another user")
def test_read_only_files_of_another_user():
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        shards = write_sharded(root / "model", ABC)
        nobody = Fst.as_nobody(root)
        for path in [root, *root.rglob("*")]:
            path.chmod(0o555)
        assert load(nobody, "model", cwd=root)[0] == summary(ABC)
        shards[1].chmod(0o400)
        assert_mentions(nobody.error(3, "model", cwd=root), shards[1].name, "Permission denied")
