"""What happens when a model, or a part of one, is given our implementation."""

import functools
import inspect
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel

from tilewright._transformers import code, keywords


def _namespaces(classes: Any) -> Iterator[dict[str, Any]]:
    """The globals of the model code that defines these classes."""
    for name in {cls.__module__ for cls in classes} - {PreTrainedModel.__module__}:
        if name in sys.modules and not name.startswith("torch."):
            yield vars(sys.modules[name])


def _is_layer(value: object) -> bool:
    return isinstance(value, type) and torch.nn.Module in value.__mro__


def _globals(model: type) -> list[Any]:
    return [
        value for names in _namespaces(filter(_is_layer, model.__mro__)) for value in names.values()
    ]


def _has_only_own_attention(model: type) -> bool:
    values = _globals(model)
    layers = [base for value in filter(_is_layer, values) for base in value.__mro__]
    values += [value for names in _namespaces(layers) for value in names.values()]
    if any(isinstance(value, AttentionInterface) for value in values):
        return False
    return any("Attention" in layer.__name__ for layer in layers)


def _extend_layer_tables(model: type) -> None:
    """Some models look a layer's class up by the implementation. Ours gets eager's."""
    for table in _globals(model):
        if isinstance(table, dict) and _is_layer(table.get("eager")):
            table.setdefault("tilewright", table["eager"])


@functools.cache
def _arguments(model: type) -> set[str]:
    """Those of every `forward` and `get_*_features` in the model's code."""
    return {
        name
        for layer in filter(_is_layer, _globals(model))
        for method in code.methods(layer)
        if method.__name__ == "forward" or method.__name__.endswith("_features")
        for name in inspect.signature(method).parameters
    }


def _parts(config: Any) -> list[Any]:
    """The configs of sub-models. Others, with no type, are mere groups of settings."""
    parts = [getattr(config, name, None) for name in config.sub_configs]
    return [part for part in parts if getattr(part, "model_type", "")]


def _declare_arguments(model: type, config: Any) -> None:
    keywords.declared[type(config)] |= _arguments(model)
    for part in _parts(config):
        _declare_arguments(model, part)


def install() -> None:
    """Wraps the one method that loading and `set_attn_implementation` ask, for every sub-model."""
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def choose_safely(model: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = choose(model, *args, **kwargs)
        # A part may have our implementation though the whole has another.
        _declare_arguments(type(model), model.config)
        if chosen != "tilewright":
            return chosen
        # A whole passes its choice on to its parts, and each of those is asked in turn.
        if not _parts(model.config) and _has_only_own_attention(type(model)):
            warnings.warn(
                f"{type(model).__name__} computes attention itself, not through transformers' "
                "AttentionInterface, so it runs as 'eager' and not on Tilewright's attention. "
                "tilewright.torch.enable() still serves its other ops.",
                stacklevel=2,
            )
            return "eager"
        _extend_layer_tables(type(model))
        return chosen

    PreTrainedModel.get_correct_attn_implementation = choose_safely
