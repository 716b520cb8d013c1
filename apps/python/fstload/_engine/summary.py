"""The line that each rank logs."""

from collections.abc import Sequence

import torch

from fstload._recording import Totals

_WEAKEST_FIRST = ("none", "checksummed", "verified", "recomputed")


def summary(totals: Totals, seconds: float, checks: Sequence[str]) -> str:
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    loaded = totals.sum_of("bytes_loaded")
    proof = min((report["proof"] for report in totals.reports), key=_WEAKEST_FIRST.index, default="none")
    parts = [
        f"fst: rank {rank} loaded {_size(loaded)} in {seconds:.2f} s ({loaded / seconds / 1e9:.2f} GB/s), "
        f"read {_size(totals.sum_of('bytes_read'))}, proof: {proof}"
    ]
    if count := sum(map(len, totals.unrecorded.values())):
        parts.append(f"PyTorch read {_size(totals.unrecorded_bytes)} of {count} tensors, outside that proof")
    if totals.handed_over:
        parts.append("the model's code uses threads or tensor subclasses, so PyTorch read the rest")
    made = [*checks, *(check for report in totals.reports for check in report["checks"])]
    return "; ".join([*parts, *dict.fromkeys(made)])


def _size(size: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size} bytes"
