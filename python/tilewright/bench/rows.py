"""The `rows` cases: norms, softmax and RoPE."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench import rows_peers
from tilewright.bench.case import FLOATS, Array, Case, Contender, Workload, empty, random, tensor
from tilewright.bench.draw import Draw, spell
from tilewright.bench.rows_peers import EPS, ROPE_BASE

_NORMS = ("rms_norm", "layer_norm")
_SOFTMAXES = ("softmax", "log_softmax")
_TOLERANCES = {"float32": 2e-3, "float16": 4e-3, "bfloat16": 3e-2}  # ggml's angles need the first.


@dataclass(frozen=True)
class Call:
    op: str
    shape: tuple[int, ...]
    """For RoPE, [tokens, heads, head size]."""
    dim: int = -1
    interleaved: bool = False

    def __str__(self) -> str:
        axis = "" if self.dim == -1 else f" dim={self.dim}"
        return f"{spell(self.shape)}{axis}{' interleaved' if self.interleaved else ''}"


_CALLS = (
    *(Call("rms_norm", s) for s in [(1, 4096), (512, 576), (16384, 128), (4096, 4096)]),
    *(Call("layer_norm", s) for s in [(197, 768), (12544, 96), (100_000, 8), (16384, 1024)]),
    *(Call("softmax", s) for s in [(1, 151_936), (12, 197, 197), (65536, 8), (16, 1024, 1024)]),
    Call("softmax", (4, 21, 16384), dim=1),
    Call("softmax", (1024, 1024), dim=0),
    *(Call("log_softmax", s) for s in [(256, 1000), (8, 49152), (256, 50257)]),
    *(Call("rope", s) for s in [(1, 32, 128), (512, 9, 64), (4096, 32, 128)]),
    Call("rope", (512, 32, 128), interleaved=True),
)


def _parameters(call: Call, dtype: str, generator: np.random.Generator) -> list[Array]:
    if call.op in _SOFTMAXES:
        return []
    if call.op in _NORMS:
        return [random(generator, call.shape[-1:], dtype) for _ in range(_NORMS.index(call.op) + 1)]
    tokens, _, size = call.shape
    # Positions stay small, because ggml computes its angles in float32.
    positions = rows_peers.positions(tokens)[:, None, None]
    angles = positions * ROPE_BASE ** (np.arange(0, size, 2) / -size)
    return [turn(angles).astype(empty([0], dtype).dtype) for turn in (np.cos, np.sin)]


def _exact(call: Call, x: Array, parameters: list[Array]) -> Array:
    """For rows along the last axis."""
    if call.op == "rope":
        cos, sin = parameters
        pairs = x.reshape(*x.shape[:-1], *((-1, 2) if call.interleaved else (2, -1)))
        axis = -1 if call.interleaved else -2
        a, b = np.moveaxis(pairs, axis, 0)
        return np.stack([a * cos - b * sin, b * cos + a * sin], axis).reshape(x.shape)
    if call.op in _SOFTMAXES:
        logs: Array = x - np.log(np.exp(x).sum(-1, keepdims=True))
        return np.exp(logs) if call.op == "softmax" else logs
    if call.op == "layer_norm":
        x = x - x.mean(-1, keepdims=True)
    scaled: Array = x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS) * parameters[0]
    return scaled + sum(parameters[1:])


def _checker(call: Call, x: Array, parameters: list[Array]) -> Callable[[Array], bool]:
    def sample(array: Array) -> Array:
        rows = np.moveaxis(array, call.dim, -1)
        return rows[:: max(len(rows) // 7, 1) if rows.ndim > 1 else 1].astype(np.float64)

    wide = [sample(p) if call.op == "rope" else p.astype(np.float64) for p in parameters]
    expected, tolerance = _exact(call, sample(x), wide), _TOLERANCES[x.dtype.name]
    floor = 1e-7 if call.op == "softmax" else tolerance
    return lambda result: (
        result.shape == x.shape and np.allclose(sample(result), expected, tolerance, floor)
    )


def _prepare(call: Call, dtype: str) -> Workload:
    generator = np.random.default_rng(0)
    x, out = random(generator, call.shape, dtype), empty(call.shape, dtype)
    parameters = _parameters(call, dtype, generator)
    options: dict[str, Any] = {"eps": EPS} if call.op in _NORMS else {"dim": call.dim}
    if call.op == "rope":
        options = {"interleaved": call.interleaved}
    tensors = map(tensor, (x, *parameters))
    operands = rows_peers.Operands(call.op, x, parameters, out, call.dim, call.interleaved)
    return Workload(
        ours=Contender(partial(getattr(tw, call.op), *tensors, **options, out=tensor(out))),
        peers=rows_peers.peers(operands),
        is_right=_checker(call, x, parameters),
        ceiling="copy",
        bytes=sum(array.nbytes for array in (x, out, *parameters)),
    )


def _case(call: Call, dtype: str, quick: bool = False) -> Case:
    return Case("rows", f"{call.op} {call}", dtype, partial(_prepare, call, dtype), quick)


def cases() -> Iterator[Case]:
    for call in _CALLS:
        for dtype in FLOATS:
            yield _case(call, dtype, call.shape[0] in (12, 512) and dtype == "float32")


def own_cases(length: int, rows: int = 1, inner: int = 1) -> Iterator[Case]:
    """On [rows, length], or for softmax alone on the middle axis of [rows, length, inner]."""
    calls = [Call(op, (rows, length, inner), dim=1) for op in _SOFTMAXES]
    if inner == 1:
        calls = [Call(op, (rows, length)) for op in _NORMS + _SOFTMAXES]
        calls += [Call("rope", (rows, 1, length))] if length % 2 == 0 else []
    return (_case(call, dtype) for call in calls for dtype in FLOATS)


def random_case(draw: Draw) -> Case:
    op = draw.choice((*_NORMS, *_SOFTMAXES, "rope"))
    if op == "rope":
        head = draw.size(1, 64), 2 * draw.size(4, 128)
        shape = draw.size(1, 8e6 / math.prod(head)), *head
        return _case(Call(op, shape, interleaved=draw.chance(0.3)), draw.dtype())
    sizes = draw.shape()
    dim = draw.randrange(len(sizes)) if op in _SOFTMAXES and draw.chance(0.4) else -1
    return _case(Call(op, sizes, -1 if dim == len(sizes) - 1 else dim), draw.dtype())
