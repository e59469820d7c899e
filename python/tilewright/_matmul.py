"""Matrix products in float32, float16 and bfloat16, and with quantised weights."""

from typing import Any, Literal

from tilewright import _native
from tilewright._arguments import Tensor, dtype_name
from tilewright._dispatch import native, run_while_compiling
from tilewright._packed import Packed
from tilewright._quantized import FORMATS, Quantized

Weights = Tensor | Quantized | Packed
Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]


def matmul(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Any:
    """a @ b, with any strides. Batch dimensions broadcast, and a 1-D operand is a vector."""
    return native(a).matmul(a, b, out=out)


def linear(
    x: Tensor,
    weight: Weights,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """activation(x @ weight.T + bias) + residual, summed in float32 and rounded once to x's dtype.

    Args:
        x: [..., k]. Beside quantised weights it is rounded to int8, in groups of 32.
        weight: [n, k]: a tensor of any float dtype, a `Quantized` or a `Packed`.
        bias: Broadcast to the result.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        residual: Broadcast to the result. It may be `out` itself.
        out: Where to put the result, [..., n].
    """
    return native(x).linear(x, weight, bias, activation, residual, out)


def linear_experts(
    x: Tensor, weights: Weights, experts: Tensor, *, out: Tensor | None = None
) -> Any:
    """The products of a mixture-of-experts layer. Each expert's weights are read once.

    Args:
        x: [tokens, k], or [tokens, chosen, k] with a row for each choice.
        weights: [experts, n, k], as for `linear`.
        experts: [tokens, chosen], int32 or int64. A token may name an expert twice.
        out: Where to put the result, [tokens, chosen, n].

    Raises:
        IndexError: An expert does not exist.
    """
    return native(x).linear_experts(x, weights, experts, out)


@run_while_compiling
def _panel_columns() -> int:
    return _native.panel_columns()


def pack(weight: Tensor | Quantized, dtype: Any = None) -> Packed:
    """A copy of weights [n, k] or [experts, n, k], laid out for this CPU and no larger.

    With it, a row's result has the same bits whatever the other rows are, and however many.

    Args:
        weight: float32, float16, bfloat16 or quantised.
        dtype: What to convert it to first, such as "q8_0" or "bfloat16".
    """
    if isinstance(weight, Packed):
        raise TypeError("pack: weight is packed already: cast it to change its dtype")
    name = None if dtype is None else dtype_name("pack", dtype)
    if name is None and isinstance(weight, Quantized):
        name = weight.dtype
    columns = _panel_columns()
    data = native(weight).pack(weight, name, columns)
    return Packed(Quantized(data, name) if name in FORMATS else data, columns)
