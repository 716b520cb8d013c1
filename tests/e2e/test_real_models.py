"""Published models, loaded, sharded and quantised, then run."""

import functools
import shutil

import pytest
import torch
from harness import read_safetensors, summary
from published import GPT2, SMOL, download
from torch.nn import functional
from torch_oracle import QUANTIZED, read_rank

transformers = pytest.importorskip("transformers")

TEXT = (
    "The ferry leaves the harbour at seven in the morning, when the water is still grey and the fishing "
    "boats are coming home. Most of the passengers work on the mainland, and they sit in the same seats "
    "every day, drinking coffee and saying very little. In winter the crossing can take twice as long, "
    "because the captain has to steer around the sandbanks that the storms have moved. A bridge has been "
    "promised for thirty years. Engineers have measured the channel, the council has printed maps, and the "
    "school has held a competition to choose a name, but no stone has been laid. Some of the islanders are "
    "glad of it. They say that a place which is easy to reach is also easy to leave, and that an hour on "
    "the water is the only quiet time they have. Others point out that the doctor comes once a week, that "
    "bread costs more than it does in town, and that their children will not wait for another thirty years."
)


@pytest.fixture
def out(tmp_path):
    yield tmp_path / "out"
    shutil.rmtree(tmp_path)  # pytest would keep these gigabytes


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@functools.lru_cache(maxsize=1)
def reference(folder):
    """The model in F32, the text's tokens, and the model's logits and loss for them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    return model, tokens, model(tokens, labels=tokens)


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_every_checksum_equals_zlibs(fst, name):
    tensors = read_safetensors(download(name) / "model.safetensors")
    assert fst.tensors(name) == {0: summary(tensors)}


def embed(ranks, name, tokens):
    """Each rank looks up the tokens in its part of the vocabulary; a sum stands for the all-reduce."""
    rows = len(ranks[0][name])
    return sum(w[name][tokens % rows] * (tokens // rows == rank)[:, None] for rank, w in enumerate(ranks))


def attend(q, k, v, head_size, rotate=lambda t: t):
    q, k, v = (t.unflatten(1, (-1, head_size)).transpose(0, 1) for t in (q, k, v))
    mixed = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1)


def gpt2_logits(ranks, config, tokens):
    def norm(x, name):
        weight, bias = ranks[-1][f"{name}.weight"], ranks[-1][f"{name}.bias"]
        return functional.layer_norm(x, weight.shape, weight, bias, config.layer_norm_epsilon)

    def columns(x, name):
        return [x @ w[f"{name}.weight"] + w[f"{name}.bias"] for w in ranks]

    def rows(pieces, name):
        return (
            sum(x @ w[f"{name}.weight"] for x, w in zip(pieces, ranks, strict=True))
            + ranks[0][f"{name}.bias"]
        )

    x = embed(ranks, "wte.weight", tokens) + ranks[-1]["wpe.weight"][: len(tokens)]
    for layer in (f"h.{i}" for i in range(config.n_layer)):
        qkv = columns(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        x = x + rows(
            [attend(*t.chunk(3, 1), config.n_embd // config.n_head) for t in qkv], f"{layer}.attn.c_proj"
        )
        wide = columns(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
        x = x + rows([functional.gelu(t, approximate="tanh") for t in wide], f"{layer}.mlp.c_proj")
    return torch.cat([norm(x, "ln_f") @ w["wte.weight"].T for w in ranks], 1)


def llama_logits(ranks, config, tokens):
    """Over either layout: vLLM's fused tensors are split again by each rank."""
    size = config.hidden_size // config.num_attention_heads
    theta = config.rope_parameters["rope_theta"]
    angles = torch.outer(torch.arange(len(tokens)), theta ** (-torch.arange(0, size, 2) / size)).repeat(1, 2)

    def rotate(t):
        return t * angles.cos() + torch.cat([-t[..., size // 2 :], t[..., : size // 2]], -1) * angles.sin()

    def norm(x, w, name):
        return functional.rms_norm(x, x.shape[-1:], w[f"{name}.weight"], config.rms_norm_eps)

    def project(x, w, block, names, shares):
        whole = w.get(f"{block}.{'qkv' if len(names) == 3 else 'gate_up'}_proj.weight")
        if whole is None:
            return [x @ w[f"{block}.{name}_proj.weight"].T for name in names]
        return (x @ whole.T).split([len(whole) * share // sum(shares) for share in shares], 1)

    def attention(x, w, layer):
        heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        qkv = project(norm(x, w, f"{layer}.input_layernorm"), w, f"{layer}.self_attn", "qkv", heads)
        return attend(*qkv, size, rotate) @ w[f"{layer}.self_attn.o_proj.weight"].T

    def mlp(x, w, layer):
        gate, up = project(
            norm(x, w, f"{layer}.post_attention_layernorm"), w, f"{layer}.mlp", ["gate", "up"], [1, 1]
        )
        return (functional.silu(gate) * up) @ w[f"{layer}.mlp.down_proj.weight"].T

    x = embed(ranks, "model.embed_tokens.weight", tokens)
    for layer in (f"model.layers.{i}" for i in range(config.num_hidden_layers)):
        x = x + sum(attention(x, w, layer) for w in ranks)
        x = x + sum(mlp(x, w, layer) for w in ranks)
    return torch.cat([norm(x, w, "model.norm") @ w["model.embed_tokens.weight"].T for w in ranks], 1)


@pytest.mark.parametrize(
    ("name", "forward", "tp", "options"),
    [
        (GPT2, gpt2_logits, 4, ()),
        (SMOL, llama_logits, 3, ()),
        (SMOL, llama_logits, 3, ("--layout", "vllm", "--stream")),
    ],
    ids=["gpt2", "llama", "llama-fused"],
)
def test_a_tensor_parallel_forward_pass_gives_the_models_logits(fst, out, name, forward, tp, options):
    folder = download(name)
    fst.report(folder, "--tp", tp, "--save", out, *options)
    model, tokens, whole = reference(folder)
    assert (out / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()
    ranks = [{key: t.float() for key, t in read_rank(out, rank).items()} for rank in range(tp)]
    logits, vocabulary = forward(ranks, model.config, tokens[0, :48]), model.config.vocab_size
    difference = float((logits[:, :vocabulary] - whole.logits[0, :48]).abs().max())
    print(f"{name} at TP {tp}: logits differ by at most {difference:.1e}")
    assert difference < 2e-3
    assert logits.shape[1] == -(-vocabulary // 64) * 64 and not logits[:, vocabulary:].any()


@pytest.mark.parametrize("target", QUANTIZED)
def test_a_quantized_model_keeps_its_perplexity(fst, out, target):
    folder = download(SMOL)
    report = fst.report(folder, "--quantize", target, "--save", out / "small")
    fst.report(out / "small", "--dequantize", "--save", out / "plain")
    model, tokens, whole = reference(folder)
    assert report["quantization"]["tensors"] == 7 * model.config.num_hidden_layers
    weights = {key: t.float() for key, t in read_rank(out / "plain").items()}
    assert weights.keys() == dict(model.named_parameters()).keys()
    loss = torch.func.functional_call(model, weights, tokens, {"labels": tokens}).loss
    before, after = float(whole.loss.exp()), float(loss.exp())
    print(f"{target}: perplexity {before:.3f} becomes {after:.3f}")
    assert 0 < abs(after / before - 1) < 0.05
