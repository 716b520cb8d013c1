"""Copies of a checkpoint that fst-load has saved, plain or packed."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from .checkpoint import Checkpoint
from .job import Record
from .measure import Timekeeper
from .processes import execute

Form = Literal["saved", "packed"]


@dataclass(frozen=True)
class SavedCopy:
    folder: Path
    files: list[Path]
    # What making it took: its size, and the seconds until it was on the disk.
    record: Record


@dataclass
class SavedCopies:
    """Keeps those of one checkpoint at a time, since each is about as large as it is."""

    timekeeper: Timekeeper
    original: Path | None = None
    copies: dict[Form, SavedCopy] = field(default_factory=dict)

    def of(self, checkpoint: Checkpoint, form: Form) -> SavedCopy:
        if checkpoint.folder != self.original:
            while self.copies:
                shutil.rmtree(self.copies.popitem()[1].folder)
            self.original = checkpoint.folder
        if form not in self.copies:
            self.copies[form] = self._save(checkpoint, form)
        return self.copies[form]

    def _save(self, checkpoint: Checkpoint, form: Form) -> SavedCopy:
        folder = self.timekeeper.scratch / form
        command = [str(self.timekeeper.fst_load), str(checkpoint.folder), "--device", "cpu", "--stream"]
        command += ["--save", str(folder), *(["--pack"] if form == "packed" else [])]
        finished = execute(self.timekeeper.timeout, command, sorted(os.sched_getaffinity(0)))
        files = sorted(folder.glob("model-rank-*"))
        size = sum(file.stat().st_size for file in files)
        record = {"bytes": size, "seconds": finished.seconds, "cpu_s": finished.cpu_seconds}
        return SavedCopy(folder, files, record | {"host_bytes": finished.peak_resident_bytes})
