"""Fast, verified loading of safetensors checkpoints into GPU or host memory.

Keyword options are those of `fst-load --help`, with underscores for dashes.
"""

# Python's libcrypto must load before libfst asks for the system's, which may be too old for Python's ssl.
import hashlib  # noqa: F401

from fstload import _core
from fstload._checkpoint import Checkpoint, Copy, Transfer
from fstload._core import StoredTensor, Tensor
from fstload._errors import (
    CheckpointError,
    Error,
    IntegrityError,
    LoadWarning,
    MissingFileError,
    StateDictError,
    SystemFailureError,
    TooSlowError,
    UnavailableError,
    UsageError,
)
from fstload._options import Paths, Progress, make_plan
from fstload._results import Model, TensorIterator
from fstload._safe_open import safe_open

__version__ = _core.version
__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Copy",
    "Error",
    "IntegrityError",
    "LoadWarning",
    "MissingFileError",
    "Model",
    "StateDictError",
    "StoredTensor",
    "SystemFailureError",
    "Tensor",
    "TensorIterator",
    "TooSlowError",
    "Transfer",
    "UnavailableError",
    "UsageError",
    "iterate",
    "load",
    "safe_open",
]  # `open` is left out, so that `from fstload import *` does not hide Python's own

DEFAULT_BUDGET = "4GiB"


def open(path: Paths, **options: object) -> Checkpoint:
    """Reads a checkpoint's headers. Options for reading, such as `io`, become its transfers' defaults."""
    return Checkpoint(path, **options)


def load(
    path: Paths,
    device: object = "auto",
    *,
    dry_run: bool = False,
    progress: Progress = None,
    **options: object,
) -> Model:
    """Loads and verifies a file, an index, a model folder or org/name in the Hugging Face cache.

    `progress(stage, done_bytes, total_bytes)` is called every few milliseconds, and may raise to cancel.
    """
    plan = make_plan(path, {"device": device, **options})
    return Model(*(plan.dry_run() if dry_run else plan.load(progress)))


def iterate(
    path: Paths, device: object = "auto", *, budget: int | str = DEFAULT_BUDGET, **options: object
) -> TensorIterator[Tensor]:
    """Yields (name, tensor), reading ahead within `budget` bytes. A kept tensor is never overwritten."""
    plan = make_plan(path, {"device": device, **options})
    return TensorIterator(plan.iterate(str(budget)), lambda tensor: tensor)
