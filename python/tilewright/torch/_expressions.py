"""Fused expressions as text, which a compiled graph can hold and store."""

import json
from functools import lru_cache
from typing import Any

from tilewright import _native
from tilewright._native import Expr, Fused, in_default_float_mode


def dump_expression(fused: Fused) -> str:
    return in_default_float_mode(json.dumps, fused.describe())


@lru_cache(maxsize=1024)
def load_expression(text: str) -> Fused:
    nodes, outputs = in_default_float_mode(json.loads, text)
    values: list[Any] = []
    for kind, *arguments in nodes:
        if kind == "input":
            value = Expr.input(*arguments)
        elif kind == "constant":
            value = Expr.constant(*arguments)
        elif kind == "cast":
            value = _native.cast(values[arguments[0]], arguments[1])
        elif kind == "scale":
            value = _native.scale(*(values[at] for at in arguments))
        else:
            value = _native.apply(kind, tuple(values[at] for at in arguments))
        values.append(value)
    return Fused(tuple(values[at] for at in outputs))
