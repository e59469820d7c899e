"""A number or 0-d tensor that does not fit an integer dtype gives the exact result, or an error."""

import operator

import numpy as np
import pytest

import tilewright as tw

INTEGERS = [np.uint8, np.int8, np.int16, np.int32, np.int64]
EXACT = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
EXACT |= {"maximum": max, "minimum": min}


def ends(dtype):
    return [0, 1] if dtype is np.bool_ else [int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)]


def fits(number, dtype):
    return ends(dtype)[0] <= number <= ends(dtype)[1]


def weak_operands():
    """Each number at or just past the end of a dtype, in each form that does not widen a tensor."""
    near_ends = {end + step for dtype in INTEGERS for end in ends(dtype) for step in (-1, 0, 1)}
    for number in sorted(n for n in near_ends if fits(n, np.int64)):
        yield number, number
        yield from ((number, np.array(number, dtype)) for dtype in INTEGERS if fits(number, dtype))
    yield from ((1, True), (1, np.array(True)))


def routes(op):
    """The op alone, fused, and fused with operands that are computed."""
    computed = tw.fuse(lambda *operands: op(*(tw.maximum(x, x) for x in operands)))
    return op, tw.fuse(op), computed


@pytest.mark.parametrize("dtype", [*INTEGERS, np.bool_])
@pytest.mark.parametrize("name", EXACT)
def test_comparisons_and_bounds_are_exact_or_refused(name, dtype):
    values = [*ends(dtype), 1]
    x = np.array(values, dtype)
    for op in routes(getattr(tw, name)):
        for number, weak in weak_operands():
            for side in (1, -1):
                expected = [EXACT[name](*(value, number)[::side]) for value in values]
                if dtype is np.bool_ or all(fits(result, dtype) for result in expected):
                    assert op(*(x, weak)[::side]).tolist() == expected
                else:
                    with pytest.raises(ValueError, match=f"{name}: .*{x.dtype}, got {number};"):
                        op(*(x, weak)[::side])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_selections_and_powers_take_only_what_fits(dtype):
    x, picks = np.ones(2, dtype), np.array([True, False])
    for where, power in zip(routes(tw.where), routes(tw.pow), strict=True):
        for number, weak in weak_operands():
            if fits(number, dtype):
                assert where(picks, x, weak).tolist() == [1, number]
                assert where(picks, weak, x).tolist() == [number, 1]
                assert power(weak, x).tolist() == [number, number]
                continue
            for op, *operands in (
                (where, picks, x, weak),
                (where, picks, weak, x),
                (power, weak, x),
                (power, x, weak),
            ):
                with pytest.raises(ValueError, match=r"must fit|must not be negative"):
                    op(*operands)


def test_a_loose_clamp_changes_nothing():
    x = np.array([1, 200], np.uint8)
    assert tw.clamp(x, 0, 256).tolist() == [1, 200]
    assert tw.clamp(x, np.array(-1), np.array(256)).dtype == np.uint8
    assert tw.clamp(x.astype(np.int32), max=2**31).tolist() == [1, 200]
    assert tw.fuse(lambda a: tw.clamp(a, -300, 100))(x).tolist() == [1, 100]
    assert tw.lt(np.array(200, np.uint8), 256).item()


def test_a_refused_tensor_leaves_out_as_it_was():
    x = np.ones(1 << 20, np.int8)
    with pytest.raises(ValueError, match="int8, got 1000"):
        tw.maximum(x, np.array(1000), out=x)
    assert (x == 1).all()
