"""Tensors on any device, without a framework."""

from collections.abc import Sequence
from typing import Any

from tilewright import _native
from tilewright._arguments import Tensor, dtype_name, integer
from tilewright._quantized import FORMATS, Quantized


def empty(shape: int | Sequence[int], dtype: Any = "float32", device: str = "cpu") -> Any:
    """An uninitialised, row-major `DeviceTensor`, or a `Quantized` that holds one."""
    given = shape if isinstance(shape, Sequence) else [shape]
    sizes = [integer("empty", "shape", size) for size in given]
    name = dtype_name("empty", dtype)
    if name not in FORMATS:
        return _native.empty(sizes, name, str(device))
    values, block_bytes = FORMATS[name]
    if not sizes or sizes[-1] % values:
        raise ValueError(f"empty: {name} needs rows of a multiple of {values} values, got {sizes}")
    sizes[-1] = sizes[-1] // values * block_bytes
    return Quantized(empty(sizes, "uint8", device), name)


def to(x: Tensor | Quantized, device: str) -> Any:
    """A copy of `x` on a device: a `DeviceTensor`, or on the CPU a NumPy array.

    It waits for the work on x's device, as `synchronize` does.
    """
    if isinstance(x, Quantized):
        return Quantized(to(x.data, device), x.dtype)
    return _native.to(x, str(device))


def synchronize(device: str) -> None:
    """Waits for a GPU, and raises the error of any kernel that met a bad index, length or page."""
    _native.synchronize(str(device))
