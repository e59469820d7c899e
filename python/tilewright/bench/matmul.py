"""The `matmul` cases: linear layers from one row to many, and products of odd shapes."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import tilewright as tw
from tilewright.bench.case import (
    FLOATS,
    Array,
    Case,
    Contender,
    Workload,
    arithmetic_ceiling,
    empty,
    in_turn,
    random,
    tensor,
)
from tilewright.bench.draw import Draw
from tilewright.bench.matmul_peers import Operands, float_peers
from tilewright.bench.products import (
    DISTINCT_ROWS,
    MOST_MEMORY_BOUND_ROWS,
    Product,
    copies_beyond_the_cache,
    is_near,
    repeat_rows,
    spread,
)

# Layers of SmolLM2-135M (576 wide), Llama 3.2 1B (2048) and Llama 3 8B (4096).
_LAYERS = (
    Product(1, 1536, 576),
    Product(1, 14336, 4096),
    Product(4, 2048, 8192),
    Product(32, 4096, 4096),
    Product(256, 1024, 4096),
    Product(512, 1536, 576),
    Product(1024, 2048, 2048),
)
_PACKED_LAYERS = (
    Product(1, 1536, 576),
    Product(32, 4096, 4096),
    Product(256, 1024, 4096),
    Product(1024, 2048, 2048),
)
_GPT2_LAYER = Product(1, 3072, 768, is_by_columns=True)
_ODD_SHAPES = (
    (Product(4, 4, 4, batch=100_000, is_by_columns=True), "float32"),
    (Product(16, 16, 16, batch=4096), "bfloat16"),
    (Product(1, 1, 64, batch=16384), "float32"),
    (Product(8192, 4, 1024), "float32"),
    (Product(8192, 8, 1024), "bfloat16"),
    (Product(2048, 2048, 4), "float32"),
)


def _is_right(x: Array, weight: Array, result: Array) -> bool:
    x, weight, result = (array.reshape(-1, *array.shape[-2:]) for array in (x, weight, result))
    entries, rows, columns = map(spread, result.shape)
    a, b = x[np.ix_(entries, rows)], weight[np.ix_(entries, columns)]
    expected = np.einsum("bmk,bnk->bmn", a.astype(float), b.astype(float))
    picked = result[np.ix_(entries, rows, columns)]
    return is_near(picked, expected, x.shape[2], is_exact=x.dtype == np.float32)


def _operands(product: Product, dtype: str, is_packed: bool) -> Operands:
    generator = np.random.default_rng(0)
    m, n, k = product.m, product.n, product.k
    batch = (product.batch,) if product.batch > 1 else ()
    x = random(generator, (*batch, m, k), dtype)
    copies = 1 if batch else copies_beyond_the_cache(m, n * k * x.itemsize)
    outer, inner = (k, n) if product.is_by_columns else (n, k)
    rows = random(generator, (min(DISTINCT_ROWS, product.batch * outer), inner), dtype)
    stored = repeat_rows(rows, copies, *batch, outer)
    if is_packed:
        # ONNX Runtime would keep one of equal copies, and read it from the cache.
        stored[:-1, 0, 0] = np.arange(2, copies + 1)
    weights = stored.swapaxes(-1, -2) if product.is_by_columns else stored
    return Operands(x, weights, empty((*batch, m, n), dtype), is_packed)


def _ours(operands: Operands) -> Contender:
    x, out = tensor(operands.x), tensor(operands.out)
    if x.ndim > 2:
        transposed = tensor(operands.weights[0].swapaxes(1, 2))
        return Contender(partial(tw.matmul, x, transposed, out=out))
    weights = [tensor(weight) for weight in operands.weights]
    if operands.may_prepack:
        weights = [tw.pack(weight) for weight in weights]
    return in_turn([partial(tw.linear, x, weight, out=out) for weight in weights])


def _prepare(product: Product, dtype: str, is_packed: bool) -> Workload:
    operands = _operands(product, dtype, is_packed)
    x, weight = operands.x, operands.weights[-1]
    is_memory_bound = min(product.m, product.n, product.k) <= MOST_MEMORY_BOUND_ROWS
    writes_most = operands.out.nbytes > max(x.nbytes, weight.nbytes) / 2
    moving = "copy" if writes_most else "read"
    return Workload(
        ours=_ours(operands),
        peers=float_peers(operands),
        is_right=partial(_is_right, x, weight),
        ceiling=moving if is_memory_bound else arithmetic_ceiling(dtype),  # type: ignore[arg-type]
        bytes=x.nbytes + weight.nbytes + operands.out.nbytes,
        flops=product.flops,
        repeats=len(operands.weights),
    )


def _case(
    product: Product, dtype: str, is_packed: bool = False, group: str = "", quick: bool = False
) -> Case:
    name = f"{product}{', packed' if is_packed else ''}"
    return Case("matmul", name, dtype, partial(_prepare, product, dtype, is_packed), quick, group)


def cases() -> Iterator[Case]:
    for is_packed in (False, True):
        group = "packed weights" if is_packed else "plain weights"
        for product in _PACKED_LAYERS if is_packed else (_GPT2_LAYER, *_LAYERS):
            for dtype in FLOATS:
                quick = product.k == 576 and dtype == "bfloat16"
                yield _case(product, dtype, is_packed, group, quick)
    for product, dtype in _ODD_SHAPES:
        yield _case(product, dtype, group="odd shapes")


def own_cases(product: Product) -> Iterator[Case]:
    for is_packed in (False,) if product.batch > 1 else (False, True):
        for dtype in FLOATS:
            yield _case(product, dtype, is_packed, "own shapes")


def random_case(draw: Draw) -> Case:
    if draw.chance(0.15):
        m, n, k = (draw.size(1, 32) for _ in "mnk")
        batch = draw.size(16, min(1e5, 1e8 / (m * n * k)))
        return _case(Product(m, n, k, batch, draw.chance(0.5)), draw.dtype())
    n, k = draw.size(2, 8192), draw.size(2, 4096)
    m = 1 if draw.chance(0.25) else draw.size(2, min(2048, 5e8 / (n * k)))
    is_packed = draw.chance(0.3)
    product = Product(m, n, k, is_by_columns=not is_packed and draw.chance(0.3))
    return _case(product, draw.dtype(), is_packed)
