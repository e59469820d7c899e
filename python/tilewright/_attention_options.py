"""The options that all forms of attention share."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from tilewright._arguments import Tensor, choice

Causal = bool | Literal["bottom_right", "top_left"]
Precision = Literal["exact", "fast"]
Window = tuple[int | None, int | None]
Integers = Tensor | Sequence[int]

_CAUSAL_NAMES: dict[object, str | None] = {
    False: None,
    True: "bottom_right",
    "bottom_right": "bottom_right",
    "top_left": "top_left",
}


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
    precision: Precision


class AllOptions(ScoreOptions, total=False):
    kv_lengths: Integers | None
    q_offsets: Integers | None
    kv_offsets: Integers | None
    page_table: Tensor | Sequence[Sequence[int]] | None


def _causal_name(causal: object) -> str | None:
    try:
        return _CAUSAL_NAMES[causal]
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


def _window_sides(window: object) -> Sequence[object]:
    if not isinstance(window, (list, tuple)) or len(window) != 2:
        raise TypeError(f"attention: window must be (left, right), got {window!r}")
    return window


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
    precision: object = "exact",
    q_offsets: object = None,
    kv_offsets: object = None,
    page_table: object = None,
) -> dict[str, Any]:
    """The options by the names that the extension reads. None is each one's default."""
    options = {
        "scale": scale,
        "mask": mask,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "kv_lengths": kv_lengths,
        "first_position": first_position,
        "q_offsets": q_offsets,
        "kv_offsets": kv_offsets,
        "page_table": page_table,
    }
    if bias is not None:
        options["bias"], options["second_bias"] = _bias_pair(bias)
    if causal is not False:
        options["causal"] = _causal_name(causal)
    if window is not None:
        options["left"], options["right"] = _window_sides(window)
    if precision != "exact":
        choice("attention", "precision", precision, ("exact", "fast"))
        options["precision"] = precision
    return options
