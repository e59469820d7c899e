"""Copy, cast and scale, between any dtypes and layouts."""

from typing import Any

from tilewright._arguments import Tensor, dtype_name
from tilewright._dispatch import native
from tilewright._native import Expr
from tilewright._packed import Packed
from tilewright._quantized import FORMATS, Quantized


def copy(src: Tensor | Quantized, out: Tensor | Quantized | None = None) -> Any:
    """Copies `src` into `out`, broadcasting and converting it, or into a fresh row-major tensor.

    Floats are rounded once, to nearest even. Conversion to an integer truncates and wraps.
    """
    result = native(src).copy(src, out)
    return Quantized(result, src.dtype) if out is None and isinstance(src, Quantized) else result


def cast(
    x: Tensor | Quantized | Packed | Expr, dtype: Any, *, out: Tensor | Quantized | None = None
) -> Any:
    """`x` converted as by `copy` to `dtype`, which is NumPy's, PyTorch's or a name.

    The name of a block format, such as "q8_0", gives a `Quantized`.
    """
    name = dtype_name("cast", dtype)
    if isinstance(x, Packed):
        result = native(x).unpack(x, None, name, out)
    else:
        result = native(x).cast(x, name, out)
    return Quantized(result, name) if out is None and name in FORMATS else result


def scale(x: Tensor | Expr, factor: float, bias: float = 0.0, *, out: Tensor | None = None) -> Any:
    """x * factor + bias. `out` may have any dtype; the result is converted as by `copy`."""
    return native(x).scale(x, factor, bias, out)
