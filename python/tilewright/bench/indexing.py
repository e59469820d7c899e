"""The `index` cases, against PyTorch and ONNX Runtime."""

import math
from collections.abc import Callable, Iterator, Sequence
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
from tilewright.bench.onnx_model import onnx_peer

Sizes = tuple[int, ...]


def _workload(
    op: str,
    onnx: tuple[str, dict[str, Any]] | None,
    inputs: Sequence[Array],
    dim: int,
    expected: Array,
    fresh: bool,
    moved: int,
    ours: Callable[..., Any] | None = None,
) -> Workload:
    """For the ops that take (x, dim, index, ...). `op` is PyTorch's name."""
    out = None if fresh else empty(expected.shape, expected.dtype.name)
    x, *rest = map(tensor, inputs)
    arguments, keywords = (x, dim, *rest), {} if out is None else {"out": tensor(out)}

    def pytorch() -> Contender:
        import torch

        return Contender(partial(getattr(torch, op), *arguments, **keywords))

    def onnxruntime() -> Contender | None:
        ends = " ".join(f"x{i}" for i in range(len(inputs))) + " y"
        return onnx and onnx_peer([(onnx[0], ends, {"axis": dim, **onnx[1]})], inputs, out)

    return Workload(
        ours=Contender(partial(ours or getattr(tw, op), *arguments, **keywords)),
        peers={"PyTorch": pytorch, "ONNX Runtime": onnxruntime},
        is_right=is_close(
            expected, (1e-5 if expected.itemsize == 4 else 0.1) if "add" in op else 0
        ),
        ceiling="copy",
        bytes=moved,
        fresh_bytes=expected.nbytes if fresh else 0,
    )


def _scatter(
    shape: Sizes, updates: Sizes, dim: int, dtype: str, fresh: bool, adds: bool = False
) -> Workload:
    generator = np.random.default_rng(0)
    x, src = random(generator, shape, dtype), random(generator, updates, dtype)
    if adds:
        index = generator.integers(shape[dim], size=updates)
    else:
        sizes = list(updates)
        count = sizes.pop(dim)
        lanes = [
            generator.choice(shape[dim], count, replace=False) for _ in range(math.prod(sizes))
        ]
        index = np.ascontiguousarray(np.moveaxis(np.reshape(lanes, (*sizes, count)), -1, dim))
    places: list[Array] = list(np.indices(updates, sparse=True))
    places[dim] = index
    expected = x.astype(np.float32) if adds else x.copy()
    if adds:
        np.add.at(expected, tuple(places), src.astype(np.float32))
    else:
        expected[tuple(places)] = src
    return _workload(
        "scatter_add" if adds else "scatter",
        ("ScatterElements", {"reduction": "add"} if adds else {}),
        [x, index, src],
        dim,
        expected.astype(x.dtype, copy=False),
        fresh,
        moved=2 * x.nbytes + index.nbytes + src.nbytes,
        ours=partial(tw.scatter, reduce="sum") if adds else None,
    )


def _gather(shape: Sizes, picks: Sizes, dim: int, dtype: str, fresh: bool) -> Workload:
    generator = np.random.default_rng(0)
    x, index = random(generator, shape, dtype), generator.integers(shape[dim], size=picks)
    places: list[Array] = list(np.indices(index.shape, sparse=True))
    places[dim] = index
    expected = x[tuple(places)]
    return _workload(
        "gather",
        ("GatherElements", {}),
        [x, index],
        dim,
        expected,
        fresh,
        index.nbytes + 2 * expected.nbytes,
    )


def _select(shape: Sizes, picks: Sizes, dim: int, dtype: str, fresh: bool) -> Workload:
    generator = np.random.default_rng(0)
    x, index = random(generator, shape, dtype), generator.integers(shape[dim], size=picks[dim])
    expected = x.take(index, dim)
    return _workload(
        "index_select", ("Gather", {}), [x, index], dim, expected, fresh, 2 * expected.nbytes
    )


