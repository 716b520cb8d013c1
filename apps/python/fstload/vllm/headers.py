"""vLLM reads a folder's safetensors headers before it builds a model. This adds packed and remote ones.

It learns there whether a tied head has weights of its own, and which layers GPTQ or AWQ left unquantised.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import fstload
from fstload._engine.files import packed_weights
from fstload.vllm.urls import remote_models

_MODULE, _READER = "vllm.transformers_utils.config", "_read_safetensors_metadata_in_dir"


def show_packed_headers() -> None:
    module = import_module(_MODULE)
    if hasattr(module, _READER) and not _is_shown():
        setattr(module, _READER, partial(_read_headers, getattr(module, _READER)))


def require_packed_headers(folder: str) -> None:
    """A model that was built without them would pass over weights."""
    if not _is_shown():
        raise fstload.UnavailableError(
            f"{folder} is packed or remote, and fst cannot show this release of vLLM its headers. Upgrade "
            "fst, or serve a local copy that is not packed."
        )


def _is_shown() -> bool:
    return getattr(getattr(import_module(_MODULE), _READER, None), "func", None) is _read_headers


def _read_headers(read_plain: Callable[[Path], dict[str, Any]], folder: Path) -> dict[str, Any]:
    remote = remote_models.get(str(folder))
    files = [remote.url] if remote else packed_weights(str(folder))
    # Of saved ranks, only the names and types matter here.
    ranks = {"rank": 0} if remote else {}
    if not files:
        return read_plain(folder)
    return {
        name: {
            "dtype": each.dtype,
            "shape": list(each.shape),
            "data_offsets": [each.offset, each.offset + each.nbytes],
        }
        for file in files
        for name, each in fstload.open(file, allow_trailing_bytes=True, **ranks).tensors.items()
    }
