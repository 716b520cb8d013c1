"""Pre-sharded folders: those of fst-vllm-shard, of vLLM itself, and of `fst-load --layout vllm`."""

import json
import shutil

import pytest
import torch
from architectures import rewrite, write_checkpoint
from harness import ALONE, EP2, TP2, assert_same, bytes_of, flip_last_byte, load
from quantizations import write_quantized

import fstload
from fstload.vllm import shard
from fstload.vllm.offline import Place, acting_as


def write_shards(source, folder, *options):
    assert shard.main([str(source), str(folder), *options]) == 0
    return folder


def assert_both_formats_load(source, folder, places):
    for place in places:
        reference = load(source, "auto", place, pattern=None)
        for load_format in ("sharded_state", "fst"):
            assert_same(load(folder, load_format, place), reference)


@pytest.fixture(scope="module")
def shards(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards") / "llama"
    return write_shards(checkpoint("llama"), folder, "--tp", "2", "--part-bytes", "500000")


@pytest.fixture
def own_shards(shards, tmp_path):
    return shutil.copytree(shards, tmp_path / "shards")


@pytest.mark.parametrize(
    "model_type", ["llama", "qwen2", "phi3", "gemma2", "gpt2", "mixtral", "qwen3_moe", "deepseek_v3", "llava"]
)
def test_shards_load(checkpoint, tmp_path, model_type):
    assert_both_formats_load(
        checkpoint(model_type), write_shards(checkpoint(model_type), tmp_path, "--tp", "2"), TP2
    )


def test_shards_of_one_rank_and_of_several_parts(checkpoint, shards, tmp_path):
    assert (shards / "model-rank-1-part-2.safetensors").exists()
    assert_both_formats_load(checkpoint("llama"), shards, TP2)
    assert_both_formats_load(
        checkpoint("gpt2"), write_shards(checkpoint("gpt2"), tmp_path, "--tp", "1"), [ALONE]
    )


def test_shards_of_whole_fp8_experts(tmp_path):
    source = write_quantized(tmp_path / "source", "qwen3_moe", "fp8-block")
    folder = write_shards(source, tmp_path / "shards", "--tp", "2", "--ep")
    assert_both_formats_load(source, folder, EP2)
    with pytest.raises(fstload.UsageError, match=r"fst\.vllm\.experts 'whole'"):
        load(folder, "fst", TP2[0])


def test_a_head_that_differs_from_its_tied_embedding_is_kept(tmp_path):
    def add_head(name, tensor):
        return {name: tensor} | ({"lm_head.weight": tensor * 2} if "embed_tokens" in name else {})

    source = rewrite(write_checkpoint(tmp_path / "source", "qwen2"), add_head)
    assert_both_formats_load(source, write_shards(source, tmp_path / "shards", "--tp", "2"), TP2)


def test_large_parameters_lie_in_files(tmp_path):
    from fstload.vllm.spill import Spill

    def anonymous_bytes():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("RssAnon"))

    before = anonymous_bytes()
    with Spill(tmp_path):
        tensors = [torch.empty(8 << 20), torch.zeros(2, 4 << 20), torch.ones(8 << 20)]
    assert [(tensor.min(), tensor.max()) for tensor in tensors] == [(0, 0), (0, 0), (1, 1)]
    for tensor in tensors:
        tensor.add_(1)
    assert anonymous_bytes() - before < 16 << 20
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("write", "tp", "words"),
    [
        (lambda folder: write_quantized(folder, "llama", "gptq"), 2, "depends on the GPU"),
        (lambda folder: write_checkpoint(folder, "qwen3_moe"), 4, "64 rows of each expert"),
        (lambda folder: write_checkpoint(folder, "llama"), 3, "divisible"),
    ],
)
def test_what_cannot_be_sharded_leaves_nothing(tmp_path, capsys, write, tp, words):
    source = write(tmp_path / "source")
    assert shard.main([str(source), str(tmp_path / "shards"), "--tp", str(tp)]) == 2
    assert words in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_a_folder_in_use_is_refused(checkpoint, shards, capsys):
    assert shard.main([str(checkpoint("llama")), str(shards), "--tp", "2"]) == 2
    assert "not an empty folder" in capsys.readouterr().err


def test_fst_load_reads_the_shards(shards):
    assert list(fstload.load(shards, "cpu").ranks) == [0, 1]


def test_stored_checksums_are_checked(own_shards):
    flip_last_byte(own_shards / "model-rank-1-part-0.safetensors")
    load(own_shards, "fst", TP2[0])
    with pytest.raises(fstload.IntegrityError, match="model-rank-1-part-0"):
        load(own_shards, "fst", TP2[1])


def test_a_missing_part_is_noticed(own_shards):
    (own_shards / "model-rank-0-part-1.safetensors").unlink()
    with pytest.raises(fstload.CheckpointError, match="model-rank-0-part-1"):
        load(own_shards, "fst", TP2[0])


def test_ranks_of_two_fine_tunes_do_not_mix(own_shards, tmp_path):
    other = write_checkpoint(tmp_path / "other", "llama", seed=1)
    for file in write_shards(other, tmp_path / "more", "--tp", "2", "--part-bytes", "500000").glob(
        "*rank-1*"
    ):
        shutil.copy(file, own_shards)
    with pytest.raises(fstload.CheckpointError, match="different saves"):
        load(own_shards, "fst", TP2[0])