def _add_slices(shape: Sizes, updates: Sizes, dim: int, dtype: str, fresh: bool) -> Workload:
    generator = np.random.default_rng(0)
    x, src = random(generator, shape, dtype), random(generator, updates, dtype)
    index = generator.integers(shape[dim], size=updates[dim])
    expected = x.astype(np.float32)
    np.add.at(expected.swapaxes(0, dim), index, src.swapaxes(0, dim).astype(np.float32))
    moved = 2 * x.nbytes + src.nbytes
    return _workload(
        "index_add", None, [x, index, src], dim, expected.astype(x.dtype), fresh, moved
    )


def _nll_loss(dtype: str) -> Workload:
    generator = np.random.default_rng(0)
    x, target = random(generator, (2048, 50000), dtype), generator.integers(50000, size=2048)
    expected = -x[np.arange(len(x)), target].astype(float).mean()

    def pytorch() -> Contender:
        from torch.nn.functional import nll_loss

        return Contender(partial(nll_loss, tensor(x), tensor(target)))

    return Workload(
        ours=Contender(partial(tw.nll_loss, tensor(x), tensor(target))),
        peers={
            "PyTorch": pytorch,
            "ONNX Runtime": partial(
                onnx_peer, [("NegativeLogLikelihoodLoss", "x0 x1 y", {})], [x, target], None
            ),
        },
        is_right=is_close(np.array(expected).astype(x.dtype), 0.01),
        ceiling="read",
        bytes=target.nbytes + len(x) * x.itemsize,
    )


def cases() -> Iterator[Case]:
    for i in range(16):
        n = 1024 + 5120 * i
        # Half-precision dtypes take turns: these ops only move their bits.
        for dtype in ("float32", FLOATS[i % 2]):
            for dim in range(3):
                name = f"gather n={n} dim {dim}"
                gather = partial(_gather, (512, 32, n // 256), (256, 16, n // 512), dim, dtype)
                quick = i == 8 and dtype == "float32"
                yield Case("index", f"{name} fresh", dtype, partial(gather, True), quick)
                if i % 5 == 0:
                    yield Case("index", name, dtype, partial(gather, False))
            for dim in range(2):
                name = f"sparse scatter n={n} dim {dim}"
                scatter = partial(_scatter, (1024, n), (64, n // 16), dim, dtype)
                size = 1024 * n * numpy_dtype(dtype).itemsize
                yield from memory_cases("index", name, dtype, scatter, size)
    square = (2048, 2048)
    for dtype in FLOATS:
        for dim in range(2):
            for name, adds in (("dense scatter", False), ("dense scatter-sum", True)):
                dense = partial(_scatter, square, square, dim, dtype, False, adds)
                yield Case("index", f"{name} dim {dim}", dtype, dense)
        embedding = partial(_select, (50000, 1024), (32768, 1024), 0, dtype)
        yield from memory_cases("index", "embedding", dtype, embedding, 1 << 26)
        yield Case("index", "nll_loss", dtype, partial(_nll_loss, dtype))
    row_sum = partial(_add_slices, (556416, 80), (481385, 80), 0, "float32", False)
    yield Case("index", "row sum", "float32", row_sum)


def random_case(draw: Draw) -> Case:
    ops: dict[str, Callable[..., Workload]] = {
        "gather": _gather,
        "scatter": _scatter,
        "scatter-sum": partial(_scatter, adds=True),
        "index_select": _select,
        "index_add": _add_slices,
    }
    op, dtype, fresh = draw.choice(list(ops)), draw.dtype(), draw.chance(0.5)
    shape = draw.shape(most=5e5 if op == "scatter" else 4e6)
    dim = draw.randrange(len(shape))
    count = draw.size(max(shape[dim] / 16, 1), shape[dim] * (1 if op == "scatter" else 2))
    picks = (*shape[:dim], count, *shape[dim + 1 :])
    name = f"{op} {spell(shape)} dim {dim}, {count} indices{' fresh' if fresh else ''}"
    return Case("index", name, dtype, partial(ops[op], shape, picks, dim, dtype, fresh))
