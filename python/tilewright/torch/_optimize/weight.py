"""A parameter that holds packed weights, and still acts as the tensor that it replaces.

Products and look-ups run on the packed form. Any other op gets the values back, so code that reads
a layer's `weight` stays right without being known here.
"""

import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import tilewright as tw

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
NO_GRADIENT = (
    "optimize: packed weights have no gradient. Train the model before optimize, or freeze them "
    "with model.requires_grad_(False) to get the gradients of inputs and adapters."
)
_READ_ONLY = (
    "optimize: a packed weight cannot be written through a view of it. Change the weights, and "
    "merge adapters, before optimize."
)

aten = torch.ops.aten


@dataclass(frozen=True)
class Rows:
    """Some rows of a packed matrix, or all matrices of packed experts."""

    packed: tw.Packed
    start: int
    stop: int

    @cached_property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.packed.shape[0]

    @cached_property
    def _alone(self) -> tw.Packed | None:
        return self.packed if self.is_whole else self.packed._rows(self.start, self.stop)

    def select(self, index: Tensor) -> Any:
        return tw.index_select(self.packed, 0, index + self.start if self.start else index)

    def values(self) -> Any:
        if self.is_whole:
            return tw.cast(self.packed, torch.float32)
        return self.select(torch.arange(self.stop - self.start))

    def multiply(self, x: Tensor, bias: Tensor | None) -> Any:
        if self._alone is not None:
            return tw.linear(x, self._alone, bias)
        product = tw.linear(x, self.packed)[..., self.start : self.stop]
        return product.contiguous() if bias is None else (product + bias).to(x.dtype)


