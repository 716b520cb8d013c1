"""A checkpoint that is opened once, and read into memory that the caller owns."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from fstload import _core
from fstload._errors import UsageError
from fstload._exit import close_at_exit
from fstload._options import (
    OPENING,
    Path,
    Paths,
    Progress,
    device_in_torch,
    each,
    open_checkpoint,
    parse,
    stream_handle,
    uses_torch_gpu,
)
from fstload._results import NewWarnings, document


class Copy(NamedTuple):
    """A view of the checkpoint's tensor `name`, and the array of the same shape that it is to fill.

    `offset`, `shape` and `strides` count elements, as in torch.as_strided; without them the view is the whole
    tensor. `dtype` takes the stored bytes for another type first, as Tensor.view(dtype) does.
    """

    name: str
    destination: Any
    offset: int = 0
    shape: Sequence[int] | None = None
    strides: Sequence[int] | None = None
    dtype: object = None


Copies: TypeAlias = "Iterable[Copy | tuple[Any, ...]]"


class Checkpoint:
    """The parsed headers of a checkpoint, from fstload.open. It holds no file open."""

    def __init__(self, path: Paths, **options: object) -> None:
        _refuse_choices(options)
        parsed = parse(options)
        self._checkpoint = open_checkpoint(map(_anchored, each(path)), parsed)
        self._rank = parsed.rank
        self._defaults = {name: value for name, value in options.items() if name not in OPENING}
        self._directories: dict[int | None, _core.Directory] = {}

    @cached_property
    def tensors(self) -> Mapping[str, _core.StoredTensor]:
        """In the order of the files and of their bytes. Of saved ranks, those of the chosen one."""
        return MappingProxyType(self._directory(self._rank).tensors())

    @property
    def files(self) -> list[str]:
        return self._checkpoint.files()

    @property
    def versions(self) -> dict[str, str]:
        """For each file, a text that is another once the file has been replaced or written to."""
        return dict(zip(self.files, self._checkpoint.versions(), strict=True))

    @property
    def metadata(self) -> dict[str, str] | None:
        """The files' `__metadata__`; where they differ on a name, the first counts. None if none has any."""
        pairs = self._checkpoint.metadata()
        return None if pairs is None else dict(pairs)

    def read_into(
        self, copies: Copies, *, stream: object = None, progress: Progress = None, **options: object
    ) -> dict[str, Any]:
        """Runs the copies as one verified load to the device of their destinations, and gives its report."""
        options = self._with_defaults(options)
        directory = self._directory(parse(options).rank)
        batch = _core.Batch(directory, copies, partial(stream_handle, stream=stream))
        with self.transfer(options.pop("device", batch.device or "cpu"), **options) as transfer:
            transfer._start(batch, stream)
            transfer.wait(progress)
        return transfer.report

    def transfer(self, device: object, **options: object) -> "Transfer":
        """A transfer to `device`, which takes copies while it works on earlier ones."""
        if device == "cuda" and uses_torch_gpu():
            device = device_in_torch(device)
        parsed = parse({**self._with_defaults(options), "device": device})
        return Transfer(self._directory(parsed.rank), _core.Transfer(self._checkpoint, parsed))

    def __repr__(self) -> str:
        files = self.files
        return f"<fstload.Checkpoint of {files[0]!r}{f' and {len(files) - 1} more' if files[1:] else ''}>"

    def _with_defaults(self, options: Mapping[str, object]) -> dict[str, object]:
        _refuse_choices(options)
        given = [*self._defaults.items(), *options.items()]
        return {name: value for name, value in given if value is not None}

    def _directory(self, rank: int | None) -> _core.Directory:
        if rank not in self._directories:
            self._directories[rank] = _core.Directory(self._checkpoint, rank)
        return self._directories[rank]


class Transfer:
    """Copies from a checkpoint into the caller's arrays, on other threads. Several threads may use one.

    As a context manager it waits and closes, or after an exception only closes.
    """

    def __init__(self, directory: _core.Directory, transfer: _core.Transfer) -> None:
        self._directory = directory
        self._transfer = transfer
        self._warnings = NewWarnings()
        self._closed = False
        close_at_exit(transfer)

    @property
    def device(self) -> str:
        return self._transfer.device

    def add(self, copies: Copies, stream: object = None) -> None:
        """Starts the copies once the work that is on `stream` now has finished, or refuses them all.

        The default is PyTorch's current stream. Leave the destinations alone until `wait` or `close`.
        """
        self._start(_core.Batch(self._directory, copies, partial(stream_handle, stream=stream)), stream)

    def wait(self, progress: Progress = None) -> None:
        """Returns when all that was added is complete and verified. More may be added afterwards."""
        self._transfer.wait(progress)
        self._warnings.pass_on(self._transfer.report())

    @property
    def report(self) -> dict[str, Any]:
        """The document of `fst-load --json`, for what is complete."""
        return document(self._transfer.report())

    def close(self) -> None:
        """Stops copying. Destinations that were not waited for hold unspecified bytes."""
        self._closed = True
        self._transfer.close()

    def __enter__(self) -> "Transfer":
        return self

    def __exit__(self, raised: object, *details: object) -> None:
        try:
            if raised is None and not self._closed:
                self.wait()
        finally:
            self.close()

    def _start(self, batch: _core.Batch, stream: object) -> None:
        self._transfer.add(batch, stream_handle(self.device, stream))


def _anchored(path: Path) -> Path:
    """Files are opened again for reading, perhaps after a chdir. What does not exist may be a Hub name."""
    name = os.fsdecode(path)
    # abspath would drop "link/..", which need not lead back to where it began.
    return os.path.join(os.getcwd(), name) if not os.path.isabs(name) and os.path.exists(name) else path


def _refuse_choices(options: Mapping[str, object]) -> None:
    for name in ("include", "exclude", "names"):
        if options.get(name) is not None:
            raise UsageError(f"{name} does not apply here, since the copies say what to read. Leave it out.")
