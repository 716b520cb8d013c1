"""Spells Python values as the command line would. The library judges them."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from fstload import _core
from fstload._errors import UsageError
from fstload._results import warn
from fstload._rocm import load_pythons_runtime

Path: TypeAlias = "str | bytes | os.PathLike[str] | os.PathLike[bytes]"
Paths: TypeAlias = "Path | Iterable[Path]"
Progress: TypeAlias = "Callable[[str, int, int], object] | None"

# The options that say which files are a checkpoint, and those that say how to read them. Every other one
# needs a plan.
OPENING = frozenset({"variant", "allow_trailing_bytes", "download", "timeout"})
READING = frozenset(
    {"io", "direct", "share", "threads", "chunk_size", "queue_depth", "verify", "verbose", "rank"}
)

_TEXT = (str, bytes, os.PathLike)


def parse(options: Mapping[str, object]) -> _core.Options:
    settings = []
    for name, value in options.items():
        if value is None or name == "names" or (name in ("include", "exclude") and callable(value)):
            continue
        if name == "device":
            value = ",".join(_device_text(device) for device in each(value))
        values = each(value)
        repeatable = name.replace("_", "-") in _core.repeatable_options
        if len(values) != 1 and not repeatable:
            raise UsageError(f"{name} takes one value, not {value!r}.")
        if repeatable and any(map(callable, values)):
            if name not in ("include", "exclude"):
                raise UsageError(f"{name} takes patterns, and no callable.")
            raise UsageError(f"{name} takes patterns or one callable, but not a list that holds a callable.")
        settings += [(name, _encode(item)) for item in values]
    if "device" in options:
        device = dict(settings).get("device", b"auto")
        if not device.strip().lower().startswith((b"cpu", b"host", b"cuda", b"nvidia")):
            load_pythons_runtime()
    return _core.options(settings)


def open_checkpoint(paths: Paths, options: _core.Options) -> _core.Checkpoint:
    return _core.open([_encode(os.fspath(path)) for path in each(paths)], options)


def open_and_choose(paths: Paths, options: Mapping[str, object]) -> tuple[_core.Checkpoint, _core.Options]:
    """Opens a checkpoint, and turns the choices that no pattern can express into a list of names."""
    include, exclude, names = (options.get(name) for name in ("include", "exclude", "names"))
    if include is not None and not callable(include):
        include = each(include)  # it may be an iterator, which can be read only once
    parsed = parse({**options, "include": include})
    checkpoint = open_checkpoint(paths, parsed)
    chosen = None if names is None else each(names)
    if chosen and not all(isinstance(name, str) for name in chosen):
        raise UsageError("names takes tensors' names, as strings.")
    if include == []:
        chosen = []
    for choose, wanted in ((include, True), (exclude, False)):
        if callable(choose):
            candidates = dict.fromkeys(checkpoint.names()) if chosen is None else chosen
            chosen = [name for name in candidates if bool(choose(name)) == wanted]
    if chosen is not None:
        parsed.names = chosen
    return checkpoint, parsed


def make_plan(paths: Paths, options: Mapping[str, object]) -> _core.Plan:
    return _core.plan(*open_and_choose(paths, options))


def uses_torch_gpu() -> bool:
    """Asks without importing PyTorch, which takes seconds and may not be installed."""
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())


def stream_handle(device: str, stream: object = None) -> int:
    """The cudaStream_t or hipStream_t of a stream. None is PyTorch's current one, or else the default one."""
    if device == "cpu":
        return 0
    index = int(device.partition(":")[2])
    if stream is None:
        if not uses_torch_gpu():
            return 0
        stream = sys.modules["torch"].cuda.current_stream(index)
    if getattr(stream, "device_index", index) != index:
        raise UsageError(f"{stream!r} is not a stream of {device}, where the destinations are.")
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or handle < 0:
        raise UsageError(f"stream cannot be {stream!r}. Give PyTorch's or CuPy's, or its handle as an int.")
    return handle


def each(value: Any) -> list[Any]:
    """The items of a collection, or the value alone."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, _TEXT) else [value]


def device_in_torch(device: object) -> str:
    """Reads a device as PyTorch does: "cuda" is the current GPU, and an AMD one in a ROCm build."""
    import torch

    text = f"cuda:{device}" if isinstance(device, int) else str(device).strip().lower()
    if text == "auto" and not torch.cuda.is_available():
        _warn_of_unused_gpu(torch.__version__)
        return "cpu"
    if text == "cuda" and torch.cuda.is_available():
        text = f"cuda:{torch.cuda.current_device()}"
    return text.replace("cuda", "rocm") if torch.version.hip else text


def _warn_of_unused_gpu(torch_version: str) -> None:
    for node, vendor, platform in (("/dev/nvidiactl", "NVIDIA", "CUDA"), ("/dev/kfd", "AMD", "ROCm")):
        if os.path.exists(node):
            message = (
                f"This machine has an {vendor} GPU that PyTorch {torch_version} does not see, so the device "
                f"is the CPU. Install a {platform} build of PyTorch, or ask `fst-load --info` what hides the "
                "GPU. device='cpu' chooses the CPU without this warning."
            )
            return warn([message])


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
