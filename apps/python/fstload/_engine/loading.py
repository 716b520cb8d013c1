"""One engine's loads: it checks the files that the engine chose, and records the model's load_weights."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from logging import Logger
from typing import Any

import torch

import fstload
from fstload._engine.files import is_guarded, open_files, open_packed
from fstload._engine.options import Options
from fstload._engine.summary import summary
from fstload._recording import Recorder, Totals
from fstload._recording.mapped import can_be_mapped
from fstload._recording.unpacked import checked_on_cpu
from fstload._remote import RemoteModel, without_secrets


class Loading:
    def __init__(self, options: Options, logger: Logger) -> None:
        self._options, self._logger = options, logger
        self._recorder: Recorder | None = None
        self._checks: list[str] = []
        self._reading = options.reading
        self.totals = Totals()  # of the latest load

    @contextmanager
    def recording(self, shares: bool, defers_clones: bool = True) -> Iterator[Recorder]:
        """`shares` says that other ranks will read the same files. Ends with the rank's line in the log."""
        start = time.perf_counter()
        self._reading = self._options.shared_reading() if shares else self._options.reading
        self._recorder = Recorder(self._reading, defers_clones)
        self.totals = self._recorder.totals
        try:
            with self._recorder.recording():
                yield self._recorder
        finally:
            self._recorder = None
            checks, self._checks = self._checks, []
        if self._options.asks_to_verify and self.totals.unrecorded and not self.totals.sum_of("bytes_loaded"):
            raise fstload.UnavailableError(
                "This model's code leaves every tensor for PyTorch to read, so fst cannot verify any. "
                "Leave out the option verify."
            )
        for checkpoint, names in self.totals.unrecorded.items():
            self._check_stored_checksums(checkpoint, names)
        self._logger.info("%s", summary(self.totals, time.perf_counter() - start, checks))

    def open(self, model: str, folder: str, files: Sequence[str]) -> fstload.Checkpoint:
        """`model` is the engine's name for it."""
        checkpoint, paths = open_files(folder, files, self._options.opening)
        self.check(model, paths, self._options.opening)
        return checkpoint

    def open_packed(
        self, model: str, folder: str, patterns: Sequence[str] | None = None
    ) -> fstload.Checkpoint | None:
        """The packed model in a local folder, where an engine would find no weights. None if there is none.

        `patterns` are those by which the model chooses among its files, if it does.
        """
        checkpoint = open_packed(folder, patterns, self._options.opening)
        if checkpoint is not None:
            self.check(model, [folder], self._options.opening | {"variant": "ranks"})
        return checkpoint

    def open_remote(self, remote: RemoteModel, chooses_files: object) -> fstload.Checkpoint:
        if chooses_files or is_guarded(remote.folder):
            raise fstload.UsageError(
                f"{without_secrets(remote.url)} is only a part of a model, or a model that chooses among its "
                "files itself. Give the original checkpoint, or a local copy."
            )
        options = self._options.opening_for(remote)
        self.check(remote.folder, [remote.url], options)
        return remote.require_same(fstload.open(remote.url, **options))

    def tensors(self, checkpoint: fstload.Checkpoint) -> Iterator[tuple[str, torch.Tensor]]:
        if self._recorder is None:
            self._check_stored_checksums(checkpoint, set(checkpoint.tensors))
        # Outside a recording, nobody would complete the copies. The tensors are real all the same.
        yield from (self._recorder or Recorder({})).tensors(checkpoint)

    def check(self, model: str, paths: Sequence[str], options: dict[str, Any]) -> None:
        """A manifest knows whole tensors and a rank reads slices, so this takes a pass of its own."""
        if checks := self._options.checks_for(model):
            self._checks += self._stream(paths, options | checks)["checks"]

    def leave_to_engine(self, model: str, reason: str = "does not hold plain safetensors") -> None:
        """Warns that fst has no part in loading the model, or refuses if it was asked to check it."""
        checks = list(self._options.checks_for(model))
        if self._options.asks_to_verify:
            checks.append("verify")
        if checks:
            raise fstload.UnavailableError(
                f"{model} {reason}, so fst cannot make the checks that were asked for ({', '.join(checks)}). "
                "Convert the checkpoint, or leave them out."
            )
        self._logger.warning(
            "fst: %s %s, so %s reads it itself, unverified.", model, reason, self._options.engine
        )

    def _stream(self, paths: Sequence[str], options: dict[str, Any]) -> dict[str, Any]:
        return fstload.load(paths, "cpu", stream=True, **checked_on_cpu(self._reading), **options).report

    def _check_stored_checksums(self, checkpoint: fstload.Checkpoint, names: set[str]) -> None:
        """A transfer checks them as it copies, which leaves those of the tensors that PyTorch read."""
        if "fst.version" not in (checkpoint.metadata or {}):
            return
        by_file = defaultdict(list)
        for name in names:
            if can_be_mapped(checkpoint.tensors[name]):  # A transfer has read the others.
                by_file[checkpoint.tensors[name].file].append(name)
        for file, names_in_file in by_file.items():
            self._stream([file], self._options.opening | {"names": names_in_file})
