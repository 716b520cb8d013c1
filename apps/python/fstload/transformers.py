"""transformers' from_pretrained, with the weights read by fst while transformers builds the model."""

import copy
import json
import math
import os
import threading
from contextlib import suppress
from typing import Any

import torch
import transformers
from transformers.models.auto.auto_factory import _get_model_class

from fstload import _core
from fstload._checkpoint import Checkpoint, Transfer
from fstload._dtypes import array_shape, stored_name
from fstload._engine.files import is_guarded, is_plain
from fstload._errors import CheckpointError, UsageError
from fstload._options import OPENING, READING, Path, device_in_torch
from fstload._remote import RemoteModel, finish_download, is_url, without_secrets
from fstload._torch_memory import empty, torch_device, torch_dtype

__all__ = ["from_pretrained"]

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_FLOATS = ("F16", "BF16", "F32", "F64")
_BLOCK_ROUNDING = 512  # bytes, in PyTorch's GPU allocator
_REMEDIES = {
    **dict.fromkeys(
        ("revision", "subfolder", "cache_dir", "force_download"),
        "Give the folder of the model's files, such as huggingface_hub.snapshot_download returns",
    ),
    **dict.fromkeys(
        ("quantization_config", "gguf_file", "tp_plan", "distributed_config", "state_dict", "adapter_kwargs"),
        "Use transformers' own from_pretrained",
    ),
}


def from_pretrained(cls: Any, path: Path, *arguments: Any, device: Any = None, **keywords: Any) -> Any:
    """`cls.from_pretrained(path, ...).to(device)`, for a model class or an Auto class, but faster.

    `path` is a folder, a URL, or org/name in the local Hugging Face cache. `device` is the first GPU by
    default, or else the CPU. fst's options for reading, such as `io`, go to fst, and all other keywords to
    transformers.
    """
    _refuse_unsupported(keywords)
    place = device_in_torch(_one_device(device, keywords.pop("device_map", None)))
    options = {name: keywords.pop(name) for name in (OPENING | READING) & keywords.keys()}
    remote = RemoteModel.prepare(str(path), options) if is_url(path) else None
    checkpoint = Checkpoint(path, **options)
    folder = os.fsdecode(path) if os.path.isdir(path) else os.path.dirname(checkpoint.files[0]) or "."
    if remote:
        folder, checkpoint = remote.folder, remote.require_same(checkpoint)
    settings = _read_settings(folder)
    if not remote and (named_file := settings.get("transformers_weights")):
        checkpoint = Checkpoint(os.path.join(folder, named_file), **options)
    else:
        checkpoint = _as_transformers_reads(checkpoint, folder, options)

    with checkpoint.transfer(place) as transfer:
        weights = _Weights(checkpoint, transfer, _likely_dtype(keywords, settings))
        cls = _settle_config(cls, folder, keywords)
        loaded = cls.from_pretrained(None, *arguments, state_dict=weights.promises(), **keywords)
    if remote:
        finish_download(path, options)
    model = loaded[0] if keywords.get("output_loading_info") else loaded
    model.to(torch_device(transfer.device))  # buffers that no checkpoint holds, and missing weights
    model.name_or_path = model.config.name_or_path = without_secrets(os.fsdecode(path))
    if model.can_generate() and keywords.get("generation_config") is None:
        model.generation_config = _generation_config(folder) or model.generation_config
    return loaded


def _as_transformers_reads(checkpoint: Checkpoint, folder: str, options: dict[str, Any]) -> Checkpoint:
    """Where fst's choice in a folder is not transformers', a model would get other weights, or none."""
    metadata = checkpoint.metadata or {}
    if "fst.version" in metadata and (not is_plain(metadata) or is_guarded(folder)):
        raise UsageError(
            f"{folder} holds ranks, fused tensors or only a part of a model, so transformers would make up "
            "weights. Give the original checkpoint, or a whole save of it."
        )
    single = os.path.join(folder, _SINGLE_FILE)
    has_both = os.path.isfile(single) and os.path.isfile(os.path.join(folder, _INDEX))
    return Checkpoint(single, **options) if has_both and not options.get("variant") else checkpoint


class _Weights:
    """Every tensor of a checkpoint, on its way into an allocation of its own."""

    def __init__(self, checkpoint: Checkpoint, transfer: Transfer, likely_dtype: torch.dtype | None) -> None:
        self._checkpoint = checkpoint
        self._transfer = transfer
        self._lock = threading.Lock()
        self._arrived = False
        device = torch_device(transfer.device)
        dtypes = {name: _dtype_to_read(tensor, likely_dtype) for name, tensor in checkpoint.tensors.items()}
        if device != "cpu":
            # PyTorch keeps this block and cuts the tensors from it, in place of asking the driver for each.
            sizes = (math.prod(checkpoint.tensors[name].shape) * t.itemsize for name, t in dtypes.items())
            _reserve(sum(size + _BLOCK_ROUNDING for size in sizes), device)
        self._tensors = {
            name: torch.empty(array_shape(checkpoint.tensors[name]), dtype=dtype, device=device)
            for name, dtype in dtypes.items()
        }
        transfer.add(self._tensors.items())

    def promises(self) -> dict[str, "_Promise"]:
        """In safetensors' order, since without a dtype in its config a model takes the first weight's."""
        tensors = sorted(self._checkpoint.tensors.values(), key=lambda tensor: (tensor.file, tensor.name))
        return {tensor.name: _Promise(self, tensor) for tensor in tensors}

    def take(self, stored: _core.StoredTensor, dtype: torch.dtype | None) -> torch.Tensor:
        """Hands a tensor over, so that it is freed as soon as transformers has merged or converted it."""
        with self._lock:
            if not self._arrived:
                self._transfer.wait()
                self._arrived = True
            tensor = self._tensors.pop(stored.name, None)
            # Where the guess at the type was wrong, a second cast could not undo the rounding of the first.
            if tensor is None or tensor.dtype not in (dtype, torch_dtype(stored)):
                tensor = empty(stored, self._transfer.device)
                self._transfer.add([(stored.name, tensor)])
                self._transfer.wait()
        return tensor if dtype is None else tensor.to(dtype)


