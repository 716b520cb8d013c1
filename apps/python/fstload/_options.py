"""Spells Python values as the command line would. The library judges them."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from fstload import _core
from fstload._errors import UsageError

Path: TypeAlias = "str | bytes | os.PathLike[str] | os.PathLike[bytes]"
Paths: TypeAlias = "Path | Iterable[Path]"

_TEXT = (str, bytes, os.PathLike)


def make_plan(paths: Paths, options: Mapping[str, object]) -> _core.Plan:
    settings = []
    for name, value in options.items():
        if value is None:
            continue
        if name == "device":
            value = ",".join(_device_text(device) for device in each(value))
        values = each(value)
        if len(values) != 1 and name not in _core.repeatable_options:
            raise UsageError(f"{name} takes one value, not {value!r}.")
        settings += [(name, _encode(item)) for item in values]
    return _core.plan([_encode(os.fspath(path)) for path in each(paths)], settings)


def each(value: Any) -> list[Any]:
    """The items of a collection, or the value alone."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, _TEXT) else [value]


def device_in_torch(device: object) -> str:
    """Reads a device as PyTorch does: "cuda" is the current GPU, and an AMD one in a ROCm build."""
    import torch

    text = f"cuda:{device}" if isinstance(device, int) else str(device).strip().lower()
    if text == "auto" and not torch.cuda.is_available():
        return "cpu"
    if text == "cuda" and torch.cuda.is_available():
        text = f"cuda:{torch.cuda.current_device()}"
    return text.replace("cuda", "rocm") if torch.version.hip else text


def _device_text(device: object) -> str:
    if type(device).__module__ == "torch":
        return device_in_torch(device)
    return f"cuda:{device}" if isinstance(device, int) else str(device)


def _encode(value: object) -> bytes:
    if isinstance(value, type):  # numpy.float16
        value = value.__name__
    encoded = os.fsencode(value if isinstance(value, _TEXT) else str(value).removeprefix("torch."))
    if b"\0" in encoded:
        raise UsageError(f"{value!r} holds a null character.")
    return encoded
