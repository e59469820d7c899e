"""Whatever traces, fakes or transforms a call gets eager's result, or a refusal."""

import contextlib
import warnings

import numpy as np
import pytest
import torch
from op_cases import CASES, NO_OPS, WITH_GRADIENT
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import tilewright as tw

every_op = pytest.mark.parametrize("op", CASES)


def all_cases(op):
    def function(x):
        return tuple(tree_leaves([case(x) for case in CASES[op]]))

    return function


def sample(batch=3, heads=4, rows=5):
    return torch.randn(rows, batch, heads, 32).permute(1, 2, 0, 3)


def layouts(results):
    return [(tuple(x.shape), x.stride(), x.dtype) for x in results]


def assert_same(results, expected):
    torch.testing.assert_close(tuple(results), expected, rtol=0, atol=0, equal_nan=True)
    assert layouts(results) == layouts(expected)


def assert_graph_knows_its_layouts(graph, x):
    """Each of our ops gives what its fake kernel promised, at x's sizes."""
    placeholder = next(node for node in graph.graph.nodes if node.op == "placeholder")
    sizes = zip(placeholder.meta["val"].shape, x.shape, strict=True)
    symbols = {size.node.expr: value for size, value in sizes if isinstance(size, torch.SymInt)}
    checked = []

    class Checker(torch.fx.Interpreter):
        def run_node(self, node):
            result = super().run_node(node)
            if getattr(node.target, "namespace", "") == "tilewright" and result is not None:
                promised = layouts(tree_leaves(node.meta["val"]))
                promised = tree_map_only(
                    torch.SymInt, lambda size: int(size.node.expr.subs(symbols)), promised
                )
                assert promised == layouts(tree_leaves(result))
                checked.append(node)
            return result

    Checker(graph).run(x)
    assert checked


class Wrapper(torch.Tensor):
    """A subclass without memory of its own."""

    @staticmethod
    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype
        )
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, function(*args, **kwargs))


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.namespaces = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.namespaces.add(function.namespace)
        return function(*args, **(kwargs or {}))


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_every_public_op_has_a_case():
    assert set(CASES) == set(tw.__all__) - NO_OPS


@every_op
def test_one_compiled_graph_serves_all_sizes(op):
    function, backend = all_cases(op), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    first = sample()
    for axis in range(3):
        torch._dynamo.maybe_mark_dynamic(first, axis)
    for x in (first, sample(5, 6, 7)):
        assert_same(compiled(x), function(x))
    assert backend.frame_count == 1


@every_op
def test_a_symbolic_graph_follows_the_right_axes_when_sizes_coincide(op):
    function = all_cases(op)
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        graph = make_fx(function, tracing_mode="symbolic")(torch.randn(4, 4, 4, 32))
    x = torch.randn(3, 5, 7, 32)
    assert_same(graph(x), function(x))
    assert_graph_knows_its_layouts(graph, x)


@every_op
def test_graphs_bake_in_no_result(op):
    function, x = all_cases(op), sample()
    exported = torch.export.export(Module(function), (sample(),), strict=False).module()
    for graph in (make_fx(function)(sample()), make_fx(function, pre_dispatch=True)(sample())):
        assert_same(graph(x), function(x))
    assert_same(exported(x), function(x))


@every_op
def test_modes_and_tensors_without_memory(op):
    function, x = all_cases(op), sample(4)[1:]
    expected = function(x)
    with Log() as log:
        assert_same(function(x), expected)
    assert "tilewright" in log.namespaces
    assert_same([result.inner for result in function(Wrapper(x))], expected)
    with FakeTensorMode() as mode:
        assert layouts(function(mode.from_tensor(x))) == layouts(expected)