class _Promise:
    """Stands in for a safetensors slice, which transformers reads with `[...].to(device=, dtype=)`.

    The device that it asks for is the CPU, and is ignored. Asking for another takes a device_map, which needs
    accelerate and makes transformers reserve the model's size a second time.
    """

    def __init__(self, weights: _Weights, stored: _core.StoredTensor) -> None:
        self._weights = weights
        self._stored = stored
        self.dtype = torch_dtype(stored)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __getitem__(self, index: object) -> Any:
        return self if index is ... else self.to()[index]  # type: ignore[index]

    def to(self, device: object = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self._weights.take(self._stored, dtype)


def _reserve(size: int, device: str) -> None:
    with suppress(torch.cuda.OutOfMemoryError):  # the tensors may still fit in several blocks
        torch.empty(size, dtype=torch.uint8, device=device)


def _likely_dtype(keywords: dict[str, Any], settings: dict[str, Any]) -> torch.dtype | None:
    """A guess that is ready before transformers has so much as imported the model's code."""
    for source in (keywords, settings):
        dtype = source.get("dtype") or source.get("torch_dtype")
        dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
        if isinstance(dtype, torch.dtype):
            return dtype
    return None


def _dtype_to_read(stored: _core.StoredTensor, likely: torch.dtype | None) -> torch.dtype:
    name = stored_name(likely)
    if likely and name in _FLOATS and stored.dtype in _FLOATS and _core.can_convert(stored.dtype, name):
        return likely
    return torch_dtype(stored)


def _refuse_unsupported(keywords: dict[str, Any]) -> None:
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise UsageError(f"this needs transformers 5 or later, not {transformers.__version__}. Upgrade it.")
    for name, remedy in _REMEDIES.items():
        if keywords.get(name):
            raise UsageError(f"fstload.transformers.from_pretrained does not take {name}. {remedy}.")


def _one_device(device: Any, device_map: Any) -> Any:
    if isinstance(device_map, dict) and device_map.keys() == {""}:
        device_map = device_map[""]
    if device_map is None:
        return "auto" if device is None else device
    spreads = isinstance(device_map, dict) or device_map in ("balanced", "balanced_low_0", "sequential")
    if device is not None or spreads or (device_map == "auto" and torch.cuda.device_count() > 1):
        raise UsageError(
            "the model goes to one device, so give `device` alone. To spread a model, build it and use "
            "fstload.torch.load_into."
        )
    return device_map


def _read_settings(folder: str) -> dict[str, Any]:
    """config.json, if there is one: the caller may give a config instead."""
    path = os.path.join(folder, "config.json")
    try:
        with open(path, "rb") as file:
            settings = dict(json.load(file))
    except FileNotFoundError:
        settings = {}
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{path} is not a JSON object: {error}. Download it again.") from None
    if settings.get("quantization_config") or os.path.exists(os.path.join(folder, "adapter_config.json")):
        raise UsageError(
            f"{folder} holds a quantized model or an adapter, which transformers loads in ways of its own. "
            "Use its from_pretrained."
        )
    return settings


def _settle_config(cls: Any, folder: str, keywords: dict[str, Any]) -> Any:
    """Puts the config among the keywords, and gives the model's class. Auto classes insist on a path."""
    config = keywords.pop("config", None) or folder
    if issubclass(cls, transformers.PreTrainedModel):
        keywords["config"] = config
        return cls
    trusted = keywords.get("trust_remote_code")
    if not isinstance(config, transformers.PreTrainedConfig):
        kept = {name: keywords.pop(name) for name in ("dtype", "torch_dtype") if name in keywords}
        config, unused = transformers.AutoConfig.from_pretrained(
            config, return_unused_kwargs=True, **keywords
        )
        keywords.clear()
        keywords.update(unused, **kept)
    if type(config) in cls._model_mapping and cls.__name__ not in getattr(config, "auto_map", ()):
        chosen = _get_model_class(config, cls._model_mapping)  # type: ignore[no-untyped-call]
    else:  # the model's own code, or transformers' word on why there is no class
        with torch.device("meta"):
            chosen = type(cls.from_config(copy.deepcopy(config), trust_remote_code=trusted))
    takes_text_only = chosen.config_class is config.sub_configs.get("text_config", False)
    keywords.update(config=config.get_text_config() if takes_text_only else config, trust_remote_code=trusted)
    return chosen


def _generation_config(folder: str) -> Any:
    read = transformers.GenerationConfig.from_pretrained
    if os.path.exists(os.path.join(folder, "generation_config.json")):
        return read(folder)
    if os.path.exists(os.path.join(folder, "config.json")):
        return read(folder, config_file_name="config.json", _from_model_config=True)
    return None
