"""Kept plans, and calls that plans once refused for no reason."""

import itertools

import numpy as np
import pytest
import torch

import tilewright as tw


def test_a_kept_plan_follows_addresses_layouts_and_numbers():
    fused = tw.fuse(lambda a, b, c: a * b + c)
    random = np.random.default_rng(0)
    for _ in range(300):
        memory = random.integers(-9, 9, 200).astype(random.choice(["f4", "i4"]))
        a, b, out = (
            memory[start :: random.choice([1, 2])][:40] for start in random.choice([0, 1, 100], 3)
        )
        number = random.integers(3).item()
        expected = a * b + number
        assert np.array_equal(fused(a, b, number), expected)
        assert np.array_equal(fused(a, b, number, out=out), expected)


def test_a_kept_plan_still_checks_each_call():
    x = np.ones(4, np.float32)
    tw.neg(x, out=x.copy())
    with pytest.raises(ValueError, match="multiple of its element size"):
        tw.neg(np.zeros(17, np.uint8)[1:].view(np.float32), out=x)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="writable"):
        tw.neg(x, out=x)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "int64", "float16", "float32"])
def test_scale_is_the_same_inside_fuse(dtype):
    x = tw.cast(torch.tensor([100, -3, 0, 2**24 + 1, 77]), dtype)
    by_arguments = tw.fuse(lambda a, factor, bias: tw.scale(a, factor, bias))
    for factor, bias in itertools.product((2, 0.1, True), (0.0, 0.5, 3)):
        by_constants = tw.fuse(lambda a, f=factor, b=bias: tw.scale(a, f, b))
        then_more = tw.fuse(lambda a, f=factor, b=bias: tw.cast(tw.scale(a, f, b), dtype=x.dtype))
        expected = tw.scale(x, factor, bias)
        for result in (by_constants(x), by_arguments(x, factor, bias)):
            torch.testing.assert_close(result, expected, rtol=0, atol=0)
        torch.testing.assert_close(then_more(x), tw.cast(expected, dtype), rtol=0, atol=0)
        for stored in (torch.int16, torch.float64):
            outs = torch.empty(2, 5, dtype=stored)
            assert by_constants(x, out=outs[0]).equal(tw.scale(x, factor, bias, out=outs[1]))


def test_scale_widens_an_integer_before_it_multiplies():
    assert tw.fuse(lambda a: tw.scale(a, 2, 0.5))(np.int8([100])) == 200.5


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
@pytest.mark.parametrize("shape", [(2, 0, 32), (0, 2, 64), (2, 3, 0)])
def test_empty_quantised_tensors(zeros, shape):
    blocks = tw.cast(tw.cast(zeros(shape), "float32"), "q8_0")
    assert tw.cast(tw.copy(blocks), "float16").shape == blocks.shape == shape
    if shape[1] == 0:
        assert not tw.attention(np.ones((2, 1, 32), "f4"), blocks, blocks).any()


def test_lists_take_the_dtype_that_their_option_needs():
    x = np.random.default_rng(0).random((2, 3, 8), np.float32)
    whole = tw.attention(x, x, x, sinks=[0, 1], alibi_slopes=(1, 2))
    assert np.array_equal(whole, tw.attention(x, x, x, sinks=[0.0, 1.0], alibi_slopes=(1.0, 2.0)))
    none = np.zeros((0, 2, 3, 8), np.float32)
    assert tw.attention(none, none, none, kv_lengths=[]).shape == none.shape
    pages = x[None].swapaxes(1, 2)
    assert not tw.attention_paged(x[None], pages, pages, [[]], [0]).any()
    with pytest.raises(TypeError, match="kv_lengths must be int32 or int64"):
        tw.attention(x, x, x, kv_lengths=[1.5])


def test_the_report_gives_the_reason_of_a_refusal():
    misaligned = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1)
    with tw.torch.enabled(only="index_select"):
        tw.torch.report(reset=True)
        misaligned.index_select(0, torch.tensor([0]))
    assert "x must start at a multiple of its element size" in str(tw.torch.report(reset=True))
