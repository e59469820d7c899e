"""The `broadcast` and `fuse` cases."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench.case import (
    FLOATS,
    Array,
    Case,
    Contender,
    Peers,
    Workload,
    empty,
    is_close,
    is_installed,
    memory_cases,
    numpy_dtype,
    random,
    tensor,
)
from tilewright.bench.draw import Draw, spell
from tilewright.bench.ggml_graph import Graph
from tilewright.bench.onnx_model import onnx_peer

Shapes = Sequence[tuple[int, ...]]

SUMS: tuple[Shapes, ...] = (
    ((32, 1, 1, 128), (1, 12, 128, 1)),
    ((1, 256, 4, 256, 256), (1, 256, 1, 1, 256), (1, 1, 4, 256, 256)),
    ((1, 2048, 3584), (1, 1, 3584), (1, 2048, 1)),
    ((1, 256, 256), (1, 1, 256), (1, 256, 1)),
)
GATES: tuple[Shapes, ...] = (
    ((2048, 4096), (2048, 4096), (4096,)),
    ((64, 2048), (64, 2048), (2048,)),
)


def _compiled(function: Callable[..., Any], inputs: list[Array], out: Array | None) -> Contender:
    import torch

    torch.compiler.reset()  # Each case gets code for its own shapes.
    tensors = [tensor(array) for array in inputs]
    if out is None:
        return Contender(partial(torch.compile(function, dynamic=False), *tensors))
    into = torch.compile(lambda to, *operands: to.copy_(function(*operands)), dynamic=False)
    return Contender(partial(into, tensor(out), *tensors))


def _sum_in_steps(add: Callable[..., Any], operands: list[Any], out: Any) -> Contender:
    def call() -> Any:
        total = add(operands[0], operands[1], out=out)
        for operand in operands[2:]:
            add(total, operand, out=total)
        return total

    return Contender(call)


def _sum_peers(inputs: list[Array], out: Array | None) -> Peers:
    def pytorch() -> Contender:
        import torch

        return _sum_in_steps(
            torch.add, [tensor(x) for x in inputs], None if out is None else tensor(out)
        )

    def ggml_sum() -> Contender | None:
        # ggml broadcasts only the later operands, wants dense rows, and makes no fresh result.
        if out is None or inputs[0].shape != out.shape or not inputs[0].flags.c_contiguous:
            return None
        graph = Graph()
        total, *others = (graph.wrap(x[0]) for x in inputs)
        for other in others:
            total = graph.compute_into(graph.op("add", total, other), out)
        return Contender(graph.plan(out))

    steps = ("x0 x1 y",) if len(inputs) == 2 else ("x0 x1 t", "t x2 y")
    return {
        "PyTorch": pytorch,
        "torch.compile": partial(_compiled, lambda a, *rest: sum(rest, a), inputs, out),
        "ONNX Runtime": partial(onnx_peer, [("Add", ends, {}) for ends in steps], inputs, out),
        "NumPy": partial(_sum_in_steps, np.add, inputs, out),
        "ggml": ggml_sum,
    }


def _gate_peers(inputs: list[Array], out: Array | None) -> Peers:
    def pytorch() -> Contender:
        import torch

        x, g, b = map(tensor, inputs)
        target = None if out is None else tensor(out)
        return Contender(lambda: torch.sigmoid(g, out=target).mul_(x).add_(b))

    nodes: list[Any] = [("Sigmoid", "x1 s", {}), ("Mul", "x0 s t", {}), ("Add", "t x2 y", {})]
    return {
        "PyTorch": pytorch,
        "torch.compile": partial(_compiled, lambda x, g, b: x * g.sigmoid() + b, inputs, out),
        "ONNX Runtime": partial(onnx_peer, nodes, inputs, out),
    }


def _prepare(
    is_sum: bool, shapes: Shapes, dtype: str, fresh: bool, order: Sequence[int] | None = None
) -> Workload:
    """`order` is that of the first operand's axes in memory."""
    generator = np.random.default_rng(0)
    inputs = [random(generator, shape, dtype) for shape in shapes]
    if order:
        inputs[0] = (
            inputs[0].reshape([shapes[0][axis] for axis in order]).transpose(np.argsort(order))
        )
    wide = [x.astype(np.float32) for x in inputs]
    exact = reduce(np.add, wide) if is_sum else wide[0] / (1 + np.exp(-wide[1])) + wide[2]
    expected = exact.astype(numpy_dtype(dtype))
    out = None if fresh else empty(expected.shape, dtype)
    op = tw.add if is_sum else tw.fuse(lambda x, g, b: x * tw.sigmoid(g) + b)
    return Workload(
        ours=Contender(partial(op, *map(tensor, inputs), out=None if out is None else tensor(out))),
        peers=(_sum_peers if is_sum else _gate_peers)(inputs, out),
        is_right=is_close(expected, 1e-5 if dtype == "float32" else 0.02),
        ceiling="copy",
        bytes=sum(x.nbytes for x in (*inputs, expected)),
        fresh_bytes=expected.nbytes if fresh else 0,
    )


