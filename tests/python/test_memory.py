import ctypes
import gc
import sys

import numpy as np
import pytest
import torch

import tilewright as tw


def test_a_failed_allocation_is_a_memory_error(run_python):
    printed = run_python("""
        import resource, numpy as np, torch, tilewright as tw

        def cap(spare_mib):
            pages = int(open("/proc/self/statm").read().split()[0])
            limit = pages * resource.getpagesize() + (spare_mib << 20)
            resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))

        def outcome(call):
            try:
                call()
            except MemoryError:
                return "refused"
            return "ran"

        def ones(*shape):
            return np.broadcast_to(np.float32(1), shape)

        tw.set_num_threads(1)
        square, one = np.arange(2.0**24).reshape(4096, -1), torch.ones(1)
        cap(4)
        print(
            outcome(lambda: tw.add(ones(1 << 30), 1)),
            outcome(lambda: tw.add(ones(3 << 20), 1)),
            outcome(lambda: tw.add(one.expand(3 << 20), 1)),
            outcome(lambda: tw.attention(ones(1 << 24, 64), ones(1, 64), ones(1, 64))),
            outcome(lambda: tw.matmul(ones(1 << 16, 1), ones(1, 1 << 16))),
            outcome(lambda: tw.index_select(square, 0, np.zeros(1 << 14, int))),
            outcome(lambda: tw.empty((1 << 30,), "float32")),
            outcome(lambda: tw.copy(square.T, square)),  # It needs scratch memory.
            square[0, 1],
        )
        cap(100)
        # The second fits only once the pool has let go of the first.
        print(*(outcome(lambda: tw.add(ones(size << 20), 1)) for size in (14, 20)))
    """)
    assert printed == "refused " * 8 + "1.0\nran ran"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.neg(np.ones((1,) * 9)), "at most 8 dimensions"),
        (lambda: tw.neg(torch.ones((1,) * 9)), "at most 8 dimensions"),
        (lambda: tw.attention(*[np.ones((1, 577), "f")] * 3), "head size of 1 to 576"),
        (lambda: tw.neg(torch.ones(1).expand(2**57)), r"at most 2\^56 elements"),
        (
            lambda: tw.add(torch.ones(1).expand(2**40, 1), torch.ones(1).expand(2**40)),
            r"at most 2\^56 elements",
        ),
    ],
)
def test_limits_are_refused_before_any_allocation(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_too_many_operands_are_refused():
    with pytest.raises(TypeError, match="2 to 8 operands"):
        tw.add(*[np.ones(1)] * 9)


class _MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def _bytes_in_use():
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocInfo
    counts = mallinfo().counts
    return counts[4] + counts[7]  # Mapped, and on the heap.


def _mixed_calls(x, index):
    gate = tw.fuse(lambda a, b: (a * tw.sigmoid(b), a < 1))
    out, pages = tw.copy(x), x.reshape(4, 1, 1, 32)
    return [
        lambda: tw.add(x, x[0], 1.5),
        lambda: tw.mul(x, 2, out=out),
        lambda: gate(x, x),
        lambda: tw.fuse(lambda a: a + 1)(x),
        lambda: tw.cast(tw.cast(x, "q4_0"), "float16"),
        lambda: tw.copy(out[1:], out[:3]),
        lambda: tw.scatter(x, 0, index[:, None], x, "sum"),
        lambda: tw.index_select(x, 0, index),
        lambda: tw.nll_loss(x, index),
        lambda: tw.linear(x, x, x[0, :4]),
        lambda: tw.attention(x, x, x, causal=True, return_lse=True),
        lambda: tw.attention_paged(x[None, None], pages, pages, [[2, 1]], [2]),
        lambda: np.from_dlpack(tw.empty((4,), "float32")),
        lambda: tw.index_select(x, 0, index + 9),
        lambda: tw.add(x, x.T),
        lambda: tw.add(x, "text"),
    ]


def test_100000_mixed_calls_leak_nothing():
    arguments = [np.ones((4, 32), "f"), np.arange(4), torch.ones(4, 32), torch.arange(4)]
    x = arguments[2]
    calls = [*_mixed_calls(*arguments[:2]), *_mixed_calls(*arguments[2:]), lambda: x @ x.T]

    def usage_after(count):
        refused = set()
        for number in range(count):
            try:
                calls[number % len(calls)]()
            except (IndexError, ValueError, TypeError):
                refused.add(number % len(calls))
        assert len(refused) == 6  # The last three of each list. The others must reach a kernel.
        return _bytes_in_use(), sys.getallocatedblocks(), [sys.getrefcount(a) for a in arguments]

    with tw.torch.enabled():
        before, after = usage_after(10_000), usage_after(100_000)
    # Each kind of call runs 3,000 times, so the smallest leak in one would exceed both.
    assert after[0] - before[0] < 64 << 10
    assert after[1] - before[1] < 1000
    assert after[2] == before[2]
