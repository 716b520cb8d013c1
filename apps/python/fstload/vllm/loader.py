"""vLLM's default loader, with fst doing the reading."""

import copy
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.model_loader import DefaultModelLoader

import fstload
from fstload._engine.loading import Loading
from fstload._engine.options import Options
from fstload._recording import Totals, unobserved
from fstload._remote import RemoteModel, finish_download
from fstload.vllm.headers import require_packed_headers
from fstload.vllm.saved_state import SavedState
from fstload.vllm.urls import OF_VLLM, REMOTE_MODEL, remote_models

logger = init_logger("vllm.fstload")  # vLLM shows only the loggers below its own


def _has_other_ranks() -> bool:
    """Those of data parallelism are in the world, but in neither group."""
    if not torch.distributed.is_initialized():
        return False
    return bool(
        max(torch.distributed.get_world_size(), get_tp_group().world_size, get_pp_group().world_size) > 1
    )


class FstLoader(DefaultModelLoader):  # type: ignore[misc]
    """Downloads, the choice of files, secondary weights and the check for missing ones are inherited."""

    counter_before_loading_weights: float  # the start of the time that vLLM logs

    def __init__(self, load_config: Any) -> None:
        self._options = Options(load_config.model_loader_extra_config or {}, "vLLM", OF_VLLM)
        self._remote: RemoteModel | None = self._options.of_engine.pop(REMOTE_MODEL, None)
        if self._remote:
            remote_models[self._remote.folder] = self._remote
        inherited = copy.copy(load_config)
        inherited.load_format, inherited.model_loader_extra_config = "auto", self._options.of_engine
        super().__init__(inherited)
        self._loading = Loading(self._options, logger)

    @property
    def totals(self) -> Totals:
        return self._loading.totals

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        remote = self._remote_at(model_config.model)
        opening = self._options.opening_for(remote)
        saved = SavedState.find(model_config.model, opening, remote)
        with self._loading.recording(shares=saved is None and _has_other_ranks()) as recorder:
            if saved:
                self._loading.check(model_config.model, saved.paths, saved.options)
                saved.load(model, model_config, recorder)
            else:
                super().load_weights(model, model_config)
        if remote:
            finish_download(*((saved.paths, saved.options) if saved else (remote.url, opening)))

    def _remote_at(self, folder: str) -> RemoteModel | None:
        """A draft model has the same options as its target."""
        return self._remote if self._remote and self._remote.folder == folder else None

    def reload_model(self, vllm_config: Any, model_config: Any, *arguments: Any, **keywords: Any) -> None:
        """Releases that lack this method run the model's load_weights on get_all_weights themselves."""
        with self._loading.recording(shares=_has_other_ranks()):
            super().reload_model(vllm_config, model_config, *arguments, **keywords)

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, torch.Tensor]]:
        with unobserved():  # A download's threads get no tensors.
            checkpoint = self._checked_checkpoint(source)
        if checkpoint is None:
            self._loading.leave_to_engine(source.model_or_path)
            yield from super()._get_weights_iterator(source)
            return
        self.counter_before_loading_weights = self.counter_before_loading_weights or time.perf_counter()
        tensors = self._loading.tensors(checkpoint)
        if prefix := source.prefix:
            tensors = ((prefix + key, tensor) for key, tensor in tensors)
        yield from tensors

    def _checked_checkpoint(self, source: Any) -> fstload.Checkpoint | None:
        name = source.model_or_path
        if remote := self._remote_at(name):
            require_packed_headers(name)
            return self._loading.open_remote(remote, source.subfolder or source.allow_patterns_overrides)
        local = os.path.join(name, source.subfolder or "")
        if packed := self._loading.open_packed(name, local, source.allow_patterns_overrides):
            require_packed_headers(local)
            return packed
        folder, files, are_safetensors, *_ = self._prepare_weights(
            name, source.subfolder, source.revision, source.fall_back_to_pt, source.allow_patterns_overrides
        )
        if not are_safetensors or self.load_config.safetensors_load_strategy == "torchao":
            return None
        return self._loading.open(name, folder, files)
