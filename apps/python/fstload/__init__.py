"""Fast, verified loading of safetensors checkpoints into GPU or host memory.

Keyword options are those of `fst-load --help`, with underscores for dashes.
"""

# Python's libcrypto must load before libfst asks for the system's, which may be too old for Python's ssl.
import hashlib  # noqa: F401
from collections.abc import Callable

from fstload import _core
from fstload._core import Tensor
from fstload._errors import (
    CheckpointError,
    Error,
    IntegrityError,
    LoadWarning,
    MissingFileError,
    SystemFailureError,
    TooSlowError,
    UnavailableError,
    UsageError,
)
from fstload._options import Paths, make_plan
from fstload._results import Model, TensorIterator

__version__ = _core.version
__all__ = [
    "CheckpointError",
    "Error",
    "IntegrityError",
    "LoadWarning",
    "MissingFileError",
    "Model",
    "SystemFailureError",
    "Tensor",
    "TensorIterator",
    "TooSlowError",
    "UnavailableError",
    "UsageError",
    "iterate",
    "load",
]

DEFAULT_BUDGET = "4GiB"


def load(
    path: Paths,
    device: object = "auto",
    *,
    dry_run: bool = False,
    progress: Callable[[str, int, int], object] | None = None,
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
