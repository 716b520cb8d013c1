"""vLLM's default loader, with fst doing the reading."""

import copy
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.model_loader import DefaultModelLoader

import fstload
from fstload._recording import Recorder, Totals, unobserved
from fstload.vllm.files import open_files
from fstload.vllm.options import Options
from fstload.vllm.saved_state import SavedState, refuse_ranks_among
from fstload.vllm.summary import summary

logger = init_logger("vllm.fstload")  # vLLM shows only the loggers below its own


class FstLoader(DefaultModelLoader):  # type: ignore[misc]
    """Downloads, the choice of files, secondary weights and the check for missing ones are inherited."""

    counter_before_loading_weights: float  # the start of the time that vLLM logs

    def __init__(self, load_config: Any) -> None:
        self._options = Options(load_config.model_loader_extra_config or {})
        inherited = copy.copy(load_config)
        inherited.load_format, inherited.model_loader_extra_config = "auto", self._options.vllm
        super().__init__(inherited)
        self._recorder: Recorder | None = None
        self._checks: list[str] = []
        self.totals = Totals()  # of the latest load

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        with self._recording() as recorder:
            if saved := SavedState.find(model_config.model, self._options.opening):
                self._check(model_config.model, saved.paths, saved.options)
                saved.load(model, model_config, recorder)
            else:
                super().load_weights(model, model_config)

    def reload_model(self, vllm_config: Any, model_config: Any, *arguments: Any, **keywords: Any) -> None:
        """Releases that lack this method run the model's load_weights on get_all_weights themselves."""
        with self._recording():
            super().reload_model(vllm_config, model_config, *arguments, **keywords)

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, torch.Tensor]]:
        with unobserved():  # A download's threads get no tensors.
            checkpoint = self._checked_checkpoint(source)
        if checkpoint is None:
            yield from self._pass_to_vllm(source)
            return
        self.counter_before_loading_weights = self.counter_before_loading_weights or time.perf_counter()
        if self._recorder is None:
            self._check_stored_checksums(checkpoint, set(checkpoint.tensors))
        # Outside a recording, nobody would complete the copies. The tensors are real all the same.
        tensors = (self._recorder or Recorder({})).tensors(checkpoint)
        if prefix := source.prefix:
            tensors = ((prefix + key, tensor) for key, tensor in tensors)
        yield from tensors

    def _checked_checkpoint(self, source: Any) -> fstload.Checkpoint | None:
        name = source.model_or_path
        folder, files, are_safetensors, *_ = self._prepare_weights(
            name, source.subfolder, source.revision, source.fall_back_to_pt, source.allow_patterns_overrides
        )
        if not are_safetensors or self.load_config.safetensors_load_strategy == "torchao":
            return None
        refuse_ranks_among(files, self._options.opening)
        checkpoint, paths = open_files(folder, files, self._options.opening)
        self._check(name, paths, self._options.opening)
        return checkpoint

    def _pass_to_vllm(self, source: Any) -> Iterator[tuple[str, torch.Tensor]]:
        what = f"{source.model_or_path} does not hold plain safetensors"
        checks = list(self._options.checks_for(source.model_or_path))
        if self._options.reading.get("verify", "off") != "off":
            checks.append("verify")
        if checks:
            raise fstload.UnavailableError(
                f"{what}, so fst cannot make the checks that were asked for ({', '.join(checks)}). Convert "
                "the checkpoint, or leave them out."
            )
        logger.warning("fst: %s, so vLLM reads it itself, unverified.", what)
        yield from super()._get_weights_iterator(source)

    def _check(self, model: str, paths: Sequence[str], options: dict[str, Any]) -> None:
        """A manifest knows whole tensors and a rank reads slices, so this takes a pass of its own."""
        if checks := self._options.checks_for(model):
            self._checks += self._stream(paths, options | checks)["checks"]

    def _stream(self, paths: Sequence[str], options: dict[str, Any]) -> dict[str, Any]:
        # This pass goes to the CPU, which GDS can't, and it exists to take checksums.
        reading = {
            name: value
            for name, value in self._options.reading.items()
            if name != "verify" and (name, value) != ("io", "gds")
        }
        return fstload.load(paths, "cpu", stream=True, **reading, **options).report

    def _check_stored_checksums(self, checkpoint: fstload.Checkpoint, names: set[str]) -> None:
        """A transfer checks them as it copies, which leaves those of the tensors that PyTorch read."""
        if "fst.version" not in (checkpoint.metadata or {}):
            return
        by_file = defaultdict(list)
        for name in names:
            by_file[checkpoint.tensors[name].file].append(name)
        for file, names_in_file in by_file.items():
            self._stream([file], self._options.opening | {"names": names_in_file})

    @contextmanager
    def _recording(self) -> Iterator[Recorder]:
        start = time.perf_counter()
        self._recorder, self._checks = Recorder(self._options.reading), []
        self.totals = self._recorder.totals
        try:
            with self._recorder.recording():
                yield self._recorder
        finally:
            self._recorder = None
        for checkpoint, names in self.totals.unrecorded.items():
            self._check_stored_checksums(checkpoint, names)
        logger.info("%s", summary(self.totals, time.perf_counter() - start, self._checks))
