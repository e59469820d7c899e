"""Fast tensor kernels for NumPy arrays, PyTorch tensors and any DLPack object.

Inputs are taken without a copy, and a result is of the first input's kind.
"""

from tilewright import _native
from tilewright._attention import attention, merge_attention
from tilewright._system import (
    devices,
    force_kernel,
    get_num_threads,
    kernels,
    last_kernel,
    set_num_threads,
)

__version__: str = _native.version()

__all__ = [
    "attention",
    "devices",
    "force_kernel",
    "get_num_threads",
    "kernels",
    "last_kernel",
    "merge_attention",
    "set_num_threads",
]
