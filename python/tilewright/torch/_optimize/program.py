"""Calls that run once as they are made, and again from their kept plans."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright import _native


class Program:
    """A later run sees new values in the same tensors. It serves one thread at a time."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._parts: list[Callable[[], object]] = []
        self._plans: _native.Program | None = None
        self._buffers: dict[tuple[object, ...], Tensor] = {}

    def buffer(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Uninitialised memory, which all layers that ask for this name and shape share."""
        key = (name, shape, dtype)
        if key not in self._buffers:
            with torch.inference_mode(False):  # A later run may be outside it.
                self._buffers[key] = torch.empty(shape, dtype=dtype or self.dtype, device="cpu")
        return self._buffers[key]

    def add(self, op: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        """Calls one of Tilewright's functions, which must use its arguments without copying."""
        if self._plans is None:
            self._plans = _native.Program()
            self._parts.append(self._plans.run)
        self._plans.add(op, *arguments, **options)

    def add_python(self, step: Callable[[], object]) -> None:
        step()
        self._parts.append(step)
        self._plans = None

    def run(self) -> None:
        for part in self._parts:
            part()
