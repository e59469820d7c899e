"""Gather, scatter and their relatives, with PyTorch's shape rules.

Indices are int32 or int64. One that is out of range raises IndexError before anything is written.
Ops that update `x` return a changed copy; pass `out=x` to work in place.
"""

from typing import Any, Literal

from tilewright._arguments import Tensor, dtype_name
from tilewright._dispatch import native
from tilewright._packed import Packed

Reduce = Literal["sum", "prod", "mean", "amin", "amax"] | None
Reduction = Literal["none", "mean", "sum"]


def gather(x: Tensor, dim: int, index: Tensor, *, out: Tensor | None = None) -> Any:
    """out[i, j] = x[index[i, j], j] for dim 0, and likewise for the others."""
    return native(x).gather(x, dim, index, out=out)


def scatter(
    x: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | float,
    reduce: Reduce = None,
    *,
    ordered: bool = True,
    out: Tensor | None = None,
) -> Any:
    """`x` with x[index[i, j], j] = src[i, j] for dim 0, and likewise for the others.

    Among duplicate indices the last wins. With `reduce`, every update is joined with x's own
    element, in index order; half precision accumulates in float32.

    `ordered=False` lets a GPU use atomics: any duplicate may win, and the last bits of a sum may
    change from run to run.
    """
    return native(x).scatter(x, dim, index, src, reduce=reduce, out=out, ordered=ordered)


def index_select(x: Tensor | Packed, dim: int, index: Tensor, *, out: Tensor | None = None) -> Any:
    """The slices of `x` along `dim` that the 1-D `index` names.

    A `Packed` gives its rows, in `out`'s dtype or else in float32.
    """
    if isinstance(x, Packed):
        if dim not in (0, -2):
            raise ValueError(f"index_select: dim must be 0 for packed weights, got {dim!r}")
        dtype = (
            "float32" if out is None else dtype_name("index_select", getattr(out, "dtype", None))
        )
        return native(x).unpack(x, index, dtype, out)
    return native(x).index_select(x, dim, index, out=out)


def index_copy(
    x: Tensor, dim: int, index: Tensor, src: Tensor, *, out: Tensor | None = None
) -> Any:
    """`x` with slice index[i] along `dim` replaced by slice i of `src`."""
    return native(x).index_copy(x, dim, index, src, out=out)


def index_add(
    x: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    *,
    ordered: bool = True,
    out: Tensor | None = None,
) -> Any:
    """`x` with slice i of `src` added to slice index[i] along `dim`; see `scatter`."""
    return native(x).index_add(x, dim, index, src, out=out, ordered=ordered)


def select_scatter(
    x: Tensor, src: Tensor, dim: int, index: int, *, out: Tensor | None = None
) -> Any:
    """`x` with one slice along `dim` replaced by `src`, which lacks that axis."""
    return native(x).select_scatter(x, src, dim, index, out=out)


def slice_scatter(
    x: Tensor,
    src: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
    *,
    out: Tensor | None = None,
) -> Any:
    """`x` with the slices start:end:step along `dim` replaced by `src`."""
    return native(x).slice_scatter(x, src, dim, start=start, end=end, step=step, out=out)


def nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    *,
    out: Tensor | None = None,
) -> Any:
    """The negative log likelihood of `x`, [samples, classes, ...] or [classes], at `target`.

    `weight` has one value for each class. The mean divides by the weight of the samples whose
    target is not `ignore_index`.
    """
    return native(x).nll_loss(
        x, target, weight, ignore_index=ignore_index, reduction=reduction, out=out
    )


def nll_loss_backward(
    grad_output: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    *,
    out: Tensor | None = None,
) -> Any:
    """The gradient of `x`, given that of `nll_loss`'s result and the same arguments."""
    return native(grad_output).nll_loss_backward(
        grad_output, x, target, weight, ignore_index=ignore_index, reduction=reduction, out=out
    )
