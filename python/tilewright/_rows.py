"""Norms, softmax and RoPE in float32, float16 and bfloat16: computed in float32, rounded once."""

from typing import Any

from tilewright._arguments import Tensor
from tilewright._dispatch import native


def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, out: Tensor | None = None
) -> Any:
    """x / sqrt(mean(x**2) + eps) * weight, over the last axis. The weight is [n] for x [..., n]."""
    return native(x).rms_norm(x, weight, eps, out=out)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out: Tensor | None = None,
) -> Any:
    """(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias, over the last axis."""
    return native(x).layer_norm(x, weight, bias, eps, out=out)


def softmax(x: Tensor, dim: int = -1, *, out: Tensor | None = None) -> Any:
    """exp(x) / sum(exp(x)) along `dim`. A row of minus infinity gives NaN, as in PyTorch."""
    return native(x).softmax(x, dim, out=out)


def log_softmax(x: Tensor, dim: int = -1, *, out: Tensor | None = None) -> Any:
    """x - log(sum(exp(x))) along `dim`."""
    return native(x).log_softmax(x, dim, out=out)


def rope(
    x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False, out: Tensor | None = None
) -> Any:
    """Rotary position embedding: turns pairs (a, b) into (a*cos - b*sin, b*cos + a*sin).

    Args:
        x: [..., n]. The first r values of a row turn, and the rest pass through.
        cos: Broadcasts to [..., r / 2], and so sets r. It may have any float dtype.
        sin: Likewise.
        interleaved: Whether pair i is the values 2i and 2i + 1, rather than i and i + r / 2.
        out: Takes the result, and may be x.
    """
    return native(x).rope(x, cos, sin, bool(interleaved), out=out)
