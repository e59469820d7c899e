"""Notices what happens to modules after they were read."""

import copy
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from tilewright import _native
from tilewright.torch._optimize.weight import PackedWeight, is_plain

_NOISES = ("p", "attention_dropout", "jitter_noise")
# transformers leaves this module's hooks behind once it was asked for hidden states.
_CAPTURING = "transformers.utils.output_capturing"


def _has_dropout(module: nn.Module) -> bool:
    rates = (vars(module).get(name) for name in _NOISES)
    return module.training and any(isinstance(rate, float) and rate > 0 for rate in rates)


class Watch:
    """Looks at `root` and everything in it. Of the modules in `called`, only hooks matter."""

    def __init__(self, root: nn.Module, called: Iterable[nn.Module] = ()) -> None:
        modules = list(root.modules())
        unread = {inner for module in called for inner in module.modules()}
        read = [module for module in modules if module not in unread]
        everywhere = torch.nn.modules.module
        hooks: list[Any] = [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
        hooks += [each for m in modules[1:] for each in (m._forward_hooks, m._forward_pre_hooks)]
        # A first child or parameter would go unused by the code that was read.
        parts = [each for m in read for each in (m._modules, m._parameters) if each]
        self._snapshot = _native.Snapshot([*hooks, *parts, *map(vars, read[1:])])
        self._kinds = list({type(module) for module in modules})
        self._tensors = [p for module in read for p in module.parameters(False) if is_plain(p)]
        self._marks = self._mark()
        configs = {id(m.config): vars(m.config) for m in modules if hasattr(m, "config")}
        self._configs = list(configs.values())
        self._settings = copy.deepcopy(self._configs)
        self._hook_homes = {getattr(h, "__module__", None) for each in hooks for h in each.values()}
        self._has_dropout = any(map(_has_dropout, modules))

    def _mark(self) -> list[object]:
        """What can change while every dictionary stays as it is."""
        forwards = [kind.forward for kind in self._kinds]
        return [PackedWeight.turned, *forwards, *map(Tensor.data_ptr, self._tensors)]

    def is_current(self) -> bool:
        is_same = self._snapshot.is_current() and self._mark() == self._marks
        return is_same and self._configs == self._settings

    def obstacle(self) -> str | None:
        """What needs the modules' own code for now."""
        if self._hook_homes - {_CAPTURING}:
            return "it carries hooks"
        if self._hook_homes and sys.modules[_CAPTURING]._active_collector.get():
            return "its inner values are asked for"
        return (
            "it is in training mode, with dropout: call model.eval()" if self._has_dropout else None
        )
