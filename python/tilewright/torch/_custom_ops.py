"""The custom ops whose schemas differ from the extension's functions, but for attention's.

Exported programs hold these schemas, so their codes and argument orders stay.
"""

from typing import Any

from torch import Tensor

from tilewright._arguments import dtype_name
from tilewright.torch._attention_ops import stored
from tilewright.torch._expressions import load_expression
from tilewright.torch._library import define, kernels

REDUCE_CODES = (None, "sum", "prod", "mean", "amin", "amax")
REDUCTION_CODES = ("none", "mean", "sum")


def _elementwise(expression: str, tensors: list[Any], numbers: list[Any], dtypes: str) -> Any:
    """A number fills each gap among the tensors. A dtype of "-" is the output's own."""
    rest = iter(numbers)
    operands = [next(rest) if tensor is None else tensor for tensor in tensors]
    chosen = [None if name == "-" else name for name in dtypes.split()]
    return list(kernels.fuse(load_expression(expression), operands, dtypes=chosen))


def _scale(x: Tensor, factor: Any, bias: Any, dtype: Any) -> Any:
    return kernels.scale(x, factor, bias, dtype=dtype and dtype_name("scale", dtype))


def _scatter(
    x: Tensor, dim: int, index: Tensor, src: Any, value: Any, reduce: int, ordered: bool = True
) -> Any:
    values = value if src is None else src
    return kernels.scatter(x, dim, index, values, REDUCE_CODES[reduce], ordered=ordered)


def _index_update(
    adds: bool, x: Tensor, dim: int, index: Tensor, src: Tensor, ordered: bool = True
) -> Any:
    if adds:
        return kernels.index_add(x, dim, index, src, ordered=ordered)
    return kernels.index_copy(x, dim, index, src)


def _nll_loss(grad_output: Any, *arguments: Any) -> Any:
    named = (*arguments[:-1], REDUCTION_CODES[arguments[-1]])
    if grad_output is None:
        return kernels.nll_loss(*named)
    return kernels.nll_loss_backward(grad_output, *named)


elementwise = define(
    "elementwise(str expression, Tensor?[] tensors, Scalar[] numbers, str dtypes) -> Tensor[]",
    _elementwise,
)
copy = define("copy(Tensor x, str? blocks) -> Tensor", lambda *x: kernels.copy(stored(*x)))
cast = define(
    "cast(Tensor x, str? blocks, str dtype) -> Tensor",
    lambda x, blocks, dtype: kernels.cast(stored(x, blocks), dtype),
)
scale = define("scale(Tensor x, Scalar factor, Scalar bias, ScalarType? dtype) -> Tensor", _scale)
scatter = define(
    "scatter(Tensor x, int dim, Tensor index, Tensor? src, Scalar value, int reduce, "
    "bool ordered=True) -> Tensor",
    _scatter,
)
index_update = define(
    "index_update(bool adds, Tensor x, int dim, Tensor index, Tensor src, bool ordered=True) "
    "-> Tensor",
    _index_update,
)
nll_loss = define(
    "nll_loss(Tensor? grad_output, Tensor x, Tensor target, Tensor? weight, SymInt ignore_index, "
    "int reduction) -> Tensor",
    _nll_loss,
)
