"""What can be read off a model's code, without running it."""

import dis
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from transformers import AttentionInterface


def methods(layer: type) -> Iterator[FunctionType]:
    """Those of the class and of its bases, but for PyTorch's, without their decorators."""
    for base in layer.__mro__:
        if not base.__module__.startswith("torch."):
            for method in filter(inspect.isfunction, vars(base).values()):
                if isinstance(inner := inspect.unwrap(method), FunctionType):
                    yield inner


@functools.cache
def eager_function(layer: type) -> FunctionType | None:
    """The function that the layer's code names beside the registry of attention functions."""
    for method in methods(layer):
        named = [method.__globals__.get(name) for name in method.__code__.co_names]
        if any(isinstance(value, AttentionInterface) for value in named):
            for function in filter(inspect.isfunction, named):
                parameters = list(inspect.signature(function).parameters)
                is_eager = "eager" in function.__name__ or parameters[:1] == ["module"]
                if is_eager and len(parameters) >= 5:
                    return function
    return None


def _strings(values: Any) -> set[str]:
    parts = [part for value in values for part in (value if isinstance(value, tuple) else [value])]
    return {part for part in parts if isinstance(part, str)}


@functools.cache
def names_passed(layer: type) -> set[str]:
    """The keywords and strings that the layer's methods spell out."""
    return _strings(value for method in methods(layer) for value in method.__code__.co_consts)


@functools.cache
def names_read(function: Callable[..., Any]) -> set[str]:
    """The arguments that the function loads, and its strings, as in `kwargs.get("name")`."""
    steps = dis.get_instructions(inspect.unwrap(function))
    return _strings(
        step.argval for step in steps if re.search("LOAD_(FAST|CONST|DEREF)", step.opname)
    )


@functools.cache
def reads_other_keywords(function: Callable[..., Any]) -> bool:
    return inspect.getfullargspec(inspect.unwrap(function)).varkw in names_read(function)


@functools.cache
def _tells_implementations_apart(layer: type) -> bool:
    try:
        source = inspect.getsource(inspect.getmodule(layer) or layer)
    except (OSError, TypeError):
        return True
    return re.search(r"_attn_implementation\s*(==|!=|in\b|not in\b)", source) is not None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def may_omit_causal_mask(module: object) -> bool:
    """Whether no mask and `is_causal` can stand for a mask that eager would have had.

    That takes code that tells the implementations apart. Otherwise eager has no mask either, and
    does not read the flag, which is often set wrongly.
    """
    layer: type = type(module)
    return eager_function(layer) is None or _tells_implementations_apart(layer)
