"""Fake kernels. They ask the extension's plans, which alone know a result's layout.

A plan takes plain numbers, so it is given the sizes of the example that is being traced. It says
which axis of which argument each size of a result follows, and that gives the symbolic size.
"""

from collections.abc import Callable
from fractions import Fraction
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from tilewright._arguments import dtype_name
from tilewright._native import Layout

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# A size that depends on data has no example. This one neither broadcasts nor is empty.
_UNKNOWN_SIZE = 2


def _example(value: Any, unknown: int = _UNKNOWN_SIZE) -> Any:
    """A plain number for a symbolic one, without a guard."""
    if not isinstance(value, SYMBOLIC):
        return value
    node: Any = value.node
    if node.hint is not None:
        return node.hint
    if not isinstance(value, torch.SymInt):
        return node.pytype(unknown)
    known = getattr(node.shape_env, "backed_var_to_val", None) or node.shape_env.var_to_val
    return int(node.expr.subs({name: known.get(name, unknown) for name in node.expr.free_symbols}))


def _guard_axis_order(tensor: Tensor) -> None:
    """Results take their axis order from an argument, so a graph must serve only that order."""
    from torch.fx.experimental.symbolic_shapes import guard_or_true, statically_known_true

    strides = sorted((each for each in tensor.stride() if _example(each)), key=_example)
    for inner, outer in pairwise(strides):
        if not statically_known_true(outer % inner == 0):
            guard_or_true(outer == inner if _example(outer) == _example(inner) else outer > inner)


def _guard_zero(number: Any) -> None:
    """A bias of zero is left out, which may change a result's dtype."""
    if isinstance(number, (torch.SymInt, torch.SymFloat)) and number.node.hint is not None:
        bool(number == 0)


def _size(example: int, source: Any) -> Any:
    if not isinstance(source, torch.SymInt):
        return example
    ratio = Fraction(example, _example(source)) if example != _example(source) else Fraction(1)
    return source * ratio.numerator // ratio.denominator


def _allocate(layout: Layout, arguments: dict[int, Tensor]) -> Tensor:
    shape = [
        _size(size, arguments[identity].shape[axis] - spare if identity else None)
        for size, (identity, axis, spare) in zip(layout.shape, layout.sources, strict=True)
    ]
    strides: list[Any] = [1] * len(shape)
    stride = 1
    for axis in sorted(
        range(len(shape)), key=lambda at: (layout.strides[at], layout.shape[at] > 1, -at)
    ):
        strides[axis] = stride
        stride = stride * torch.sym_max(shape[axis], 1)
    first = next(iter(arguments.values()))
    return first.new_empty_strided(shape, strides, dtype=getattr(torch, layout.dtype))


def fake_kernel(op: Any, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel` on Layouts in place of tensors, with empty tensors for its results."""
    holds_numbers = ["number" in str(argument.type) for argument in op._schema.arguments]

    def fake(*arguments: Any) -> Any:
        tensors: dict[int, Tensor] = {}

        def stand_in(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return _example(value, unknown=1)
            if any(isinstance(stride, torch.SymInt) for stride in value.stride()):
                _guard_axis_order(value)
            layout = Layout(
                dtype_name(op.__name__, value.dtype),
                [_example(size) for size in value.shape],
                [_example(stride) for stride in value.stride()],
            )
            tensors[layout.identity] = value
            return layout

        for argument, is_number in zip(arguments, holds_numbers, strict=False):
            if is_number:
                tree_map(_guard_zero, argument)
        results = kernel(*tree_map(stand_in, arguments))
        return tree_map_only(Layout, lambda layout: _allocate(layout, tensors), results)

    return fake
