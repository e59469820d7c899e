"""Matrix products in float32, float16 and bfloat16, summed in float32."""

from typing import Any

from tilewright._arguments import Tensor
from tilewright._dispatch import native


def matmul(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Any:
    """a @ b, with any strides. Batch dimensions broadcast, and a 1-D operand is a vector."""
    return native(a).matmul(a, b, out=out)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None
) -> Any:
    """x @ weight.T + bias for x [..., k] and weight [n, k], rounded once."""
    return native(x).linear(x, weight, bias, out=out)
