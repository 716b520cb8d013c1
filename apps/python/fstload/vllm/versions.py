"""Which releases of vLLM the plug-in fits."""

import inspect
from importlib import import_module

from fstload._errors import UnavailableError

TESTED = ("0.26", "0.32", "0.35")

# All that the loader uses of vLLM's loaders: each method, and the parameters that it must begin with.
_METHODS = {
    "DefaultModelLoader._prepare_weights": (
        "self",
        "model_name_or_path",
        "subfolder",
        "revision",
        "fall_back_to_pt",
        "allow_patterns_overrides",
    ),
    "DefaultModelLoader._get_weights_iterator": ("self", "source"),
    "DefaultModelLoader.load_weights": ("self", "model", "model_config"),
    "ShardedStateLoader._filter_subtensors": ("tensors",),
}


def installed_version() -> str:
    """Without a build's suffix, such as +rocm."""
    return str(import_module("vllm").__version__).partition("+")[0]


def require_fit() -> None:
    """Judges by what vLLM has and not by its number, so that a newer release or a fork may run."""
    loaders = import_module("vllm.model_executor.model_loader")
    for name, expected in _METHODS.items():
        owner, _, attribute = name.partition(".")
        method = getattr(getattr(loaders, owner, None), attribute, None)
        parameters = list(inspect.signature(method).parameters.values()) if method else []
        known, added = parameters[: len(expected)], parameters[len(expected) :]
        if tuple(each.name for each in known) != expected or any(
            each.default is each.empty for each in added
        ):
            raise UnavailableError(
                f"--load-format fst does not fit vLLM {installed_version()}, which has no "
                f"{name}({', '.join(expected)}). It was tested with vLLM {', '.join(TESTED)}. Install one of "
                "those or a newer fst-load, or choose another load format."
            )
