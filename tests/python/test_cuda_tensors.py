"""PyTorch's CUDA tensors. These need a real GPU; scripts/gpu-check runs them."""

import pytest
import torch

import tilewright as tw

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def attend(q, k):
    return tw.attention(q, k, k, causal=True)


def inputs():
    return [torch.randn(2, rows, 64, dtype=torch.float16, device="cuda") for rows in (70, 1000)]


def check(result, q, k):
    torch.testing.assert_close(result.cpu(), attend(q.cpu(), k.cpu()), atol=2e-3, rtol=2e-3)


def test_ops_follow_the_current_stream():
    q, k = inputs()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        result = attend(q.mul_(2), k)
    torch.cuda.synchronize()
    check(result, q, k)


def test_an_owned_tensor_is_ordered_with_every_stream():
    ones = torch.ones(1, device="cuda")
    x = tw.to(ones, "cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        tw.add(ones, x, out=x)
    tw.mul(x, 10, out=x)
    torch.cuda._sleep(100_000_000)
    tw.mul(x, 10, out=x)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert tw.add(ones, x).item() == 201


def test_a_graph_captures_the_calls():
    q, k = inputs()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = attend(q, k)
    q.normal_()
    graph.replay()
    check(result, q, k)


def test_a_bad_index_is_reported_later():
    x = torch.ones(3, device="cuda")
    tw.gather(x, 0, torch.tensor([7], device="cuda"))
    with pytest.raises(IndexError, match="index 7 is out of range for size 3"):
        tw.synchronize("cuda")


def test_the_drop_in_takes_cuda_tensors_when_asked():
    x, index = torch.randn(5, 3, device="cuda"), torch.tensor([4, 0], device="cuda")
    tw.torch.report(reset=True)
    with tw.torch.enabled(devices=["cuda"]):
        rows = x.index_select(0, index)
    assert torch.equal(rows, x[index])
    assert tw.torch.report()["index_select"].ran == 1
