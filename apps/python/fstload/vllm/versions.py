"""Which releases of vLLM the plug-in fits."""

from importlib import import_module

from fstload._engine.fit import require_functions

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
    functions = {f"vllm.model_executor.model_loader:{name}": begin for name, begin in _METHODS.items()}
    require_functions("vLLM", installed_version(), TESTED, functions)
