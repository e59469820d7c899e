import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensors import FLOATS, broadcastable, random_shape, random_tensor, relaid

import tilewright as tw

every_dtype = pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
every_op = pytest.mark.parametrize("op", [tw.rms_norm, tw.layer_norm, tw.softmax, tw.log_softmax])


def check(result, exact):
    bound = torch.finfo(result.dtype).eps / 2 + 4e-6
    torch.testing.assert_close(result.double(), exact, rtol=bound, atol=1e-5, equal_nan=True)


def exact_rope(x, cos, sin, interleaved):
    pairs = cos.shape[-1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    result = x.double()
    turned = torch.complex(result[..., first], result[..., second]) * (cos + 1j * sin.double())
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


@every_dtype
def test_random_calls_match_pytorch(dtype):
    rng = random.Random(0)
    for _ in range(100):
        x = random_tensor(rng, random_shape(rng, 1), dtype)
        *batch, n = x.shape
        weight, bias = (random_tensor(rng, [n], rng.choice(FLOATS)) for _ in range(2))
        wide = x.double(), [n], weight.double()
        check(tw.rms_norm(x, weight), F.rms_norm(*wide, 1e-6))
        check(tw.layer_norm(x, weight, bias), F.layer_norm(*wide, bias.double()))
        dim = rng.randrange(-x.ndim, x.ndim)
        check(tw.softmax(x, dim), x.double().softmax(dim))
        check(tw.log_softmax(x, dim), x.double().log_softmax(dim))
        shape = [*broadcastable(rng, batch), rng.choice([n // 2, n // 4])]
        angles, interleaved = random_tensor(rng, shape, rng.choice(FLOATS)), rng.random() < 0.5
        expected = exact_rope(x, angles.cos(), angles.sin(), interleaved)
        assert tw.rope(x, angles.cos(), angles.sin(), interleaved=interleaved, out=x) is x
        check(x, expected)


@every_op
@pytest.mark.parametrize("n", [3, 31, 32, 75, 1000, 4099, 40_000])
def test_a_row_has_the_same_bits_wherever_it_lies(op, n):
    x = torch.randn(21, n) + torch.randn(21, 1) ** 5
    x[3] *= 1e30
    expected = op(x)
    assert torch.equal(op(x.T.contiguous().T), expected)
    assert torch.equal(op(relaid(random.Random(n), x), out=x.new_empty(n, 21).T), expected)
    assert torch.equal(torch.stack([op(row) for row in x]), expected)


@every_op
@pytest.mark.parametrize("shape", [(1 << 22,), (1031, 4099), (1 << 20, 4), (4096, 1024)], ids=str)
def test_results_beyond_the_cache(op, shape):
    x = torch.randn(shape)
    x = x.T if shape == (4096, 1024) else x
    in_place = x.clone()  # That is never streamed.
    assert torch.equal(op(x), op(in_place, out=in_place))
    row = x.view(-1) if x.ndim == 1 else x[-1]
    arguments = [row.shape] if "norm" in op.__name__ else [-1]
    check(op(row), getattr(F, op.__name__)(row.double(), *arguments))


@pytest.mark.parametrize("length", [128, 131])
def test_rope_beyond_the_cache(length):
    x, angles = torch.randn(32, 1024, length), torch.randn(1024, 64)
    result = tw.rope(x, angles.cos(), angles.sin())
    assert torch.equal(result, tw.rope(x, angles.cos(), angles.sin(), out=x))


def test_bfloat16_is_rounded_once():
    x = torch.randn(2048, 4099).bfloat16()
    weight = torch.randn(4099)
    weight.view(torch.int32)[40] = -1  # A NaN whose bits would round up into a zero.
    for rows in (x, x[:3]):
        expected = tw.rms_norm(rows.float(), weight).bfloat16()
        torch.testing.assert_close(
            tw.rms_norm(rows, weight), expected, rtol=0, atol=0, equal_nan=True
        )


def test_large_means_and_large_values():
    steps = np.array([-3, -1, 1, 3]) / 5**0.5
    for x in ([40000, 40001, 40002, 40003], [-3e38, -1e38, 1e38, 3e38], 2**24 + np.arange(4) * 2):
        np.testing.assert_allclose(tw.layer_norm(np.float32(x)), steps, rtol=1e-5)
    assert not tw.layer_norm(np.full(777, 1.1e30, np.float32)).any()
    assert (tw.rms_norm(np.full(4096, 1000, np.float16)) == 1).all()
    assert (tw.rms_norm(torch.full([100], -3e38, dtype=torch.bfloat16)) == -1).all()
    np.testing.assert_allclose(tw.rms_norm(np.float32([1e-44, -1e-44]), eps=0), [1, -1], rtol=1e-6)


@every_dtype
def test_infinities_and_nan_are_as_in_pytorch(dtype):
    x = torch.zeros(5, 9000, dtype=dtype)
    x[0], x[1, :-1], x[2, 5], x[3, 5000] = -torch.inf, -torch.inf, torch.inf, torch.nan
    check(tw.softmax(x), x.double().softmax(-1))
    check(tw.log_softmax(x), x.double().log_softmax(-1))
    check(tw.rms_norm(x), F.rms_norm(x.double(), [9000], eps=1e-6))
    check(tw.layer_norm(x), F.layer_norm(x.double(), [9000]))


def test_out_may_overlap_any_input():
    x = torch.randn(41, 40)
    expected = tw.layer_norm(x[:-1], x[5], x[:40, 0])
    assert torch.equal(tw.layer_norm(x[:-1], x[5], x[:40, 0], out=x[1:]), expected)
    expected = tw.rope(x, x[0, :20], x[1, :20])
    assert torch.equal(tw.rope(x, x[0, :20], x[1, :20], out=x), expected)


@every_op
def test_empty_tensors(op):
    for shape in [(0, 5), (5, 0)]:
        assert op(np.empty(shape, np.float16)).shape == shape


def test_bad_arguments():
    x = torch.ones(2, 6)
    with pytest.raises(ValueError, match=r"rms_norm: weight must have the shape \[6\]"):
        tw.rms_norm(x, x)
    for eps in (-1, float("nan"), 1e39):
        with pytest.raises(ValueError, match="layer_norm: eps must be"):
            tw.layer_norm(x, eps=eps)
    with pytest.raises(ValueError, match="at least one dimension"):
        tw.rms_norm(x[0, 0])
    with pytest.raises(IndexError, match="softmax: dim must be -2 to 1"):
        tw.softmax(x, 2)
    with pytest.raises(TypeError, match="x must be floating-point"):
        tw.log_softmax(x.int())
    with pytest.raises(NotImplementedError, match="float32, float16 or bfloat16"):
        tw.softmax(x.double())
    with pytest.raises(ValueError, match="one value for each pair, so at most 3"):
        tw.rope(x, x, x)
    with pytest.raises(ValueError, match="sin must broadcast"):
        tw.rope(x, x[:, :3], x[:, :2])
