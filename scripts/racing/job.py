"""What one run is asked to do, and what it must end with."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import RaceError

# Keys in capitals are environment variables, and the others are arguments of the loader's call.
Settings = dict[str, Any]
Record = dict[str, Any]


class Slice(NamedTuple):
    """A rank's part of a tensor. Where it runs past the end, as a padded vocabulary does, it is zero."""

    dim: int
    start: int
    length: int


class Expected(NamedTuple):
    dtype: str
    shape: list[int]
    size: int
    crc32: str
    word_sum: int


@dataclass(frozen=True)
class Job:
    loader: str
    paths: list[str]
    files: list[str]
    device: str
    size: int
    cpus: list[int]
    cast: bool = False
    tp: int = 1
    rank: int | None = None
    slices: dict[str, Slice] = field(default_factory=dict)
    settings: Settings = field(default_factory=dict)


def slice_of(whole: list[int], part: list[int], rank: int, tp: int) -> Slice | None:
    """Where a part of that shape lies. With fewer parts than ranks (KV heads), neighbours share one."""
    for dim, (extent, length) in enumerate(zip(whole, part, strict=True)):
        if extent != length:
            parts = -(-extent // length)
            return Slice(dim, (rank * parts // tp if tp % parts == 0 else rank) * length, length)
    return None


def compare(found: dict[str, list[Any]], expected: dict[str, Expected], digest: str) -> None:
    """Requires `found` to be {name: [dtype, shape, the field of Expected that `digest` names]}."""
    wanted = {name: [e.dtype, e.shape, getattr(e, digest)] for name, e in expected.items()}
    wrong = sorted(name for name in found.keys() | wanted.keys() if found.get(name) != wanted.get(name))
    if wrong:
        first = wrong[0]
        raise RaceError(
            f"wrong result in {len(wrong)} tensors: {first!r} is {found.get(first)}, not {wanted.get(first)}"
        )
