"""Copy, cast and scale, between any dtypes and layouts."""

from typing import Any

from tilewright import _native
from tilewright._arguments import Tensor, dtype_code
from tilewright._elementwise import add, mul


def copy(src: Tensor, out: Tensor | None = None) -> Any:
    """Copies `src` into `out`, broadcasting and converting it, or into a fresh row-major tensor.

    Floats are rounded once, to nearest even. Conversion to an integer truncates and wraps.
    """
    return _native.copy(src, None, out)


def cast(x: Tensor | _native.Expr, dtype: Any, *, out: Tensor | None = None) -> Any:
    """`x` converted as by `copy` to `dtype`, which is NumPy's, PyTorch's or a name."""
    code = dtype_code("cast", dtype)
    if isinstance(x, _native.Expr) and out is None:
        return x.cast(code)
    return _native.copy(x, code, out)


def scale(
    x: Tensor | _native.Expr, factor: float, bias: float = 0.0, *, out: Tensor | None = None
) -> Any:
    """x * factor + bias. `out` may have any dtype; the result is converted as by `copy`."""
    if isinstance(x, _native.Expr):
        return add(mul(x, factor), bias, out=out) if bias else mul(x, factor, out=out)
    return _native.scale(x, factor, bias, out)
