"""The `packed` cases: attention over sequences of different lengths, one after another."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench.attention import is_right
from tilewright.bench.attention_peers import Inputs
from tilewright.bench.case import (
    FLOATS,
    Array,
    Case,
    Contender,
    Peers,
    Workload,
    arithmetic_ceiling,
    empty,
    random,
    tensor,
    without_the_pool,
)
from tilewright.bench.draw import Draw
from tilewright.bench.ggml_graph import Graph
from tilewright.bench.onnx_model import Node, in_float32, onnx_peer


@dataclass(frozen=True)
class Batch:
    """q, k and v are [tokens, heads, d]."""

    q: Array
    k: Array
    v: Array
    offsets: Array
    causal: bool

    def split(self, array: Array) -> list[Array]:
        return np.split(array, self.offsets[1:-1])

    def sequences(self) -> list[Inputs]:
        qs, ks, vs = (map(_heads_first, self.split(x)) for x in (self.q, self.k, self.v))
        return [Inputs(q, k, v, [], self.causal) for q, k, v in zip(qs, ks, vs, strict=True)]


def _heads_first(sequence: Array) -> Array:
    return sequence.swapaxes(0, 1)[None]


def _padded_pytorch(batch: Batch) -> Contender:
    from torch.nn.functional import scaled_dot_product_attention as attend

    lengths = np.diff(batch.offsets)
    real = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros((3, *real.shape, *batch.q.shape[1:]), batch.q.dtype)
    padded[:, real] = batch.q, batch.k, batch.v
    q, k, v = tensor(padded).transpose(2, 3)
    # Under a causal mask, padding on the right needs no mask of its own.
    mask = None if batch.causal else tensor(real[:, None, None])
    return Contender(
        partial(attend, q, k, v, attn_mask=mask, is_causal=batch.causal),
        lambda out: out.transpose(1, 2)[tensor(real)],
    )


def _looping_pytorch(batch: Batch, widens: bool) -> Contender:
    """It is spared the joining of its results."""
    import torch

    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=batch.causal)
    sequences = [[tensor(x) for x in (one.q, one.k, one.v)] for one in batch.sequences()]

    def through_float32(q: Any, k: Any, v: Any) -> Any:
        return attend(q.float(), k.float(), v.float()).to(q.dtype)

    each = through_float32 if widens else attend
    return Contender(
        lambda: [each(*operands) for operands in sequences],
        lambda results: torch.cat(results, 2)[0].transpose(0, 1),
    )


def _ggml(batch: Batch) -> Contender:
    graph, out = Graph(), empty(batch.q.shape, "float32")
    for one, part in zip(batch.sequences(), batch.split(out), strict=True):
        mask = one.causal_bias(np.float16) if one.causal else None
        graph.compute_into(graph.attention(one.q, graph.wrap(one.k), graph.wrap(one.v), mask), part)
    return Contender(graph.plan(out))


def _onnxruntime(batch: Batch) -> Contender | None:
    out = empty(batch.q.shape, batch.q.dtype.name)
    q, k, v, outputs = (
        [part.reshape(1, len(part), -1) for part in batch.split(array)]
        for array in (batch.q, batch.k, batch.v, out)
    )
    count, heads = len(q), batch.q.shape[1]
    options = {"domain": "com.microsoft", "num_heads": heads, "unidirectional": int(batch.causal)}
    nodes: list[Node] = []
    for i in range(count):
        ends = f"x{i} x{count + i} x{2 * count + i} y{i}"
        nodes += in_float32(("MultiHeadAttention", ends, options), out.dtype.name)
    peer = onnx_peer(nodes, q + k + v, outputs)
    return peer and Contender(peer.call, lambda _: out)


def _is_right(batch: Batch, result: Array) -> bool:
    return all(map(is_right, batch.sequences(), map(_heads_first, batch.split(result))))


def _prepare(lengths: list[int], heads: int, d: int, causal: bool, dtype: str) -> Workload:
    generator = np.random.default_rng(0)
    q, k, v = (random(generator, (sum(lengths), heads, d), dtype) for _ in "qkv")
    offsets = np.array([0, *accumulate(lengths)])
    batch = Batch(q, k, v, offsets, causal)
    peers: Peers = {
        "PyTorch, padded": partial(_padded_pytorch, batch),
        "PyTorch": partial(_looping_pytorch, batch, widens=False),
        "ggml": partial(_ggml, batch),
        "ONNX Runtime": partial(_onnxruntime, batch),
    }
    if dtype != "float32":
        peers["PyTorch, fp32"] = partial(_looping_pytorch, batch, widens=True)
    ours = partial(tw.attention_varlen, *map(tensor, (q, k, v, offsets, offsets)), causal=causal)
    return Workload(
        ours=Contender(without_the_pool(ours, q)),
        peers=peers,
        is_right=partial(_is_right, batch),
        ceiling=arithmetic_ceiling(dtype),
        bytes=4 * q.nbytes,
        flops=4 * heads * d * sum(length**2 for length in lengths) / (2 if causal else 1),
    )


def _case(lengths: list[int], heads: int, d: int, causal: bool, dtype: str) -> Case:
    name = f"{len(lengths)} sequences of {min(lengths)} to {max(lengths)}, {heads} heads, d={d}"
    prepare = partial(_prepare, lengths, heads, d, causal, dtype)
    return Case("packed", name + (", causal" if causal else ""), dtype, prepare)


def cases() -> Iterator[Case]:
    lengths = [5, 512, *np.random.default_rng(0).integers(5, 513, 14).tolist()]
    for causal in (False, True):
        for dtype in FLOATS:
            yield _case(lengths, 12, 64, causal, dtype)


def random_case(draw: Draw) -> Case:
    longest = draw.size(16, 512)
    lengths = [draw.randint(1, longest) for _ in range(draw.size(2, 16))]
    heads, d = draw.size(1, 12), draw.choice((32, 64, 80, 128))
    return _case(lengths, heads, d, draw.chance(0.5), draw.dtype())
