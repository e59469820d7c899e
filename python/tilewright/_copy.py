"""Copy, cast and scale, between any dtypes and layouts."""

from typing import Any

from tilewright import _native
from tilewright._arguments import DTYPE_NAMES, Tensor, dtype_code
from tilewright._dispatch import native
from tilewright._elementwise import add, mul
from tilewright._quantized import BLOCK_BYTES, Quantized


def copy(src: Tensor | Quantized, out: Tensor | Quantized | None = None) -> Any:
    """Copies `src` into `out`, broadcasting and converting it, or into a fresh row-major tensor.

    Floats are rounded once, to nearest even. Conversion to an integer truncates and wraps.
    """
    result = native(src).copy(src, None, out)
    return Quantized(result, src.dtype) if out is None and isinstance(src, Quantized) else result


def cast(
    x: Tensor | Quantized | _native.Expr, dtype: Any, *, out: Tensor | Quantized | None = None
) -> Any:
    """`x` converted as by `copy` to `dtype`, which is NumPy's, PyTorch's or a name.

    The names "q8_0" and "q4_0" give a `Quantized`.
    """
    code = dtype_code("cast", dtype)
    if isinstance(x, _native.Expr) and out is None:
        return x.cast(code)
    result = native(x).copy(x, code, out)
    name: Any = DTYPE_NAMES[code]
    return Quantized(result, name) if out is None and name in BLOCK_BYTES else result


def scale(
    x: Tensor | _native.Expr, factor: float, bias: float = 0.0, *, out: Tensor | None = None
) -> Any:
    """x * factor + bias. `out` may have any dtype; the result is converted as by `copy`."""
    if isinstance(x, _native.Expr):
        has_bias = isinstance(bias, _native.Expr) or bias != 0
        return add(mul(x, factor), bias, out=out) if has_bias else mul(x, factor, out=out)
    return native(x).scale(x, factor, bias, out)
