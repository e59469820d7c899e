"""Chooses between calling the extension and recording the call for PyTorch.

The extension notices by itself when PyTorch has to see a call, and passes it to `_record`. Only
torch.compile, which reads Python code instead of running it, needs a way of its own.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from tilewright import _native

F = TypeVar("F", bound=Callable[..., Any])

# The package says how to load the recorder, which then puts itself here.
load_recorder: Any = None
recorder: Any = None


def run_while_compiling(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing PyTorch."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_compiling
def _need_recorder() -> None:
    if recorder is None:
        load_recorder()


def _record(op: str, arguments: dict[str, Any]) -> Any:
    _need_recorder()
    return recorder.record(op, arguments)


_native.set_recorder(_record)


def native(inputs: object) -> Any:
    """The extension, or under torch.compile a module with the same functions.

    `inputs` is the call's first tensor, or a tuple of operands.
    """
    return _native


def _native_for_compiler(inputs: object) -> Any:
    _need_recorder()
    return recorder.functions_for(inputs)


# torch.compile reads that function in place of this one, so an eager call asks nothing.
native._torchdynamo_inline = _native_for_compiler  # type: ignore[attr-defined]
