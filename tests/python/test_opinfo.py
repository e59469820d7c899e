"""PyTorch's own samples and error inputs, with and without the drop-in."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import tilewright as tw
from tilewright.torch._overrides import OVERRIDES

FUNCTIONAL = ("scaled_dot_product_attention", "nll_loss", "gelu", "silu")
OURS_BY_NAME = {f"nn.functional.{op}" if op in FUNCTIONAL else op: op for op in OVERRIDES} | {
    "nn.functional.linear": "addmm",
    "matmul": "mm",
}
INFOS = [info for info in op_db if info.name in OURS_BY_NAME]
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool)
NARROW_FLOATS_ONLY = ("mm", "addmm", "bmm", "gelu", "silu")


def describe(info):
    return f"{info.name}.{info.variant_test_name}".rstrip(".")


def duplicate(value):
    """A copy with the same strides and offset."""
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.untyped_storage().clone()
    copy = value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())
    return copy.requires_grad_(value.requires_grad)


def widen(value):
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return value
    return value.detach().double().requires_grad_(value.requires_grad)


def outcome(function, arguments, in_place):
    """The result and the gradients, or the error."""
    first, args, kwargs = arguments = tree_map(duplicate, arguments)
    leaves = [x for x in tree_leaves(arguments) if getattr(x, "requires_grad", False)]
    torch.manual_seed(0)
    try:
        result = function(first * 1 if in_place and leaves else first, *args, **kwargs)
        if not result.requires_grad:
            return [result]
        # Every dtype holds these exactly.
        weights = torch.linspace(-1, 1, result.numel()).mul(64).round().div(64)
        weights = weights.view(result.shape).to(result.dtype)
        return [result, *torch.autograd.grad(result, leaves, weights, allow_unused=True)]
    except Exception as error:
        return type(error), str(error).split("\nException raised from")[0]


def largest_score(q, k, *_):
    """A bound on attention's scores."""
    if not q.numel() or not k.numel():
        return 0
    return (
        q.double().norm(dim=-1).max() * k.double().norm(dim=-1).max() / q.shape[-1] ** 0.5
    ).item()


def compare(function, sample, in_place=False, score=0):
    arguments = (sample.input, sample.args, sample.kwargs)
    expected = outcome(function, arguments, in_place)
    with tw.torch.enabled(only=OVERRIDES, force=True):
        actual = outcome(function, arguments, in_place)
    if isinstance(expected, tuple) or isinstance(actual, tuple):
        assert actual == expected
        return
    assert actual[0].stride() == expected[0].stride()
    exact = outcome(function, tree_map(widen, arguments), in_place)
    for ours, theirs, truth in zip(actual, expected, exact, strict=True):
        if theirs is None or not theirs.is_floating_point() or not theirs.numel():
            torch.testing.assert_close(ours, theirs)
        else:
            assert_as_accurate(ours, theirs, truth, score)


def assert_as_accurate(ours, theirs, exact, score=0):
    """No further from the float64 result than PyTorch is, plus a rounding of the largest value.

    Attention also rounds its scores to float32, and exp makes that error a relative one.
    """
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    finite = theirs.isfinite() & exact.isfinite()
    torch.testing.assert_close(ours[~finite], theirs[~finite], equal_nan=True)
    if finite.any():
        ours, theirs, exact = (x.detach()[finite] for x in (ours, theirs, exact))
        unit = torch.finfo(ours.dtype).eps + torch.finfo(torch.float32).eps / 2 * score
        rounding = unit * exact.abs().max()
        assert (ours - exact).abs().max() <= (theirs - exact).abs().max() + rounding


def test_an_error_of_two_percent_is_caught():
    exact = torch.linspace(-1, 1, 50, dtype=torch.float64)
    with pytest.raises(AssertionError):
        assert_as_accurate((exact * 1.02).bfloat16(), exact.bfloat16(), exact)


def test_every_op_has_samples():
    assert {OURS_BY_NAME[info.name] for info in INFOS} == set(OVERRIDES)


@pytest.mark.parametrize("info", INFOS, ids=describe)
def test_samples_give_the_same_results_and_gradients(info):
    op = OURS_BY_NAME[info.name]
    for dtype in info.supported_dtypes("cpu") & set(DTYPES):
        tw.torch.report(reset=True)
        for sample in info.sample_inputs("cpu", dtype, requires_grad=dtype.is_floating_point):
            is_attention = op == "scaled_dot_product_attention"
            score = largest_score(sample.input, *sample.args) if is_attention else 0
            compare(info.op, sample, score=score)
            # We leave scaled sums to PyTorch, so these samples run again without the factors.
            if [sample.kwargs.pop(name) for name in ("alpha", "beta") if name in sample.kwargs]:
                compare(info.op, sample)
            if info.inplace_variant and not sample.broadcasts_input:
                compare(info.inplace_variant, sample, in_place=True)
        is_served = dtype.is_floating_point or op not in NARROW_FLOATS_ONLY
        assert tw.torch.report()[op].ran or not is_served, dtype


@pytest.mark.parametrize("info", [info for info in INFOS if info.error_inputs_func], ids=describe)
def test_error_inputs_give_the_same_errors(info):
    with tw.torch.enabled(only=OVERRIDES, force=True):
        for error in info.error_inputs("cpu"):
            sample = error.sample_input
            with pytest.raises(error.error_type, match=error.error_regex or None):
                info.op(sample.input, *sample.args, **sample.kwargs)
