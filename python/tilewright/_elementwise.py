"""Elementwise ops, with NumPy's broadcasting and PyTorch's type promotion.

An operand is a tensor or a plain number. `out` may be one of the operands.
"""

from typing import Any, Literal, Protocol

from tilewright._arguments import Tensor
from tilewright._dispatch import native
from tilewright._native import Expr

Operand = Tensor | Expr | float


class _Unary(Protocol):
    def __call__(self, x: Operand, *, out: Tensor | None = None) -> Any: ...


class _Binary(Protocol):
    def __call__(self, a: Operand, b: Operand, *, out: Tensor | None = None) -> Any: ...


def _name(function: Any, name: str, doc: str) -> None:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc


def _unary(name: str, doc: str) -> _Unary:
    def op(x: Operand, *, out: Tensor | None = None) -> Any:
        return native(x).apply(name, (x,), out)

    _name(op, name, doc)
    return op


def _binary(name: str, doc: str) -> _Binary:
    def op(a: Operand, b: Operand, *, out: Tensor | None = None) -> Any:
        operands = a, b
        return native(operands).apply(name, operands, out)

    _name(op, name, doc)
    return op


neg = _unary("neg", "-x.")
abs = _unary("abs", "The magnitude of x.")
exp = _unary("exp", "e to the power x.")
log = _unary("log", "The natural logarithm.")
sqrt = _unary("sqrt", "The square root.")
rsqrt = _unary("rsqrt", "1 / sqrt(x).")
tanh = _unary("tanh", "The hyperbolic tangent.")
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x)).")
relu = _unary("relu", "x where it is positive or NaN, else 0.")
silu = _unary("silu", "x * sigmoid(x).")
sub = _binary("sub", "a - b.")
div = _binary("div", "a / b. Integers give float32.")
pow = _binary("pow", "a to the power b.")
maximum = _binary("maximum", "The larger of a and b, or NaN if either is.")
minimum = _binary("minimum", "The smaller of a and b, or NaN if either is.")
eq = _binary("eq", "a == b, as bool.")
ne = _binary("ne", "a != b, as bool.")
lt = _binary("lt", "a < b, as bool.")
le = _binary("le", "a <= b, as bool.")
gt = _binary("gt", "a > b, as bool.")
ge = _binary("ge", "a >= b, as bool.")


def add(a: Operand, b: Operand, *more: Operand, out: Tensor | None = None) -> Any:
    """The sum of two to eight operands, from the left, in one pass and rounded once."""
    operands = (a, b, *more) if more else (a, b)
    return native(operands).apply("add", operands, out)


def mul(a: Operand, b: Operand, *more: Operand, out: Tensor | None = None) -> Any:
    """The product of two to eight operands, from the left, in one pass and rounded once."""
    operands = (a, b, *more) if more else (a, b)
    return native(operands).apply("mul", operands, out)


def gelu(
    x: Operand, *, approximate: Literal["none", "tanh"] = "none", out: Tensor | None = None
) -> Any:
    """x times the normal distribution function of x, or its approximation by tanh."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}")
    return native(x).apply("gelu" if approximate == "none" else "gelu_tanh", (x,), out)


def where(cond: Operand, a: Operand, b: Operand, *, out: Tensor | None = None) -> Any:
    """a where the boolean `cond` is true, and b elsewhere."""
    return native((cond, a, b)).apply("where", (cond, a, b), out)


def clamp(
    x: Operand, min: Operand | None = None, max: Operand | None = None, *, out: Tensor | None = None
) -> Any:
    """minimum(maximum(x, min), max). One of the bounds may be None."""
    if min is None:
        if max is None:
            raise ValueError("clamp: expected min or max, got neither")
        return minimum(x, max, out=out)
    if max is None:
        return maximum(x, min, out=out)
    return native((x, min, max)).clamp(x, min, max, out)
