"""Types and checks that the ops share."""

import operator
from typing import Any, Protocol, TypeVar


class Tensor(Protocol):
    """A NumPy array, a PyTorch tensor or any other DLPack object."""

    def __dlpack__(self, /) -> Any: ...


T = TypeVar("T", bound=Tensor)


def integer(op: str, name: str, value: Any) -> int:
    """`value` as an int, clamped to what C++ can hold; the op then checks its range."""
    try:
        return max(-(2**63), min(operator.index(value), 2**63 - 1))
    except TypeError:
        raise TypeError(f"{op}: {name} must be an integer, got {value!r}") from None


def real(op: str, name: str, value: Any) -> float:
    if not hasattr(value, "__float__") or getattr(value, "requires_grad", False):
        raise TypeError(f"{op}: {name} must be a plain number, got {value!r}")
    return float(value)
