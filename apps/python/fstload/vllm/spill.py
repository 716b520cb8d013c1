"""Keeps a model's large tensors in files, so that building one takes disk space and not memory."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_SMALLEST_BYTES = 1 << 20
_FILLS = {torch.empty: 0, torch.zeros: 0, torch.ones: 1}


class Spill(TorchFunctionMode):
    """What torch.empty gives is also zeroed, so that padding which no loader writes is saved the same."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        keywords = keywords or {}
        if function not in _FILLS or torch.device(keywords.get("device") or "cpu").type != "cpu":
            return function(*arguments, **keywords)
        form = function(*arguments, **{**keywords, "device": "meta", "pin_memory": False})
        if form.nbytes < _SMALLEST_BYTES or form.requires_grad:
            tensor: torch.Tensor = function(*arguments, **keywords)
            if function is torch.empty:
                torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()).zero_()
            return tensor
        # The mapping outlives the name. Reserving the space turns a full disk into an error here, where a
        # write to the mapping would kill the process.
        with tempfile.NamedTemporaryFile(dir=self._folder) as file:
            os.posix_fallocate(file.fileno(), 0, form.nbytes)
            memory = torch.from_file(
                file.name, shared=True, size=form.nbytes, dtype=torch.uint8, device="cpu"
            )
        tensor = memory.view(form.dtype).as_strided(form.shape, form.stride())
        return tensor.fill_(1) if _FILLS[function] else tensor
