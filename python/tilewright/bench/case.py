"""What a benchmark case is, and the data that cases share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ceiling = Literal["FMA", "bf16 FMA", "read", "copy"]

_LARGE_RESULT = 16 << 20
OURS = "tilewright"
FLOATS = ("float16", "bfloat16", "float32")
PEER_MODULES = {"PyTorch": "torch", "ggml": "ggml", "ONNX Runtime": "onnxruntime"}


@dataclass(frozen=True)
class Contender:
    """`call` is timed. `read` turns what it returns into the case's result, for checking.

    The calls are made within `around()`, which is not timed.
    """

    call: Callable[[], Any]
    read: Callable[[Any], Any] = lambda result: result
    around: Callable[[], AbstractContextManager[object]] = nullcontext


@dataclass(frozen=True)
class Workload:
    """A case with its data. A peer's factory returns None if it cannot run the case."""

    ours: Contender
    peers: dict[str, Callable[[], Contender | None]]
    is_right: Callable[[Array], bool]
    ceiling: Ceiling
    bytes: int
    flops: float = 0


@dataclass(frozen=True)
class Case:
    family: str
    name: str
    dtype: str
    prepare: Callable[[], Workload] = field(repr=False)
    quick: bool = False


def memory_cases(
    family: str,
    name: str,
    dtype: str,
    prepare: Callable[[bool], Workload],
    result_bytes: int,
    quick: bool = False,
) -> Iterator[Case]:
    """The case into a ready output and, if the result is large, into a fresh one."""
    yield Case(family, name, dtype, partial(prepare, False), quick)
    if result_bytes >= _LARGE_RESULT:
        yield Case(family, f"{name} fresh", dtype, partial(prepare, True))


def is_close(expected: Array, tolerance: float = 0) -> Callable[[Array], bool]:
    """Compares about a million evenly spread elements."""
    sample = slice(None, None, max(expected.size >> 20, 1) | 1)
    wanted = expected.flat[sample].astype(np.float64)
    shape, dtype = expected.shape, expected.dtype
    return lambda result: (
        (result.shape, result.dtype) == (shape, dtype)
        and np.allclose(result.flat[sample].astype(np.float64), wanted, tolerance, tolerance)
    )


def onnx_peer(
    nodes: Sequence[tuple[str, str, dict[str, Any]]], inputs: Sequence[Array], out: Array | None
) -> Contender | None:
    """Each node is (op, "input ... output", attributes), with the names of `run_nodes`."""
    from onnx.helper import make_node

    from tilewright.bench.onnx_model import run_nodes

    made = [make_node(op, ends.split()[:-1], ends.split()[-1:], **more) for op, ends, more in nodes]
    call = run_nodes(made, inputs, out)
    return call and Contender(call)


@cache
def is_installed(peer: str) -> bool:
    if peer == "ONNX Runtime" and find_spec("onnx") is None:
        return False
    module = "torch" if peer == "torch.compile" else PEER_MODULES.get(peer, "numpy")
    return find_spec(module) is not None


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import_module("ml_dtypes")  # Registers the name.
    return np.dtype(name)


def empty(shape: Sequence[int], dtype: str) -> Array:
    """Starts on a cache line, as the tensors of PyTorch, ggml and ONNX Runtime do."""
    size = int(np.prod(shape)) * numpy_dtype(dtype).itemsize
    block = np.empty(size + 64, np.uint8)
    start = -block.ctypes.data % 64
    return block[start : start + size].view(numpy_dtype(dtype)).reshape(shape)


def random(generator: np.random.Generator, shape: Sequence[int], dtype: str) -> Array:
    """Uniform, with mean 0 and variance 1."""
    values = generator.random(shape, dtype=np.float32)
    values -= 0.5
    values *= 12**0.5
    result = empty(shape, dtype)
    result[...] = values
    return result


def tensor(array: Array) -> Any:
    """The same memory as a PyTorch tensor, if PyTorch is installed."""
    if not is_installed("PyTorch"):
        return array
    import torch

    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_array(result: Any) -> Array:
    """The inverse of `tensor`."""
    if isinstance(result, np.ndarray | np.generic):
        return np.asarray(result)
    import torch

    if result.dtype == torch.bfloat16:
        return np.asarray(result.view(torch.int16)).view(numpy_dtype("bfloat16"))
    return np.asarray(result)
