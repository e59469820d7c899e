"""Random calls of PyTorch's operators, with and without the default drop-in.

The shapes are extreme, because ordinary ones have families of their own.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench.case import Array, Case, Contender, Workload, random, tensor
from tilewright.bench.draw import Draw, spell

_MOST_ELEMENTS = 8e6
_MOST_PRODUCTS = 1e8  # PyTorch takes a second for more in half precision on some CPUs.


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    bound: int | None = None
    """Makes it an index."""
    is_transposed: bool = False
    is_distinct: bool = False

    def make(self, generator: np.random.Generator, dtype: str) -> Any:
        if self.bound is not None:
            return tensor(generator.choice(self.bound, self.shape, replace=not self.is_distinct))
        values = tensor(random(generator, self.shape, dtype))
        return values.mT.contiguous().mT if self.is_transposed else values

    def __str__(self) -> str:
        return spell(self.shape) + ("T" if self.is_transposed else "")


@dataclass(frozen=True)
class Call:
    op: str
    """A method of tensors, or else a function of `torch.nn.functional`."""
    arguments: tuple[Operand | int | str | None, ...]

    def __str__(self) -> str:
        return f"{self.op}({', '.join(map(str, self.arguments))})"

    def operands(self) -> list[Operand]:
        return [each for each in self.arguments if isinstance(each, Operand)]


def _product(op: str, draw: Draw) -> Call:
    *batch, m, k, n = draw.extreme_shape(4 if op == "bmm" else 3, _MOST_PRODUCTS)
    a = Operand((*batch, m, k), is_transposed=draw.chance(0.3))
    b = Operand((*batch, k, n), is_transposed=draw.chance(0.5))
    if math.prod(batch) * m * n > _MOST_ELEMENTS:
        return _product(op, draw)
    return Call(op, (Operand((n,)), a, b) if op == "addmm" else (a, b))


def _attention(op: str, draw: Draw) -> Call:
    size = draw.size(4, 128)
    batch, heads, rows, keys = draw.extreme_shape(4, _MOST_PRODUCTS / size)
    return Call(op, tuple(Operand((batch, heads, length, size)) for length in (rows, keys, keys)))


def _indexed(op: str, draw: Draw) -> Call:
    shape = draw.extreme_shape(draw.randint(1, 3), _MOST_ELEMENTS)
    dim = draw.randrange(len(shape))
    count = draw.size(1, _MOST_ELEMENTS * shape[dim] / math.prod(shape))
    is_distinct = op == "index_copy"  # PyTorch's threads race over its duplicates.
    count = min(count, shape[dim]) if is_distinct else count
    picks = (*shape[:dim], count, *shape[dim + 1 :])
    index = Operand(
        (count,) if op.startswith("index") else picks, bound=shape[dim], is_distinct=is_distinct
    )
    source = () if op in ("gather", "index_select") else (Operand(picks),)
    reduce = (draw.choice(("sum", "mean", "amax")),) if op == "scatter_reduce" else ()
    in_place = "_" if source and draw.chance(0.5) else ""
    return Call(op + in_place, (Operand(shape), dim, index, *source, *reduce))


def _sliced(op: str, draw: Draw) -> Call:
    shape = draw.extreme_shape(draw.randint(2, 3), _MOST_ELEMENTS)
    dim = draw.randrange(len(shape))
    before, after = shape[:dim], shape[dim + 1 :]
    start, step = draw.randrange(shape[dim]), draw.randint(1, 3)
    if op == "select_scatter":
        return Call(op, (Operand(shape), Operand((*before, *after)), dim, start))
    source = Operand((*before, len(range(start, shape[dim], step)), *after))
    return Call(op, (Operand(shape), source, dim, start, None, step))


def _loss(op: str, draw: Draw) -> Call:
    samples, classes = draw.extreme_shape(2, _MOST_ELEMENTS)
    return Call(op, (Operand((samples, classes)), Operand((samples,), bound=classes)))


_CALLS: dict[str, Callable[[str, Draw], Call]] = {
    **dict.fromkeys(("mm", "addmm", "bmm"), _product),
    "scaled_dot_product_attention": _attention,
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), _indexed),
    **dict.fromkeys(("index_select", "index_copy", "index_add"), _indexed),
    **dict.fromkeys(("select_scatter", "slice_scatter"), _sliced),
    "nll_loss": _loss,
}


def _prepare(call: Call, dtype: str) -> Workload:
    import torch

    generator = np.random.default_rng(0)
    op = getattr(torch.Tensor, call.op, None) or getattr(torch.nn.functional, call.op)
    arguments = [a.make(generator, dtype) if isinstance(a, Operand) else a for a in call.arguments]
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    initial = tensors[0].clone()

    @contextmanager
    def from_the_start(is_enabled: bool) -> Iterator[None]:
        if call.op.endswith("_"):
            tensors[0].copy_(initial)
        with tw.torch.enabled() if is_enabled else nullcontext():
            yield

    def is_right(result: Array) -> bool:
        wide = (
            a.double() if isinstance(a, torch.Tensor) and a.is_floating_point() else a
            for a in (initial, *arguments[1:])
        )
        expected = op(*wide).numpy()
        error = np.abs(result.astype(float) - expected).max()
        return bool(error <= (1e-3 if dtype == "float32" else 0.05) * (1 + np.abs(expected).max()))

    ours, stock = (
        Contender(partial(op, *arguments), around=partial(from_the_start, is_enabled))
        for is_enabled in (True, False)
    )
    size = sum(each.nbytes for each in tensors)
    return Workload(ours, {"PyTorch": lambda: stock}, is_right, ceiling="read", bytes=size)


def random_case(draw: Draw) -> Case:
    op = draw.choice(list(_CALLS))
    call = _CALLS[op](op, draw)
    while any(math.prod(each.shape) > _MOST_ELEMENTS for each in call.operands()):
        call = _CALLS[op](op, draw)
    dtype = draw.dtype()
    return Case("drop-in", str(call), dtype, partial(_prepare, call, dtype))
