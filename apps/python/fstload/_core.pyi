from collections.abc import Callable, Iterable, Sequence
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
class StoredTensor:
    """A tensor as a checkpoint stores it."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> str:
        """As in a safetensors header, such as "BF16"."""
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def file(self) -> str: ...
    @property
    def offset(self) -> int:
        """Of its first byte, from the start of the file or, if that is packed, of its unpacked data."""
    @property
    def packed(self) -> bool:
        """Whether its file is."""
    @property
    def rank(self) -> int:
        """In a folder of saved ranks; otherwise 0."""

@final
class Options:
    names: list[str] | None
    @property
    def rank(self) -> int | None: ...

@final
class Checkpoint:
    def files(self) -> list[str]: ...
    def versions(self) -> list[str]: ...
    def names(self) -> list[str]: ...
    def metadata(self) -> list[tuple[str, str]] | None: ...

@final
class Directory:
    def __init__(self, checkpoint: Checkpoint, rank: int | None) -> None: ...
    def tensors(self) -> dict[str, StoredTensor]: ...

@final
class Destination:
    """An array that was checked and described once. A copy takes it in the array's place."""

    @property
    def device(self) -> str: ...
    @property
    def address(self) -> int: ...
    @property
    def extent(self) -> int:
        """The bytes from `address` to the end of the last element."""

    def is_same_view(self, other: Destination) -> bool: ...
    def takes(self, tensor: StoredTensor | Tensor) -> bool:
        """Whether a transfer can put the whole stored tensor here, or a plan the planned one."""

@final
class Batch:
    def __init__(
        self, directory: Directory, copies: Iterable[Sequence[object]], stream_of: Callable[[str], int]
    ) -> None: ...
    @property
    def device(self) -> str | None: ...

@final
class Transfer:
    def __init__(self, checkpoint: Checkpoint, options: Options) -> None: ...
    @property
    def device(self) -> str: ...
    def add(self, batch: Batch, stream: int) -> None: ...
    def wait(self, progress: Callable[[str, int, int], object] | None) -> None: ...
    def report(self) -> Report: ...
    def close(self) -> None: ...

@final
class Plan:
    def rank_count(self) -> int: ...
    def dry_run(self) -> tuple[Report, dict[int, dict[str, Tensor]]]: ...
    def load(
        self, progress: Callable[[str, int, int], object] | None
    ) -> tuple[Report, dict[int, dict[str, Tensor]], object]: ...
    def load_into(
        self,
        destinations: Sequence[Destination],
        stream: int,
        progress: Callable[[str, int, int], object] | None,
    ) -> Report: ...
    def iterate(self, budget: str) -> Stream: ...

def options(settings: Sequence[tuple[str, bytes]]) -> Options: ...
def open(paths: Sequence[bytes], options: Options) -> Checkpoint: ...
def plan(checkpoint: Checkpoint, options: Options) -> Plan: ...
def destination(array: object, name: str, stream_of: Callable[[str], int]) -> Destination: ...
def can_convert(source: str, destination: str, /) -> bool: ...
def begin_exit() -> None: ...
