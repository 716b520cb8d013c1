"""Published models, downloaded by name if not cached."""

from pathlib import Path

import pytest

hub = pytest.importorskip("huggingface_hub")

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def download(name):
    try:
        paths = [hub.try_to_load_from_cache(name, file) or hub.hf_hub_download(name, file) for file in FILES]
    except OSError as error:
        pytest.skip(f"{name} is not to be had: {error}")
    return Path(paths[0]).parent
