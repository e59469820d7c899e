"""Fast tensor kernels for NumPy arrays, PyTorch tensors and any DLPack object.

Inputs are taken without a copy, and a result is of the first input's kind.
"""

from tilewright import _native
from tilewright._attention import attention, merge_attention
from tilewright._copy import cast, copy, scale
from tilewright._elementwise import abs, add, clamp, div, eq, exp, ge, gelu, gt, le, log, lt, maximum, minimum, mul, ne, neg, pow, relu, rsqrt, sigmoid, silu, sqrt, sub, tanh, where
from tilewright._fuse import fuse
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
    "attention","abs","add","clamp","div","eq","exp","ge","gelu","gt","le","log","lt","maximum","minimum","mul","ne","neg","pow","relu","rsqrt","sigmoid","silu","sqrt","sub","tanh","where","cast","copy","scale","fuse",
    "devices",
    "force_kernel",
    "get_num_threads",
    "kernels",
    "last_kernel",
    "merge_attention",
    "set_num_threads",
]
