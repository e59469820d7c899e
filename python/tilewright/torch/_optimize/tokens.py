"""Moves between a padded batch [batch, length, ...] and its real tokens, end to end."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class Tokens:
    def __init__(self, batch: int, length: int, real: Any = None) -> None:
        """`real` is a boolean NumPy array [batch, length], or None if there is no padding."""
        self.batch, self.length = batch, length
        self._index: Tensor | None = None
        if real is None or real.all():
            self.count = batch * length
            self.offsets = np.arange(0, self.count + 1, length)
        else:
            self._index = torch.from_numpy(np.flatnonzero(real))
            self.count = len(self._index)
            self.offsets = np.concatenate([[0], real.sum(1).cumsum()])

    def gather(self, padded: Tensor, out: Tensor) -> None:
        """`padded` broadcasts to [batch, length, width], and `out` is [count, width]."""
        if self._index is None:
            out.view(self.batch, self.length, -1).copy_(padded)
        else:
            out.copy_(padded.expand(self.batch, self.length, -1).flatten(0, 1)[self._index])

    def scatter(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """A new tensor, with zeros for the padding."""
        shape = (self.batch, self.length, rows.shape[1])
        if self._index is None:
            return rows.view(shape).to(dtype, copy=True)
        padded = rows.new_zeros(shape, dtype=dtype)
        padded.view(-1, shape[2]).index_copy_(0, self._index, rows.to(dtype))
        return padded
