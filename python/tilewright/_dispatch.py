"""Chooses between calling the extension and recording a custom op for torch.compile."""

import sys
from typing import Any

import numpy as np

from tilewright import _native


def native(inputs: object) -> Any:
    """The extension, or under torch.compile a module with the same functions.

    `inputs` is the call's first tensor, or a tuple of operands.
    """
    torch = sys.modules.get("torch")
    if torch is None or not torch.compiler.is_compiling():
        return _native
    values = inputs if isinstance(inputs, tuple) else (inputs,)
    if any(isinstance(value, (np.ndarray, _native.Expr)) for value in values):
        return _native
    from tilewright.torch import _traced

    return _traced
