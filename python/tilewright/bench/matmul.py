"""The `matmul` cases: linear layers, from one row to many."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import tilewright as tw
from tilewright.bench.case import FLOATS, Array, Case, Contender, Workload, empty, random, tensor
from tilewright.bench.draw import Draw

_MOST_MEMORY_BOUND_ROWS = 4


def _is_right(x: Array, weight: Array, result: Array) -> bool:
    rows, columns = (slice(None, None, max(len(matrix) // 23, 1)) for matrix in (x, weight))
    expected = x[rows].astype(float) @ weight[columns].astype(float).T
    error = np.abs(result[rows, columns].astype(float) - expected).max()
    return bool(error <= (1e-4 if x.dtype == np.float32 else 0.02) * np.abs(expected).max())


def _pytorch(x: Array, weight: Array) -> Contender:
    from torch.nn.functional import linear

    return Contender(partial(linear, tensor(x), tensor(weight)))


def _ggml(x: Array, weight: Array) -> Contender | None:
    from tilewright.bench.ggml_graph import Graph, ggml

    if not weight.flags.c_contiguous:
        return None
    graph = Graph()
    # ggml wants x in float32 and gives float32. Those conversions are not timed.
    node = ggml.ggml_mul_mat(graph.context, graph.wrap(weight), graph.wrap(x.astype(np.float32)))
    return Contender(graph.plan(node, empty((len(x), len(weight)), "float32")))


def _prepare(m: int, n: int, k: int, is_by_columns: bool, dtype: str) -> Workload:
    generator = np.random.default_rng(0)
    x = random(generator, (m, k), dtype)
    weight = (
        random(generator, (k, n), dtype).T if is_by_columns else random(generator, (n, k), dtype)
    )
    return Workload(
        ours=Contender(partial(tw.linear, tensor(x), tensor(weight))),
        peers={
            "PyTorch": partial(_pytorch, x, weight),
            "ggml": partial(_ggml, x, weight),
            "NumPy": lambda: Contender(lambda: x @ weight.T) if dtype == "float32" else None,
        },
        is_right=partial(_is_right, x, weight),
        ceiling="read" if m <= _MOST_MEMORY_BOUND_ROWS else "FMA",
        bytes=x.nbytes + weight.nbytes + m * n * x.itemsize,
        flops=2 * m * n * k,
    )


def _case(m: int, n: int, k: int, is_by_columns: bool, dtype: str, quick: bool = False) -> Case:
    name = f"{m}x{k} by {k}x{n}" + (", weights [k, n]" if is_by_columns else "")
    return Case("matmul", name, dtype, partial(_prepare, m, n, k, is_by_columns, dtype), quick)


def cases() -> Iterator[Case]:
    for m, n, k, is_by_columns in (
        (1024, 2048, 2048, False),
        (512, 1536, 576, False),
        (32, 4096, 4096, False),
        (4, 14336, 4096, False),
        (1, 14336, 4096, False),
        (1, 14336, 4096, True),
    ):
        for dtype in FLOATS:
            yield _case(m, n, k, is_by_columns, dtype, quick=m == 512 and dtype == "bfloat16")


def random_case(draw: Draw) -> Case:
    n, k = draw.size(16, 8192), draw.size(16, 4096)
    m = 1 if draw.chance(0.25) else draw.size(2, min(2048, 5e8 / (n * k)))
    return _case(m, n, k, draw.chance(0.3), draw.dtype())
