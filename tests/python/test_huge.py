"""Every family on tensors past 2^31 and 2^32 elements: `pytest -m slow`, with 16 GiB of memory.

Most inputs are untouched zero pages, with a few marks where a 32-bit offset would miss them.
"""

import numpy as np
import pytest

import tilewright as tw

pytestmark = pytest.mark.slow
D = 128


@pytest.fixture(params=[2**31, 2**32], ids=["2^31", "2^32"])
def rows(request):
    """As many rows of D as reach a little past the limit."""
    return request.param // D + 64


def marked(rows, dtype):
    x = np.zeros((rows, D), dtype)
    x[-1], x[-65, -1] = np.arange(D), 7
    return x


def test_elementwise(rows):
    x = marked(rows, np.uint8)
    out = tw.add(x, np.ones(D, np.uint8), x[:, -1:])
    assert (out[-1] == np.arange(D) + D).all()
    assert (out[-65, -2:] == (8, 15)).all()
    assert (out[:-65].min(), out[:-65].max()) == (1, 1)
    del out
    x = marked(rows, np.float16)
    assert (tw.add(x, 1, out=x)[-2:] == [np.ones(D), np.arange(D) + 1]).all()


def test_copy(rows):
    x = marked(rows, np.uint8)
    out = tw.copy(x.T)
    assert (out[:, -70:] == x[-70:].T).all()
    assert np.count_nonzero(out) == D
    del out
    assert (tw.cast(x, "float16")[-70:] == x[-70:]).all()
    x = marked(rows, np.float16)
    assert (tw.cast(x, "q8_0").data[-70:] == tw.cast(x[-70:], "q8_0").data).all()


def test_indexing(rows):
    x = marked(rows, np.uint8)
    flat, last = x.ravel(), np.array([x.size - 1, x.size - 3])
    assert tw.gather(flat, 0, last).tolist() == [127, 125]
    assert (tw.index_select(x, 0, np.array([rows - 1], np.int32)) == x[-1]).all()
    out = tw.gather(x, 1, np.broadcast_to(np.arange(D)[::-1], x.shape))
    assert (out[-70:] == x[-70:, ::-1]).all()
    del out
    out = tw.scatter(flat, 0, last, np.ones(2, np.uint8), "sum")
    assert out[-4:].tolist() == [124, 126, 126, 128]
    out = out.reshape(x.shape)
    tw.index_add(out, 0, np.arange(rows)[::-1], x, out=out)
    assert (out[:70] == x[:-71:-1]).all()


def test_nll_loss(rows):
    x, target = marked(rows, np.float16), np.full(rows, D - 1, np.int32)
    assert tw.nll_loss(x, target, reduction="sum") == -134
    gradient = tw.nll_loss_backward(np.ones((), np.float16), x, target, reduction="sum")
    assert gradient[-1, -2:].tolist() == [0, -1]


def test_attention_over_a_huge_cache(rows):
    kv, q = marked(rows, np.float16), np.ones((20, D), np.float16)
    for queries in (q[:1], q):
        assert (tw.attention(queries, kv, kv) == kv[-1]).all()
    pages, table = kv.reshape(-1, 16, 1, D), [[0, rows // 16 - 1]]
    new = np.full((1, 1, 1, D), 200, np.float16)
    assert (tw.attention_paged(new / 200, pages, pages, table, [32]) == kv[-1]).all()
    tw.append_kv(new, new, pages, np.zeros(pages.shape, pages.dtype), table, [31])
    assert (kv[-2] == 200).all()


def test_attention_of_many_queries(rows):
    q, kv = marked(rows, np.float16), np.stack([np.zeros(D), np.ones(D)]).astype(np.float16)
    out, lse = tw.attention(q, kv, kv, return_lse=True)
    assert (out[-2:] == [[0.5], [1]]).all()
    tail = tw.attention_backward(q[-2:], q[-2:], kv, kv, out[-2:], lse[-2:], wanted=["v"]).v
    grad_out = np.zeros(q.shape, q.dtype)
    grad_out[-2:] = q[-2:]
    assert (tw.attention_backward(grad_out, q, kv, kv, out, lse, wanted=["v"]).v == tail).all()
    tw.attention_varlen(
        q[:, None], kv[:, None], kv[:, None], [0, rows - 1, rows], [0, 1, 2], out=out[:, None]
    )
    assert (out[-2:] == [[0], [1]]).all()


def test_matmul(rows):
    weight = marked(rows, np.float16)
    for x in (np.ones((1, D), np.float16), np.ones((16, D), np.float16)):
        out = tw.linear(x, weight)
        assert (out[:, [-66, -65, -1]] == [0, 7, 8128]).all()
    out = tw.matmul(weight[:, -1:], np.ones((1, D), np.float16))
    assert (out[[-66, -65, -1]] == [[0], [7], [127]]).all()
