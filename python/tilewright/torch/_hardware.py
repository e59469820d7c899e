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
_VECTOR_UNITS = {torch.float16: {"avx512_fp16"}}


def dtypes_with_units(features: Iterable[str]) -> tuple[set[torch.dtype], set[torch.dtype]]:
    """The dtypes that have a matrix unit, and those that have any unit which we don't use."""
    present = set(features)
    matrix = {dtype for dtype, names in _MATRIX_UNITS.items() if names & present}
    return matrix, matrix | {dtype for dtype, names in _VECTOR_UNITS.items() if names & present}


MATRIX_UNIT_DTYPES, FAST_MATMUL_DTYPES = dtypes_with_units(_native.cpu_features())
