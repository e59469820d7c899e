"""Runs ggml's ops on NumPy's memory, planned once so that only the ops are timed."""

import weakref
from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright.bench.case import Array
from tilewright.bench.ggml_library import (
    TYPES,
    ContextParameters,
    cpu_backend,
    library,
    repacking_buffer_types,
)

Node = Any

_MOST_NODES = 4096


class Graph:
    def __init__(self) -> None:
        self._ggml = library()
        self._backend = cpu_backend(tw.get_num_threads())
        self._context = self._ggml.ggml_init(ContextParameters(1024 * _MOST_NODES, None, True))
        weakref.finalize(self, self._ggml.ggml_free, self._context)
        self._graph = self.op("new_graph_custom", _MOST_NODES, False)
        self._arrays: list[Array] = []

    def op(self, name: str, *arguments: Any) -> Node:
        return getattr(self._ggml, f"ggml_{name}")(self._context, *arguments)

    def _new_tensor(self, source: Array | tw.Quantized) -> Node:
        """ggml lists sizes and strides from the innermost axis."""
        sizes = (*source.shape[::-1], 1, 1, 1)[:4]
        return self.op("new_tensor_4d", TYPES[str(source.dtype)], *sizes)

    def _place(self, node: Node, array: Array) -> None:
        self._arrays.append(array)
        node.contents.data = array.ctypes.data
        if self._ggml.ggml_get_data(node) != array.ctypes.data:
            raise ValueError("bench needs the llama-cpp-python of 'tilewright[peers]'")

    def wrap(self, source: Array | tw.Quantized) -> Node:
        """Blocks must be contiguous."""
        node = self._new_tensor(source)
        array = source.data if isinstance(source, tw.Quantized) else source
        self._place(node, array)
        if not array.flags.c_contiguous:
            node.contents.strides[:] = array[(None,) * (4 - array.ndim)].strides[::-1]
        return node

    def repack(self, op: str, weight: Array | tw.Quantized, *others: Node) -> Node | None:
        """A copy of the op's weight in a faster layout, or None if ggml has none for it here."""
        ggml = self._ggml
        for kind in repacking_buffer_types(self._backend):
            packed = self._new_tensor(weight)
            size = ggml.ggml_backend_buft_get_alloc_size(kind, packed)
            buffer = ggml.ggml_backend_buft_alloc_buffer(kind, size)
            if not buffer:
                raise MemoryError(f"ggml cannot allocate {size} bytes")
            weakref.finalize(self, ggml.ggml_backend_buffer_free, buffer)
            packed.contents.buffer = buffer
            if ggml.ggml_backend_supports_op(self._backend, self.op(op, packed, *others)):
                packed.contents.buffer = None
                ggml.ggml_backend_tensor_alloc(
                    buffer, packed, ggml.ggml_backend_buffer_get_base(buffer)
                )
                array = weight.data if isinstance(weight, tw.Quantized) else weight
                ggml.ggml_backend_tensor_set(packed, array.ctypes.data, 0, array.nbytes)
                return packed
        return None

    def attention(self, q: Array, k: Node, v: Node, mask: Array | None = None) -> Node:
        """ggml wants Q in float32 and gives float32. Those conversions are not timed."""
        operands = self.wrap(q.astype("float32", copy=False)), k, v
        bias = None if mask is None else self.wrap(mask)
        return self.op("flash_attn_ext", *operands, bias, q.shape[-1] ** -0.5, 0, 0)

    def compute_into(self, node: Node, out: Array) -> Node:
        """Adds the node to those that the plan computes."""
        self._place(node, out)
        self._ggml.ggml_build_forward_expand(self._graph, node)
        return node

    def plan(self, out: Array) -> Callable[[], Array]:
        """A call that computes the graph and returns `out`."""
        plan = self._ggml.ggml_backend_graph_plan_create(self._backend, self._graph)
        weakref.finalize(self, self._ggml.ggml_backend_graph_plan_free, self._backend, plan)
        run = self._ggml.ggml_backend_graph_plan_compute

        def compute() -> Array:
            run(self._backend, plan)
            return out

        return compute
