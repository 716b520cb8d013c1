"""Makes fst take the HIP runtime that PyTorch would bring, even if PyTorch is imported later or never.

A second runtime in a process finds no device. The library takes any that is loaded already, but only Python
knows where its wheels are.
"""

import ctypes
import functools
import importlib
import importlib.util
from contextlib import suppress
from pathlib import Path


@functools.cache
def load_pythons_runtime() -> None:
    """Loads the library and starts no GPU, as `import torch` does. One that doesn't load is passed over."""
    library = pythons_runtime()
    if library is not None and not _process_has_runtime():
        with suppress(OSError):
            ctypes.CDLL(str(library))


def pythons_runtime() -> Path | None:
    """The HIP runtime of this environment's wheels, or a library of PyTorch's that links the one it uses."""
    if torch := _folder_of("torch"):
        if bundled := min(torch.glob("lib/libamdhip64*.so*"), default=None):
            return bundled
        # Without _rocm_init.py, which loads TheRock's wheels, a ROCm build links a runtime of the system's.
        if (torch / "lib/libc10_hip.so").exists() and not (torch / "_rocm_init.py").exists():
            return torch / "lib/libc10_hip.so"
    with suppress(ImportError, AttributeError, OSError):
        return Path(importlib.import_module("rocm_sdk").find_libraries("amdhip64")[0])
    return None


def _folder_of(package: str) -> Path | None:
    """Without importing it, which takes seconds."""
    with suppress(ValueError):  # a module that a program made itself has no specification
        found = importlib.util.find_spec(package)
        return Path(found.origin).parent if found and found.origin else None
    return None


def _process_has_runtime() -> bool:
    with suppress(OSError):
        return b"/libamdhip64" in Path("/proc/self/maps").read_bytes()
    return False
