"""Norms, softmax and RoPE in the other libraries."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tilewright.bench.case import Array, Contender, Peers, empty, tensor
from tilewright.bench.ggml_graph import Graph
from tilewright.bench.onnx_model import Node, in_float32, onnx_peer

EPS = 1e-5
ROPE_BASE = 10000.0
_GGML_ROPE_HALVES = 2  # GGML_ROPE_TYPE_NEOX


@dataclass(frozen=True)
class Operands:
    op: str
    x: Array
    parameters: list[Array]
    """The weight and the bias, or cos and sin as [tokens, 1, pairs]."""
    out: Array
    dim: int
    interleaved: bool


def positions(tokens: int) -> Array:
    return np.arange(tokens, dtype=np.int32) % 128


def _pytorch_rope(x: Any, cos: Any, sin: Any, out: Any, interleaved: bool) -> Contender:
    """Fewer passes than the `rotate_half` of transformers, and no temporaries."""
    import torch

    if interleaved and x.dtype == torch.float32:
        pairs, turned = (torch.view_as_complex(each.unflatten(-1, (-1, 2))) for each in (x, out))
        turn = partial(torch.mul, pairs, torch.complex(cos, sin), out=turned)
        return Contender(turn, lambda _: out)
    (a, b), (first, second) = (
        each.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else each.chunk(2, -1)
        for each in (x, out)
    )

    def call() -> Any:
        torch.mul(a, cos, out=first).addcmul_(b, sin, value=-1)
        torch.mul(b, cos, out=second).addcmul_(a, sin)
        return out

    return Contender(call)


def _pytorch(operands: Operands) -> Contender:
    import torch

    x, out, *parameters = map(tensor, (operands.x, operands.out, *operands.parameters))
    if operands.op == "rope":
        return _pytorch_rope(x, parameters[0], parameters[1], out, operands.interleaved)
    function = getattr(torch, operands.op)
    if parameters:
        return Contender(partial(function, x, x.shape[-1:], *parameters, eps=EPS))
    return Contender(partial(function, x, operands.dim, out=out))


def _onnxruntime(operands: Operands, widens: bool) -> Contender | None:
    x, out, parameters = operands.x, operands.out, operands.parameters
    nodes: dict[str, Node] = {
        "rms_norm": ("RMSNormalization", "x0 x1 y", {"epsilon": EPS}),
        "layer_norm": ("LayerNormalization", "x0 x1 x2 y", {"epsilon": EPS}),
        "softmax": ("Softmax", "x0 y", {"axis": operands.dim}),
        "log_softmax": ("LogSoftmax", "x0 y", {"axis": operands.dim}),
    }
    if operands.op == "rope":
        attributes = {"interleaved": int(operands.interleaved), "num_heads": x.shape[1]}
        nodes["rope"] = "RotaryEmbedding", "x0 x1 x2 y", attributes
        x, out, *parameters = (each.reshape(1, len(each), -1) for each in (x, out, *parameters))
    graph = in_float32(nodes[operands.op], x.dtype.name if widens else "float32")
    peer = onnx_peer(graph, [x, *parameters], out)
    return peer and Contender(peer.call, lambda _: operands.out)


def _ggml(operands: Operands) -> Contender | None:
    """It has float16 for RoPE, and otherwise only float32. The conversions are not timed."""
    if operands.dim != -1:
        return None
    op, shape = operands.op, operands.x.shape
    dtype = "float16" if op == "rope" and operands.x.dtype == np.float16 else "float32"
    x, out = empty(shape, dtype), empty(shape, dtype)
    x[...] = operands.x
    graph = Graph()
    node = graph.wrap(x)

    def then(name: str, *arguments: Any) -> Any:
        return graph.compute_into(graph.op(name, node, *arguments), out)

    if op == "rope":
        mode = 0 if operands.interleaved else _GGML_ROPE_HALVES
        at = graph.wrap(positions(shape[0]))
        then("rope_ext", at, None, shape[2], mode, 0, ROPE_BASE, 1, 0, 1, 0, 0)
    elif operands.parameters:
        node = then("rms_norm" if op == "rms_norm" else "norm", EPS)
        for name, parameter in zip(("mul", "add"), operands.parameters, strict=False):
            node = then(name, graph.wrap(parameter.astype(dtype)))
    else:
        node = then("soft_max")
        if op == "log_softmax":
            then("log")
    return Contender(graph.plan(out))


def peers(operands: Operands) -> Peers:
    routes: Peers = {
        "PyTorch": partial(_pytorch, operands),
        "ONNX Runtime": partial(_onnxruntime, operands, widens=False),
        "ggml": partial(_ggml, operands),
    }
    if operands.x.dtype != np.float32:
        routes["ONNX Runtime, fp32"] = partial(_onnxruntime, operands, widens=True)
    return routes
