"""Checks that a layer's own eager function is the attention that we compute.

Nothing obliges that function to keep to its arguments: it may read sinks or a softcap from the
layer. So each layer's is run once, on a few made-up rows, beside the formula of our kernel.
"""

import inspect
import math
import weakref
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tilewright._transformers.code import eager_function

Causality = Literal[False, "bottom_right", "top_left"]
_ROWS, _KEYS = 6, 9


class Call(NamedTuple):
    """What the outcome of the check depends on, besides the layer."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scaling: float | None
    softcap: float | None
    device: torch.device
    has_mask: bool
    has_bias: bool


def _formula(
    q: Tensor, k: Tensor, v: Tensor, call: Call, bias: Tensor, sinks: Tensor | None
) -> Tensor:
    k, v = (x.repeat_interleave(call.heads // call.kv_heads, 1) for x in (k, v))
    scores = q @ k.mT * (call.key_size**-0.5 if call.scaling is None else call.scaling)
    if call.softcap:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    scores = scores + bias
    if sinks is not None:
        sinks = sinks.view(-1, 1, 1) if sinks.ndim == 1 else sinks
        scores = torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], -1)
    return (scores.softmax(-1)[..., :_KEYS] @ v).transpose(1, 2)


def _compare(
    eager: Callable[..., Any], module: object, call: Call, sinks: dict[str, Tensor]
) -> tuple[Causality, str]:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        # Quarters, whose products are exact at any matmul precision.
        quarters = torch.randint(-4, 5, shape, generator=generator, device="cpu")
        return quarters.to(call.device, torch.float32) / 4

    # Small scores show a sink, and large ones a softcap.
    spread = abs(call.scaling or call.key_size**-0.5) * call.key_size**0.5
    gains = torch.tensor([1, 2, 8, 32, 32, 64], device=call.device)[:, None]
    q = draw(2, call.heads, _ROWS, call.key_size) * gains * 2.0 ** -round(math.log2(spread))
    k, v = (draw(2, call.kv_heads, _KEYS, size) for size in (call.key_size, call.value_size))
    bias, mask = q.new_zeros(2, 1, _ROWS, _KEYS), None
    if call.has_mask:
        bias[1, :, :, 2] = bias[0, :, 3:, 1] = torch.finfo(bias.dtype).min
        mask = bias.clone()
    given: dict[str, Any] = {"scaling": call.scaling, "dropout": 0.0}
    if call.softcap is not None:
        given["softcap"] = call.softcap
    if call.has_bias:
        given["position_bias"] = draw(2, call.heads, _ROWS, _KEYS)
        bias = bias + given["position_bias"]
    sink = None
    for name, logits in sinks.items():
        given[name] = sink = logits if logits.ndim == 1 else draw(2, call.heads, _ROWS, 1)
    if call.scaling is None and _has_default(eager, "scaling"):
        del given["scaling"]

    try:
        theirs = eager(module, q, k, v, mask, **_accepted(eager, given))[0]
    except Exception as error:
        return False, f"`{eager.__name__}` needs more than attention's arguments ({error!r})"
    diagonals: dict[Causality, int] = {False: _KEYS, "bottom_right": _KEYS - _ROWS, "top_left": 0}
    for causality, diagonal in diagonals.items():
        future = torch.full_like(bias, -torch.inf).triu(diagonal + 1)
        ours = _formula(q, k, v, call, bias + future, sink)
        if ours.shape == theirs.shape and (ours - theirs).abs().max() < 5e-3:
            return causality, ""
    return False, f"`{eager.__name__}` computes something that its arguments do not describe"


def _has_default(function: Callable[..., Any], name: str) -> bool:
    parameter = inspect.signature(function).parameters.get(name)
    return parameter is None or parameter.default is not parameter.empty


def _accepted(function: Callable[..., Any], given: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return given
    return {name: value for name, value in given.items() if name in parameters}


_outcomes: weakref.WeakKeyDictionary[Any, dict[Any, tuple[Causality, str]]]
_outcomes = weakref.WeakKeyDictionary()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def examine(
    module: Any, sinks_name: str, sinks: Tensor | None, *fields: Any
) -> tuple[Causality, str]:
    """The causality that eager applies whatever the mask, and why we cannot match it, if so."""
    layer: type = type(module)
    eager = eager_function(layer)
    if eager is None:
        return False, ""
    known = _outcomes.setdefault(module, {})
    key = (getattr(module, "training", False), sinks is None, fields)
    if key not in known:
        call = Call(*fields)
        with torch.no_grad(), torch.autocast(call.device.type, enabled=False):
            known[key] = _compare(eager, module, call, {} if sinks is None else {sinks_name: sinks})
    return known[key]
