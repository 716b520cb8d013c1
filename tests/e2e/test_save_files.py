"""--save: which other files go with the weights, and which a later save removes."""

import json
import os
import shutil

import pytest
from checkpoints import INDEX, assert_mentions, load, weights, write_json, write_sharded
from harness import Fst, read_safetensors, summary, write_safetensors
from saving import CONFIG, hidden, remarks, shard, tree, write_model

ADAPTER = "adapter_model.safetensors"
LORA = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


def put(folder, *names, data=b"{}"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def write_adapter(folder, seed=0):
    write_safetensors(folder / ADAPTER, weights(LORA, seed=seed))
    write_json(folder / "adapter_config.json", {"peft_type": "LORA", "r": seed})
    return folder


def write_modules(folder, *paths):
    write_json(folder / "modules.json", [{"path": path, "type": "x.Y"} for path in ("", *paths)])


def test_the_index_lists_every_tensor(fst, model, out):
    fst.report(model, "--save", out)
    tensors = read_safetensors(out / shard(0))
    assert json.loads((out / INDEX).read_text()) == {
        "metadata": {"total_size": sum(len(data) for _, _, data in tensors.values())},
        "weight_map": dict.fromkeys(tensors, shard(0)),
    }
    assert fst.tensors(out / INDEX) == fst.tensors(out) == {0: summary(tensors)}


def test_a_models_files_are_kept_and_other_copies_are_listed(fst, model):
    kept = ["README.md", "helper.py", "head.pt", "assets/deep/logo.png", "2_Dense/pytorch_model.bin"]
    left = ["pytorch_model.bin", "q4.gguf", "optimizer.pt", ".gitattributes", "assets/model.onnx"]
    put(model, *kept, *left, "onnx/config.json", "checkpoint-5/x", ".git/HEAD")
    put(model, "final.pth", "2_Dense/pytorch_model.bin", data=bytes(100_000))
    write_modules(model, "2_Dense")
    write_safetensors(model / "codec" / "model.safetensors", weights("encoder"))
    write_safetensors(model / "model.fp16.safetensors", weights("a"))
    write_model(model / "older", seed=1)
    (model / "loop").symlink_to(".")
    (model / "dangling").symlink_to("nowhere")
    os.mkfifo(model / "pipe")
    kept += ["config.json", "tokenizer.json", "modules.json", "codec/model.safetensors"]
    left += ["onnx/", "checkpoint-5/", ".git/", "final.pth", "model.fp16.safetensors", "older/", "loop/"]
    left += ["dangling", "pipe"]

    # The second run finds its target in the source, and the third an earlier save.
    for name, more in ("saves/one", []), ("saves/one", []), ("two", ["saves/one/"]):
        note = remarks(fst.report(model, "--save", model / name, "--force"))["files-left-out"]
        assert sorted(note.split("'")[1::2]) == sorted(left + more)
        saved = tree(model / name)
        del saved[shard(0)], saved[INDEX]
        assert saved == {name: (model / name).read_bytes() for name in kept}


@pytest.mark.parametrize("by_name", [True, False], ids=["a file", "a folder without a config"])
def test_unrelated_neighbours_stay_behind(fst, model, out, by_name):
    put(model, "diary.txt", "photos/me.jpg")
    if by_name:
        put(model, "1_Pooling/config.json")
        write_modules(model, "1_Pooling", "../outside")
    else:
        (model / "config.json").unlink()
    report = fst.report(model / "model.safetensors" if by_name else model, "--save", out)
    own = ["config.json", "modules.json", "1_Pooling/config.json"] if by_name else []
    assert sorted(tree(out)) == sorted([*own, "tokenizer.json", shard(0), INDEX])
    assert_mentions(remarks(report)["files-left-out"], "'diary.txt'", "'photos/'")


@pytest.mark.skipif(not os.path.exists("/usr/bin/time"), reason="needs GNU time")
def test_a_large_file_is_copied_and_compared_in_little_memory(model, tmp_path, out):
    size = 128 << 20
    put(model, "table.dat")
    os.truncate(model / "table.dat", size)
    measured = Fst("/usr/bin/time", "-f", "%M", "-o", tmp_path / "peak")
    for _ in range(2):
        measured.report(model, "--save", out, "--force", "--device", "cpu")
        assert int((tmp_path / "peak").read_text()) << 10 < size
    assert (out / "table.dat").stat().st_size == size


def test_a_module_that_cannot_be_read_stops_the_save(fst, model, out):
    write_modules(model, "1_Pooling")
    (model / "1_Pooling").mkdir()
    (model / "1_Pooling" / "config.json").symlink_to("../blobs/gone")
    assert "1_Pooling/config.json" in fst.error(3, model, "--save", out)
    assert not out.exists()


@pytest.mark.parametrize("in_place", [False, True], ids=["exchanged", "file by file"])
def test_force_leaves_nothing_stale(fst, model, tmp_path, out, in_place):
    embedder = write_model(tmp_path / "embedder", seed=1)
    write_modules(embedder, "1_Pooling", "2_Dense")
    put(embedder, "1_Pooling/config.json", "2_Dense/model.safetensors", "hf_quant_config.json")
    other = write_model(tmp_path / "other", seed=2)
    write_modules(other, "2_Dense")
    put(other, "2_Dense/pytorch_model.bin")
    mistral = write_safetensors(tmp_path / "mistral" / "consolidated.safetensors", weights("a"))
    write_json(mistral.parent / "config.json", CONFIG)
    adapter = write_adapter(tmp_path / "adapter")
    put(adapter, "tokenizer.json")
    put(mistral.parent, "tokenizer.json")
    put(out, "mine/notes.txt")

    steps = [(embedder,), (other,), (adapter,), (model, "--tp", 2), (mistral,), (model, "--exclude", "odd")]
    for number, step in enumerate([*steps, (model,)]):
        fresh = tmp_path / f"fresh{number}"
        fst.report(*step, "--save", fresh)
        report = fst.report(*step, "--save", out, "--force", cwd=out if in_place else None)
        assert tree(out) == {**tree(fresh), "mine/notes.txt": b"{}"}, step
        assert sorted(os.listdir(out)) == sorted([*os.listdir(fresh), "mine"]) and not hidden(out)
        assert "files-kept" not in remarks(report)


def test_a_stale_file_needs_force_and_a_doubtful_one_stays(fst, model, out):
    put(out, "quantize_config.json", "chat_template.jinja")
    assert_mentions(fst.error(2, model, "--save", out), "quantize_config.json", "--force")
    assert "chat_template.jinja" in remarks(fst.report(model, "--save", out, "--force"))["files-kept"]
    assert "quantize_config.json" not in tree(out) and "chat_template.jinja" in tree(out)


@pytest.mark.parametrize("in_place", [False, True], ids=["exchanged", "file by file"])
def test_force_tells_the_users_files_from_an_earlier_saves(fst, model, tmp_path, out, in_place):
    older = write_adapter(write_model(tmp_path / "older", seed=1))
    put(
        older,
        "README.md",
        "NOTES.md",
        "chat_template.jinja",
        "recipe.yaml",
        "assets/deep/a.dat",
        "edited.txt",
    )
    put(model, "README.md", "NOTES.md", data=b"new")
    fst.report(older, "--save", out)
    fst.report(older, "--save", out / "nested")
    nested = tree(out / "nested")
    mine = ["README.md", "edited.txt", "quant_log.csv", "assets/mine.dat", "2_Dense/model.safetensors"]
    put(out, *mine, data=b"mine")
    write_modules(out, "2_Dense")
    (out / "recipe.yaml").rename(out / "recipe.yml")
    kept = {name: tree(out)[name] for name in [*mine, "modules.json", "recipe.yml"]}
    kept |= {f"nested/{name}": data for name, data in nested.items()}

    fst.report(model, "--save", tmp_path / "fresh")
    for _ in range(2):
        said = remarks(fst.report(model, "--save", out, "--force", cwd=out if in_place else None))
        assert tree(out) == tree(tmp_path / "fresh") | kept and not (out / "assets" / "deep").exists()
        assert "README.md" in said["files-not-replaced"] and "modules.json" in said["files-kept"]


def test_a_folder_with_its_own_model_card_needs_no_force(fst, model, out):
    put(model, "README.md")
    put(out, "README.md", "recipe.yaml", data=b"mine")
    fst.report(model, "--save", out)
    assert tree(out)["README.md"] == tree(out)["recipe.yaml"] == b"mine"


def test_weights_without_a_config_keep_the_one_that_is_there(fst, model, tmp_path, out):
    fst.report(model, "--save", out)
    fst.report(
        write_safetensors(tmp_path / "bare" / "new.safetensors", weights("a")), "--save", out, "--force"
    )
    assert tree(out)["config.json"] == tree(model)["config.json"]


@pytest.mark.parametrize("force", [(), ("--force",)], ids=["new", "forced"])
def test_ranks_are_saved_in_turn_while_the_sources_folder_changes(fst, model, out, force):
    fst.report(model, "--write-manifest", model / "manifest.json")
    put(model, "SHA256SUMS")
    for rank in 0, 1:
        put(model, "report.json", data=b"x" * rank)
        options = ("--tp", 2, "--rank", rank, "--write-manifest", out / "manifest.json", *force)
        said = remarks(fst.report(model, "--save", out, *options))
        assert_mentions(said["files-left-out"], "manifest.json", "SHA256SUMS")
    fst.report(model, "--tp", 2, "--check", out / "manifest.json")


def test_a_private_file_stays_private_and_a_script_runs(fst, model, out):
    modes = {"token.txt": 0o600, "serve.sh": 0o700}
    for name, mode in modes.items():
        put(model, name)
        (model / name).chmod(mode)
    fst.report(model, "--save", out)
    assert {name: (out / name).stat().st_mode & 0o777 for name in modes} == modes


def test_every_module_arrives(fst, model, out):
    write_modules(model, "0_Query", "2_Normalize")
    for name in "0_Query", "2_Normalize":
        (model / name).mkdir()
    (model / "0_Query" / "model.safetensors").symlink_to(model / "model.safetensors")
    fst.report(model, "--save", out)
    assert tree(out)["0_Query/model.safetensors"] == tree(model)["model.safetensors"]
    assert (out / "2_Normalize").is_dir()


def test_a_pipeline_is_no_place_for_a_save(fst, model, out):
    write_model(out / "unet", seed=1)
    write_json(out / "model_index.json", {"unet": ["diffusers", "UNet2DModel"]})
    before = tree(out)
    assert "holds a pipeline" in fst.error(2, model, "--save", out, "--force")
    assert tree(out) == before


def test_a_source_within_the_target_does_not_look_changed(fst, out):
    source = write_model(out / "base") / "model.safetensors"
    changed = source.stat().st_ctime_ns
    for _ in range(2):
        fst.report(source.parent, "--save", out, "--force")
    assert source.stat().st_ctime_ns == changed


def test_nothing_is_written_through_a_link(fst, model, tmp_path, out):
    put(model, "extra/a.txt")
    put(tmp_path, "theirs/a.txt", data=b"theirs")
    out.mkdir(parents=True)
    (out / "extra").symlink_to(tmp_path / "theirs")
    assert "is a file or a link" in fst.error(2, model, "--save", out, "--force")
    assert tree(tmp_path / "theirs") == {"a.txt": b"theirs"}


def test_a_copied_adapter_is_loaded_checked_and_replaced(fst, tmp_path, out):
    fst.report(write_adapter(tmp_path / "adapter"), "--save", out)
    assert (out / ADAPTER).samefile(out / shard(0))
    assert load(fst, out) == (summary(weights(LORA)), "")
    copy = shutil.copytree(out, tmp_path / "copy")
    for variant in (), ("--variant", "ranks"):
        assert fst.tensors(copy, "--tp", 2, *variant) == dict.fromkeys((0, 1), summary(weights(LORA)))

    data = (copy / ADAPTER).read_bytes()
    (copy / ADAPTER).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert LORA in fst.error(4, copy)
    newer = write_adapter(tmp_path / "newer", seed=1)
    assert "--force" in fst.error(2, newer, "--save", copy)
    fst.report(newer, "--save", copy, "--force")
    assert read_safetensors(copy / ADAPTER) == read_safetensors(copy / shard(0)) == weights(LORA, seed=1)


def test_an_adapter_that_another_program_wrote_is_preferred_and_never_removed(fst, model, tmp_path, out):
    adapter = write_adapter(tmp_path / "adapter")
    fst.report(adapter, "--save", out)
    (out / ADAPTER).unlink()
    write_adapter(out, seed=1)
    assert load(fst, out)[0] == summary(weights(LORA, seed=1))
    assert ADAPTER in fst.error(2, adapter, "--save", out, "--force")
    assert "adapter_config.json" in remarks(fst.report(model, "--save", out, "--force"))["files-kept"]
    assert read_safetensors(out / ADAPTER) == weights(LORA, seed=1)
    assert fst.tensors(out) == fst.tensors(model)


def test_a_model_with_an_adapter_beside_it(fst, model, tmp_path, out):
    write_adapter(model)
    fst.report(model, "--save", out)
    assert tree(out)[ADAPTER] == tree(model)[ADAPTER] and fst.tensors(out) == fst.tensors(model)
    fst.report(model, "--variant", "adapter", "--save", tmp_path / "alone")
    assert sorted(tree(tmp_path / "alone")) == ["adapter_config.json", ADAPTER, shard(0), "tokenizer.json"]


def test_an_adapter_keeps_the_further_adapters_in_its_subfolders(fst, tmp_path, out):
    source = write_adapter(tmp_path / "adapter")
    write_adapter(source / "second", seed=1)
    fst.report(source, "--save", out)
    assert tree(out / "second") == tree(source / "second")


def is_guarded(folder):
    (file,) = json.loads((folder / INDEX).read_text())["weight_map"].values()
    return not (folder / file).exists()


def test_a_part_of_a_model_never_gets_a_true_index(fst, model, tmp_path):
    shards = write_sharded(tmp_path / "numbered", weights("a", "b"), index=None)
    indexed = write_sharded(tmp_path / "indexed", weights("a", "b"), shard="w{}{}.safetensors")
    fst.report(model, "--tp", 2, "--save", tmp_path / "ranks")
    assert is_guarded(tmp_path / "ranks")
    parts = [(model, "--include", "*.mlp.*"), (tmp_path / "part0",), (shards[0],), (indexed[1],)]
    parts += [(tmp_path / "part2",), (tmp_path / "ranks" / shard(1),)]
    parts += [(write_safetensors(model / "head.fp32.safetensors", weights("value_head")),)]
    tuned = shutil.copy(model / "model.safetensors", model / "tuned.fp16.safetensors")
    for number, arguments in enumerate(parts):
        part = tmp_path / f"part{number}"
        assert "saved-partial" in remarks(fst.report(*arguments, "--save", part))
        assert is_guarded(part) and fst.tensors(part) == fst.tensors(*arguments)
    for number, arguments in enumerate([(model, "--include", "*"), shards, indexed, (tuned,)]):
        assert "saved-partial" not in remarks(fst.report(*arguments, "--save", tmp_path / f"whole{number}"))
        assert "model-rank" in (tmp_path / f"whole{number}" / INDEX).read_text()


def test_a_part_of_an_adapter_gets_no_second_name(fst, tmp_path, out):
    write_safetensors(tmp_path / ADAPTER, weights("a", "b"))
    assert ADAPTER in remarks(fst.report(tmp_path, "--include", "a", "--save", out))["saved-partial"]
    assert ADAPTER not in tree(out)


def test_a_diffusers_component_gets_its_index_and_a_pipeline_a_warning(fst, tmp_path, out):
    source = tmp_path / "pipeline"
    write_json(source / "model_index.json", {"unet": ["diffusers", "UNet2DModel"]})
    put(source, "unet/config.json", "scheduler/scheduler_config.json", "unet/diffusion_pytorch_model.bin")
    write_safetensors(source / "unet" / "diffusion_pytorch_model.safetensors", weights("a"))
    write_safetensors(source / "unet" / "diffusion_pytorch_model.fp16.safetensors", weights("a", seed=1))
    assert "each component" in remarks(fst.report(source, "--save", out))["saved-for-fst-only"]
    configs = ["model_index.json", "unet/config.json", "scheduler/scheduler_config.json"]
    assert sorted(tree(out)) == sorted([*configs, INDEX, shard(0)])
    assert is_guarded(out) and fst.tensors(out) == fst.tensors(source)

    fst.report(source / "unet", "--save", tmp_path / "unet")
    index = json.loads((tmp_path / "unet" / "diffusion_pytorch_model.safetensors.index.json").read_text())
    assert index["weight_map"] == {"a": shard(0)} and load(fst, tmp_path / "unet")[0] == summary(weights("a"))


def test_a_quantized_diffusers_component_is_kept_from_diffusers(fst, model, out):
    (model / "model.safetensors").rename(model / "diffusion_pytorch_model.safetensors")
    write_json(model / "config.json", {"_class_name": "FluxTransformer2DModel"})
    assert "diffusers" in remarks(fst.report(model, "--quantize", "fp8", "--save", out))["saved-for-fst-only"]
    assert is_guarded(out) and "diffusion_pytorch_model.safetensors.index.json" not in tree(out)
