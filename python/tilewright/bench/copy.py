"""The `copy` cases. Each result is row-major."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench.case import (
    FLOATS,
    Array,
    Case,
    Contender,
    Workload,
    empty,
    is_close,
    memory_cases,
    numpy_dtype,
    random,
    tensor,
)
from tilewright.bench.draw import Draw, spell
from tilewright.bench.ggml_graph import Graph
from tilewright.bench.onnx_model import onnx_peer

_FACTOR = 0.37


@dataclass(frozen=True)
class Copy:
    name: str
    shape: tuple[int, ...]
    source: str
    target: str
    axes: tuple[int, ...] | None = None
    step: int = 1
    scales: bool = False

    def view(self, stored: Array) -> Array:
        return (stored.transpose(self.axes) if self.axes else stored)[..., :: self.step]


def _pytorch(copy: Copy, source: Array, out: Array | None) -> Contender:
    import torch

    x, target = tensor(source), None if out is None else tensor(out)
    if copy.scales:
        return Contender(partial(torch.mul, x, _FACTOR, out=target))
    if target is not None:
        return Contender(partial(target.copy_, x))
    dtype = getattr(torch, copy.target)
    return Contender(partial(x.to, dtype, copy=True, memory_format=torch.contiguous_format))


def _numpy(copy: Copy, source: Array, out: Array | None) -> Contender:
    if copy.scales:
        return Contender(partial(np.multiply, source, source.dtype.type(_FACTOR), out=out))
    if out is None:
        return Contender(partial(source.astype, numpy_dtype(copy.target), order="C"))
    return Contender(partial(np.copyto, out, source, casting="unsafe"), lambda _: out)


def _onnxruntime(copy: Copy, stored: Array, out: Array | None) -> Contender | None:
    from onnx.helper import np_dtype_to_tensor_dtype

    if copy.scales:
        return onnx_peer([("Mul", "x0 x1 y", {})], [stored, np.array(_FACTOR, stored.dtype)], out)
    if copy.axes:
        return onnx_peer([("Transpose", "x0 y", {"perm": copy.axes})], [stored], out)
    if copy.step > 1:
        bounds = [np.array([value]) for value in (0, stored.shape[-1], -1, copy.step)]
        return onnx_peer([("Slice", "x0 x1 x2 x3 x4 y", {})], [stored, *bounds], out)
    to = np_dtype_to_tensor_dtype(numpy_dtype(copy.target))
    return onnx_peer([("Cast", "x0 y", {"to": to})], [stored], out)


def _ggml(copy: Copy, source: Array, out: Array | None) -> Contender | None:
    if out is None or (copy.scales and copy.source != "float32"):
        return None
    graph = Graph()
    if copy.scales:
        node = graph.op("scale", graph.wrap(source), _FACTOR)
    else:
        node = graph.op("cpy", graph.wrap(source), graph.wrap(out))
    graph.compute_into(node, out)
    return Contender(graph.plan(out))


def _prepare(copy: Copy, fresh: bool) -> Workload:
    stored = random(np.random.default_rng(0), copy.shape, copy.source)
    source = copy.view(stored)
    exact = source.astype(np.float32) * _FACTOR if copy.scales else source
    expected = exact.astype(numpy_dtype(copy.target), order="C")
    out = None if fresh else empty(source.shape, copy.target)
    op: Any = partial(tw.scale, factor=_FACTOR) if copy.scales else tw.copy
    if copy.source != copy.target:
        op = partial(tw.cast, dtype=copy.target)
    return Workload(
        ours=Contender(partial(op, tensor(source), out=None if out is None else tensor(out))),
        peers={
            "PyTorch": partial(_pytorch, copy, source, out),
            "NumPy": partial(_numpy, copy, source, out),
            "ONNX Runtime": partial(_onnxruntime, copy, stored, out),
            "ggml": partial(_ggml, copy, source, out),
        },
        is_right=is_close(expected, 0.01 if copy.scales else 0),
        ceiling="copy",
        bytes=stored.nbytes + expected.nbytes,  # A stepped slice still reads every cache line.
        fresh_bytes=expected.nbytes if fresh else 0,
    )


def cases() -> Iterator[Case]:
    shapes = ((3072, 256), (3072, 512), (3072, 4096), (16384, 16384))
    copies = [
        *(Copy("from fp32", shape, "float32", "float16") for shape in shapes),
        Copy("from fp32", (3072, 4096), "float32", "bfloat16"),
        *(Copy("swap 0,1", (2, 512, 8192), dtype, dtype, (1, 0, 2)) for dtype in FLOATS),
        Copy("transpose", (4096, 4096), "float16", "float16", (1, 0)),
        *(Copy("scale", (4096, 8192), dtype, dtype, scales=True) for dtype in FLOATS),
        Copy("channels first", (16, 224, 224, 3), "float32", "float32", (0, 3, 1, 2)),
        Copy("channels first", (16, 56, 56, 128), "float16", "float16", (0, 3, 1, 2)),
        Copy("step 2", (2048, 2048), "float32", "float32", step=2),
        Copy("step 3", (2048, 3072), "float16", "float16", step=3),
    ]
    for copy in copies:
        size = int(np.prod(copy.shape)) // copy.step * numpy_dtype(copy.target).itemsize
        name = f"{copy.name} {spell(copy.shape)}"
        quick = copy.name == "transpose" or copy.shape == (3072, 4096)
        yield from memory_cases("copy", name, copy.target, partial(_prepare, copy), size, quick)


def random_case(draw: Draw) -> Case:
    kind = draw.choice(("cast", "permute", "permute", "step", "scale"))
    shape = draw.shape(least_rank=2 if kind == "permute" else 1)
    source = target = draw.dtype()
    if kind == "cast":
        source, target = draw.sample(FLOATS, 2)
    axes = draw.axes(len(shape)) if kind == "permute" else None
    step = draw.randint(2, 5) if kind == "step" else 1
    detail = {"cast": f" from {source}", "permute": f" {spell(axes or ())}", "step": f" {step}"}
    fresh = draw.chance(0.3)
    name = f"{kind}{detail.get(kind, '')} {spell(shape)}{' fresh' if fresh else ''}"
    copy = Copy(kind, shape, source, target, axes, step, scales=kind == "scale")
    return Case("copy", name, target, partial(_prepare, copy, fresh))
