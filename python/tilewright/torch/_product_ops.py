"""The custom ops for products, and their recording twins.

A schema holds weights as their data, the name of their blocks and the width of their panels.
"""

from typing import Any

from torch import Tensor

from tilewright._packed import Packed
from tilewright.torch._attention_ops import stored
from tilewright.torch._library import define, kernels
from tilewright.torch._marshal import blocks_of, call, direct, tensor


def _weights(data: Tensor, blocks: str | None, panel_columns: int) -> Any:
    return Packed(stored(data, blocks), panel_columns) if panel_columns else stored(data, blocks)


def _parts(op: str, weights: Any) -> tuple[Any, ...]:
    if isinstance(weights, Packed):
        return *_parts(op, weights._stored)[:2], weights._panel_columns
    return tensor(op, "the weights", weights), blocks_of(weights), 0


def _linear_kernel(
    x: Tensor,
    data: Tensor,
    bias: Tensor | None,
    blocks: str | None = None,
    panel_columns: int = 0,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Any:
    return kernels.linear(x, _weights(data, blocks, panel_columns), bias, activation, residual)


_WEIGHTS = "Tensor weights, str? blocks, int panel_columns"
_linear = define(
    "linear(Tensor x, Tensor weight, Tensor? bias, str? blocks=None, int panel_columns=0, "
    "str? activation=None, Tensor? residual=None) -> Tensor",
    _linear_kernel,
)
_linear_experts = define(
    f"linear_experts(Tensor x, Tensor experts, {_WEIGHTS}) -> Tensor",
    lambda x, experts, *weights: kernels.linear_experts(x, _weights(*weights), experts),
)
_pack = define(
    "pack(Tensor weight, str? blocks, str? dtype, int panel_columns) -> Tensor",
    lambda data, blocks, *options: kernels.pack(stored(data, blocks), *options),
)
_unpack = define(
    f"unpack(Tensor? index, str dtype, {_WEIGHTS}) -> Tensor",
    lambda index, dtype, *weights: kernels.unpack(_weights(*weights), index, dtype),
)
matmul = direct("matmul(Tensor a, Tensor b) -> Tensor")


def linear(x: Any, weight: Any, bias: Any, activation: Any, residual: Any, out: Any) -> Any:
    op = "linear"
    data, *layout = _parts(op, weight)
    if not (activation is None or isinstance(activation, str)):
        raise ValueError(f"{op}: activation must be a name, got {activation!r}")
    epilogue = (activation, tensor(op, "residual", residual))
    return call(op, _linear, (x, data, tensor(op, "bias", bias), *layout, *epilogue), out)


def linear_experts(x: Any, weights: Any, experts: Any, out: Any) -> Any:
    op = "linear_experts"
    return call(op, _linear_experts, (x, tensor(op, "experts", experts), *_parts(op, weights)), out)


def pack(weight: Any, dtype: str | None, panel_columns: int) -> Any:
    return call("pack", _pack, (*_parts("pack", weight)[:2], dtype, panel_columns), None)


def unpack(packed: Packed, index: Any, dtype: str, out: Any) -> Any:
    op = "cast" if index is None else "index_select"
    return call(op, _unpack, (tensor(op, "index", index), dtype, *_parts(op, packed)), out)
