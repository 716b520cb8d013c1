"""Copies on their way from one checkpoint to one device, which take effect in the order they were given."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from fstload import Checkpoint
from fstload._errors import UsageError

# The tensor's name, the destination, and the view's offset, shape, strides and, if not the stored one, type.
Copy: TypeAlias = tuple[str, torch.Tensor, int, Sequence[int], Sequence[int], torch.dtype | None]

# A small first batch starts the reading early. Each start slows the thread that records, so later ones grow.
_FIRST_BATCH_BYTES = 64 << 20
_LARGEST_BATCH_BYTES = 512 << 20
_BATCH_COPIES = 2048


class CopyQueue:
    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        options: Mapping[str, Any],
        on_refusal: Callable[[Copy], None],
    ) -> None:
        """`on_refusal` has to make a copy that fst refuses. All the earlier ones are complete by then."""
        self.checkpoint = checkpoint
        self._transfer = checkpoint.transfer(device, **options)
        self._on_refusal = on_refusal
        self._batch: list[Copy] = []
        self._batch_bytes = 0
        self._enough_bytes = _FIRST_BATCH_BYTES

    def push(self, copy: Copy, size: int) -> None:
        self._batch.append(copy)
        self._batch_bytes += size
        if self._batch_bytes >= self._enough_bytes or len(self._batch) >= _BATCH_COPIES:
            self._enough_bytes = min(2 * self._enough_bytes, _LARGEST_BATCH_BYTES)
            self._start_batch()

    def wait(self) -> None:
        self._start_batch()
        self._transfer.wait()

    @property
    def report(self) -> dict[str, Any]:
        return self._transfer.report

    def close(self) -> None:
        """Abandons what was not waited for. Nothing is written once this returns."""
        self._transfer.close()

    def _start_batch(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, [], 0
        if batch:
            self._start(batch)

    def _start(self, copies: list[Copy]) -> None:
        """A transfer takes all of a list or none, so halving finds the copy that it objects to."""
        if self._accepts(copies):
            return
        if len(copies) > 1:
            self._start(copies[: len(copies) // 2])
            self._start(copies[len(copies) // 2 :])
            return
        self._transfer.wait()  # It may overwrite an earlier copy, as a tied weight does.
        if not self._accepts(copies):
            self._on_refusal(copies[0])

    def _accepts(self, copies: list[Copy]) -> bool:
        try:
            self._transfer.add(copies)
        except UsageError:
            return False
        return True
