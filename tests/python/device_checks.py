"""The Python API on a device without a framework. test_devices.py runs it for each kind."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import _native


def check_views(device):
    host = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
    x = tw.copy(tw.to(host, device), out=tw.empty(host.shape, "float32", device))
    assert (x.shape, x.dtype, x.device) == (host.shape, "float32", device)
    for key in [1, np.s_[..., ::-2], np.s_[None, 1:3, -1], np.s_[2:2], (0, 0, 0)]:
        np.testing.assert_array_equal(tw.to(x[key], "cpu"), host[key])
    np.testing.assert_array_equal(tw.to(x.permute(2, 0, -2), "cpu"), host.transpose(2, 0, 1))
    for bad, error in [(4, IndexError), ((0, 0, 0, 0), IndexError), ([0], TypeError)]:
        with pytest.raises(error):
            x[bad]
    with pytest.raises(ValueError, match="each of the 3 axes once"):
        x.permute(0, 0, 1)


def check_ops(device):
    rng = np.random.default_rng(0)
    host = rng.standard_normal((2, 40, 32)).astype(np.float16), np.array([3, 1]), np.array([9])

    def compute(x, index, lengths):
        blocks = tw.cast(x, "q8_0")
        tw.scale(x[0], 2, out=x[1])
        return [
            tw.attention(x, x, x, causal=True, kv_lengths=lengths),
            tw.attention(x[:, :1], blocks, blocks),
            tw.fuse(lambda a, b: a * tw.sigmoid(b) + 1)(x, x[0, 0]),
            tw.index_add(x, 1, index, x[:, :2]),
            tw.index_add(x, 1, index, x[:, :2], ordered=False),
        ]

    results = compute(*(tw.to(x, device) for x in host))
    for result, expected in zip(results, compute(*host), strict=True):
        assert result.device == device
        np.testing.assert_allclose(tw.to(result, "cpu"), expected, atol=4e-3, rtol=4e-3)


def check_order(device):
    x, index = tw.to(np.zeros(2, "f"), device), tw.to(np.array([1, 1, 1]), device)
    for ordered in (True, False):
        assert tw.to(tw.scatter(x, 0, index, 2, "amax", ordered=ordered), "cpu").tolist() == [0, 2]
        tw.scatter(x, 0, index, 2, ordered=ordered)
        assert ("atomic" in _native.last_kernel()) == (device != "cpu" and not ordered)
    with pytest.raises(TypeError, match="ordered must be True or False, got 'no'"):
        tw.scatter(x, 0, index, 2, ordered="no")


def check_errors(device):
    x = tw.to(np.ones(3, "f"), device)
    with pytest.raises(IndexError, match=r"index 7 .*out of range for size 3"):
        tw.to(tw.gather(x, 0, tw.to(np.array([7]), device)), "cpu")
    tw.synchronize(device)
    with pytest.raises(MemoryError):
        tw.empty(2**45, "float32", device)
    if device != "cpu":
        with pytest.raises(ValueError, match=f"must be on {device}, got cpu"):
            tw.add(x, np.ones(3, "f"))
        for op in (tw.rms_norm, tw.layer_norm, tw.softmax, lambda x: tw.rope(x, x[:1], x[:1])):
            with pytest.raises(NotImplementedError, match="no such kernel"):
                op(x)


def check_all(device):
    for check in (check_views, check_ops, check_order, check_errors):
        check(device)
    print("passed")
