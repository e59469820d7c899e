"""Runs a few ONNX nodes in ONNX Runtime on NumPy's memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench.case import Array, Contender

Node = tuple[str, str, dict[str, Any]]
"""An op, its ends as "input ... output", and its attributes."""

# ONNX's numbers for the types that Cast gives.
_TYPES = {"float32": 1, "float16": 10, "bfloat16": 16}


def cast(source: str, target: str, dtype: str) -> Node:
    return "Cast", f"{source} {target}", {"to": _TYPES[dtype]}


def in_float32(node: Node, dtype: str) -> list[Node]:
    """The node between casts from and to `dtype`. Constants must be float32 already."""
    if dtype == "float32":
        return [node]
    op, ends, attributes = node
    *inputs, output = ends.split()
    wide = {name: f"wide_{name}_{output}" for name in (*inputs, output) if name[0] != "c"}
    return [
        *(cast(name, wide[name], "float32") for name in inputs if name in wide),
        (op, " ".join(wide.get(name, name) for name in ends.split()), attributes),
        cast(wide[output], output, dtype),
    ]


def _session(
    nodes: Sequence[Node], inputs: dict[str, Array], outputs: list[str], constants: Sequence[Array]
) -> Any:
    import onnxruntime
    from onnx import TensorProto, helper

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = tw.get_num_threads()
    options.log_severity_level = 4
    initializers = []
    for number, array in enumerate(constants):
        # Declared as external data, a constant is not copied through the model's bytes.
        declared = TensorProto(name=f"c{number}", data_type=_TYPES[array.dtype.name])
        declared.dims.extend(array.shape)
        declared.data_location = TensorProto.EXTERNAL
        declared.external_data.add(key="location", value="memory")
        initializers.append(declared)
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in constants]
    if values:
        options.add_external_initializers([each.name for each in initializers], values)
    graph = helper.make_graph(
        [helper.make_node(op, e.split()[:-1], e.split()[-1:], **more) for op, e, more in nodes],
        "case",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        initializers,
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def onnx_peer(
    nodes: Sequence[Node],
    inputs: Sequence[Array],
    out: Array | Sequence[Array] | None = None,
    constants: Sequence[Array] = (),
) -> Contender | None:
    """The nodes read "x0", "x1", ... and the constants "c0", "c1", ..., which the runtime may
    prepack. They write "y", or "y0", "y1", ... to a list of outputs, and the call returns the last.

    None if the runtime cannot run them.
    """
    from onnx.helper import np_dtype_to_tensor_dtype

    if not all(array.flags.c_contiguous for array in inputs):
        return None
    feed = {f"x{i}": array for i, array in enumerate(inputs)}
    outputs = (
        {"y": out} if isinstance(out, np.ndarray) else {f"y{i}": y for i, y in enumerate(out or ())}
    )
    bound = feed | outputs  # The binding holds only addresses; this keeps the arrays alive.
    last = [*bound][-1]

    def into_fresh() -> Any:
        return session.run(None, feed)[0]

    def into_out() -> Array:
        session.run_with_iobinding(binding)
        return bound[last]

    call = into_out if outputs else into_fresh
    try:
        session = _session(nodes, feed, list(outputs) or ["y"], constants)
        binding = session.io_binding()
        for name, array in bound.items() if outputs else ():
            bind = binding.bind_output if name in outputs else binding.bind_input
            element = np_dtype_to_tensor_dtype(array.dtype)
            bind(name, "cpu", 0, element, array.shape, array.ctypes.data)
        call()
    except Exception:  # Its errors share no narrower base.
        return None
    return Contender(call)
