"""Models give the same logits with our state dict as with the reference loader's."""

import pytest
from harness import DEVICE
from published import GPT2, SMOL, download

pytest.importorskip("fstload", exc_type=ModuleNotFoundError)
transformers = pytest.importorskip("transformers")

import safetensors.torch  # noqa: E402
import torch  # noqa: E402

import fstload.torch  # noqa: E402

TORCH_DEVICE = DEVICE.replace("rocm", "cuda")


def logits(model, state):
    """Makes `state` the model's parameters, and runs it."""
    # GPT-2 is saved without its prefix and with attention masks; both models without their tied head.
    target = model if any(name.startswith(model.base_model_prefix) for name in state) else model.base_model
    assert set(target.load_state_dict(state, assign=True, strict=False).missing_keys) <= {"lm_head.weight"}
    model.tie_weights()
    assert {p.data_ptr() for p in model.parameters()} <= {tensor.data_ptr() for tensor in state.values()}
    with torch.no_grad():
        return model.to(TORCH_DEVICE).eval()(torch.arange(40, 48, device=TORCH_DEVICE)[None]).logits


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_a_real_model_gives_the_same_logits(name):
    path = download(name) / "model.safetensors"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, local_files_only=True)
    # Cloned, since matrix kernels may sum in another order at the file mapping's odd alignment.
    reference = {key: t.clone() for key, t in safetensors.torch.load_file(path, TORCH_DEVICE).items()}
    expected = logits(model, reference)
    assert expected.std() > 0
    assert torch.equal(logits(model, fstload.torch.load(name, DEVICE)), expected)


def test_a_small_sharded_model_gives_the_same_logits(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=128, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4
    )
    torch.manual_seed(0)
    original = transformers.LlamaForCausalLM(config).bfloat16()
    original.save_pretrained(tmp_path, max_shard_size="50KB")
    expected = logits(original, {key: t.to(TORCH_DEVICE) for key, t in original.state_dict().items()})
    for state in (fstload.torch.load(tmp_path, DEVICE), dict(fstload.torch.iterate(tmp_path, DEVICE))):
        assert torch.equal(logits(transformers.LlamaForCausalLM(config).bfloat16(), state), expected)
