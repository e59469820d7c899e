"""Runs a few ONNX nodes in ONNX Runtime on NumPy's memory."""

from collections.abc import Callable, Sequence
from typing import Any

import onnxruntime
from onnx import helper

import tilewright as tw
from tilewright.bench.case import Array


def run_nodes(
    nodes: Sequence[Any], inputs: Sequence[Array], out: Array | None = None
) -> Callable[[], Array] | None:
    """The nodes read "x0", "x1", ... and write "y". None if the runtime cannot run them."""
    feed = {f"x{i}": array for i, array in enumerate(inputs)}
    if not all(array.flags.c_contiguous for array in inputs):
        return None
    described = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    graph = helper.make_graph(nodes, "case", described, [helper.make_empty_tensor_value_info("y")])
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = tw.get_num_threads()
    options.log_severity_level = 4

    def into_fresh() -> Array:
        result: Array = session.run(None, feed)[0]
        return result

    def into_out() -> Array:
        session.run_with_iobinding(binding)
        return bound["y"]

    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        if out is None:
            into_fresh()
            return into_fresh
        binding = session.io_binding()
        bound = feed | {"y": out}  # The binding holds only addresses; this keeps the arrays alive.
        for name, array in bound.items():
            bind = binding.bind_output if name == "y" else binding.bind_input
            element = helper.np_dtype_to_tensor_dtype(array.dtype)
            bind(name, "cpu", 0, element, array.shape, array.ctypes.data)
        into_out()
    except Exception:  # Its errors share no narrower base.
        return None
    return into_out


def run_node(
    op: str, inputs: Sequence[Array], out: Array | None = None, **attributes: Any
) -> Callable[[], Array] | None:
    names = [f"x{i}" for i in range(len(inputs))]
    return run_nodes([helper.make_node(op, names, ["y"], **attributes)], inputs, out)
