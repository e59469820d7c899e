"""What PyTorch does well on this CPU."""

from collections.abc import Iterable

import torch

from tilewright import _native

# Up to here a product or an attention call is bound by memory, whatever the arithmetic units.
FEW_ROWS = 4

_MATRIX_UNITS = {
    torch.bfloat16: {"amx_bf16", "neon_bf16"},
    torch.float16: {"amx_fp16", "neon_fp16"},
}
_VECTOR_UNITS = {torch.bfloat16: {"avx512_bf16"}, torch.float16: {"avx512_fp16"}}


def dtypes_with_units(features: Iterable[str]) -> tuple[set[torch.dtype], set[torch.dtype]]:
    """The dtypes that have a matrix unit, and those whose large products PyTorch should keep.

    MKL and oneDNN are tuned for Intel's CPUs. On AMD's, ours are the faster vector kernels.
    """
    present = set(features)
    matrix = {dtype for dtype, names in _MATRIX_UNITS.items() if names & present}
    vector = {dtype for dtype, names in _VECTOR_UNITS.items() if names & present} | {torch.float32}
    ours = {torch.float32, torch.bfloat16} if {"amd", "avx2"} <= present else set()
    return matrix, matrix | (vector - ours)


MATRIX_UNIT_DTYPES, FAST_MATMUL_DTYPES = dtypes_with_units(_native.cpu_features())
