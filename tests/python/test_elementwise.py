import itertools
import random

import numpy as np
import pytest
import torch
from tensors import DTYPES, FLOATS, broadcastable, random_shape, random_tensor, relaid
from torch.nn import functional
from torch.testing import assert_close

import tilewright as tw

UNARY = ["neg", "abs", "exp", "log", "sqrt", "rsqrt", "tanh", "sigmoid", "relu", "silu", "gelu"]
BINARY = [
    "add",
    "sub",
    "mul",
    "div",
    "pow",
    "maximum",
    "minimum",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
]


def assert_like_pytorch(name, *operands):
    try:
        expected = (getattr(torch, name, None) or getattr(functional, name))(*operands)
    except (RuntimeError, NotImplementedError):
        with pytest.raises((TypeError, ValueError)):
            getattr(tw, name)(*operands)
        return
    tolerance = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 2e-6}.get(
        expected.dtype, 1e-12
    )
    # Both compute half precision in float32, so cancellation costs no more than it does there.
    result = getattr(tw, name)(*operands)
    assert_close(result, expected, rtol=tolerance, atol=min(tolerance, 2e-6), equal_nan=True)


@pytest.mark.parametrize("name", UNARY)
def test_unary_ops_match_pytorch(name):
    rng = random.Random(name)
    for dtype in DTYPES * 3:
        assert_like_pytorch(name, random_tensor(rng, random_shape(rng), dtype))


@pytest.mark.parametrize("name", BINARY)
def test_binary_ops_match_pytorch_for_every_pair_of_dtypes(name):
    rng = random.Random(name)
    for a, b in itertools.product(DTYPES, DTYPES):
        # PyTorch rounds a zero-dimensional operand to half precision for some ops but not others.
        shape = random_shape(rng, least_rank=2)
        operands = (random_tensor(rng, broadcastable(rng, shape), dtype) for dtype in (a, b))
        assert_like_pytorch(name, *operands)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "pow", "eq", "lt"])
def test_numbers_and_zero_dimensional_tensors_promote_as_in_pytorch(name):
    rng = random.Random(name)
    weak = [3, 0.5, -2, 2.0, *(torch.tensor(2).to(dtype) for dtype in DTYPES)]
    for dtype, other in itertools.product(DTYPES, weak):
        if name in ("eq", "lt") and dtype is torch.uint8 and isinstance(other, int) and other < 0:
            continue  # PyTorch wraps the number; test_integer_range.py has the right values.
        if name != "pow" or dtype not in (torch.bool, torch.uint8):
            assert_like_pytorch(name, random_tensor(rng, [3, 7], dtype), other)


def test_a_number_is_compared_in_the_tensors_dtype():
    assert tw.eq(torch.tensor([0.1]).half(), 0.1).item()
    assert tw.sub(np.float32(1), np.array([0.25], np.float16)).tolist() == [0.75]


def test_where_and_clamp_match_pytorch():
    rng = random.Random(0)
    for a, b in itertools.product(DTYPES[:-1], DTYPES[:-1]):
        shape = random_shape(rng, least_rank=2)
        cond, x, y, z = (
            random_tensor(rng, broadcastable(rng, shape), t) for t in (torch.bool, a, b, b)
        )
        for operands in ((cond, x, y), (cond, x, 2.5), (cond, 1, 0.5)):
            assert_like_pytorch("where", *operands)
        for operands in ((x, y, z), (x, 1, 2.5), (x, None, 4), (x, y, None)):
            assert_like_pytorch("clamp", *operands)


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_many_operands_are_rounded_once(dtype):
    rng = random.Random(0)
    for count in range(2, 9):
        operands = [
            random_tensor(rng, broadcastable(rng, [3, 5, 200]), dtype) for _ in range(count)
        ]
        assert torch.equal(tw.add(*operands), sum(x.float() for x in operands).to(dtype))


