"""SGLang's default loader, with fst doing the reading."""

import copy
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.hf_transformers.mistral_utils import is_mistral_native_checkpoint
from sglang.srt.model_loader import loader as sglang_loader
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_model, get_parallel

import fstload
from fstload._engine.files import refuse_saved_ranks
from fstload._engine.loading import Loading
from fstload._engine.options import Options
from fstload._recording import Recorder, Totals, unobserved

Weights = Iterable[tuple[str, torch.Tensor]]

logger = logging.getLogger("sglang.fstload")
_is_recording = ContextVar("is_recording", default=False)


class _HiddenOptions(dict[str, Any]):
    """Empty to SGLang, and yet carried into each copy of a LoadConfig, as for the rollback of an update."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options


def adopt(load_config: Any) -> None:
    """Makes the LoadConfig fit the default loader too, since SGLang reads LoRA adapters with that one."""
    options = Options(load_config.model_loader_extra_config or _options_of_server(), "SGLang")
    load_config.load_format, load_config.model_loader_extra_config = "auto", _HiddenOptions(options)
    _install_hooks()


def _options_of_server() -> object:
    """update_weights_from_disk names the format again, but not its options."""
    server = get_model()
    given = (server.load_format == "fst" and server.model_loader_extra_config) or {}
    return json.loads(given) if isinstance(given, str) else given


@cache
def _install_hooks() -> None:
    HookRegistry.register(f"{sglang_loader.__name__}.get_model_loader", _choose_loader, HookType.AFTER)
    HookRegistry.register("sglang.srt.model_loader.utils.should_async_load", _stay_on_thread, HookType.AROUND)
    HookRegistry.apply_hooks()


def _choose_loader(chosen: Any, load_config: Any, model_config: Any = None) -> Any:
    if not isinstance(load_config.model_loader_extra_config, _HiddenOptions):
        return chosen
    options = load_config.model_loader_extra_config.options
    if type(chosen) is sglang_loader.DefaultModelLoader:
        return FstLoader(load_config, options)
    model = model_config.model_path if model_config else "the model"
    Loading(options, logger).leave_to_engine(model, f"needs {type(chosen).__name__}")
    return chosen


def _stay_on_thread(should_async_load: Callable[[torch.Tensor], bool], weight: torch.Tensor) -> bool:
    """DeepSeek's load_weights would make its copies in a thread pool, where they can't be recorded."""
    return not _is_recording.get() and should_async_load(weight)


def _has_other_ranks() -> bool:
    """Replicas of data parallelism each have a world of their own."""
    in_world = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    return bool(max(in_world, get_parallel().dp_size) > 1)


def _then_stop_deferring(weights: Weights, recorder: Recorder) -> Weights:
    yield from weights
    with unobserved():
        recorder.stop_deferring()


class FstLoader(sglang_loader.DefaultModelLoader):  # type: ignore[misc]
    """Downloads, the choice of files, secondary and draft weights and post-processing are inherited."""

    def __init__(self, load_config: Any, options: Options) -> None:
        inherited = copy.copy(load_config)
        inherited.model_loader_extra_config = {"enable_multithread_load": False}
        super().__init__(inherited)
        self._loading = Loading(options, logger)

    @property
    def totals(self) -> Totals:
        return self._loading.totals

    def load_weights_and_postprocess(
        self, model: torch.nn.Module, weights: Weights, target_device: Any
    ) -> None:
        """SGLang's own kernels take tensors without PyTorch's knowledge, so they must find real data.

        A weight loader may give one a clone, and load_weights may run one on the parameters after its loop.
        """
        token = _is_recording.set(True)
        try:
            with self._loading.recording(_has_other_ranks(), defers_clones=False) as recorder:
                self.load_weights_only(model, _then_stop_deferring(weights, recorder), target_device)
        finally:
            _is_recording.reset(token)
        self.postprocess_weights(model, target_device)

    def _get_weights_iterator(self, source: Any, **keywords: Any) -> Any:
        """The inherited method chooses the files and renames the tensors. Only its reading is replaced."""
        opened = []
        with unobserved():
            refuse_saved_ranks(source.model_or_path)
            packed = self._loading.open_packed(
                source.model_or_path, source.model_or_path, source.allow_patterns_overrides
            )
        if packed:
            opened.append(packed)
            keywords["resolved_source"] = self.ResolvedSource(
                source, source.model_or_path, tuple(packed.files), True
            )

        def read(files: Sequence[str], **_: object) -> Iterator[tuple[str, torch.Tensor]]:
            if packed:
                return self._loading.tensors(packed)
            _refuse_mistral_names(source, files)
            folder = sglang_loader.loaded_checkpoint_files(source.model_or_path, source.revision)[0]
            opened.append(self._loading.open(source.model_or_path, folder, files))
            return self._loading.tensors(opened[-1])

        # A download's threads get no tensors.
        with unobserved(), patch.object(sglang_loader, "safetensors_weights_iterator", read):
            weights = super()._get_weights_iterator(source, **keywords)
        if not opened:
            self._loading.leave_to_engine(source.model_or_path)
        return weights


def _refuse_mistral_names(source: Any, files: Sequence[str]) -> None:
    """SGLang notices that format only under --load-format auto. Otherwise it skips the unknown names.

    Some families expect Mistral's names even where the folder has Hugging Face's files too.
    """
    has_own_files = any(os.path.basename(file).startswith("consolidated") for file in files)
    if has_own_files or is_mistral_native_checkpoint(source.model_or_path, source.revision):
        raise fstload.UsageError(
            f"SGLang reads {source.model_or_path} in Mistral's own format, which the plug-in doesn't load. "
            "Use --load-format mistral."
        )