def is_observed() -> bool:
    """Whether a tracer, a transform or a dispatch mode expects to see every op."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.forward_ad._current_level >= 0
    )


def is_plain(x: object) -> bool:
    """Whether it is a dense tensor in host memory."""
    return (
        isinstance(x, Tensor)
        and type(x) in (Tensor, nn.Parameter)
        and x.is_cpu
        and x.layout == torch.strided
        and not x.is_nested
    )


class PackedWeight(Tensor):
    """`rows` holds the weights, or their transpose. A view of one holds a plain `snapshot`."""

    # How many have turned into ordinary parameters, which their identity does not show.
    turned: ClassVar[int] = 0

    rows: Rows | None
    is_transposed: bool
    snapshot: Tensor | None
    _is_param: bool
    _saved: Callable[[], Tensor | None] | None = None

    @staticmethod
    def __new__(
        cls, like: Tensor, rows: Rows | None, is_transposed: bool = False
    ) -> "PackedWeight":
        # A view must be an inference tensor exactly if its base is, and no parameter is one.
        with torch.inference_mode(False):
            self = Tensor._make_wrapper_subclass(
                cls, like.shape, like.stride(), dtype=like.dtype, device=torch.device("cpu")
            )
        self.rows, self.is_transposed = rows, is_transposed
        self.snapshot = like if rows is None else None
        self._is_param = False
        return self

    def __init__(self, *_: object) -> None:
        pass

    def as_parameter(self, requires_grad: bool) -> "PackedWeight":
        self._is_param = True  # With it, isinstance takes the tensor for a Parameter.
        self.requires_grad_(requires_grad)
        return self

    def alias(self) -> "PackedWeight":
        like = self if self.snapshot is None else self.snapshot
        return PackedWeight(like, self.rows, self.is_transposed)

    def unpack(self) -> Tensor:
        if self.rows is None:
            assert self.snapshot is not None
            return self.snapshot
        values: Tensor = self.rows.values().to(self.dtype)
        return values.T.contiguous() if self.is_transposed else values

    def become(self, values: Tensor) -> None:
        """Turns into an ordinary parameter, for all modules that share it."""
        warnings.warn(
            "optimize: weights that are moved, converted or overwritten are no longer packed",
            stacklevel=1,
        )
        PackedWeight.turned += 1
        with torch.inference_mode(False):
            values = values.clone() if values.is_inference() else values
            torch.utils.swap_tensors(self, nn.Parameter(values.detach(), self.requires_grad))

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        held = "a view" if self.rows is None else self.rows.packed.dtype
        return f"PackedWeight({list(self.shape)}, {self.dtype}, {held})"

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.alias().as_parameter(self.requires_grad) if self._is_param else self.unpack()

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = (
            nn.Parameter(self.unpack(), self.requires_grad) if self._is_param else self.unpack()
        )
        return values.__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if (shortcut := _SHORTCUTS.get(func)) and not is_observed():
                if (result := shortcut(*args, **kwargs)) is not None:
                    return result
            elif args and isinstance(first := args[0], PackedWeight):
                if func == _SET_DATA:
                    return _set_data(*args)
                if func is Tensor.share_memory_:  # Another process gets the values by pickling.
                    return first
                if func in _NEED_MEMORY:
                    result = func(first.unpack(), *args[1:], **kwargs)
                    if isinstance(result, np.ndarray):
                        result.flags.writeable = False
                    return result
                if first._is_param and _overwrites(func) and not torch.is_grad_enabled():
                    first.become(first.unpack())
            if func == _SET_DATA:
                args = tree_map_only(PackedWeight, PackedWeight.unpack, args)
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        shortcut = _ATEN_SHORTCUTS.get(func)
        if shortcut and (result := shortcut(*args, **kwargs)) is not None:
            return result
        names = (argument.name for argument in func._schema.arguments)
        given = dict(zip(names, args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            if is_written and PackedWeight in map(type, tree_leaves(given.get(argument.name))):
                raise RuntimeError(_READ_ONLY)
        args, kwargs = tree_map_only(PackedWeight, PackedWeight.unpack, (args, kwargs))
        result = func(*args, **kwargs)
        # A write to a view of the unpacked values would be lost, so such a view refuses writes too.
        is_view = func.is_view
        return tree_map_only(Tensor, lambda x: PackedWeight(x, None), result) if is_view else result


def _overwrites(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    is_in_place = name.endswith("_") and not name.endswith("__")
    return name == "__setitem__" or (is_in_place and name not in _METADATA_ONLY)


def _set_data(weight: PackedWeight, values: Tensor) -> None:
    if values is weight:  # Module.to does this if there is nothing to convert.
        return
    if not weight._is_param:
        raise RuntimeError(_READ_ONLY)
    weight.become(values.unpack() if isinstance(values, PackedWeight) else values)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rows: Rows) -> Any:
        ctx.rows = rows
        return rows.multiply(x, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        if for_weight:
            raise RuntimeError(NO_GRADIENT)
        # Autograd sums the bias's gradient down to its shape.
        grad_x = grad @ ctx.rows.values().to(grad.dtype) if for_x else None
        return grad_x, None, grad if for_bias else None, None


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Tensor], *_: Tensor) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(NO_GRADIENT)


def without_gradient(compute: Callable[[], Tensor], *sources: Tensor) -> Tensor:
    """The result of `compute`. A backward pass from it to any of its `sources` raises."""
    return _WithoutGradient.apply(compute, *sources) if torch.is_grad_enabled() else compute()


def _product(x: Any, weight: Any, bias: Any, is_transposed: bool) -> Any:
    """None if the call is not for our kernels."""
    if not isinstance(weight, PackedWeight) or weight.is_transposed != is_transposed:
        return None
    rows = weight.rows
    if rows is None or weight.ndim != 2 or not is_plain(x) or x.dtype not in FLOATS:
        return None
    if x.shape[-1:] != rows.packed.shape[1:]:
        return None
    if bias is not None and not (is_plain(bias) and bias.dtype in FLOATS and bias.ndim == 1):
        return None
    if torch.is_autocast_enabled("cpu"):
        x = x.to(torch.get_autocast_dtype("cpu"))
    if torch.is_grad_enabled():
        return _Product.apply(x, weight, bias, rows)
    return rows.multiply(x, bias)


def _linear(input: Any, weight: Any, bias: Any = None, **others: Any) -> Any:
    return None if others else _product(input, weight, bias, False)


def _addmm(input: Any, mat1: Any, mat2: Any, *more: Any, **others: Any) -> Any:
    return None if more or others else _product(mat1, mat2, input, True)


def _embedding(
    input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> Tensor | None:
    if max_norm is not None or not is_plain(input) or not isinstance(weight, PackedWeight):
        return None
    rows = weight.rows
    if rows is None or weight.is_transposed or weight.ndim != 2 or not rows.is_whole:
        return None

    def look_up() -> Tensor:
        found: Tensor = rows.select(input.reshape(-1)).to(weight.dtype)
        return found.view(*input.shape, weight.shape[1]).detach()

    return without_gradient(look_up, weight)


def _transpose(weight: PackedWeight, swaps: bool = True) -> Tensor | None:
    if weight.rows is None or weight.ndim != 2 or not swaps:
        return None
    like = torch.empty(weight.shape[::-1], dtype=weight.dtype, device="meta")
    return PackedWeight(like, weight.rows, not weight.is_transposed)


def _aten_addmm(bias: Any, a: Any, b: Any, **others: Any) -> Any:
    with torch.no_grad():  # Autograd has seen the call already.
        return None if others or is_observed() else _product(a, b, bias, True)


_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_NEED_MEMORY = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__}
_METADATA_ONLY = ("requires_grad_", "detach_")
_SHORTCUTS: dict[Any, Callable[..., Tensor | None]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    F.embedding: _embedding,
}
# For products that reach the dispatcher in other ways, as in `x @ weight.T`.
_ATEN_SHORTCUTS: dict[Any, Callable[..., Tensor | None]] = {
    aten.detach.default: PackedWeight.alias,
    aten.alias.default: PackedWeight.alias,
    aten.t.default: _transpose,
    aten.transpose.int: lambda weight, a, b: _transpose(weight, (a - b) % 2 == 1),
    aten.permute.default: lambda weight, axes: _transpose(weight, list(axes) == [1, 0]),
    aten.mm.default: lambda a, b: _aten_addmm(None, a, b),
    aten.addmm.default: _aten_addmm,
}


def save_unpacked(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """A hook for `state_dict`, which then holds ordinary tensors, tied as the parameters are."""
    for name, weight in module._parameters.items():
        if isinstance(weight, PackedWeight) and state.get(prefix + name, weight) is not weight:
            earlier = weight._saved and weight._saved()
            is_tied = earlier is not None and any(earlier is each for each in state.values())
            state[prefix + name] = earlier if is_tied else weight.unpack()
            weight._saved = weakref.ref(state[prefix + name])
