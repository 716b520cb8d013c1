"""Opens the files that an engine chose. Engines overlook most missing weights, so gaps are refused here."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from typing import Any

import fstload

RANK_FILE = re.compile(r"model-(?:rank|pp-([0-9]+)-tp)-([0-9]+)-part-[0-9]+\.(?:safetensors|fstpack)")
_PACKED = ".fstpack"
# These hold no weights of the model.
_BESIDE_WEIGHTS = ("adapter_model.safetensors", "packed-weights-are-not.safetensors")
_USUAL_NAMES = ("model.safetensors", "model-00001-of-00002.safetensors")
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


def _saved_weights(folder: str) -> list[str]:
    """The folder's saved files. Nothing if it has other weights, since those come first."""
    names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    if has_other_weights(names):
        return []
    return [os.path.join(folder, name) for name in names if RANK_FILE.fullmatch(name)]


def packed_weights(folder: str) -> list[str]:
    files = _saved_weights(folder)
    return files if any(file.endswith(_PACKED) for file in files) else []


def refuse_saved_ranks(folder: str) -> None:
    """The engine would stop at their index, without saying why."""
    if is_guarded(folder):
        _refuse_ranks_among(_saved_weights(folder), {})


def has_other_weights(names: Sequence[str]) -> bool:
    return any(
        name.endswith(".safetensors") and name not in _BESIDE_WEIGHTS and not RANK_FILE.fullmatch(name)
        for name in names
    )


def open_packed(
    folder: str, patterns: Sequence[str] | None, options: Mapping[str, Any]
) -> fstload.Checkpoint | None:
    is_wanted = patterns is None or any(fnmatch(name, each) for name in _USUAL_NAMES for each in patterns)
    if not is_wanted or not (files := packed_weights(folder)):
        return None
    _refuse_ranks_among(files, options)
    if is_guarded(folder):
        raise fstload.UsageError(
            f"{folder} holds only a part of a model, or one that only fst can read, so the engine would "
            "make up weights. Give the original checkpoint, or a whole save of it."
        )
    if os.path.exists(os.path.join(folder, "consolidated.safetensors.index.json")):
        raise fstload.UsageError(
            f"{folder} is packed from Mistral's own format, which engines recognise only by the names of its "
            "files. Save it again without --pack, or pack the model's Hugging Face files."
        )
    return fstload.open(folder, variant="ranks", **options)


def is_guarded(folder: str) -> bool:
    """A save that is no whole model has an index whose one tensor has no name."""
    try:
        with open(os.path.join(folder, "model.safetensors.index.json"), "rb") as file:
            return "" in json.load(file)["weight_map"]
    except (OSError, ValueError, LookupError, TypeError):
        return False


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
