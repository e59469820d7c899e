"""The options that all forms of attention share."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from tilewright._arguments import Tensor, integer, real

Causal = bool | Literal["bottom_right", "top_left"]
Window = tuple[int | None, int | None]
Integers = Tensor | Sequence[int]

_CAUSAL_CODES: dict[object, int] = {False: 0, True: 1, "bottom_right": 1, "top_left": 2}


class ScoreOptions(TypedDict, total=False):
    """As in `attention`."""

    scale: float | None
    bias: Tensor | Sequence[Tensor] | None
    mask: Tensor | None
    causal: Causal
    window: Window | None
    softcap: float | None
    alibi_slopes: Tensor | Sequence[float] | None
    sinks: Tensor | Sequence[float] | None
    first_position: int | None


class AllOptions(ScoreOptions, total=False):
    kv_lengths: Integers | None
    q_offsets: Integers | None
    kv_offsets: Integers | None
    page_table: Tensor | Sequence[Sequence[int]] | None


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
    if not isinstance(window, (list, tuple)) or len(window) != 2:
        raise TypeError(f"attention: window must be (left, right), got {window!r}")
    return tuple(None if side is None else integer("attention", "window", side) for side in window)


def as_tensor(values: object) -> object:
    return np.asarray(values) if isinstance(values, (list, tuple)) else values


def attention_options(
    scale: object = None,
    bias: object = None,
    mask: object = None,
    causal: object = False,
    window: object = None,
    softcap: object = None,
    alibi_slopes: object = None,
    sinks: object = None,
    kv_lengths: object = None,
    first_position: object = None,
    q_offsets: object = None,
    kv_offsets: object = None,
    page_table: object = None,
) -> tuple[Any, ...]:
    """The tuple that the extension reads. It has two entries for bias and two for window."""
    return (
        None if scale is None else real("attention", "scale", scale),
        *((None, None) if bias is None else _bias_pair(bias)),
        mask,
        0 if causal is False else _causal_code(causal),
        *((None, None) if window is None else _window_sides(window)),
        None if softcap is None else real("attention", "softcap", softcap),
        None if alibi_slopes is None else as_tensor(alibi_slopes),
        None if sinks is None else as_tensor(sinks),
        None if kv_lengths is None else as_tensor(kv_lengths),
        None if first_position is None else integer("attention", "first_position", first_position),
        None if q_offsets is None else as_tensor(q_offsets),
        None if kv_offsets is None else as_tensor(kv_offsets),
        None if page_table is None else as_tensor(page_table),
    )
