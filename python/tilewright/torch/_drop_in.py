"""Puts the overrides under PyTorch's operators, and counts what they do."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tilewright._native import Refusal
from tilewright._report import Calls, Report
from tilewright.torch import _overrides
from tilewright.torch._overrides import OPTIONAL, OVERRIDES, OVERRIDES_BY_DEVICE, Override

Names = str | Iterable[str]


_lock = threading.RLock()
_libraries: dict[tuple[str, str], torch.library.Library] = {}
_calls: defaultdict[str, Calls] = defaultdict(Calls)


def _with_fallback(override: Override, original: Any, calls: Calls) -> Any:
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            result = override(*args, **kwargs)
        except MemoryError:
            result = "out of memory"
        if type(result) is Refusal:
            reason = "unsupported" if result.kind == "unsupported" else "arguments refused"
            calls.messages[reason] = result.message
            result = reason
        elif type(result) is not str:
            calls.ran += 1
            return result
        # Nothing was written. PyTorch now raises its own error, or knows what to do.
        calls.reasons[result] += 1
        return original.call_boxed(keyset, *args, **kwargs)

    return kernel


def _install(op: str, device: str) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for overload, override in OVERRIDES_BY_DEVICE[device][op].items():
            original = torch.library.get_kernel(f"aten::{overload}", device.upper())
            kernel = _with_fallback(override, original, _calls[op])
            library.impl(overload, kernel, device.upper(), with_keyset=True)
    return library


def _switch_to(ops: set[tuple[str, str]], force: bool) -> None:
    with _lock:
        _overrides.is_forced = force
        for op in set(_libraries) - ops:
            _libraries.pop(op)._destroy()
        for op in ops - set(_libraries):
            _libraries[op] = _install(*op)


def _known(argument: str, names: Names, choices: Iterable[str] = OVERRIDES) -> set[str]:
    chosen = {names} if isinstance(names, str) else set(names)
    if unknown := chosen - set(choices):
        raise ValueError(
            f"enable: {argument} must be among {', '.join(choices)}, "
            f"got {', '.join(sorted(map(repr, unknown)))}"
        )
    return chosen


def enable(
    only: Names | None = None,
    skip: Names | None = None,
    *,
    devices: Names = "cpu",
    force: bool = False,
) -> None:
    """Puts Tilewright's kernels under PyTorch's operators, for the whole process.

    A call that they cannot do, or do no faster, goes to PyTorch's kernel. This replaces any earlier
    choice. Don't call it, or `disable`, while another thread runs PyTorch.

    Args:
        only: The ops to take over, instead of those that speed up whole models.
        skip: Ops to leave alone.
        devices: "cpu", "cuda" or both. No op has been measured ahead on a GPU yet.
        force: Also take the calls that PyTorch does faster. For tests and measurements.
    """
    ops = set(OVERRIDES) - OPTIONAL if only is None else _known("only", only)
    ops -= _known("skip", () if skip is None else skip)
    kinds = _known("devices", devices, OVERRIDES_BY_DEVICE)
    _switch_to({(op, kind) for kind in kinds for op in ops & set(OVERRIDES_BY_DEVICE[kind])}, force)


def disable() -> None:
    """Gives every operator back to PyTorch."""
    _switch_to(set(), force=False)


@contextmanager
def enabled(
    only: Names | None = None,
    skip: Names | None = None,
    *,
    devices: Names = "cpu",
    force: bool = False,
) -> Iterator[None]:
    """`enable` for a block or a function. The earlier choice returns afterwards."""
    before = set(_libraries), _overrides.is_forced
    enable(only, skip, devices=devices, force=force)
    try:
        yield
    finally:
        _switch_to(*before)


def report(*, reset: bool = False) -> Report:
    """For each op that was called: `.ran`, `.fell_back`, `.reasons` and `.messages`.

    `reset` zeroes them.
    """
    result = Report()
    for op, calls in sorted(_calls.items()):
        if calls.ran or calls.reasons:
            result[op] = Calls(calls.ran, calls.reasons.copy(), calls.messages.copy())
        if reset:
            calls.ran = 0
            calls.reasons.clear()
            calls.messages.clear()
    return result
