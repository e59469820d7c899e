import pytest
import torch

import tilewright as tw


def plain_attention(q, k, v, biases=(), sinks=None, softcap=None, causal=False):
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + sum(biases)
    rows, keys = scores.shape[-2:]
    if causal:
        scores = scores + torch.full((rows, keys), -torch.inf).triu(keys - rows + 1)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., :keys] @ v, scores.logsumexp(-1)


def compare(ours, plain, shapes, dtype=torch.float32):
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    results = ours(*inputs)
    weights = [torch.randn_like(result) for result in results]
    torch.autograd.backward(results, weights)
    torch.autograd.backward(plain(*exact), [weight.double() for weight in weights])
    for x, reference in zip(inputs, exact, strict=True):
        bound = max(2 * torch.finfo(dtype).eps, 1e-5) * reference.grad.abs().max().item()
        torch.testing.assert_close(x.grad.double(), reference.grad, atol=bound, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{}, {"causal": True, "softcap": 2.0}], ids=str)
def test_gradients_match_float64_autograd(dtype, options):
    compare(
        lambda q, k, v, a, b, s: tw.attention(
            q, k, v, bias=[a, b], sinks=s, return_lse=True, **options
        ),
        lambda q, k, v, a, b, s: plain_attention(q, k, v, [a, b], s, **options),
        [(2, 4, 150, 24), (1, 2, 300, 24), (2, 2, 300, 9), (2, 1, 1, 300), (4, 150, 300), (4,)],
        dtype,
    )


def test_packed_gradients():
    rows, keys = [200, 0, 3], [300, 4, 150]

    def plain(q, k, v):
        parts = zip(q.split(rows), k.split(keys), v.split(keys), strict=True)
        outs = [plain_attention(*(x.transpose(0, 1) for x in part))[0] for part in parts]
        return [torch.cat(outs, 1).transpose(0, 1)]

    compare(
        lambda *qkv: [tw.attention_varlen(*qkv, [0, 200, 200, 203], [0, 300, 304, 454])],
        plain,
        [(203, 2, 8), (454, 1, 8), (454, 1, 8)],
    )


def test_shared_pages_sum_their_gradients():
    table = torch.tensor([[2, 0], [2, 3]])
    compare(
        lambda q, k, v: [tw.attention_paged(q, k, v, table, [10, 10])],
        lambda q, *pages: plain_attention(
            q, *(x[table].flatten(1, 2).transpose(1, 2) for x in pages)
        )[:1],
        [(2, 4, 3, 8), (4, 5, 2, 8), (4, 5, 2, 8)],
    )


def test_the_direct_call_takes_numpy_and_a_quantised_cache():
    q, k, bias = torch.randn(2, 5, 32), torch.randn(2, 7, 32), torch.randn(7)
    blocks = tw.cast(k.numpy(), "q8_0")
    arguments, options = (q.numpy(), blocks, blocks), {"bias": [bias.numpy()]}
    out, lse = tw.attention(*arguments, return_lse=True, **options)
    gradients = tw.attention_backward(out, *arguments, out, lse, **options)

    k = torch.from_numpy(tw.cast(blocks, "float32"))
    plain = plain_attention(q.requires_grad_(), k, k, [bias.requires_grad_()])[0]
    expected = torch.autograd.grad(plain, (q, bias), plain)
    torch.testing.assert_close([*map(torch.tensor, (gradients.q, *gradients.bias))], [*expected])
    assert gradients.k is gradients.sinks is None


def test_gradients_that_do_not_exist_are_refused():
    x = torch.ones(1, 2, 2, requires_grad=True)
    with pytest.raises(NotImplementedError, match="alibi_slopes has no gradient"):
        tw.attention(x, x, x, alibi_slopes=x[:, 0, 0])
    with pytest.raises(NotImplementedError, match="k requires grad"):
        tw.attention(x.detach().numpy(), x, x)
    (gradient,) = torch.autograd.grad(tw.attention(x, x, x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        gradient.sum().backward()


def test_memory_is_linear(run_python):
    code = """
        import resource, numpy as np, tilewright as tw
        x = np.ones((12000, 16), "f")
        out, lse = tw.attention(x, x, x, return_lse=True)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        tw.attention_backward(x, x, x, x, out, lse)
        print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
    """
    assert int(run_python(code)) < 32  # The scores would take 549 MiB.


def test_overwriting_a_quantised_cache_is_noticed():
    x = torch.randn(2, 32)
    blocks = tw.cast(x, "q8_0")
    loss = tw.attention(x.clone().requires_grad_(), blocks, x).sum()
    tw.copy(-x, out=blocks)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_forward_mode_is_refused():
    with torch.autograd.forward_ad.dual_level():
        x = torch.autograd.forward_ad.make_dual(torch.ones(2, 2), torch.ones(2, 2))
        with pytest.raises(NotImplementedError, match="forward-mode tangent"):
            tw.attention(x, x, x)


def test_a_second_derivative_is_refused():
    q = torch.randn(2, 5, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(tw.attention(q, q, q).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="autograd formula"):
        gradient.sum().backward()


def test_a_key_with_all_the_weight_gives_the_scores_no_gradient():
    q, k, v = (torch.randn(2, rows, 72, requires_grad=True) for rows in (70, 1, 1))
    tw.attention(q, k, v).backward(torch.randn(2, 70, 72))
    assert not q.grad.any()
    assert not k.grad.any()


def test_each_row_of_weights_sums_to_one_after_the_decode_kernel():
    torch.manual_seed(0)
    q, k = 6 * torch.randn(64, 1, 64), 6 * torch.randn(64, 20, 64)
    v = torch.randn(64, 20, 8, requires_grad=True)
    tw.attention(q, k, v).sum().backward()
    torch.testing.assert_close(v.grad.sum(1), torch.ones(64, 8), rtol=0, atol=5e-7)


@pytest.mark.parametrize("rows", [2, 40])
def test_a_merged_lse_gives_the_gradients_of_a_part(rows):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, length, 16) for length in (rows, 30, 30))
    out, lse = tw.attention(q, k, v, return_lse=True)
    whole = tw.attention_backward(out, q, k, v, out, lse)
    part = tw.attention_backward(out, q, k[:, :10], v[:, :10], out, lse)
    torch.testing.assert_close(part.v, whole.v[:, :10])
