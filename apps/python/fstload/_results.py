"""What a load gives back: a model, or an iterator of its tensors."""

import json
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from types import FrameType
from typing import Any, Generic, TypeVar

from fstload import _core
from fstload._core import Tensor
from fstload._errors import LoadWarning, UsageError
from fstload._exit import close_at_exit

T = TypeVar("T")


def warn(messages: Iterable[str]) -> None:
    """Warns in the name of the nearest caller outside this package."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").split(".")[0] == "fstload":
        level, frame = level + 1, frame.f_back
    for message in messages:
        warnings.warn(message, LoadWarning, stacklevel=level)


class NewWarnings:
    """Passes on each warning of a report that grows, once."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def pass_on(self, report: _core.Report) -> None:
        new = [message for message in report.warnings if message not in self._seen]
        self._seen.update(new)
        warn(new)


def document(report: _core.Report) -> dict[str, Any]:
    return dict(json.loads(report.json()))


class Model(Mapping[str, Tensor]):
    """A load's tensors by name. Where several ranks were loaded, each is in `ranks`."""

    def __init__(
        self, report: _core.Report, ranks: Mapping[int, Mapping[str, Tensor]], keeper: object = None
    ) -> None:
        self._keeper = keeper
        self._report = report
        self.ranks = ranks
        warn(report.warnings)

    @cached_property
    def report(self) -> dict[str, Any]:
        """The document of `fst-load --json`."""
        return document(self._report)

    @property
    def summary(self) -> str:
        """The text that fst-load prints."""
        return self._report.text()

    @cached_property
    def _tensors(self) -> Mapping[str, Tensor]:
        if len(self.ranks) != 1:
            raise UsageError(f"{len(self.ranks)} ranks were loaded: use model.ranks[R], or load with rank=R.")
        return next(iter(self.ranks.values()))

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        count = sum(map(len, self.ranks.values()))
        return f"<fstload.Model of {count} tensors in ranks {list(self.ranks)}>"


class TensorIterator(Iterator[tuple[str, T]], Generic[T]):
    """(name, tensor) pairs, read ahead on other threads. Closing or dropping it stops them."""

    def __init__(self, stream: _core.Stream, convert: Callable[[Tensor], T]) -> None:
        self._stream = stream
        self._convert = convert
        self._warnings = NewWarnings()
        close_at_exit(stream)
        self._warnings.pass_on(stream.report())

    def __next__(self) -> tuple[str, T]:
        tensor = self._stream.next()
        if tensor is None:
            self.close()
            raise StopIteration
        return tensor.name, self._convert(tensor)

    @property
    def report(self) -> dict[str, Any]:
        """The document of `fst-load --json`, for what was loaded so far."""
        return document(self._stream.report())

    def close(self) -> None:
        """Stops reading, and frees every tensor that was not handed out."""
        self._stream.close()
        self._warnings.pass_on(self._stream.report())

    def __enter__(self) -> "TensorIterator[T]":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
