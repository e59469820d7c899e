"""Types and checks that the ops share."""

import operator
from functools import lru_cache
from typing import Any, Protocol, TypeVar

import numpy as np

from tilewright import _native

_DTYPE_CODES = _native.dtype_codes()
DTYPE_NAMES = tuple(_DTYPE_CODES)
_DTYPE_ALIASES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class Tensor(Protocol):
    """A NumPy array, a PyTorch tensor or any other DLPack object."""

    def __dlpack__(self, /) -> Any: ...


T = TypeVar("T", bound=Tensor)


def integer(op: str, name: str, value: Any) -> int:
    """`value` as an int, clamped to what C++ can hold; the op then checks its range."""
    if type(value) is int and -1000 < value < 1000:  # The usual case, in a third of the time.
        return value
    try:
        return max(-(2**63), min(operator.index(value), 2**63 - 1))
    except TypeError:
        raise TypeError(f"{op}: {name} must be an integer, got {value!r}") from None


def choice(op: str, name: str, value: object, choices: tuple[object, ...]) -> int:
    """The position of `value` among the choices."""
    if value not in choices:
        raise ValueError(f"{op}: {name} must be one of {choices}, got {value!r}")
    return choices.index(value)


def real(op: str, name: str, value: Any) -> float:
    if not hasattr(value, "__float__") or getattr(value, "requires_grad", False):
        raise TypeError(f"{op}: {name} must be a plain number, got {value!r}")
    return float(value)


@lru_cache
def _numpy_name(dtype: Any) -> str:
    return str(np.dtype(dtype))  # It takes longer than a small op does.


def dtype_code(op: str, dtype: Any) -> int:
    """The native number of a dtype that is NumPy's, PyTorch's or a name."""
    is_numpy = isinstance(dtype, (type, np.dtype))
    name = _numpy_name(dtype) if is_numpy else str(dtype).removeprefix("torch.")
    try:
        return _DTYPE_CODES[_DTYPE_ALIASES.get(name, name)]
    except KeyError:
        raise TypeError(
            f"{op}: dtype must be one of {', '.join(_DTYPE_CODES)}, got {dtype!r}"
        ) from None
