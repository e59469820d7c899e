"""Attention in the other libraries. Each must add two biases itself, within its time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.bench.case import Array, Contender, empty, tensor

_LARGEST_SCORE_MATRIX = 1 << 27  # For the peers that hold it in memory.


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


def _pytorch(inputs: Inputs) -> Contender:
    from torch.nn.functional import scaled_dot_product_attention as attend

    q, k, v = map(tensor, (inputs.q, inputs.k, inputs.v))
    bias, add = inputs.summed_bias(inputs.q.dtype.name) if inputs.biases else (None, lambda: None)
    mask = None if bias is None else tensor(bias)
    shape = q.shape
    if shape[2] == 1 and mask is None and not inputs.causal:
        # Treating a group's heads as rows is PyTorch's fastest way to decode.
        q = q.view(shape[0], k.shape[1], -1, shape[3])
    grouped = q.shape[1] != k.shape[1]

    def call() -> Any:
        add()
        return attend(q, k, v, mask, is_causal=inputs.causal, enable_gqa=grouped)

    return Contender(call, lambda result: result.reshape(shape))


def _ggml(inputs: Inputs) -> Contender:
    from tilewright.bench.ggml_graph import Graph, ggml

    mask, add = inputs.summed_bias("float16") if inputs.biases else (None, lambda: None)
    if inputs.causal:
        mask = inputs.causal_bias(np.float16)
    graph = Graph()
    # ggml wants Q in float32 and gives float32. Those conversions are not timed.
    operands = [graph.wrap(array) for array in (inputs.q.astype(np.float32), inputs.k, inputs.v)]
    scale = inputs.q.shape[3] ** -0.5
    node = ggml.ggml_flash_attn_ext(
        graph.context, *operands, None if mask is None else graph.wrap(mask), scale, 0, 0
    )
    compute = graph.plan(node, empty(inputs.q.swapaxes(1, 2).shape, "float32"))

    def call() -> Array:
        add()
        return compute()

    return Contender(call, lambda result: result.swapaxes(1, 2))


def _onnxruntime(inputs: Inputs) -> Contender | None:
    from tilewright.bench.onnx_model import run_node

    q, k, v = inputs.q, inputs.k, inputs.v
    if q.dtype.name == "bfloat16" or not k.flags.c_contiguous:
        return None
    if q.dtype == np.float32 and q.shape[1] == k.shape[1] and not (inputs.biases or inputs.causal):
        # Its flash attention is behind this operator.
        batch, heads, rows, d = q.shape
        merged = np.ascontiguousarray(q.swapaxes(1, 2)).reshape(batch, rows, -1)
        flash = run_node(
            "MultiHeadAttention", [merged, k, v], domain="com.microsoft", num_heads=heads
        )
        return flash and Contender(
            flash, lambda out: out.reshape(batch, rows, heads, d).swapaxes(1, 2)
        )
    if np.prod(inputs.scores_shape) > _LARGEST_SCORE_MATRIX:
        return None
    bias, add = inputs.summed_bias(q.dtype.name) if inputs.biases else (None, lambda: None)
    operands = [q, k, v] if bias is None else [q, k, v, bias]
    run = run_node("Attention", operands, is_causal=int(inputs.causal))
    return run and Contender(lambda: (add(), run())[1])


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
    "ggml": _ggml,
    "ONNX Runtime": _onnxruntime,
    "NumPy": _numpy,
}