def _cases(family: str, all_shapes: tuple[Shapes, ...]) -> Iterator[Case]:
    for shapes in all_shapes:
        shape = np.broadcast_shapes(*shapes)
        name = f"{spell(shape)} from {len(shapes)}"
        for dtype in FLOATS:
            prepare = partial(_prepare, family == "broadcast", shapes, dtype)
            size = int(np.prod(shape)) * numpy_dtype(dtype).itemsize
            quick = shapes is SUMS[2] and dtype == "float16"
            yield from memory_cases(family, name, dtype, prepare, size, quick)


def _function(name: str, shape: tuple[int, ...], dtype: str, fresh: bool) -> Workload:
    import torch

    x = random(np.random.default_rng(0), shape, dtype)
    if name in ("log", "sqrt"):
        x[...] = np.abs(x) + 0.1
    out = None if fresh else empty(shape, dtype)
    keywords = {} if out is None else {"out": tensor(out)}
    stock = torch.nn.functional.gelu if name == "gelu" else getattr(torch, name)
    expected = stock(tensor(x).float()).numpy().astype(x.dtype)
    return Workload(
        ours=Contender(partial(getattr(tw, name), tensor(x), **keywords)),
        peers={
            "PyTorch": lambda: Contender(partial(stock, tensor(x), **keywords)),
            "ONNX Runtime": partial(onnx_peer, [(name.capitalize(), "x0 y", {})], [x], out),
        },
        is_right=is_close(expected, 1e-5 if dtype == "float32" else 0.02),
        ceiling="copy",
        bytes=2 * x.nbytes,
        fresh_bytes=x.nbytes if fresh else 0,
    )


def random_case(family: str, draw: Draw) -> Case:
    shape, dtype, fresh = (1, *draw.shape()), draw.dtype(), draw.chance(0.3)
    suffix = " fresh" if fresh else ""
    if family == "fuse" and draw.chance(0.6) and is_installed("PyTorch"):
        name = draw.choice(("exp", "log", "sqrt", "tanh", "sigmoid", "gelu", "abs"))
        prepare = partial(_function, name, shape, dtype, fresh)
        return Case(family, f"{name} {spell(shape[1:])}{suffix}", dtype, prepare)

    def part() -> tuple[int, ...]:
        return tuple(size if draw.chance(0.5) else 1 for size in shape)

    shapes = (
        [shape, part(), part()][: draw.randint(2, 3)]
        if family == "broadcast"
        else [shape, shape, part()]
    )
    order = (0, *(axis + 1 for axis in draw.axes(len(shape) - 1))) if draw.chance(0.2) else None
    name = " ".join(spell(each[1:]) for each in shapes)
    name += f" order {spell([axis - 1 for axis in order[1:]])}" if order else ""
    prepare = partial(_prepare, family == "broadcast", shapes, dtype, fresh, order)
    return Case(family, name + suffix, dtype, prepare)


broadcast_cases = partial(_cases, "broadcast", SUMS)
fuse_cases = partial(_cases, "fuse", GATES)
