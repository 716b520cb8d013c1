"""Which releases of SGLang the plug-in fits."""

from importlib import import_module

from fstload._engine.fit import require_functions

TESTED = ("1.0.1",)

_LOADER = "sglang.srt.model_loader.loader"

# All that the loader uses of SGLang's.
_FUNCTIONS = {
    f"{_LOADER}:get_model_loader": ("load_config", "model_config"),
    f"{_LOADER}:loaded_checkpoint_files": ("model_or_path", "revision"),
    f"{_LOADER}:safetensors_weights_iterator": ("hf_weights_files",),
    f"{_LOADER}:DefaultModelLoader.ResolvedSource": (
        "source",
        "hf_folder",
        "weight_files",
        "use_safetensors",
    ),
    f"{_LOADER}:DefaultModelLoader._get_weights_iterator": ("self", "source"),
    f"{_LOADER}:DefaultModelLoader.load_weights_and_postprocess": ("model", "weights", "target_device"),
    f"{_LOADER}:DefaultModelLoader.load_weights_only": ("model", "weights", "target_device"),
    f"{_LOADER}:DefaultModelLoader.postprocess_weights": ("model", "target_device"),
    "sglang.srt.hf_transformers.mistral_utils:is_mistral_native_checkpoint": ("model_path", "revision"),
    "sglang.srt.model_loader.utils:should_async_load": ("weight",),
}


def require_fit() -> None:
    require_functions("SGLang", import_module("sglang").__version__, TESTED, _FUNCTIONS)
