"""Tensors in ggml's quantised formats."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

BLOCK_VALUES = 32
BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}


@dataclass(frozen=True, eq=False)
class Quantized:
    """Q8_0 or Q4_0 blocks, byte for byte as in ggml. `cast(x, "q8_0")` makes one.

    Attention's k and v, `append_kv`, `copy` and `cast` take it in place of a tensor.

    Attributes:
        data: A uint8 tensor whose last axis is whole blocks: 34 or 18 bytes for 32 values.
        dtype: "q8_0" or "q4_0".
    """

    data: Any
    dtype: Literal["q8_0", "q4_0"]
    _is_quantized: ClassVar[bool] = True  # The extension looks for this.

    def __post_init__(self) -> None:
        if self.dtype not in BLOCK_BYTES:
            raise ValueError(f"Quantized: dtype must be 'q8_0' or 'q4_0', got {self.dtype!r}")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        *outer, size = self.data.shape
        return (*outer, size // BLOCK_BYTES[self.dtype] * BLOCK_VALUES)
