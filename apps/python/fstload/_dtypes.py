"""What array libraries call safetensors' element types."""

from fstload import _core
from fstload._errors import UsageError

# PyTorch's names, which NumPy and ml_dtypes share.
_ARRAY_NAMES = {
    "BOOL": "bool",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_STORED_NAMES = {array: stored for stored, array in _ARRAY_NAMES.items()}


def stored_name(dtype: object) -> str | None:
    """Such as "BF16" for torch.bfloat16. None if safetensors has no such type."""
    return _STORED_NAMES.get(dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch."))


def array_name(dtype: str) -> str:
    """Such as "bfloat16" for "BF16". A type that no library has keeps its name."""
    return _ARRAY_NAMES.get(dtype, dtype)


def array_shape(tensor: _core.StoredTensor | _core.Tensor) -> tuple[int, ...]:
    """The shape in PyTorch, whose F4 elements are pairs."""
    shape = tensor.shape
    if tensor.dtype != "F4":
        return shape
    if not shape or shape[-1] % 2:
        raise UsageError(f"{tensor!r} has rows that end inside a byte. Read it as U8, with a shape in bytes.")
    return (*shape[:-1], shape[-1] // 2)
