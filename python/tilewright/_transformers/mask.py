"""The mask that "eager" would get, built only if something other than our attention reads it.

A model may add its mask to scores of its own, slice it, or merge it with another, and expects
eager's: 0 where a key is visible and the dtype's minimum elsewhere. Our kernel wants a flag or
booleans. A `LazyMask` is the first to the model and the second to the kernel.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import causal_mask_function, sdpa_mask
from transformers.utils.import_utils import is_tracing

# What can be asked of a mask without its values. The compiler asks most of this of its inputs.
_PROPERTIES = """
    shape ndim dtype device layout requires_grad grad grad_fn is_leaf _base _version
    is_cpu is_cuda is_meta is_mkldnn is_nested is_quantized is_sparse
"""
_METHODS = """
    size dim numel stride storage_offset untyped_storage element_size _is_view
    is_floating_point is_complex is_conj is_neg is_inference
"""
_METADATA = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
)


def is_recording(tensor: Tensor) -> bool:
    """Whether a tracer other than `torch.compile` is at work. It may run on fake tensors."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.is_exporting()
    if type(tensor) is not Tensor and is_tracing(tensor):  # That call is slow, so spare plain ones.
        return True
    return torch.jit.is_tracing() or get_proxy_mode() is not None  # type: ignore[attr-defined, no-untyped-call]


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


class Pattern:
    """Which keys each query sees: `visible`, or else those up to its own position."""

    def __init__(self, visible: Tensor | None, first_position: int = 0) -> None:
        self.visible = visible
        self.first_position = first_position
        self.blind: Tensor | None = None
        # Once the model has the values it may change them, so they replace the pattern.
        self.values: Tensor | None = None
        self.whole: tuple[LazyMask, tuple[slice, ...]] | None = None

    def blind_rows(self) -> Tensor:
        """[batch, 1, rows]: those that see no key. All the layers share the answer."""
        if self.blind is None:
            assert self.visible is not None
            self.blind = ~self.visible.any(-1)
        return self.blind

    def is_current(self) -> bool:
        return self.values is None and (self.whole is None or self.whole[0].pattern.is_current())


class LazyMask(Tensor):
    """[batch, 1, rows, keys]. Its own storage is one NaN, so that no misuse goes unnoticed."""

    pattern: Pattern

    @staticmethod
    def of(pattern: Pattern, shape: Any, dtype: torch.dtype, device: Any) -> "LazyMask":
        mask = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)
        lazy = mask.as_subclass(LazyMask)
        lazy.pattern = pattern
        return lazy

    def materialize(self) -> Tensor:
        pattern = self.pattern
        if pattern.whole is not None:
            return pattern.whole[0].materialize()[pattern.whole[1]]
        if pattern.values is None:
            visible = pattern.visible
            if visible is None:
                visible = torch.ones(self.shape, dtype=torch.bool, device=self.device)
                visible = visible.tril(pattern.first_position)
            pattern.values = _additive(visible, self.dtype)
        return pattern.values

    def _part(self, index: tuple[slice, ...]) -> "LazyMask":
        whole = self.pattern
        bounds = [part.indices(size) for part, size in zip(index, self.shape, strict=True)]
        visible = None if whole.visible is None else whole.visible[index]
        pattern = Pattern(visible, whole.first_position + bounds[2][0] - bounds[3][0])
        pattern.whole = (self, index)
        shape = [max(stop - start, 0) for start, stop, _ in bounds]
        return LazyMask.of(pattern, shape, self.dtype, self.device)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        # `generate` makes masks contiguous, `device_map` moves them, and some models slice them.
        if func is Tensor.contiguous and not kwargs and args[0].pattern.is_current():
            return args[0]
        if func is Tensor.to and isinstance(args[0], LazyMask):
            stand_in = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
            if stand_in.to(*args[1:], **kwargs) is stand_in:
                return args[0]
        if func is Tensor.__getitem__ and _is_box(args[1]):
            return args[0]._part(args[1])
        args, kwargs = tree_map_only(LazyMask, LazyMask.materialize, (args, kwargs))
        return func(*args, **kwargs)


def _is_box(index: object) -> bool:
    return (
        not torch.compiler.is_compiling()
        and isinstance(index, tuple)
        and len(index) == 4
        and all(isinstance(part, slice) and part.step is None for part in index)
    )


def make_mask(*, dtype: torch.dtype = torch.float32, **options: Any) -> Tensor | None:
    """Eager's mask. As there, None means that every key is visible, and never "causal"."""
    is_causal = options.get("mask_function", causal_mask_function) is causal_mask_function
    # A window or a chunk that spans all the keys leaves a causal mask, and `sdpa_mask` checks that.
    options["allow_is_causal_skip"] = may_be_causal = (
        options.get("allow_is_causal_skip", True)
        and (is_causal or options.get("local_size") is not None)
        and "q_length" in options  # Early releases of transformers 5 give positions otherwise.
    )
    visible = sdpa_mask(**options)
    if visible is not None:
        if is_recording(visible):
            return _additive(visible, dtype)
        return LazyMask.of(Pattern(visible), visible.shape, dtype, visible.device)
    if not may_be_causal:
        return None
    device = options.get("device", "cpu")
    if is_recording(torch.empty(0, device=device)):
        return _additive(sdpa_mask(**options | {"allow_is_causal_skip": False}), dtype)
    first_position = int(options.get("q_offset", 0)) - options.get("kv_offset", 0)
    shape = (options["batch_size"], 1, options["q_length"], options["kv_length"])
    return LazyMask.of(Pattern(None, first_position), shape, dtype, device)