@every_op
def test_other_transforms_are_right_or_refuse(op):
    function, x = all_cases(op), sample()
    transforms = [
        lambda: torch.func.functionalize(function)(x),
        lambda: tree_map(lambda y: y[1], torch.vmap(function)(torch.stack([sample(), x]))),
    ]
    if hasattr(torch.jit, "trace"):  # Recent releases have dropped it.
        transforms.append(lambda: torch.jit.trace(function, sample(), check_trace=False)(x))
    for transform in transforms:
        results = None
        with contextlib.suppress(RuntimeError, TypeError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results = transform()
        if results is not None:
            torch.testing.assert_close(results, function(x), rtol=0, atol=0, equal_nan=True)


@every_op
def test_no_gradient_is_dropped(op):
    function, x = all_cases(op), sample().requires_grad_()
    graph = make_fx(function)(sample())  # Traced without gradients, and then given them.
    compiled = torch.compile(function, backend="aot_eager")

    def gradient(of):
        results = [y.float().sum() for y in of(x) if y.is_floating_point()]
        return torch.autograd.grad(sum(results) + x.sum(), x)

    if op in WITH_GRADIENT:
        for traced in (graph, compiled, lambda x: make_fx(function)(x)(x)):
            torch.testing.assert_close(gradient(traced), gradient(function))
    else:
        refusing = [function, compiled, make_fx(function)]
        if any(y.is_floating_point() for y in function(x.detach())):
            refusing.append(graph)
        for traced in refusing:
            with pytest.raises(NotImplementedError, match="grad"):
                gradient(traced)
    for traced in (function, graph):
        with pytest.raises(NotImplementedError, match="tangent"):
            torch.func.jvp(traced, (x.detach(),), (sample(),))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tw.add(np.ones(3, np.float32), x),
        lambda x: tw.to(x, "cpu"),
        lambda x: tw.add(x, 1, out=np.ones(3, np.float32)),
    ],
)
def test_a_result_that_is_no_tensor_is_not_traced(function):
    x = torch.ones(3)
    for tracer in (make_fx(function), make_fx(function, tracing_mode="fake")):
        with pytest.raises(TypeError, match="tracing"):
            tracer(x)
    with Log():
        logged = function(x)
    assert np.array_equal(logged, function(x))


def test_a_tensor_with_no_memory_behind_it():
    assert tw.add(torch._efficientzerotensor(4, 4)[1:], 1).eq(1).all()
    freed = torch.ones(4, 4)[1:]
    freed.untyped_storage().resize_(0)
    for x in (freed, torch.ones(4, 4, device="meta")[1:], torch.eye(4).to_sparse()):
        with pytest.raises(TypeError, match="dense tensor with data"):
            tw.add(x, 1)


def test_plain_tensors_inside_a_transform():
    constant = torch.ones(3)
    gradient = torch.func.grad(lambda x: (x * tw.add(constant, 1)).sum())(torch.ones(3))
    assert gradient.tolist() == [2, 2, 2]


def test_a_size_that_depends_on_data():
    def function(x):
        return (tw.add(x[x[:, 0] > 0].T, 1),)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for x in torch.randn(2, 20, 3):
        assert_same(compiled(x), function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: tw.attention(x, x, x, causal=True, first_position=n),
        lambda x, n: tw.attention(x, x, x, window=(n, None), kv_lengths=[n - 1000]),
        lambda x, n: tw.select_scatter(x[0, 0, 0].repeat(40), x[0, 0, 0, 0], 0, n),
        lambda x, n: tw.add(x, n),
    ],
)
def test_a_changing_integer_does_not_recompile(function):
    backend, x = CompileCounterWithBackend("aot_eager"), sample(1, 2, 12)
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    for n in range(1002, 1012):
        assert_same([compiled(x, n)], (function(x, n),))
    assert backend.frame_count == 1


def test_a_changing_numpy_scalar():
    def function(x, factor):
        return tw.mul(x, factor), tw.scale(x, factor), tw.attention(x, x, x, scale=factor)

    compiled, x = torch.compile(function, backend="aot_eager", fullgraph=True), sample().half()
    for factor in (np.float32(2), np.float32(0.3), np.float64(0.1), np.float64(3), np.int64(3)):
        assert_same(compiled(x, factor), function(x, factor))


@pytest.mark.parametrize("name", ["kv_lengths", "mask", "bias"])
def test_backward_sees_the_arrays_of_the_forward_call(name):
    x = sample().requires_grad_()
    array = {
        "kv_lengths": np.array([2, 3, 4]),
        "mask": np.tri(5, dtype=bool)[::-1],
        "bias": np.tri(5, dtype=np.float32),
    }[name]
    expected = torch.autograd.grad(tw.attention(x, x, x, **{name: array}).square().sum(), x)
    loss = tw.attention(x, x, x, **{name: array}).square().sum()
    array[...] = 1
    torch.testing.assert_close(torch.autograd.grad(loss, x), expected, rtol=0, atol=0)