def test_any_aliasing_gives_the_result_of_reading_first():
    rng = random.Random(0)
    for _ in range(300):
        storage = np.arange(400, dtype=rng.choice([np.float32, np.int16])).reshape(20, 20)

        def window(of=storage):
            row, column, step = rng.randint(0, 4), rng.choice([0, 1, 8]), rng.choice([1, 1, 2])
            part = of[row::step, column:][:8, :8][:: rng.choice([1, -1])]
            return part.T if rng.random() < 0.3 else part

        a, b, out = window(), window()[: rng.choice([1, 8])], window()
        expected = a - b
        assert tw.sub(a, b, out=out) is out
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("name", UNARY)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_an_edge_value_gives_the_same_at_every_length(name, dtype):
    limits = np.finfo(dtype)
    for value in (limits.max, limits.smallest_subnormal, np.nan, -0.0, 0.3):
        results = [getattr(tw, name)(np.full(length, value, dtype)) for length in range(1, 71)]
        assert len({element.tobytes() for element in np.concatenate(results)}) == 1


def test_gelu_keeps_its_bound_where_the_absolute_one_is_tightest():
    x = torch.cat([torch.tensor([-0.33074737]), torch.linspace(-1, 1, 2_000_001)])
    exact = functional.gelu(x.double()).numpy()
    bound = np.maximum(4 * np.spacing(np.abs(exact).astype(np.float32)), 5e-8)
    assert (np.abs(tw.gelu(x).numpy() - exact) <= bound).all()


def test_the_callers_flush_to_zero_mode_is_ignored_and_kept():
    tiny = torch.full((100,), 1e-40)
    torch.set_flush_denormal(True)
    try:
        ours, theirs = tw.add(tiny, tiny), tiny + tiny
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(ours, tiny + tiny)
    assert not theirs.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("offset", [0, 1])
def test_results_larger_than_the_cache(dtype, offset):
    x, row = torch.randn(3001, 2504).to(dtype), torch.randn(2504).to(dtype)
    out = torch.empty(x.numel() + offset, dtype=dtype)[offset:].view_as(x)
    assert torch.equal(tw.add(x, row, out=out), x + row)
    assert torch.equal(tw.maximum(x, row, out=out), torch.maximum(x, row))


def test_a_fresh_result_keeps_the_inputs_axis_order():
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert tw.add(torch.ones(5), x).stride() == x.stride()
    assert tw.add(torch.ones(0, 3), 1).shape == (0, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x: tw.add(x, x[:2]),
            ValueError,
            r"add: operands must broadcast, got \[3\] and \[2\]",
        ),
        (lambda x: tw.add(*[x] * 9), TypeError, "add: expected 2 to 8 operands, got 9"),
        (lambda x: tw.add(1, 2), TypeError, "at least one tensor"),
        (lambda x: tw.add(x, 2**70), ValueError, "fit in int64"),
        (lambda x: tw.add(x, 1j), TypeError, "got complex"),
        (lambda x: tw.exp(x, out=x.long()), TypeError, "out must be able to hold float32"),
        (lambda x: tw.exp(x, out=x[:1].expand(3)), ValueError, "out must not overlap itself"),
        (lambda x: tw.where(x, x, x), TypeError, "condition must be bool"),
        (lambda x: tw.clamp(x), ValueError, "min or max"),
        (lambda x: tw.fuse(lambda a: a if a > 0 else -a)(x), TypeError, "cannot branch"),
        (lambda x: tw.fuse(lambda a: a + x)(x), TypeError, "pass tensors in as arguments"),
        (lambda x: tw.fuse(lambda a: (a, a))(x, out=(x, x)), ValueError, "overlap one another"),
        (lambda x: tw.fuse(lambda a: sum([a] * 300))(x), ValueError, "at most 256 operations"),
        (lambda x: tw.fuse(lambda *a: sum(a))(*[x] * 32), ValueError, "at most 32 inputs"),
    ],
)
def test_bad_input(call, error, message):
    x = torch.ones(3)
    with pytest.raises(error, match=message):
        call(x)
    assert x.eq(1).all()


def random_formula(rng, depth):
    if depth == 0:
        return rng.choice("xyz")
    a, b, c = (random_formula(rng, rng.randint(0, depth - 1)) for _ in "abc")
    return rng.choice(
        [
            f"({a} + {b})",
            f"({a} * {b})",
            f"(3 - {a})",
            f"abs({a})",
            f"(-{a} / 4)",
            f"({a} ** 2)",
            f"m.maximum({a}, {b})",
            f"m.where(({a} > {b}) & ~({c} == 1), {b}, {c})",
        ]
    )


