"""Traces a function into an expression that runs in one pass over memory."""

from collections.abc import Callable
from functools import cache, wraps
from itertools import count
from typing import Any, NoReturn
from weakref import WeakValueDictionary

from tilewright import _elementwise as ops
from tilewright import _native
from tilewright._copy import cast
from tilewright._dispatch import native
from tilewright._native import Expr, Fused

# torch.compile can pass on a text but not a function, so each fused function has a token.
TRACERS: WeakValueDictionary[str, Callable[[int], tuple[Fused, int | None]]] = WeakValueDictionary()
_numbers = count()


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


def outs_for(outputs: int | None, out: Any) -> tuple[Any, ...]:
    """One entry for each output. `outputs` is None if the function returns no tuple."""
    if outputs is None:
        return (out,)
    if out is not None and not isinstance(out, (tuple, list)):
        raise TypeError(f"fuse: out must be a tuple of {outputs} tensors, got {type(out).__name__}")
    if out is not None and len(out) != outputs:
        raise ValueError(f"fuse: out must hold {outputs} tensors, got {len(out)}")
    return (None,) * outputs if out is None else tuple(out)


def fuse(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turns a function made of elementwise ops into one that makes a single pass over memory.

    `fn` may use Tilewright's elementwise ops, `cast`, `scale` and Python's operators on its
    arguments and on plain numbers, and returns one value or a tuple. It is called once, with
    placeholders, so numbers that change must be arguments. Half-precision values stay in float32
    until they are stored.

    The fused function takes tensors and numbers by position, and `out=`: a tensor, or a tuple.
    """

    @cache
    def trace(arguments: int) -> tuple[Fused, int | None]:
        traced = fn(*map(Expr.input, range(arguments)))
        if isinstance(traced, (tuple, list)):
            return Fused(tuple(traced)), len(traced)
        return Fused((traced,)), None

    token = str(next(_numbers))
    TRACERS[token] = trace

    @wraps(fn)
    def fused(*inputs: Any, out: Any = None) -> Any:
        if out is None and Expr in map(type, inputs):
            return fn(*inputs)  # Part of a larger fused function.
        if (module := native(inputs)) is not _native:
            return module.fuse_by_token(token, inputs, out)
        expression, outputs = trace(len(inputs))
        results = _native.fuse(expression, inputs, outs_for(outputs, out))
        return results[0] if outputs is None else results

    return fused
