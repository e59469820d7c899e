"""The direct API under torch.compile."""

import pytest
import torch

import tilewright as tw

gate = tw.fuse(lambda x, g, b: (x * tw.sigmoid(g) + b, tw.cast(g > 0.5, "int32")))
INDEX = torch.tensor([2, 0])
TABLE = torch.tensor([[1], [0]])
LENGTHS = torch.tensor([3, 2])
OFFSETS = torch.tensor([0, 1, 2])


def with_out(x):
    return tw.add(x, 1, out=torch.empty_like(x)), tw.copy(x[0], out=torch.empty_like(x).half())


def paged(x):
    pages = tw.cast(x.transpose(1, 2), "q8_0")
    values = x.transpose(1, 2).clone()
    tw.append_kv(x[:, :, :1], x[:, :, 1:2], pages, values, TABLE, LENGTHS)
    return tw.attention_paged(x, pages, values, TABLE, LENGTHS), tw.cast(pages, torch.float32)


def backward(x):
    out, lse = tw.attention(x, x, x, bias=x[..., :4], return_lse=True)
    return tuple(tw.attention_backward(x, x, x, x, out, lse, bias=x[..., :4]))[:4]


CALLS = {
    "attention": lambda x: tw.attention(x, x[:1], x, causal=True, window=(2, None), scale=0.5),
    "lists": lambda x: tw.attention(x, x, x, kv_lengths=[1, 3], sinks=[0.5, 1.0, 2.0]),
    "merge": lambda x: tw.merge_attention([x, x + 1], [x[..., 0], x[..., 1]]),
    "varlen": lambda x: tw.attention_varlen(x[:, 0], x[:, 1], x[:, 2], OFFSETS, OFFSETS),
    "paged": paged,
    "backward": backward,
    "elementwise": lambda x: (tw.add(x, x[0], 2), tw.gelu(x.half()), tw.clamp(x, -1, 0.5)),
    "where": lambda x: tw.where(tw.gt(x, 0), x.mT.contiguous().mT, 1),
    "fuse": lambda x: gate(x, x[0], 1.5),
    "copy": lambda x: (tw.copy(x.mT), tw.cast(x, torch.bfloat16), tw.scale(x.int(), 0.5, 1)),
    "out": with_out,
    "gather": lambda x: (tw.gather(x[0, 0, 0], 0, INDEX), tw.index_select(x, -1, INDEX)),
    "scatter": lambda x: tw.scatter(x[0, 0, 0], 0, INDEX, 2.0, "sum"),
    "updates": lambda x: (
        tw.index_add(x, 1, INDEX, x[:, :2]),
        tw.select_scatter(x, x[1], 0, 0),
        tw.slice_scatter(x, x[:, :1], 1, 2),
    ),
    "loss": lambda x: (
        tw.nll_loss(x[:, 0, 0], INDEX),
        tw.nll_loss_backward(x[0, 0, 0, 0], x[:, 0, 0], INDEX),
    ),
    "products": lambda x: (tw.matmul(x, x.mT), tw.linear(x, x[0, 0], x[0, 0, :, 0])),
}


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_gives_the_eager_result(name):
    x = torch.randn(2, 3, 4, 32)
    compiled = torch.compile(CALLS[name], fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), CALLS[name](x), rtol=0, atol=0)


def test_inductor_with_dynamic_shapes_and_gradients():
    def loss(x):
        return tw.attention(x, x, x, causal=True).square().sum()

    compiled = torch.compile(loss, fullgraph=True, dynamic=True)
    for rows in (5, 9):
        x = torch.randn(2, rows, 3, 8).transpose(1, 2).requires_grad_()
        torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled, loss)))


def test_the_first_use_may_be_inside_the_compiler(run_python):
    code = """
        import torch, tilewright as tw
        twice = torch.compile(lambda x: tw.add(x, x), fullgraph=True, backend="eager")
        print(twice(torch.ones(2)).tolist())
    """
    assert run_python(code) == "[2.0, 2.0]"


def test_a_compiled_append_does_not_drop_a_gradient():
    def append(x):
        tw.append_kv(x, x, *torch.zeros(2, 2, 4, 1, 8), TABLE, LENGTHS)

    with pytest.raises(NotImplementedError, match="requires grad"):
        torch.compile(append, backend="eager")(torch.ones(2, 1, 1, 8, requires_grad=True))
