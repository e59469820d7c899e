"""Attention in the other libraries. Each must add two biases itself, within its time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tilewright.bench.case import Array, Contender, empty, tensor
from tilewright.bench.ggml_graph import Graph
from tilewright.bench.onnx_model import onnx_peer

_LARGEST_SCORE_MATRIX = 1 << 27  # For the peers that hold it in memory.
_LARGEST_MASK = 1 << 30


@dataclass(frozen=True)
class Inputs:
    q: Array
    k: Array
    v: Array
    biases: list[Array]
    causal: bool

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:3], self.k.shape[2])

    def causal_bias(self, dtype: Any) -> Array:
        return np.triu(np.full((1, 1, *self.scores_shape[2:]), -np.inf, dtype), 1)

    def summed_bias(self, dtype: str) -> tuple[Array, Callable[[], object]]:
        """A buffer, and the call that fills it with the sum of two biases."""
        total = empty(np.broadcast_shapes(*(bias.shape for bias in self.biases)), dtype)
        if len(self.biases) == 1:
            total[...] = self.biases[0]
            return total, lambda: None
        first, second, out = (
            tensor(a.astype(total.dtype, copy=False)) for a in (*self.biases, total)
        )
        if isinstance(out, np.ndarray):
            return total, lambda: np.add(first, second, out=out)
        import torch

        return total, lambda: torch.add(first, second, out=out)


def _pytorch(inputs: Inputs, widens: bool = False) -> Contender | None:
    """With `widens`, half precision is cast to float32 and back."""
    from torch.nn.functional import scaled_dot_product_attention as attend

    if widens and inputs.q.dtype == np.float32:
        return None
    q, k, v = map(tensor, (inputs.q, inputs.k, inputs.v))
    dtype = "float32" if widens else inputs.q.dtype.name
    bias, add = inputs.summed_bias(dtype) if inputs.biases else (None, lambda: None)
    mask = None if bias is None else tensor(bias)
    shape = q.shape
    if shape[2] == 1 and mask is None and not inputs.causal:
        # Treating a group's heads as rows is PyTorch's fastest way to decode.
        q = q.view(shape[0], k.shape[1], -1, shape[3])
    grouped = q.shape[1] != k.shape[1]

    def call() -> Any:
        add()
        return attend(q, k, v, mask, is_causal=inputs.causal, enable_gqa=grouped)

    wide = [x.float() for x in (q, k, v)] if widens else []

    def through_float32() -> Any:
        add()
        a, b, c = (target.copy_(x) for target, x in zip(wide, (q, k, v), strict=True))
        return attend(a, b, c, mask, is_causal=inputs.causal, enable_gqa=grouped).to(q.dtype)

    return Contender(through_float32 if widens else call, lambda result: result.reshape(shape))


def _ggml(inputs: Inputs) -> Contender | None:
    if inputs.causal and inputs.q.shape[2] * inputs.k.shape[2] > _LARGEST_MASK:
        return None
    mask, add = inputs.summed_bias("float16") if inputs.biases else (None, lambda: None)
    if inputs.causal:
        mask = inputs.causal_bias(np.float16)
    graph = Graph()
    out = empty(inputs.q.swapaxes(1, 2).shape, "float32")
    node = graph.attention(inputs.q, graph.wrap(inputs.k), graph.wrap(inputs.v), mask)
    graph.compute_into(node, out)
    compute = graph.plan(out)

    def call() -> Array:
        add()
        return compute()

    return Contender(call, lambda result: result.swapaxes(1, 2))


def _onnxruntime(inputs: Inputs) -> Contender | None:
    q, k, v = inputs.q, inputs.k, inputs.v
    if q.dtype.name == "bfloat16" or not k.flags.c_contiguous:
        return None
    if q.dtype == np.float32 and q.shape[1] == k.shape[1] and not (inputs.biases or inputs.causal):
        # Its flash attention is behind this operator.
        batch, heads, rows, d = q.shape
        merged = np.ascontiguousarray(q.swapaxes(1, 2)).reshape(batch, rows, -1)
        options = {"domain": "com.microsoft", "num_heads": heads}
        flash = onnx_peer([("MultiHeadAttention", "x0 x1 x2 y", options)], [merged, k, v])
        return flash and Contender(
            flash.call, lambda out: out.reshape(batch, rows, heads, d).swapaxes(1, 2)
        )
    if np.prod(inputs.scores_shape) > _LARGEST_SCORE_MATRIX:
        return None
    bias, add = inputs.summed_bias(q.dtype.name) if inputs.biases else (None, lambda: None)
    operands = [q, k, v] if bias is None else [q, k, v, bias]
    ends = "x0 x1 x2 y" if bias is None else "x0 x1 x2 x3 y"
    peer = onnx_peer([("Attention", ends, {"is_causal": int(inputs.causal)})], operands)
    return peer and Contender(lambda: (add(), peer.call())[1])


def _numpy(inputs: Inputs) -> Contender | None:
    q, k, v = inputs.q, inputs.k, inputs.v
    # NumPy has no fast half-precision product.
    if q.dtype != np.float32 or np.prod(inputs.scores_shape) > _LARGEST_SCORE_MATRIX:
        return None
    biases = [inputs.causal_bias(np.float32)] if inputs.causal else inputs.biases
    by_group = (*k.shape[:2], -1)

    def call() -> Array:
        scaled = q.reshape(*by_group, q.shape[3]) * q.shape[3] ** -0.5
        scores = (scaled @ k.swapaxes(2, 3)).reshape(inputs.scores_shape)
        for bias in biases:
            scores += bias
        scores -= scores.max(axis=3, keepdims=True)
        np.exp(scores, out=scores)
        out: Array = (scores.reshape(*by_group, k.shape[2]) @ v).reshape(q.shape)
        out /= scores.sum(axis=3, keepdims=True)
        return out

    return Contender(call)


ALL: dict[str, Callable[[Inputs], Contender | None]] = {
    "PyTorch": _pytorch,
    "PyTorch, fp32": partial(_pytorch, widens=True),
    "ggml": _ggml,
    "ONNX Runtime": _onnxruntime,
    "NumPy": _numpy,
}
