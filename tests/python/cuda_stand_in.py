"""Stands in for the parts of PyTorch that need a card. Run it in place of `python -m tilewright`.

Tensors are small and on the CPU, so this tests the benchmark's own code and no CUDA kernel.
"""

import sys
from contextlib import ExitStack, contextmanager, nullcontext
from time import perf_counter
from unittest import mock

import torch


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.seconds = perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return 1e3 * (end.seconds - self.seconds)


@contextmanager
def without_a_card():
    def small_randn(*shape, dtype, device, randn=torch.randn):
        assert device.startswith("cuda")
        return randn([min(size, 32) for size in shape], dtype=dtype)

    replacements = {
        "randn": small_randn,
        "cuda.device": nullcontext,
        "cuda.graph": nullcontext,
        "cuda.CUDAGraph": lambda: mock.NonCallableMock(torch._C._CUDAGraph, replay=lambda: None),
        "cuda.Event": Event,
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(f"torch.{name}", replacement))
        yield


if __name__ == "__main__":
    from tilewright._cli import main

    with without_a_card():
        sys.exit(main(sys.argv[1:]))
