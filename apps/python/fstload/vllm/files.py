"""Opens the files that vLLM chose. It overlooks most weights that never come, so gaps are refused here."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import fstload

_NUMBERED = re.compile(r"(.*)-[0-9]+-of-([0-9]+)\.safetensors")


def open_files(
    folder: str, files: Sequence[str], options: Mapping[str, Any]
) -> tuple[fstload.Checkpoint, list[str]]:
    """The checkpoint, and the paths that give it.

    Only a name that two files hold needs the index. Otherwise a stale one does no harm, as in vLLM.
    """
    paths = sorted(files)
    stem = "consolidated" if os.path.basename(paths[0]).startswith("consolidated") else "model"
    index = os.path.join(folder, f"{stem}.safetensors.index.json")
    if not os.path.isfile(index):
        _refuse_missing_numbers(paths)
        return fstload.open(paths, **options), paths
    try:
        return fstload.open(paths, **options), paths
    except fstload.CheckpointError:
        indexed = fstload.open(index, **options)
        if set(map(os.path.abspath, indexed.files)) != set(map(os.path.abspath, paths)):
            raise
    for path in paths:
        if unlisted := sorted(fstload.open(path, **options).tensors.keys() - indexed.tensors.keys()):
            raise fstload.CheckpointError(
                f"{index} has to decide between two copies of a tensor, but is out of date: it lacks "
                f"{unlisted[0]!r}, which {path} holds. Mend the index, or remove the stale copy."
            )
    return indexed, [index]


def _refuse_missing_numbers(paths: Sequence[str]) -> None:
    """Looks at the folder, since a model may have asked for only some of its files."""
    series = {match.groups() for path in paths if (match := _NUMBERED.fullmatch(path))}
    for start, total in sorted(series):
        folder, stem = os.path.split(start)
        names = (_NUMBERED.fullmatch(name) for name in os.listdir(folder or "."))
        present = sum(match is not None and match.groups() == (stem, total) for match in names)
        if present < int(total):
            raise fstload.CheckpointError(
                f"{folder} holds only {present} of the {int(total)} files {stem}-*-of-{total}.safetensors. "
                "Download the model again."
            )
