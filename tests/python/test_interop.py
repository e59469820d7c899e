import ml_dtypes
import numpy as np
import pytest
import torch

import tilewright as tw


class Foreign:
    """Offers nothing but DLPack, as it was before version 1."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__()


class ForeignWithNamespace(Foreign):
    def __array_namespace__(self):
        return self

    @staticmethod
    def from_dlpack(source):
        return ForeignWithNamespace(torch.from_dlpack(source))


def attend(x, **options):
    return tw.attention(x, x, x, **options)


def test_the_result_is_of_the_first_inputs_kind():
    x = torch.randn(2, 5, 8).bfloat16()
    expected = attend(x)
    array = x.float().numpy().astype(ml_dtypes.bfloat16)
    for first in (array, Foreign(x)):
        result = tw.attention(first, x, x)
        assert result.dtype == ml_dtypes.bfloat16
        assert np.array_equal(result.astype(np.float32), expected.float())
    assert torch.equal(attend(ForeignWithNamespace(x)).tensor, expected)


def test_out_is_written_in_place_and_returned():
    x = np.random.default_rng(0).random((2, 5, 8), np.float32)[:, ::-1]
    x.flags.writeable = False
    out = Foreign(torch.zeros(8, 5, 2).permute(2, 1, 0))
    assert attend(x, out=out) is out
    assert np.array_equal(out.tensor, attend(x.copy()))
    with pytest.raises(ValueError, match="out must be writable"):
        attend(x, out=x)


@pytest.mark.parametrize(
    ("x", "error"),
    [
        (np.ones((2, 2), ">f4"), TypeError),
        (np.ones((2, 2), np.complex64), TypeError),
        (np.ma.ones((2, 2), np.float32), TypeError),
        (np.zeros((2, 2), "f4,u1")["f0"], ValueError),
        (np.zeros(17, np.uint8)[1:].view(np.float32).reshape(2, 2), ValueError),
        (np.ones((1,) * 9, np.float32), ValueError),
        (torch.eye(2).to_sparse(), TypeError),
        (torch.ones(2, 2, device="meta"), TypeError),
    ],
)
def test_tensors_that_cannot_be_read_are_refused(x, error):
    with pytest.raises(error, match="attention: q "):
        attend(x)


def test_a_lazily_negated_view_keeps_its_sign():
    x = torch.randn(3, 4, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    assert torch.equal(attend(x), attend(x.resolve_neg()))


def test_gradients_are_never_dropped_or_corrupted():
    weight = torch.ones(2, 2, requires_grad=True)
    with pytest.raises(NotImplementedError, match="requires grad"):
        tw.merge_attention([weight], [torch.zeros(2)])
    with torch.no_grad():
        assert attend(weight).eq(1).all()

    saved = torch.ones(2, 2)
    loss = (weight * saved).sum()
    attend(torch.zeros(2, 2), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert attend(saved, out=torch.ones(2, 2)).eq(0).all()


def test_numpy_alone_imports_nothing_else(run_python):
    loaded = run_python("""
        import sys, numpy as np, tilewright as tw
        tw.attention(*np.ones((3, 2, 2), np.float32))
        print({"torch", "ml_dtypes", "rich"} & set(sys.modules))
    """)
    assert loaded == "set()"
