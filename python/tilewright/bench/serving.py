"""The `paged`, `quantised` and `backward` cases."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench.attention import Shape, is_right, random_inputs, random_shape
from tilewright.bench.attention_peers import Inputs
from tilewright.bench.case import (
    FLOATS,
    Array,
    Case,
    Contender,
    Peers,
    Workload,
    arithmetic_ceiling,
    as_array,
    empty,
    is_close,
    is_installed,
    tensor,
)
from tilewright.bench.draw import Draw
from tilewright.bench.ggml_graph import Graph

_PAGE_SIZE = 16


def _scatter_into_pages(cache: Array, table: Array, layout: str) -> Array:
    """Within a page, heads and keys keep the order that they have in the cache."""
    _, heads, _, d = cache.shape
    if layout == "bhsd":
        pages = empty((table.size, heads, _PAGE_SIZE, d), cache.dtype.name).swapaxes(1, 2)
    else:
        pages = empty((table.size, _PAGE_SIZE, heads, d), cache.dtype.name)
    pages[table.ravel()] = cache.swapaxes(1, 2).reshape(pages.shape)
    return pages


def _paged(shape: Shape, dtype: str) -> Workload:
    inputs = random_inputs(shape, dtype)
    count = shape.batch * shape.keys // _PAGE_SIZE
    table = np.random.default_rng(0).permutation(count).reshape(shape.batch, -1)
    pages = [_scatter_into_pages(cache, table, shape.layout) for cache in (inputs.k, inputs.v)]
    lengths = np.full(shape.batch, shape.keys)
    contiguous = partial(tw.attention, inputs.q, inputs.k, inputs.v, causal=shape.causal)
    return Workload(
        ours=Contender(
            partial(
                tw.attention_paged,
                inputs.q,
                pages[0],
                pages[1],
                table,
                lengths,
                causal=shape.causal,
            )
        ),
        peers={"ours, contiguous": lambda: Contender(contiguous)},
        is_right=partial(is_right, inputs),
        ceiling="read" if shape.rows == 1 else arithmetic_ceiling(dtype),
        bytes=2 * inputs.q.nbytes + 2 * inputs.k.nbytes,
        flops=shape.flops,
    )


def paged_cases() -> Iterator[Case]:
    for layout in ("bhsd", "bshd"):
        for shape in (
            Shape(8, 32, 8, 1, 4096, layout=layout),
            Shape(4, 32, 32, 1, 2048, layout=layout),
            Shape(1, 32, 8, 1024, 1024, causal=True, layout=layout),
        ):
            yield Case("paged", str(shape), "float16", partial(_paged, shape, "float16"))


def random_paged_case(draw: Draw) -> Case:
    shape, dtype = random_shape(draw, is_decode=True), draw.dtype()
    layout = "bhsd" if shape.layout == "bhsd" else "bshd"
    shape = replace(shape, keys=shape.keys // _PAGE_SIZE * _PAGE_SIZE, layout=layout, biases=())
    return Case("paged", str(shape), dtype, partial(_paged, shape, dtype))


def _quantised(shape: Shape, blocks: str) -> Workload:
    given = random_inputs(shape, "float32")
    k, v = tw.cast(given.k, blocks), tw.cast(given.v, blocks)
    inputs = Inputs(given.q, tw.cast(k, "float32"), tw.cast(v, "float32"), [], False)

    def in_ggml() -> Contender:
        graph, out = Graph(), empty(inputs.q.swapaxes(1, 2).shape, "float32")
        graph.compute_into(graph.attention(inputs.q, graph.wrap(k), graph.wrap(v)), out)
        return Contender(graph.plan(out), lambda result: result.swapaxes(1, 2))

    return Workload(
        ours=Contender(partial(tw.attention, inputs.q, k, v)),
        peers={"ggml": in_ggml},
        is_right=partial(is_right, inputs, tolerance=0.05),  # ggml quantises q too.
        ceiling="read",
        bytes=2 * inputs.q.nbytes + 2 * k.data.nbytes,
    )


def quantised_cases() -> Iterator[Case]:
    for shape in (Shape(heads=32, kv_heads=8, keys=32768), Shape(heads=32, kv_heads=32, keys=4096)):
        for blocks in ("q8_0", "q4_0"):
            yield Case("quantised", str(shape), blocks, partial(_quantised, shape, blocks))


def random_quantised_case(draw: Draw) -> Case:
    shape = random_shape(draw, is_decode=True)
    shape = replace(shape, d=shape.d // 32 * 32, layout="bhsd", biases=())
    blocks = draw.choice(("q8_0", "q4_0"))
    return Case("quantised", str(shape), blocks, partial(_quantised, shape, blocks))


def _backward(shape: Shape, dtype: str) -> Workload:
    import torch

    inputs = random_inputs(shape, dtype)
    leaves = [tensor(array).requires_grad_() for array in (inputs.q, inputs.k, inputs.v)]
    grad_out = torch.randn_like(leaves[0])
    stock = partial(
        torch.nn.functional.scaled_dot_product_attention, is_causal=shape.causal, enable_gqa=True
    )

    def flatten(gradients: Any) -> Any:
        return torch.cat([gradient.float().flatten() for gradient in gradients])

    def both_passes(attend: Any) -> Contender:
        return Contender(lambda: torch.autograd.grad(attend(*leaves), leaves, grad_out), flatten)

    def through_float32(q: Any, k: Any, v: Any) -> Any:
        return stock(q.float(), k.float(), v.float()).to(q.dtype)

    wide = both_passes(through_float32)
    peers: Peers = {"PyTorch": partial(both_passes, stock)}
    if dtype != "float32":
        peers["PyTorch, fp32"] = lambda: wide
    return Workload(
        ours=both_passes(partial(tw.attention, causal=shape.causal)),
        peers=peers,
        is_right=is_close(as_array(flatten(wide.call())), 1e-3 if dtype == "float32" else 0.1),
        ceiling=arithmetic_ceiling(dtype),
        bytes=4 * (inputs.q.nbytes + inputs.k.nbytes),
        flops=3.5 * shape.flops,
    )


def backward_cases() -> Iterator[Case]:
    for shape in (
        Shape(rows=2048, keys=2048),
        Shape(4, 12, 12, 512, 512, 64),
        Shape(1, 16, 4, 1024, 1024, causal=True),
    ):
        for dtype in FLOATS if is_installed("PyTorch") else ():
            yield Case("backward", str(shape), dtype, partial(_backward, shape, dtype))


def random_backward_case(draw: Draw) -> Case:
    shape, dtype = replace(random_shape(draw, False, most_work=3e8), biases=()), draw.dtype()
    return Case("backward", str(shape), dtype, partial(_backward, shape, dtype))
