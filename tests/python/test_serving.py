"""Packed, paged and quantised attention. The conformance suite compares them with the reference."""

import runpy
from itertools import accumulate
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import tilewright as tw

EXAMPLES = Path(__file__).parents[2] / "examples"


def offsets(lengths):
    return [0, *accumulate(lengths)]


@pytest.fixture
def _threads():
    before = tw.get_num_threads()
    yield
    tw.set_num_threads(before)


@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(torch.float32, "exact"), (torch.bfloat16, "exact"), (torch.float16, "fast")],
    ids=str,
)
@pytest.mark.parametrize("page_size", [1, 16])
def test_a_request_has_the_same_bits_in_any_batch(dtype, precision, page_size):
    options = {"causal": True, "precision": precision}
    rows, keys = [1, 300, 0, 3, 1, 40], [2500, 300, 7, 1100, 0, 1500]
    q, k, v = (
        torch.randn(sum(lengths), heads, 32, dtype=dtype)
        for lengths, heads in ((rows, 4), (keys, 2), (keys, 2))
    )
    parts = zip(q.split(rows), k.split(keys), v.split(keys), strict=True)
    alone = [tw.attention(*(x.transpose(0, 1) for x in part), **options) for part in parts]
    expected = torch.cat(alone, 1).transpose(0, 1)

    width = -(-max(keys) // page_size)
    table = torch.randperm(len(keys) * width).view(-1, width)
    pages = torch.full((2, table.numel(), page_size, 2, 32), torch.nan, dtype=dtype)
    tw.append_kv(k, v, *pages, table, keys, q_offsets=offsets(keys))
    for threads in (1, 2, 5):
        tw.set_num_threads(threads)
        packed = tw.attention_varlen(q, k, v, offsets(rows), offsets(keys), **options)
        paged = tw.attention_paged(q, *pages, table, keys, q_offsets=offsets(rows), **options)
        assert torch.equal(packed, expected)
        assert torch.equal(paged, expected)


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_fast_decode_over_quantised_keys(name):
    q, k = torch.randn(7, 1, 128), tw.cast(torch.randn(1, 99, 128), name)
    q[1], q[2, 0, 70], q[3] = 0, torch.nan, 1e-38
    fast, exact = (tw.attention(q, k, k, precision=each) for each in ("fast", "exact"))
    torch.testing.assert_close(fast, exact, rtol=0, atol=2e-4, equal_nan=True)


def test_requests_share_pages():
    pages, q = np.random.default_rng(0).random((3, 4, 1, 8), "f"), np.ones((2, 1, 1, 8), "f")
    out = tw.attention_paged(q, pages, pages, [[2, 0], [2, 1]], [8, 6])
    second = np.concatenate([pages[2], pages[1, :2]])[:, 0]
    np.testing.assert_array_equal(out[1, 0], tw.attention(q[1, 0], second, second))


@pytest.mark.parametrize("page", [-1, 3, 2**40])
def test_a_bad_page_writes_nothing(page):
    pages, new = torch.zeros(2, 3, 4, 1, 8), torch.ones(2, 1, 1, 8)
    message = rf"page_table must be 0 to 2, got {page} at \[1, 1\]"
    with pytest.raises(IndexError, match=message):
        tw.append_kv(new, new, *pages, [[0, 99], [1, page]], [1, 5])
    with pytest.raises(IndexError, match=message):
        tw.attention_paged(new, *pages, [[0, 99], [1, page]], [1, 5], out=new)
    assert pages.eq(0).all()
    assert new.eq(1).all()


@pytest.mark.parametrize(
    ("q_offsets", "kv_offsets", "options", "message"),
    [
        ([0, 3, 2, 4], [0, 1, 2, 4], {}, "q_offsets must rise"),
        ([0, 3], [0, 4], {}, "q_offsets must run from 0 to 4, got 0 to 3"),
        ([0, 4], [0, 5], {}, "kv_offsets must rise from 0 to at most 4, got 5"),
        ([0, 4], [0, 2, 4], {}, "kv_offsets must describe 1 sequences, got 2"),
        ([0, 1, 4], [0, 1, 4], {"kv_lengths": [2, 2]}, "kv_lengths must be 0 to 1, got 2"),
        ([0, 1, 4], [0, 1, 4], {"bias": torch.ones(2, 3)}, "must cover the 3 rows and 3 keys"),
    ],
)
def test_bad_offsets(q_offsets, kv_offsets, options, message):
    x = torch.ones(4, 1, 8)
    with pytest.raises(ValueError, match=message):
        tw.attention_varlen(x, x, x, q_offsets, kv_offsets, **options)


def test_append_needs_lengths_that_count_the_new_keys():
    new = torch.ones(1, 1, 3, 8)
    with pytest.raises(ValueError, match="must count the 3 new keys of sequence 0, got 2"):
        tw.append_kv(new, new, *torch.zeros(2, 1, 4, 1, 8), [[0]], [2])


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_blocks_are_ggufs_bytes(name):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((400, 96)) * 10 ** rng.uniform(-9, 4, (400, 1))).astype("f")
    x[:100] = np.clip(rng.integers(-300, 300, (100, 96)) / 2, -127, 127)
    x[100] = 0
    kind = gguf.GGMLQuantizationType[name.upper()]
    ours = tw.cast(x, name)
    assert ours.shape == x.shape
    np.testing.assert_array_equal(ours.data, gguf.quantize(x, kind))
    np.testing.assert_array_equal(tw.cast(ours, "float32"), gguf.dequantize(ours.data, kind))


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_block_that_is_not_finite_stays_so(name, poison):
    x = torch.ones(64)
    x[40] = poison
    back = tw.copy(tw.cast(x, name), out=torch.empty(64))
    assert back[:32].isfinite().all()
    assert back[32:].isnan().all()


def test_bad_quantised_arguments():
    blocks = tw.cast(torch.ones(2, 32), "q4_0")
    with pytest.raises(ValueError, match="multiple of 32 values"):
        tw.cast(torch.ones(33), "q8_0")
    with pytest.raises(ValueError, match="whole blocks of 34 bytes"):
        tw.copy(tw.Quantized(blocks.data, "q8_0"))
    with pytest.raises(TypeError, match="must not be quantised"):
        tw.add(blocks, 1)
    with pytest.raises(TypeError, match="q must be floating-point"):
        tw.attention(blocks, blocks, blocks)


@pytest.mark.parametrize("example", ["continuous_batching", "alphafold_attention"])
def test_the_examples_agree_with_pytorch(example, capsys):
    runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
    assert "matches PyTorch" in capsys.readouterr().out


def test_a_slice_of_an_owned_cache_is_where_it_should_be():
    cache = tw.empty((3, 32), "q8_0")
    tw.copy(np.full((3, 32), 127, "f"), out=cache)
    tw.copy(np.zeros(32, "f"), out=tw.Quantized(cache.data[1], "q8_0"))
    assert tw.to(tw.cast(cache, "float32"), "cpu")[:, 0].tolist() == [127, 0, 127]
