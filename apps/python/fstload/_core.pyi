from collections.abc import Callable, Sequence
from typing import Any, final

version: str
repeatable_options: list[str]

@final
class Tensor:
    """A loaded tensor, for any library's from_dlpack. It and its arrays keep the memory alive."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> str:
        """As in a safetensors header, such as "BF16"."""
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def device(self) -> str:
        """Such as "cpu", "cuda:0" or "rocm:3"."""
    @property
    def rank(self) -> int: ...
    @property
    def nbytes(self) -> int:
        """Without row padding."""
    @property
    def row_stride(self) -> int:
        """Bytes from one row to the next where rows are padded; 0 for a dense tensor."""
    @property
    def crc32(self) -> int | None:
        """As zlib gives for the unpadded bytes; None with verify="off"."""
    def as_unsigned(self) -> Tensor:
        """The same memory as unsigned integers of the same width, or as bytes for F4 and F6."""
    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

@final
class Report:
    @property
    def warnings(self) -> list[str]: ...
    def json(self) -> str: ...
    def text(self) -> str: ...

@final
class Stream:
    def next(self) -> Tensor | None: ...
    def report(self) -> Report: ...
    def close(self) -> None: ...

@final
class Plan:
    def rank_count(self) -> int: ...
    def dry_run(self) -> tuple[Report, dict[int, dict[str, Tensor]]]: ...
    def load(
        self, progress: Callable[[str, int, int], object] | None
    ) -> tuple[Report, dict[int, dict[str, Tensor]], object]: ...
    def iterate(self, budget: str) -> Stream: ...

def plan(paths: Sequence[bytes], settings: Sequence[tuple[str, bytes]]) -> Plan: ...
