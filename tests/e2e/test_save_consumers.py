"""What --save writes opens as it is in transformers, sentence-transformers and PEFT."""

import json
import shutil

import pytest
from checkpoints import INDEX
from saving import remarks, shard

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "two", "three"]
SENTENCES = ["one two", "three two one"]


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.arange(8)[None]).logits


def open_model(folder, **arguments):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **arguments)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **SIZES))
    model.save_pretrained(folder, max_shard_size="20KB")
    return folder


def test_transformers_opens_a_save(fst, llama, tmp_path, out):
    fst.report(llama, "--save", out)
    model, info = open_model(out, output_loading_info=True)
    assert not any(info.values()) and torch.equal(logits(model), logits(open_model(llama)))

    fst.report(out, "--dtype", "bf16", "--stream", "--save", tmp_path / "cast")
    assert torch.equal(logits(open_model(tmp_path / "cast")), logits(open_model(llama, dtype=torch.bfloat16)))


def test_a_config_that_names_its_weights(fst, llama, tmp_path, out):
    source = shutil.copytree(llama, tmp_path / "source")
    (source / INDEX).rename(source / "own.safetensors.index.json")
    config = json.loads((source / "config.json").read_text())
    config["transformers_weights"] = "own.safetensors.index.json"
    (source / "config.json").write_text(json.dumps(config))
    fst.report(source, "--save", out)
    assert torch.equal(logits(open_model(out)), logits(open_model(llama)))


@pytest.mark.parametrize("options", [("--tp", 2), ("--layout", "vllm"), ("--include", "*.mlp.*")], ids=str)
def test_transformers_refuses_what_is_no_whole_model(fst, llama, out, options):
    fst.report(llama, "--save", out)
    fst.report(llama, *options, "--save", out, "--force")
    with pytest.raises(OSError, match="load-this-folder"):
        open_model(out)


def test_a_partial_save_opens_once_its_warning_is_followed(fst, llama, out):
    partial = "model.safetensors.index.partial.json"
    warning = remarks(fst.report(llama, "--exclude", "lm_head.*", "--save", out))["saved-partial"]
    assert f"copy {partial} to {INDEX}" in warning
    shutil.copy(out / partial, out / INDEX)
    body, info = transformers.AutoModel.from_pretrained(out, output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(body.embed_tokens.weight, open_model(llama).model.embed_tokens.weight)


@pytest.mark.parametrize("earlier", ["transformers", "fst"])
def test_fst_and_transformers_agree_after_a_save_over_a_save(fst, llama, tmp_path, out, earlier):
    if earlier == "fst":
        fst.report(llama, "--save", out)
    else:
        shutil.copytree(llama, out)
    index = (out / INDEX).read_bytes()
    tuned = open_model(llama)
    tuned.lm_head.weight.data += 1
    for folder in out, tmp_path / "clean":
        tuned.save_pretrained(folder)
    (out / INDEX).write_bytes(index)  # some releases remove it
    assert torch.equal(logits(open_model(out)), logits(tuned))
    assert fst.tensors(out) == fst.tensors(tmp_path / "clean")


def test_peft_opens_a_saved_adapter_and_its_copy(fst, llama, tmp_path, out):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(open_model(llama), config)
    tuned.save_pretrained(tmp_path / "adapter")
    assert not torch.equal(logits(tuned), logits(open_model(llama)))

    fst.report(tmp_path / "adapter", "--save", out)
    copy = shutil.copytree(out, tmp_path / "copy")
    fst.report(copy, "--save", tmp_path / "again")
    for folder in out, copy, tmp_path / "again":
        assert (folder / shard(0)).exists()
        assert torch.equal(logits(peft.PeftModel.from_pretrained(open_model(llama), folder)), logits(tuned))
    assert torch.equal(logits(open_model(out)), logits(tuned))


@pytest.mark.parametrize("kind", ["transformer", "static"])
def test_sentence_transformers_gives_the_same_embeddings(fst, tmp_path, out, kind):
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    torch.manual_seed(0)
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})
    if kind == "static":
        first = [modules.StaticEmbedding(tokenizer, embedding_dim=32)]
    else:
        bert = transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **SIZES))
        for part in bert, tokenizer:
            part.save_pretrained(tmp_path / "bert")
        first = [modules.Transformer(str(tmp_path / "bert")), modules.Pooling(32, pooling_mode="cls")]
    original = library.SentenceTransformer(
        modules=[*first, modules.Dense(32, 8), modules.Normalize()], device="cpu"
    )
    original.save(str(tmp_path / "source"), create_model_card=False)
    wanted = original.encode(SENTENCES, convert_to_tensor=True)
    assert wanted.shape == (2, 8) and torch.allclose(wanted.norm(dim=1), torch.ones(2))

    for _ in range(2):
        assert "files-left-out" not in remarks(fst.report(tmp_path / "source", "--save", out, "--force"))
    saved = library.SentenceTransformer(str(out), device="cpu")
    assert torch.equal(saved.encode(SENTENCES, convert_to_tensor=True), wanted)
    assert fst.tensors(out) == fst.tensors(tmp_path / "source")
