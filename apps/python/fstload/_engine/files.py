"""Opens the files that an engine chose. Engines overlook most missing weights, so gaps are refused here."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import fstload

RANK_FILE = re.compile(r"model-(?:rank|pp-([0-9]+)-tp)-([0-9]+)-part-[0-9]+\.safetensors")
_NUMBERED = re.compile(r"(.*)-[0-9]+-of-([0-9]+)\.safetensors")


def open_files(
    folder: str, files: Sequence[str], options: Mapping[str, Any]
) -> tuple[fstload.Checkpoint, list[str]]:
    """The checkpoint, and the paths that give it.

    Only a name that two files hold needs the index. Otherwise a stale one does no harm, as in the engines.
    """
    _refuse_ranks_among(files, options)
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


def is_plain(metadata: Mapping[str, str]) -> bool:
    """`fst-load --save` with neither --tp nor --layout keeps whole tensors, under their own names."""
    return metadata.get("fst.tp") == "1" and "fst.layout" not in metadata


def _refuse_ranks_among(files: Sequence[str], options: Mapping[str, Any]) -> None:
    """A model's load_weights would take one rank's slices for whole tensors."""
    for file in files:
        is_rank = RANK_FILE.fullmatch(os.path.basename(file))
        if is_rank and not is_plain(fstload.open(file, **options).metadata or {}):
            raise fstload.UsageError(
                f"{file} is a saved rank. Those load only into a model that vLLM has just built, from a "
                "local folder that holds no other weights. Give such a folder, or the original checkpoint."
            )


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
