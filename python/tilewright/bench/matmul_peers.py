"""Matrix products in the other libraries, each by every route that a skilled user would try."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench.case import Array, Contender, Peers, empty, in_turn, tensor
from tilewright.bench.ggml_graph import Graph
from tilewright.bench.onnx_model import Node, in_float32, onnx_peer

Multiply = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Operands:
    """A call computes `x @ weight.mT` for each of the weights in turn."""

    x: Array
    weights: Array
    out: Array
    may_prepack: bool
    """A peer may then convert its weights in any way, untimed."""

    @property
    def is_wide(self) -> bool:
        return self.x.dtype == np.float32

    @cached_property
    def wide_weights(self) -> Array:
        if self.is_wide:
            return self.weights
        wide = empty(self.weights.shape, "float32")
        wide[...] = self.weights
        return wide


def _in_pytorch(
    operands: Operands, widens: bool, multiply: Multiply, prepack: Callable[[Any], Any]
) -> Contender:
    """With `widens`, half precision goes through float32, in buffers that are made once."""
    import torch

    x, out = tensor(operands.x), tensor(operands.out)
    weights = tensor(operands.wide_weights if widens and operands.may_prepack else operands.weights)
    weights = [prepack(weight) if operands.may_prepack else weight for weight in weights]
    if not widens:
        return in_turn([partial(multiply, x, weight) for weight in weights])
    wide_x = torch.empty_like(x, dtype=torch.float32)
    wide = None if operands.may_prepack else torch.empty_like(weights[0], dtype=torch.float32)

    def through_float32(weight: Any) -> Any:
        return out.copy_(multiply(wide_x.copy_(x), weight if wide is None else wide.copy_(weight)))

    return in_turn([partial(through_float32, weight) for weight in weights])


def _pytorch(operands: Operands, widens: bool) -> Contender:
    import torch

    out = tensor(empty(operands.out.shape, "float32") if widens else operands.out)
    if not widens:
        x, weights = tensor(operands.x), tensor(operands.weights).mT
        return in_turn([partial(torch.matmul, x, weight, out=out) for weight in weights])
    return _in_pytorch(operands, widens, lambda x, w: torch.matmul(x, w.mT, out=out), lambda w: w)


def _onednn(operands: Operands, widens: bool) -> Contender | None:
    """The op that `torch.compile` calls for a layer."""
    import torch

    if operands.x.ndim > 2 or not torch.backends.mkldnn.is_available():
        return None
    ops = torch.ops.mkldnn
    dtype = "float32" if widens else operands.x.dtype.name
    if (dtype == "bfloat16" and not ops._is_mkldnn_bf16_supported()) or (
        dtype == "float16" and not ops._is_mkldnn_fp16_supported()
    ):
        return None
    linear = ops._linear_pointwise.default
    return _in_pytorch(
        operands,
        widens,
        lambda x, weight: linear(x, weight, None, "none", [], ""),
        lambda weight: ops._reorder_linear_weight(weight, len(operands.x)),
    )


def _prepacked_mkl(operands: Operands) -> Contender | None:
    import torch

    if not operands.may_prepack or not torch.backends.mkl.is_available():
        return None
    ops, rows = torch.ops.mkl, len(operands.x)
    linear = ops._mkl_linear.default
    return _in_pytorch(
        operands,
        not operands.is_wide,
        lambda x, pair: linear(x, *pair, None, rows),
        lambda weight: (ops._mkl_reorder_linear_weight(weight, rows), weight),
    )


def _numpy(operands: Operands) -> Contender:
    x, out = operands.x, operands.out
    weights = (operands.wide_weights if operands.may_prepack else operands.weights).swapaxes(-1, -2)
    if operands.is_wide:
        return in_turn([partial(np.matmul, x, weight, out=out) for weight in weights])

    def through_float32(weight: Array) -> Array:
        out[...] = x.astype(np.float32) @ weight.astype(np.float32, copy=False)
        return out

    return in_turn([partial(through_float32, weight) for weight in weights])


def _onnxruntime(operands: Operands) -> Contender | None:
    weights = operands.wide_weights if operands.may_prepack else operands.weights
    op: str = "Gemm" if operands.x.ndim == 2 else "FusedMatMul"
    attributes: dict[str, Any] = {"transB": 1, "domain": "" if op == "Gemm" else "com.microsoft"}
    if not weights[0].flags.c_contiguous:
        op, attributes, weights = "MatMul", {}, weights.swapaxes(-1, -2)
    nodes: list[Node] = []
    for i in range(len(weights)):
        weight = f"c{i}" if operands.may_prepack else f"x{i + 1}"
        nodes += in_float32((op, f"x0 {weight} y{i}", attributes), operands.x.dtype.name)
    # It runs the nodes in any order, and the last copy's result is the one that is checked.
    outputs = [empty(operands.out.shape, operands.x.dtype.name)] * (len(weights) - 1)
    outputs.append(operands.out)
    if operands.may_prepack:
        return onnx_peer(nodes, [operands.x], outputs, list(weights))
    return onnx_peer(nodes, [operands.x, *weights], outputs)


def _ggml(
    op: str,
    weights: Sequence[Array | tw.Quantized],
    inputs: Sequence[Sequence[Array]],
    out: Array,
    repacks: bool,
) -> Contender | None:
    graph = Graph()
    wrapped = [[graph.wrap(array) for array in arrays] for arrays in inputs]
    for weight in weights:
        first = graph.repack(op, weight, *wrapped[0]) if repacks else graph.wrap(weight)
        if first is None:
            return None
        for others in wrapped:
            graph.compute_into(graph.op(op, first, *others), out)
    return Contender(graph.plan(out))


def ggml_peers(
    op: str, weights: Sequence[Array | tw.Quantized], inputs: Sequence[Sequence[Array]], out: Array
) -> Peers:
    """A call runs the op on each weight with each list of inputs."""
    return {
        "ggml": partial(_ggml, op, weights, inputs, out, repacks=False),
        "ggml, repacked": partial(_ggml, op, weights, inputs, out, repacks=True),
    }


def float_peers(operands: Operands) -> Peers:
    peers: Peers = {
        "PyTorch": partial(_pytorch, operands, widens=False),
        "PyTorch, oneDNN": partial(_onednn, operands, widens=False),
        "PyTorch, MKL packed": partial(_prepacked_mkl, operands),
        "NumPy": partial(_numpy, operands),
        "ONNX Runtime": partial(_onnxruntime, operands),
    }
    if not operands.is_wide:
        peers["PyTorch, fp32"] = partial(_pytorch, operands, widens=True)
        peers["PyTorch, oneDNN fp32"] = partial(_onednn, operands, widens=True)
    if operands.weights[0].flags.c_contiguous:
        # ggml wants x in float32 and gives float32. Those conversions are not timed.
        x, out = empty(operands.x.shape, "float32"), empty(operands.out.shape, "float32")
        x[...] = operands.x
        peers |= ggml_peers("mul_mat", list(operands.weights), [[x]], out)
        if not operands.may_prepack:
            del peers["ggml, repacked"]
    return peers
