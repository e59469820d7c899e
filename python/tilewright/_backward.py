"""Attention's gradients, for use without autograd."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright._arguments import Tensor, choice
from tilewright._attention_options import AllOptions, attention_options
from tilewright._dispatch import native
from tilewright._quantized import Quantized

if TYPE_CHECKING:
    from typing_extensions import Unpack


class AttentionGradients(NamedTuple):
    """Each has its argument's shape and dtype, or is None. `bias` is a tuple if the argument is."""

    q: Any
    k: Any
    v: Any
    bias: Any
    sinks: Any


_NAMES = ("q", "k", "v", "bias", "sinks")


def attention_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor | Quantized,
    v: Tensor | Quantized,
    out: Tensor,
    lse: Tensor,
    *,
    grad_lse: Tensor | None = None,
    wanted: Collection[str] = _NAMES,
    **options: Unpack[AllOptions],
) -> AttentionGradients:
    """The gradients of an attention call, in linear memory and with the same bits on every run.

    PyTorch tensors that require grad need no call of this: autograd makes it.

    Args:
        grad_out: The gradient of the call's result.
        q, k, v: The call's arguments. A quantised one gets no gradient.
        out, lse: The call's results, with `return_lse=True`.
        grad_lse: The gradient of lse, if the loss depends on it.
        wanted: The gradients to compute, among "q", "k", "v", "bias" and "sinks".
        options: The call's options, with its offsets or page table if it had any. Its precision
            must have been exact.
    """
    for name in wanted:
        choice("attention_backward", "wanted", name, _NAMES)
    targets = dict.fromkeys([*wanted, "second_bias"] if "bias" in wanted else wanted)
    found = native(grad_out).attention_backward(
        grad_out, q, k, v, out, lse, grad_lse, attention_options(**options), targets
    )
    bias, grad_bias = options.get("bias"), found.get("bias")
    if isinstance(bias, (list, tuple)) and "bias" in wanted:
        grad_bias = (grad_bias, found.get("second_bias"))[: len(bias)]
    return AttentionGradients(
        found.get("q"), found.get("k"), found.get("v"), grad_bias, found.get("sinks")
    )
