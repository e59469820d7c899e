"""Makes transformers' own DynamicCache grow in place.

Its layers get views of a larger block, whose next slots are written without a copy. Slots that a
view has shown are never written again, so the views act as the tensors that `cat` would have made.
If anything else replaces them, as beam search and `crop` do, they are copied to a new block.
"""

import math
import mmap
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from tilewright.torch._optimize.block import Attention
from tilewright.torch._optimize.packing import Unfit
from tilewright.torch._optimize.weight import is_plain

_LEAST_ROOM = 256  # Untouched memory costs nothing.


def layers_of(cache: Any, attentions: list[Attention]) -> list[Any]:
    """The cache's layers, if they are of the kinds whose behaviour is known here."""
    from transformers import cache_utils

    if type(cache) is not cache_utils.DynamicCache or cache.offloading:
        raise Unfit(f"its cache is a {type(cache).__name__}, or is offloaded")
    plain, sliding = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer
    if not cache.layers and cache.layer_class_to_replicate is plain:
        cache.layers += [plain() for _ in attentions]
    if len(cache.layers) != len(attentions):
        raise Unfit("its cache has another number of layers")
    for layer, attention in zip(cache.layers, attentions, strict=True):
        kind = type(layer)
        if kind is not plain and (kind is not sliding or layer.sliding_window != attention.window):
            raise Unfit(f"its cache has a {kind.__name__}")
    return cache.layers  # type: ignore[no-any-return]


def held_by(layers: list[Any]) -> list[Any]:
    return [each for layer in layers for each in (layer.keys, layer.values)]


def _untouched_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Spare slots take no memory until they are used, and a saved cache shows nothing in them."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


class Store:
    """The keys and values of cache layers that have one window, as pages for our kernels."""

    def __init__(
        self, layers: list[Any], attention: Attention, batch: int, more: int, dtype: torch.dtype
    ) -> None:
        """Takes over what the layers hold, with room for `more` tokens."""
        self._layers = layers
        self._window: int | None = getattr(layers[0], "sliding_window", None)
        self._shown = held_by(layers)
        self._batch, heads, size = batch, attention.kv_heads, attention.head_size
        self._past = layers[0].get_seq_length()
        self._used = self._held = self._shown[0].shape[-2] if self._past else 0
        is_complete = self._held >= min(self._past, (self._window or self._past + 1) - 1)
        if not is_complete or any(layer.get_seq_length() != self._past for layer in layers):
            raise Unfit("the layers of its cache have different lengths")
        for each in self._shown if self._past else ():
            fits = is_plain(each) and each.shape == (batch, heads, self._held, size)
            if not fits or each.dtype != dtype or (each.requires_grad and torch.is_grad_enabled()):
                raise Unfit("its cache has another shape or dtype, or wants a gradient")
        needed = self._used + more
        self._capacity = needed + max(needed // 2, _LEAST_ROOM)
        # With the heads outermost, the slots of all sequences are evenly spaced.
        shape = (2 * len(layers), heads, batch, self._capacity, size)
        with torch.inference_mode(False):
            self._block = _untouched_zeros(shape, dtype)
            # Each gets a storage of its own, since pickling a view writes all of its storage.
            self._parts = [from_dlpack(part) for part in self._block.transpose(1, 2)]
        if self._past:
            for each, part in zip(self._shown, self._parts, strict=True):
                part[:, :, : self._used].copy_(each.detach())
        self.lengths = np.zeros(batch, np.int32)
        self._slots = np.zeros((batch, self._capacity), np.int32)
        self._whole_pages = np.arange(batch, dtype=np.int32)[:, None]

    def can_take(self, layers: list[Any], batch: int, more: int) -> bool:
        return (
            batch == self._batch
            and self._used + more <= self._capacity
            and layers == self._layers
            and layers[0].get_seq_length() == self._past
            and all(map(is_, held_by(layers), self._shown))
        )

    def pages(self, layer: Any, is_padded: bool) -> tuple[Tensor, Tensor, Any]:
        """One layer's keys, values and page table.

        A page is a whole sequence. With padding it is one slot, and the table omits the padding.
        """
        number = self._layers.index(layer)
        both = self._block[2 * number : 2 * number + 2].permute(0, 2, 3, 1, 4)
        keys, values = both.flatten(1, 2).unsqueeze(2) if is_padded else both
        return keys, values, self._slots if is_padded else self._whole_pages

    def prepare(self, more: int, real: Any) -> None:
        """Sets the lengths and the table. `real` is the mask for all tokens so far, or None."""
        end = self._used + more
        if real is None:
            self.lengths[:] = end
            return
        real = real[:, -end:]
        self.lengths[:] = real.sum(1)
        first_slots = self._whole_pages * self._capacity
        self._slots[:, :end] = np.argsort(~real, kind="stable") + first_slots

    def show(self, more: int) -> None:
        """Hands the layers their longer views."""
        self._used, self._held, self._past = self._used + more, self._held + more, self._past + more
        first = self._layers[0]
        if self._window and not getattr(first, "record_past", False):
            self._held = min(self._held, max(self._window - 1, 1))
        with torch._C._AutoDispatchBelowADInplaceOrView():  # Tracking a view doubles its cost.
            shown = [part.narrow(2, self._used - self._held, self._held) for part in self._parts]
        for layer, keys, values in zip(self._layers, shown[::2], shown[1::2], strict=True):
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
            if self._window:
                layer.cumulative_length = self._past
        self._shown = shown
