"""Packed checkpoints through the Python package, and what other libraries make of them."""

import json

import pytest
from harness import DEVICE
from packed_reader import FRAME
from packing import packed, write_llama
from saving import files, tree

pytest.importorskip("fstload", exc_type=ModuleNotFoundError)
transformers = pytest.importorskip("transformers")

import torch  # noqa: E402
from safetensors import SafetensorError  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

import fstload  # noqa: E402
import fstload.torch  # noqa: E402
from fstload.transformers import from_pretrained  # noqa: E402

TORCH_DEVICE = torch.device(DEVICE.replace("rocm", "cuda"))
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
Model = transformers.AutoModelForCausalLM


def pack(source, folder, **options):
    fstload.load(source, DEVICE, save=folder, pack=True, **options)
    return folder


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype and torch.equal(found[name].cpu(), tensor), name


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=300, **SIZES))
    model.to(torch.bfloat16).save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture(scope="module")
def packed_llama(llama, tmp_path_factory):
    return pack(llama, tmp_path_factory.mktemp("packed"))


def test_every_door_gives_the_tensors(llama, packed_llama):
    expected, file = load_file(llama / "model.safetensors"), packed_llama / packed()
    assert_same(fstload.torch.load(packed_llama, TORCH_DEVICE), expected)
    assert_same(fstload.torch.load(packed_llama, TORCH_DEVICE, allocator="torch"), expected)
    assert_same(fstload.torch.load_file(file, TORCH_DEVICE), expected)
    assert_same(fstload.torch.load(file.read_bytes()), expected)
    assert_same(dict(fstload.torch.iterate(packed_llama, TORCH_DEVICE, budget="200kB")), expected)
    with fstload.safe_open(file, "pt", TORCH_DEVICE) as opened:
        assert_same({name: opened.get_tensor(name) for name in expected}, expected)
        for index in (slice(7, 290, 3), slice(5, 99)), (..., 17), 299:
            assert torch.equal(
                opened.get_slice("lm_head.weight")[index].cpu(), expected["lm_head.weight"][index]
            )

    model = Model.from_config(transformers.AutoConfig.from_pretrained(llama), dtype=torch.float32)
    fstload.torch.load_into(model.to(TORCH_DEVICE), packed_llama)
    assert_same(model.state_dict(), {name: tensor.float() for name, tensor in expected.items()})
    assert_same(from_pretrained(Model, packed_llama, device=TORCH_DEVICE).state_dict(), expected)
    for folder in llama, packed_llama:
        assert fstload.open(folder).tensors["lm_head.weight"].packed == (folder == packed_llama)


def test_a_slice_reads_only_its_frames(tmp_path, out):
    write_llama(tmp_path, scale=12)
    name = "model.layers.0.mlp.up_proj.weight"
    rows = torch.empty(16, 768, dtype=torch.bfloat16, device=TORCH_DEVICE)
    report = fstload.open(pack(tmp_path, out)).read_into(
        [fstload.Copy(name, rows, 1000 * 768, rows.shape, (768, 1))]
    )
    assert torch.equal(rows.cpu(), load_file(tmp_path / "model.safetensors")[name][1000:1016])
    assert 0 < report["bytes_read"] < 2 * FRAME


def test_a_damaged_frame_fails_the_slice_that_needs_it(llama, packed_llama, tmp_path):
    content = bytearray((packed_llama / packed()).read_bytes())
    content[10_000] ^= 4
    (tmp_path / packed()).write_bytes(content)
    with fstload.safe_open(tmp_path / packed(), "pt", TORCH_DEVICE) as opened:
        first, *_, last = opened.offset_keys()
        with pytest.raises(fstload.IntegrityError, match=packed()):
            opened.get_slice(first)[:2]
        assert torch.equal(opened.get_tensor(last).cpu(), load_file(llama / "model.safetensors")[last])


@pytest.mark.filterwarnings("ignore:The save is not a whole model")
@pytest.mark.parametrize("options", [{"tp": 2}, {"exclude": "lm_head.*"}], ids=str)
def test_from_pretrained_takes_no_ranks_and_no_part(llama, out, options):
    with pytest.raises(fstload.UsageError):
        from_pretrained(Model, pack(llama, out, **options), device=TORCH_DEVICE)


def test_transformers_opens_it_only_once_it_is_unpacked(llama, packed_llama, out):
    with pytest.raises(OSError, match="packed-so-only-fst"):
        Model.from_pretrained(packed_llama)
    with pytest.raises(SafetensorError):
        load_file(packed_llama / packed())
    fstload.load(packed_llama, DEVICE, save=out)
    assert_same(Model.from_pretrained(out).state_dict(), load_file(llama / "model.safetensors"))


def test_peft_opens_an_adapter_only_once_it_is_unpacked(llama, tmp_path, out):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(Model.from_pretrained(llama), config)
    tuned.save_pretrained(tmp_path / "adapter")
    pack(tmp_path / "adapter", tmp_path / "packed")
    with pytest.raises(ValueError, match="packed"):
        peft.PeftModel.from_pretrained(
            Model.from_pretrained(llama), tmp_path / "packed", local_files_only=True
        )
    fstload.load(tmp_path / "packed", DEVICE, save=out)
    again = peft.PeftModel.from_pretrained(Model.from_pretrained(llama), out)
    assert_same(again.state_dict(), tuned.state_dict())


@pytest.mark.parametrize(
    ("weights", "others"),
    [
        ("adapter_model.safetensors", ["adapter_config.json"]),
        ("adapter_model.safetensors", ["adapter_config.json", "config.json"]),
        ("consolidated.safetensors", ["params.json", "config.json"]),
        ("diffusion_pytorch_model.safetensors", ["config.json"]),
        ("model.safetensors", ["config.json", "head.pt", "adapter_config.json", "adapter_model.safetensors"]),
    ],
)
def test_unpacking_restores_the_names_that_other_programs_look_for(tmp_path, out, weights, others):
    (source := tmp_path / "source").mkdir()
    save_file({"tok_embeddings.weight": torch.ones(8, 8)}, source / weights)
    for name in others:
        (source / name).write_text("{}")
    fstload.load(source, DEVICE, save=tmp_path / "plain")
    fstload.load(source, DEVICE, save=out)
    pack(source, out, force=True)
    assert tree(out) == tree(pack(source, tmp_path / "packed"))
    assert weights not in files(out) and ("packed-weights-are-not.safetensors" in files(out)) == (
        "head.pt" in others
    )
    for index in out.glob("*.index.json"):
        assert not set(json.loads(index.read_text())["weight_map"].values()) & set(files(out))

    fstload.load(pack(out, tmp_path / "packed-again"), DEVICE, save=tmp_path / "unpacked")
    fstload.load(source, DEVICE, save=out, force=True)
    assert tree(tmp_path / "unpacked") == tree(out) == tree(tmp_path / "plain")
