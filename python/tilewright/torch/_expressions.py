"""Fused expressions as text, which a compiled graph can hold and store."""

import json
from functools import lru_cache
from typing import Any

from tilewright._arguments import dtype_code
from tilewright._elementwise import OP_CODES
from tilewright._native import Expr, Fused, apply


def dump_expression(fused: Fused) -> str:
    return json.dumps(fused.describe())


@lru_cache(maxsize=1024)
def load_expression(text: str) -> tuple[Fused, list[set[int]]]:
    """The expression, and for each output the inputs that it reads."""
    nodes, outputs = json.loads(text)
    values: list[Any] = []
    reads: list[set[int]] = []
    for kind, *arguments in nodes:
        if kind == "input":
            values.append(Expr.input(arguments[0]))
            reads.append({arguments[0]})
        elif kind == "constant":
            values.append(Expr.constant(arguments[0]))
            reads.append(set())
        elif kind == "cast":
            values.append(values[arguments[0]].cast(dtype_code("cast", arguments[1])))
            reads.append(reads[arguments[0]])
        else:
            values.append(apply(OP_CODES[kind], tuple(values[at] for at in arguments), None))
            reads.append(set().union(*(reads[at] for at in arguments)))
    return Fused(tuple(values[at] for at in outputs)), [reads[at] for at in outputs]
