"""What PyTorch does well on this CPU."""

from pathlib import Path

import torch

# Up to here a product or an attention call is bound by memory, whatever the arithmetic units.
FEW_ROWS = 4

# By the names in /proc/cpuinfo. The last of each are Arm's.
_MATRIX_UNITS = {torch.bfloat16: {"amx_bf16", "bf16"}, torch.float16: {"amx_fp16", "asimdhp"}}
_VECTOR_UNITS = {torch.bfloat16: {"avx512_bf16"}, torch.float16: {"avx512_fp16"}}


def dtypes_with_units(cpuinfo: str) -> tuple[set[torch.dtype], set[torch.dtype]]:
    """The half-precision dtypes that have a matrix unit, and those that have any unit."""
    flags = set(cpuinfo.split())
    matrix = {dtype for dtype, names in _MATRIX_UNITS.items() if names & flags}
    return matrix, matrix | {dtype for dtype, names in _VECTOR_UNITS.items() if names & flags}


_CPUINFO = Path("/proc/cpuinfo")
MATRIX_UNIT_DTYPES, _NATIVE = dtypes_with_units(_CPUINFO.read_text() if _CPUINFO.exists() else "")
FAST_MATMUL_DTYPES = _NATIVE | {torch.float32}
