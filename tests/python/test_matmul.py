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


def test_half_precision_sums_in_float32():
    ones = np.ones(60000, np.float16)
    assert tw.matmul(ones, ones) == 60000


def test_bad_arguments():
    x = torch.ones(2, 3)
    with pytest.raises(ValueError, match="matmul: b must have 3 terms"):
        tw.matmul(x, x)
    with pytest.raises(TypeError, match="linear: weight must be float32, got float16"):
        tw.linear(x, x.half())
    with pytest.raises(NotImplementedError, match="float32, float16 or bfloat16"):
        tw.matmul(x.double(), x.double().T)