def test_random_fused_expressions_match_pytorch():
    rng = random.Random(0)
    for _ in range(200):
        text = f"({random_formula(rng, 4)}, {random_formula(rng, 4)})"
        shape = random_shape(rng)
        dtypes = rng.choices([torch.float32, torch.float64, torch.int64, torch.int8], k=3)
        inputs = [random_tensor(rng, broadcastable(rng, shape), dtype) for dtype in dtypes]
        ours, theirs = (eval(f"lambda x, y, z: {text}", {"m": module}) for module in (tw, torch))
        assert_close(
            tw.fuse(ours)(*inputs), theirs(*inputs), rtol=0, atol=0, equal_nan=True, msg=text
        )


def test_fused_functions_nest_take_numbers_and_swap_in_place():
    gate = tw.fuse(lambda x, g: x * tw.sigmoid(g))
    fused = tw.fuse(lambda x, g, b: tw.cast(gate(x, g) + b, "float32"))
    x, g = torch.randn(2, 5, 64).half()
    assert_close(fused(x, g, 0.25), x.float() * g.float().sigmoid() + 0.25)

    a, b = torch.zeros(64), relaid(random.Random(0), torch.ones(64))
    tw.fuse(lambda p, q: (q, p))(a, b, out=(a, b))
    assert (a.sum(), b.sum()) == (64, 0)


def test_fuse_makes_no_full_size_temporary(run_python):
    extra = run_python("""
        import resource, numpy as np, tilewright as tw
        x = np.ones(1 << 25, np.float32)
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        before = peak()
        tw.fuse(lambda x: x * tw.sigmoid(x) + tw.exp(-x))(x, out=x)
        print((peak() - before) // 1024)
    """)
    assert int(extra) < 8


def test_a_fused_scale_takes_its_numbers_as_arguments():
    assert tw.fuse(tw.scale)(torch.ones(1), 2.0, 1.0).item() == 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_short_kernels_on_every_half_value(dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)[3:]
    y = x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))]
    odd_nan = np.array(2**63 - 1).view(np.float64).item()
    calls = [(name, (x,)) for name in ("neg", "abs", "relu", "sqrt")]
    calls += [(name, (x, b)) for name in ("add", "sub", "mul") for b in (y, y[:1], 0.3, odd_nan)]
    for name, (first, *rest) in calls:
        wide = [b.float() if torch.is_tensor(b) else b for b in (first, *rest)]
        in_place = first.clone()
        getattr(tw, name)(in_place, *rest, out=in_place)
        # PyTorch's square root in float32 is not correctly rounded.
        expected = (first.double().sqrt() if name == "sqrt" else getattr(torch, name)(*wide)).to(
            dtype
        )
        torch.testing.assert_close(in_place, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("name", UNARY + BINARY[:7])
def test_a_chain_has_the_bits_that_strips_give(name, dtype):
    op = getattr(tw, name)
    fused = tw.fuse(lambda x, y, z: z - y * (op(x + z) if name in UNARY else op(op(y, x + z), 1.5)))
    x, y, z = (torch.randn(shape).to(dtype) for shape in [(3, 811), (811,), (3, 1)])
    x[:, 1::200] = torch.tensor([np.nan, np.inf, -np.inf, -0.0, 1e-40])
    results = []
    for kind in (".strips.", ".chain."):
        with tw.force_kernel(next(kernel for kernel in tw.kernels() if kind in kernel)):
            out = x.clone()
            results.append(fused(out, y, z, out=out))
    assert_close(*results, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("columns", [7, 203, 20_001])
def test_chains_larger_than_the_cache(columns, dtype):
    rows = (22 << 20) // (columns * dtype.itemsize)
    x = torch.arange(rows * columns).remainder_(61).sub_(30).to(dtype).view(rows, columns)
    row, column, turned = x[0].clone(), x[:, :1].clone(), x.view(columns, rows).T
    out = torch.empty(x.numel() + 4, dtype=dtype)[4:].view(x.shape)
    assert torch.equal(tw.relu(x, out=out), x.relu())
    assert torch.equal(tw.add(x, row, column, out=out), x + row + column)
    assert torch.equal(tw.maximum(turned, x, out=out), turned.maximum(x))
    expected = x - column
    assert torch.equal(tw.sub(x, column, out=x), expected)
