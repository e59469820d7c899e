import random

import numpy as np
import pytest
import torch
from tensors import FLOATS, broadcastable, random_tensor

import tilewright as tw


def check(result, exact):
    bound = torch.finfo(result.dtype).eps
    torch.testing.assert_close(result.double(), exact, rtol=bound, atol=1e-3)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_random_products_match_pytorch(dtype):
    rng = random.Random(0)
    for _ in range(100):
        batch = rng.choice([[], [2], [3, 2]])
        m, n, k = (rng.choice([0, 1, 2, 9, 33, 70]) for _ in range(3))
        a = random_tensor(rng, rng.choice([[k], [*broadcastable(rng, batch), m, k]]), dtype)
        b = random_tensor(rng, rng.choice([[k], [*broadcastable(rng, batch), k, n]]), dtype)
        check(tw.matmul(a, b), a.double() @ b.double())
        weight, bias = random_tensor(rng, [n, k], dtype), random_tensor(rng, [n], dtype)
        check(tw.linear(a, weight, bias), a.double() @ weight.double().T + bias.double())


def test_the_layout_of_the_result_changes_no_bit():
    rng = random.Random(0)
    shapes = [(2, 7, 13, 64), (40, 3, 5, 2), (2, 3, 20000, 2), (100, 3, 3, 3), (3, 2, 70, 5)]
    shapes += [[rng.choice([1, 2, 3, 7, 40, 70]) for _ in range(4)] for _ in range(60)]
    for batch, m, k, n in shapes:
        for b in (torch.randn(k, n), torch.randn(n, k).T, torch.randn(batch, k, n)):
            a = torch.randn(batch, m, k)
            expected = tw.matmul(a, b)
            for out in (
                torch.empty(m, batch, n).transpose(0, 1),
                torch.empty(n, m, batch).permute(2, 1, 0),
            ):
                assert torch.equal(tw.matmul(a, b, out=out), expected), (batch, m, k, n)


@pytest.mark.parametrize(
    ("a", "b", "kernel"),
    [
        ((5000, 1, 16), (5000, 16, 1), "tiny"),
        ((300, 4, 4), (300, 4, 4), "tiny"),
        ((5000, 3), (3, 3), "tiny"),
        ((5000, 12), (12, 2), "tiny"),
        ((70, 4), (4, 1100), "small"),
        ((3, 300_000), (300_000, 3), "long_sums"),
    ],
)
def test_odd_shapes_take_their_own_kernels(a, b, kernel):
    a, b = torch.randn(a), torch.randn(b)
    check(tw.matmul(a, b), a.double() @ b.double())
    assert tw.last_kernel().split(".")[1] == kernel


def test_half_precision_sums_in_float32():
    ones = np.ones(60000, np.float16)
    assert tw.matmul(ones, ones) == 60000


def test_bad_arguments():
    x = torch.ones(2, 3)
    with pytest.raises(ValueError, match="matmul: b must have 3 terms"):
        tw.matmul(x, x)
    with pytest.raises(TypeError, match="matmul: b must be float32, got float16"):
        tw.matmul(x, x.half().T)
    with pytest.raises(TypeError, match="linear: weight must be float32, got int32"):
        tw.linear(x, x.int())
    with pytest.raises(NotImplementedError, match="float32, float16 or bfloat16"):
        tw.matmul(x.double(), x.double().T)
