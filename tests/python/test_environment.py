"""Calls do not depend on, or upset, the state of the process around them."""

import ctypes
import platform
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import tilewright as tw


@contextmanager
def flushing():
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@contextmanager
def rounding(direction):
    libm = ctypes.CDLL("libm.so.6")
    mode = direction << (10 if platform.machine() == "x86_64" else 22)
    assert libm.fesetround(mode) == 0
    try:
        yield
        assert libm.fegetround() == mode
    finally:
        libm.fesetround(0)


@pytest.mark.parametrize("mode", [flushing, *(lambda n=n: rounding(n) for n in (1, 2, 3))])
def test_the_floating_point_mode_has_no_effect(mode):
    x, large, tiny = torch.randn(3, 5, 24), torch.full((4,), 1e30), np.float32(1e-40)
    index, huge = torch.tensor([1]), x * 1e18

    def fused(x):
        return tw.fuse(lambda a: a * 0.1 + 0.7)(x.double())

    def results():
        with tw.force_kernel(next(name for name in tw.kernels() if ".strips." in name)):
            # No plan is kept while a kernel is forced, so each call converts its numbers anew.
            return (
                *(tw.mul(large, number) for number in (1e-40, tiny)),
                *(tw.add(x, number) for number in (0.1, 0.7, 2**24 + 1)),
                tw.scale(large, tiny, 0.1),
                tw.scale(index, 3, 5e-324),
                tw.fuse(lambda a: a * tiny)(large),
                make_fx(lambda a: tw.mul(a, tiny))(large)(large),
                make_fx(fused)(x)(x),
                *(tw.scatter(large, 0, index, number) for number in (1e-40, 0.1, 0.7)),
                tw.attention(x, x, x),
                tw.attention(x, x, x, scale=0.1, softcap=0.7, sinks=[0.1, 0.7, 2**60 + 1]),
                tw.attention(huge, huge, x, scale=tiny),
                tw.nll_loss(x[0], torch.arange(5)),
            )

    with mode():
        changed = results()
    torch.testing.assert_close(changed, results(), rtol=0, atol=0)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_exit_with_calls_in_flight(run_python, library):
    code = f"""
        import atexit, threading, time
        last_words = threading.Event()
        # It runs after any exit function of the package, and needs a call on another thread.
        atexit.register(lambda: (last_words.clear(), print(last_words.wait(60))))
        import {library} as library, tilewright as tw

        def work(rows):
            x = library.ones((2, rows, 64), dtype=library.float32)
            while True:
                tw.add(tw.attention(x, x, x), 1)
                last_words.set()

        for rows in (16, 600):
            threading.Thread(target=work, args=[rows], daemon=True).start()
        last_words.wait()
    """
    assert run_python(code) == "True"


def test_calls_while_another_thread_imports_torch(run_python):
    code = """
        import threading, time, numpy as np, tilewright as tw
        importer = threading.Thread(target=__import__, args=["torch"])
        importer.start()
        x = np.ones(4)
        while importer.is_alive():
            assert tw.add(x, x)[0] == 2
            time.sleep(0.001)
        import torch
        print(tw.add(torch.ones(1), 1))
    """
    assert run_python(code) == "tensor([2.])"


def test_a_forked_child_keeps_to_pytorchs_thread_count(run_python):
    code = """
        import os, torch, tilewright as tw
        x = torch.ones(8, 256, 64)
        tw.attention(x, x, x)
        if os.fork() == 0:
            torch.set_num_threads(1)
            tw.attention(x, x, x)
            print(tw.get_num_threads(), len(os.listdir("/proc/self/task")), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code) == "1 1"


def test_memory_that_runs_short(run_python):
    code = """
        import resource, numpy as np, torch, tilewright as tw
        torch.set_num_threads(1)
        tw.torch.enable()
        square, row = np.ones((2048, 2048)), np.ones(1, np.float32)
        one, index = torch.ones(1, 1), torch.zeros(1, dtype=torch.long)
        pages = int(open("/proc/self/statm").read().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (60 << 20), -1))

        def fill_the_pool():
            tw.add(np.broadcast_to(row, 12 << 20), 1)

        fill_the_pool()
        tw.copy(square.T, square)  # It needs 32 MiB of scratch memory.
        fill_the_pool()
        print(len([tw.add(np.broadcast_to(row, 1 << 19), 1) for _ in range(16)]))
        try:
            torch.index_select(one.expand(1, 1 << 30), 0, index)
        except RuntimeError as error:
            print("can't allocate memory" in str(error), *tw.torch.report()["index_select"].reasons)
    """
    assert run_python(code) == "16\nTrue out of memory"
