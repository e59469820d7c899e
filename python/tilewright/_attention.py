"""Flash attention."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np

from tilewright import _native
from tilewright._arguments import T, Tensor, integer, real

Causal = bool | Literal["bottom_right", "top_left"]
Window = tuple[int | None, int | None]

_CAUSAL_CODES: dict[object, int] = {False: 0, True: 1, "bottom_right": 1, "top_left": 2}


def _causal_code(causal: object) -> int:
    try:
        return _CAUSAL_CODES[causal]
    except (KeyError, TypeError):
        raise ValueError(
            f"attention: causal must be a bool, 'bottom_right' or 'top_left', got {causal!r}"
        ) from None


def _bias_pair(bias: object) -> tuple[object, ...]:
    if not isinstance(bias, (list, tuple)):
        return bias, None
    if len(bias) > 2:
        raise ValueError(f"attention: bias must be at most two tensors, got {len(bias)}")
    return (*bias, None, None)[:2]


def _window_sides(window: object) -> tuple[int | None, ...]:
    if not isinstance(window, list | tuple) or len(window) != 2:
        raise TypeError(f"attention: window must be (left, right), got {window!r}")
    return tuple(None if side is None else integer("attention", "window", side) for side in window)


def _as_tensor(values: object) -> object:
    return np.asarray(values) if isinstance(values, (list, tuple)) else values


@overload
def attention(
    q: T,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = ...,
    bias: Tensor | Sequence[Tensor] | None = ...,
    mask: Tensor | None = ...,
    causal: Causal = ...,
    window: Window | None = ...,
    softcap: float | None = ...,
    alibi_slopes: Tensor | Sequence[float] | None = ...,
    sinks: Tensor | Sequence[float] | None = ...,
    kv_lengths: Tensor | Sequence[int] | None = ...,
    return_lse: Literal[False] = ...,
    out: T | None = ...,
) -> T: ...
@overload
def attention(
    q: T,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = ...,
    bias: Tensor | Sequence[Tensor] | None = ...,
    mask: Tensor | None = ...,
    causal: Causal = ...,
    window: Window | None = ...,
    softcap: float | None = ...,
    alibi_slopes: Tensor | Sequence[float] | None = ...,
    sinks: Tensor | Sequence[float] | None = ...,
    kv_lengths: Tensor | Sequence[int] | None = ...,
    return_lse: Literal[True],
    out: T | None = ...,
) -> tuple[T, T]: ...
def attention(
    q: T,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    bias: Tensor | Sequence[Tensor] | None = None,
    mask: Tensor | None = None,
    causal: Causal = False,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | Sequence[float] | None = None,
    sinks: Tensor | Sequence[float] | None = None,
    kv_lengths: Tensor | Sequence[int] | None = None,
    return_lse: bool = False,
    out: T | None = None,
) -> Any:
    """softmax(scores) @ v, without ever holding the scores.

    A score is `scale * q @ k`, then softcap, then the biases and ALiBi, then the masks. A row that
    sees no key is zeros. Query i sits at position `i + keys in use - rows`, or at i if `causal`
    is "top_left".

    Args:
        q: [..., heads, rows, d] in float32, float16 or bfloat16, with any strides.
        k: [..., kv_heads, keys, d], of q's dtype or narrower. Batch dimensions broadcast, and
            heads is a multiple of kv_heads.
        v: [..., kv_heads, keys, dv], likewise. d and dv are 1 to 576.
        scale: 1 / sqrt(d) by default.
        bias: One tensor or two, each broadcast to [..., heads, rows, keys].
        mask: Boolean, broadcast likewise. True means attend.
        causal: True or "bottom_right" lets the last query see every key; "top_left" is PyTorch's
            `is_causal`.
        window: The keys visible (before, after) a query's position. None is unbounded.
        softcap: Turns a score s into `softcap * tanh(s / softcap)`.
        alibi_slopes: [..., heads]. Adds `-slope * abs(position - key)`.
        sinks: [..., heads]. One more logit in the softmax's denominator.
        kv_lengths: The keys in use for each batch entry. What lies past them is never read.
        return_lse: Also return each row's natural log-sum-exp, float32, [..., heads, rows].
        out: Where to put the result.

    Returns:
        [..., heads, rows, dv] in q's dtype, or that and the log-sum-exp.
    """
    return _native.attention(
        q,
        k,
        v,
        out,
        None if scale is None else real("attention", "scale", scale),
        *((None, None) if bias is None else _bias_pair(bias)),
        mask,
        0 if causal is False else _causal_code(causal),
        *((None, None) if window is None else _window_sides(window)),
        None if softcap is None else real("attention", "softcap", softcap),
        None if alibi_slopes is None else _as_tensor(alibi_slopes),
        None if sinks is None else _as_tensor(sinks),
        None if kv_lengths is None else _as_tensor(kv_lengths),
        bool(return_lse),
    )


def merge_attention(outs: Sequence[T], lses: Sequence[Tensor]) -> tuple[T, T]:
    """Combines attention over disjoint key ranges into attention over their union.

    Args:
        outs: The results of the parts, each [..., dv].
        lses: Their log-sum-exps, each [...] in float32. Give `sinks` to one part only.

    Returns:
        The merged result and its log-sum-exp.
    """
    merged: tuple[T, T] = _native.merge_attention(tuple(outs), tuple(lses))
    return merged
