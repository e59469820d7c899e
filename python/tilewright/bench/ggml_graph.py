"""Runs one ggml op on NumPy's memory, planned once so that only the op is timed."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import ggml as ggml

import tilewright as tw
from tilewright.bench.case import Array, empty

_TYPES = {
    "float32": ggml.GGML_TYPE_F32,
    "float16": ggml.GGML_TYPE_F16,
    "bfloat16": ggml.GGML_TYPE_BF16,
    "int32": ggml.GGML_TYPE_I32,
}


class Graph:
    def __init__(self) -> None:
        ggml.ggml_cpu_init()
        self.context = ggml.ggml_init(ggml.ggml_init_params(1 << 20, None, True))
        weakref.finalize(self, ggml.ggml_free, self.context)
        self._arrays: list[Array] = []

    def wrap(self, array: Array) -> Any:
        """ggml lists sizes and strides from the innermost axis."""
        self._arrays.append(array)
        array = array[(None,) * (4 - array.ndim)]
        node = ggml.ggml_new_tensor_4d(self.context, _TYPES[array.dtype.name], *array.shape[::-1])
        node.contents.data = array.ctypes.data
        if not array.flags.c_contiguous:
            node.contents.nb[:] = array.strides[::-1]
        return node

    def wrap_blocks(self, blocks: tw.Quantized) -> Any:
        """For a contiguous tensor of four dimensions."""
        self._arrays.append(blocks.data)
        kind = getattr(ggml, f"GGML_TYPE_{blocks.dtype.upper()}")
        node = ggml.ggml_new_tensor_4d(self.context, kind, *blocks.shape[::-1])
        node.contents.data = blocks.data.ctypes.data
        return node

    def plan(self, node: Any, out: Array) -> Callable[[], Array]:
        node.contents.data = out.ctypes.data
        graph = ggml.ggml_new_graph(self.context)
        ggml.ggml_build_forward_expand(graph, node)
        plan = ggml.ggml_graph_plan(graph, tw.get_num_threads(), None)
        work = empty([plan.work_size + 1], "uint8")
        plan.work_data = work.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        self._arrays += [work, out]
        pointer = ctypes.pointer(plan)

        def compute() -> Array:
            ggml.ggml_graph_compute(graph, pointer)
            return self._arrays[-1]

        return compute
