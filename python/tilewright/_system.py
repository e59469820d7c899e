"""Devices, threads and kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright import _native
from tilewright._arguments import integer


def devices() -> list[str]:
    """The names of the devices that ops can run on."""
    return _native.devices()


def get_num_threads() -> int:
    """The most threads that one call uses."""
    return _native.get_num_threads()


def set_num_threads(n: int) -> None:
    """Sets the most threads that one call uses.

    Until this is called, the number is PyTorch's if PyTorch is imported, and otherwise what the
    affinity mask and the cgroup's CPU quota allow. Results never depend on it.
    """
    _native.set_num_threads(max(-(2**31), min(integer("set_num_threads", "n", n), 2**31 - 1)))


def kernels(device: str = "cpu") -> list[str]:
    """The kernels of a device, each named "op.variant.target"."""
    return _native.kernels(device)


def last_kernel() -> str:
    """The kernel that this thread's latest call took."""
    return _native.last_kernel()


@contextmanager
def force_kernel(name: str) -> Iterator[None]:
    """Makes this thread's calls of that kernel's op take it, or raise NotImplementedError."""
    previous = _native.forced_kernel()
    _native.force_kernel(name)
    try:
        yield
    finally:
        _native.force_kernel(previous)