@pytest.mark.parametrize("place", [ALONE, Place(tp=4, rank=1), Place(tp=4, rank=3), Place(tp=2, pp=2)])
def test_other_sizes_are_refused(shards, place):
    with pytest.raises(fstload.Error, match=r"saved for|fst\.tp|model lacks"):
        load(shards, "fst", place)


def test_another_release_is_refused(shards, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "9.0.0")
    with pytest.raises(fstload.UsageError, match=r"fst\.vllm\.version .* here that is '9\.0\.0'"):
        load(shards, "fst", TP2[0])


def paddable(model):
    return [each for name, each in model.named_parameters() if each.dim() == 2 and "layers" in name]


def pad_rows(model):
    """As vLLM does on ROCm."""
    for parameter in paddable(model):
        parameter.data = torch.nn.functional.pad(parameter.data, (0, 128), value=7)[:, :-128]


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("model_type", ["qwen2", "qwen3_moe"])
def test_state_that_vllm_saved(checkpoint, tmp_path, model_type, stages):
    from vllm.model_executor.model_loader import ShardedStateLoader

    if not hasattr(ShardedStateLoader, "PP_AND_TP_PATTERN"):
        pytest.skip("this vLLM saves neither pipeline stages nor padded rows")
    places = [Place(2, rank, stages, stage) for stage in range(stages) for rank in range(2)]
    originals = [load(checkpoint(model_type), "auto", place, prepare=pad_rows) for place in places]
    for place, original in zip(places, originals, strict=True):
        with acting_as(place, original.config):
            ShardedStateLoader.save_model(original.model, str(tmp_path), max_size=600_000)
    shutil.copy(checkpoint(model_type) / "config.json", tmp_path)
    # vLLM's script copies the original's index too.
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00001.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))

    ranks = fstload.load(tmp_path, "cpu").ranks
    for number, (place, original) in enumerate(zip(places, originals, strict=True)):
        loaded = load(tmp_path, "fst", place, prepare=pad_rows)
        # Seeing a saved head, vLLM unties it, and then keeps no embeddings in a later stage.
        if place.stage and loaded.tensors.keys() != original.tensors.keys():
            del original.model.model.embed_tokens
        assert_same(loaded, original)
        for parameter in paddable(loaded.model):
            padding = parameter.data.as_strided((len(parameter), 128), parameter.stride(), parameter.shape[1])
            assert (padding == 7).all()
        for name, tensor in ranks[number].items():
            assert torch.equal(
                bytes_of(torch.from_dlpack(tensor)), bytes_of(original.model.state_dict()[name])
            )


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize(
    "model_type", ["llama", "qwen2", "phi3", "gpt2", "qwen3_moe", "deepseek_v3", "mamba2"]
)
def test_vllm_never_takes_what_fixed_rules_fused(checkpoint, tmp_path, model_type, tp):
    fstload.load(checkpoint(model_type), "cpu", tp=tp, layout="vllm", save=tmp_path)
    place = Place(tp=tp)
    with pytest.raises(fstload.UsageError, match="fst-load's own rules"):
        load(tmp_path, "fst", place)
    with pytest.raises((KeyError, RuntimeError, ValueError)):
        load(tmp_path, "sharded_state", place)
    with pytest.raises((FileNotFoundError, RuntimeError), match=r"vllm-cannot-load|Cannot find any"):
        load(tmp_path, "auto", place)


def test_the_default_loader_does_not_take_shards(checkpoint, tmp_path):
    write_shards(checkpoint("qwen3_moe"), tmp_path, "--tp", "1")
    with pytest.raises((FileNotFoundError, RuntimeError), match=r"serve-these-shards|Cannot find any"):
        load(tmp_path, "auto")


def test_shards_of_other_experts_are_refused(tmp_path):
    source = write_checkpoint(tmp_path / "source", "deepseek_v3", n_group=2, topk_group=1)
    folder = write_shards(source, tmp_path / "shards", "--tp", "2", "--ep")
    load(folder, "fst", EP2[1])
    with pytest.raises(fstload.UsageError, match=r"fst\.vllm\.placement"):
        load(folder, "fst", EP2[1], expert_placement_strategy="round_robin")


def test_shards_that_were_converted_are_refused(shards, tmp_path):
    fstload.load(shards, "cpu", dtype="f16", save=tmp_path)
    with pytest.raises(fstload.UsageError, match=r"fst\.vllm\.format"):
        load(tmp_path, "fst", TP2[0])


def test_a_checkpoint_that_lacks_a_weight_gives_no_shards(tmp_path, capsys):
    def drop(name, tensor):
        return {} if name == "model.layers.0.mlp.down_proj.weight" else {name: tensor}

    source = rewrite(write_checkpoint(tmp_path / "source", "llama"), drop)
    assert shard.main([str(source), str(tmp_path / "shards"), "--tp", "1"]) == 3
    assert "down_proj" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_an_embedding_models_subfolders_are_copied(tmp_path):
    from types import SimpleNamespace

    source, folder = tmp_path / "source", tmp_path / "shards"
    (source / "1_Pooling").mkdir(parents=True)
    folder.mkdir()
    (source / "1_Pooling" / "config.json").write_text("{}")
    (source / "modules.json").write_text(
        json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Norm"}])
    )
    shard._copy_model_files(SimpleNamespace(model=str(source)), folder)
    assert (folder / "1_Pooling" / "config.json").read_text() == "{}"
