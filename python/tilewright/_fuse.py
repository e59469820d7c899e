"""Traces a function into an expression that runs in one pass over memory."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NoReturn

from tilewright import _elementwise as ops
from tilewright._copy import cast
from tilewright._native import Expr, Fused


def _refuse_branch(_: Expr) -> NoReturn:
    raise TypeError("fuse: the function cannot branch on its arguments; use tilewright.where")


def _reflected(op: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: op(other, self)


def _give_expressions_operators() -> None:
    arithmetic: dict[str, Callable[[Any, Any], Any]] = {
        "add": ops.add,
        "sub": ops.sub,
        "mul": ops.mul,
        "truediv": ops.div,
        "pow": ops.pow,
    }
    methods: dict[str, object] = {"bool": _refuse_branch, "array_ufunc": None}
    methods |= {
        name: getattr(ops, name) for name in ("neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
    }
    methods |= arithmetic | {f"r{name}": _reflected(op) for name, op in arithmetic.items()}
    # `where` takes only bool, so these refuse what would need to be bitwise.
    methods["invert"] = lambda a: ops.where(a, False, True)
    methods["and"] = lambda a, b: ops.where(a, ops.where(b, True, False), False)
    methods["or"] = lambda a, b: ops.where(a, True, ops.where(b, True, False))
    for name, method in methods.items():
        setattr(Expr, f"__{name}__", method)
    Expr.to = cast  # type: ignore[attr-defined]


_give_expressions_operators()


def fuse(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turns a function made of elementwise ops into one that makes a single pass over memory.

    `fn` may use Tilewright's elementwise ops, `cast`, `scale` and Python's operators on its
    arguments and on plain numbers, and returns one value or a tuple. It is called once, with
    placeholders, so numbers that change must be arguments. Half-precision values stay in float32
    until they are stored.

    The fused function takes tensors and numbers by position, and `out=`: a tensor, or a tuple.
    """

    @cache
    def trace(count: int) -> tuple[Fused, int | None]:
        traced = fn(*map(Expr.input, range(count)))
        if isinstance(traced, (tuple, list)):
            return Fused(tuple(traced)), len(traced)
        return Fused((traced,)), None

    @wraps(fn)
    def fused(*inputs: Any, out: Any = None) -> Any:
        if out is None and Expr in map(type, inputs):
            return fn(*inputs)  # Part of a larger fused function.
        expression, outputs = trace(len(inputs))
        if outputs is None:
            return expression.run(inputs, (out,))[0]
        if out is not None and not isinstance(out, (tuple, list)):
            raise TypeError(
                f"fuse: out must be a tuple of {outputs} tensors, got {type(out).__name__}"
            )
        return expression.run(inputs, (None,) * outputs if out is None else tuple(out))

    return fused
