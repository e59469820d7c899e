"""The cases that `--shape` asks for. A shape that cannot run is refused before any is timed."""

import math
import os
from collections.abc import Collection, Iterable

import numpy as np

import tilewright as tw
from tilewright.bench import attention, matmul, quantised_matmul, rows
from tilewright.bench.case import FLOATS, Case
from tilewright.bench.products import Product

_ATTENTION_NAMES = ("batch", "heads", "kv_heads", "rows", "keys", "d", "causal", "layout")
_PRODUCT_NAMES = ("m", "n", "k", "batch", "experts", "chosen")
_ROW_NAMES = ("rows", "length", "inner")
# The peers' copies and conversions take a few times the operands' float32 size.
_BYTES_FOR_AN_ELEMENT = 24


def _fields(text: str) -> dict[str, str]:
    pairs = [part.strip().partition("=")[::2] for part in text.split(",")]
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(f"--shape: expected each name once, got {text!r}")
    return fields


def _counts(fields: dict[str, str], names: Collection[str]) -> dict[str, int]:
    for name, value in fields.items():
        is_count = value.isdecimal() and len(value) < 19
        if not (name in names and is_count and (int(value) or name == "causal")):
            raise ValueError(
                f"--shape: expected NAME=COUNT with names from {', '.join(_ATTENTION_NAMES)} for "
                f"attention, from {', '.join(_PRODUCT_NAMES)} for a product, "
                f"or from {', '.join(_ROW_NAMES)} for rows, got {name}={value}"
            )
    return {name: int(value) for name, value in fields.items()}


def _check_memory(elements: int) -> None:
    needed = elements * _BYTES_FOR_AN_ELEMENT
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        raise ValueError(
            f"--shape: the contenders need about {needed / 2**30:.3g} GiB of memory, "
            f"and this machine has {present / 2**30:.3g}"
        )


def _attention_cases(fields: dict[str, str]) -> Iterable[Case]:
    layout = fields.pop("layout", "bhsd")
    if layout not in attention.LAYOUTS:
        raise ValueError(f"--shape: layout is one of {', '.join(attention.LAYOUTS)}, got {layout}")
    given = _counts(fields, _ATTENTION_NAMES)
    causal = bool(given.pop("causal", 0))
    given = {"kv_heads": given.get("heads", 1), "keys": given.get("rows", 1)} | given
    shape = attention.Shape(**given, causal=causal, layout=layout, biases=())
    if causal and shape.rows != shape.keys:
        raise ValueError(
            "--shape: causal needs rows = keys, because the peers align it differently"
        )
    tokens = shape.heads * shape.rows + shape.kv_heads * shape.keys
    _check_memory(2 * shape.batch * tokens * shape.d)
    # The library knows which heads and head sizes it takes. ggml would abort the process.
    q, k = (np.zeros((heads, 1, shape.d), np.float32) for heads in (shape.heads, shape.kv_heads))
    try:
        tw.attention(q, k, k)
    except (ValueError, NotImplementedError) as error:
        raise ValueError(f"--shape: {error}") from error
    return [attention.own_case(shape, dtype) for dtype in FLOATS]


def _product_cases(fields: dict[str, str], families: Collection[str]) -> Iterable[Case]:
    given = _counts(fields, _PRODUCT_NAMES)
    experts, chosen = given.pop("experts", 0), given.pop("chosen", 0)
    product = Product(**given, is_by_columns=False)
    if not (0 < chosen <= experts or chosen == experts == 0):
        raise ValueError("--shape: expected both experts and chosen, with chosen at most experts")
    m, n, k = product.m, product.n, product.k
    _check_memory(product.batch * (m * k + (experts or 1) * n * k + (chosen or 1) * m * n))

    cases: dict[str, list[Case]] = {
        "matmul": [] if experts else list(matmul.own_cases(product)),
        "quantised-matmul": list(quantised_matmul.own_cases(product, experts, chosen)),
    }
    named = [family for family in cases if family in families]
    if not (all(cases[family] for family in named) and any(cases.values())):
        raise ValueError(
            "--shape: matmul takes no experts; quantised-matmul takes no batch, "
            "and needs k to be a multiple of 32"
        )
    return [case for family in named or cases for case in cases[family]]


def _row_cases(fields: dict[str, str]) -> Iterable[Case]:
    given = _counts(fields, _ROW_NAMES)
    _check_memory(2 * math.prod(given.values()))
    return list(rows.own_cases(**given))


def cases(text: str, families: Collection[str] = ()) -> Iterable[Case]:
    """For a text such as "heads=28,kv_heads=4,rows=1,keys=5000,d=96" or "m=1,n=4096,k=4096".

    A product goes to those of the families that time products, or else to all that can take it.
    """
    fields = _fields(text)
    if "length" in fields:
        return _row_cases(fields)
    is_product = any(name in _PRODUCT_NAMES and name not in _ATTENTION_NAMES for name in fields)
    return _product_cases(fields, families) if is_product else _attention_cases(fields)
