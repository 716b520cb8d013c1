"""from_pretrained against transformers' own."""

import json
import textwrap

import pytest
from harness import DEVICE
from published import GPT2, SMOL, hub

pytest.importorskip("fstload", exc_type=ModuleNotFoundError)
transformers = pytest.importorskip("transformers")

import torch  # noqa: E402

import fstload  # noqa: E402
from fstload.transformers import from_pretrained  # noqa: E402

TORCH_DEVICE = torch.device(DEVICE.replace("rocm", "cuda"))
TOKENS = torch.arange(40, 48)[None]
SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def download(name, generates):
    files = ["config.json", "model.safetensors", *["generation_config.json"] * generates]
    try:
        for file in files:
            hub.try_to_load_from_cache(name, file) or hub.hf_hub_download(name, file)
    except OSError as error:
        pytest.skip(f"{name} is not to be had: {error}")


def tensors_of(model):
    return dict([*model.named_parameters(), *model.named_buffers()])  # of tied ones, only the first


def assert_same_model(cls, path, inputs=None, **keywords):
    torch.manual_seed(0)  # for weights that the checkpoint lacks
    ours = from_pretrained(cls, path, device=TORCH_DEVICE, **keywords)
    torch.manual_seed(0)
    theirs = cls.from_pretrained(path, local_files_only=True, **keywords).to(TORCH_DEVICE)
    assert type(ours) is type(theirs) and not ours.training and ours.name_or_path == theirs.name_or_path
    assert ours.config.to_json_string() == theirs.config.to_json_string()
    if theirs.can_generate():
        assert ours.generation_config == theirs.generation_config
    found, expected = tensors_of(ours), tensors_of(theirs)
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        same = found[name]
        assert (same.dtype, same.device, same.requires_grad) == (
            tensor.dtype,
            TORCH_DEVICE,
            tensor.requires_grad,
        )
        assert torch.equal(same, tensor), name
        # Matrix kernels may sum in another order at the file mapping's odd alignment.
        tensor.data = tensor.data.clone()
    inputs = {name: tensor.to(TORCH_DEVICE) for name, tensor in (inputs or {"input_ids": TOKENS}).items()}
    with torch.no_grad():
        logits = theirs(**inputs)[0]
        assert logits.std() > 0 and torch.equal(ours(**inputs)[0], logits)
    return ours


@pytest.mark.parametrize(
    ("name", "cls", "inputs"),
    [
        (GPT2, "GPT2LMHeadModel", None),
        (SMOL, "AutoModelForCausalLM", None),
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM", None),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", {"input_ids": TOKENS, "decoder_input_ids": TOKENS}),
        (
            "openai/whisper-tiny",
            "WhisperForConditionalGeneration",
            {"input_features": torch.arange(240_000.0).sin().view(1, 80, 3000), "decoder_input_ids": TOKENS},
        ),
    ],
    ids=["gpt2", "smollm2", "bert", "t5", "whisper"],
)
def test_a_published_model_is_the_same(name, cls, inputs):
    download(name, generates="bert" not in name)
    assert_same_model(getattr(transformers, cls), name, inputs)


@pytest.fixture
def llama(tmp_path):
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, **HEADS, tie_word_embeddings=True)
    )
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    return tmp_path


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_experts_are_merged(tmp_path):
    experts = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = transformers.Qwen3MoeConfig(**SIZES, **HEADS, **experts)
    transformers.Qwen3MoeForCausalLM(config).bfloat16().save_pretrained(tmp_path, max_shard_size="100KB")
    assert "model.layers.0.mlp.experts.11.up_proj.weight" in fstload.open(tmp_path).tensors
    assert_same_model(transformers.AutoModelForCausalLM, tmp_path)


@pytest.mark.parametrize(
    ("cls", "keywords"),
    [
        ("AutoModelForCausalLM", {"dtype": torch.bfloat16, "attn_implementation": "eager"}),
        ("AutoModelForCausalLM", {"dtype": "auto", "num_hidden_layers": 1}),
        ("LlamaForCausalLM", {"dtype": "float16", "num_hidden_layers": 1}),
        ("AutoModel", {"dtype": torch.float64}),
        ("AutoModelForSequenceClassification", {"num_labels": 3}),
    ],
)
def test_keywords_mean_what_they_do_in_transformers(llama, cls, keywords):
    assert_same_model(getattr(transformers, cls), llama, **keywords)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_the_type_is_the_configs_or_else_the_weights(llama, dtype):
    edit_config(llama, dtype=dtype)
    (llama / "generation_config.json").unlink()
    assert assert_same_model(transformers.AutoModelForCausalLM, llama).dtype == getattr(
        torch, dtype or "float32"
    )


def test_weights_that_stay_in_f32_are_never_rounded(tmp_path):
    config = transformers.T5Config(vocab_size=128, d_model=32, d_ff=48, d_kv=8, num_layers=1, num_heads=4)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    inputs = {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
    model = assert_same_model(transformers.T5ForConditionalGeneration, tmp_path, inputs, dtype=torch.float16)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16, torch.float32}


def test_a_models_own_code_is_used(llama, monkeypatch):
    code = """
        from transformers import LlamaForCausalLM

        class Own(LlamaForCausalLM):
            pass
    """
    (llama / "own.py").write_text(textwrap.dedent(code))
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(llama / "modules"))
    edit_config(llama, auto_map={"AutoModelForCausalLM": "own.Own"})
    cls = transformers.AutoModelForCausalLM
    assert type(from_pretrained(cls, llama, device=DEVICE, trust_remote_code=False)).__name__ != "Own"
    assert type(from_pretrained(cls, llama, device=DEVICE, trust_remote_code=True)).__name__ == "Own"


def test_loading_info_and_fsts_options_pass_through(llama):
    model, info = from_pretrained(
        transformers.AutoModelForSequenceClassification,
        llama,
        device_map=DEVICE,
        io="pread",
        output_loading_info=True,
    )
    assert set(info["missing_keys"]) == {"score.weight"} and model.score.weight.device == TORCH_DEVICE


@pytest.mark.filterwarnings("ignore::fstload.LoadWarning")
def test_a_single_file_beats_an_index_as_in_transformers(llama, tmp_path_factory):
    tuned = transformers.AutoModelForCausalLM.from_pretrained(llama)
    tuned.model.norm.weight.data += 1
    tuned.save_pretrained(newer := tmp_path_factory.mktemp("newer"))
    (newer / "model.safetensors").rename(llama / "model.safetensors")
    assert_same_model(transformers.AutoModelForCausalLM, llama)


def test_only_a_whole_save_is_taken(fst, llama, tmp_path_factory):
    out = tmp_path_factory.mktemp("saved")
    for options in ("--layout", "vllm"), ("--exclude", "*.mlp.*"), ("--tp", 2):
        fst.report(llama, *options, "--save", out, "--force")
        with pytest.raises(fstload.UsageError, match="make up"):
            from_pretrained(transformers.AutoModelForCausalLM, out)
    fst.report(llama, "--save", out, "--force")
    assert_same_model(transformers.AutoModelForCausalLM, out)


def test_what_would_be_loaded_differently_is_refused(llama):
    for keywords in ({"revision": "old"}, {"device_map": {"model": 0, "lm_head": "cpu"}}, {"io": "pigeon"}):
        with pytest.raises(fstload.UsageError):
            from_pretrained(transformers.AutoModelForCausalLM, llama, **keywords)
    edit_config(llama, quantization_config={"quant_method": "fp8"})
    with pytest.raises(fstload.UsageError, match="quantized"):
        from_pretrained(transformers.AutoModelForCausalLM, llama)
