"""Chooses each weight's format, packs it, checks the result and puts it in its modules."""

import ctypes
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tilewright as tw
from tilewright._quantized import FORMATS
from tilewright.torch._optimize.weight import FLOATS, PackedWeight, Rows, is_plain, save_unpacked

# For rows that are no multiple of 256: the smallest format of 32 that is at least as accurate.
_FALLBACKS = {"q4_k": "q5_0", "iq4_xs": "q5_0", "q5_k": "q8_0", "q6_k": "q8_0"}


class Unfit(Exception):
    """Says why a module, or one call of it, keeps its own code."""


def probe(*shape: int) -> Tensor:
    """The same random values on every call. It leaves the caller's generator alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [k, n]."""
    return any(
        kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
        for kind in type(module).__mro__
    )


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def fitting_format(wanted: str | None, row_length: int) -> str | None:
    """None if the rows fit no format that is at least as accurate."""
    names = filter(None, (wanted, _FALLBACKS.get(wanted or "")))
    return next((name for name in names if row_length % FORMATS[name][0] == 0), None)


def _exact_dtype(weights: Tensor) -> torch.dtype:
    """Many float32 models were saved in 16 bits, and lose nothing by going back."""
    rows = weights.flatten(0, -2)
    for dtype in (torch.bfloat16, torch.float16) if weights.dtype == torch.float32 else ():
        if all(part.to(dtype).float().equal(part) for part in (rows[:1], *rows.split(256))):
            return dtype
    return weights.dtype


def _check(packed: tw.Packed, weights: Tensor) -> None:
    """Compares products. The bound is about twice what the format's rounding explains."""
    bound = 1e-4 if weights.dtype == torch.float32 else 1e-2
    if packed.dtype in FORMATS:
        values, size = FORMATS[packed.dtype]
        bound = 0.02 + 5 * 2 ** (-8 * size / values)
    x = probe(4, weights.shape[-1]).to(weights.dtype)
    if weights.ndim == 2:
        actual, expected = tw.linear(x.float(), packed), F.linear(x, weights)
    else:
        every = torch.arange(len(weights)).expand(len(x), -1)
        actual = tw.linear_experts(x.float(), packed, every).flatten(1)
        expected = F.linear(x, weights.flatten(0, 1))
    size_of_products = math.sqrt(len(x)) * torch.linalg.vector_norm(weights, dim=-1).float().norm()
    # A few products can be far from their expected error.
    allowance = 1 + 4 / math.sqrt(expected.numel())
    if not (actual - expected).norm() <= bound * allowance * size_of_products:
        raise Unfit(f"its products in {packed.dtype} do not match its own")


class Packer:
    """Replaces parameters, in all the modules of a model that share them."""

    def __init__(self, model: nn.Module, wanted: str | None) -> None:
        self._wanted = wanted
        self._owners: defaultdict[int, list[tuple[nn.Module, str]]] = defaultdict(list)
        for module in model.modules():
            for name, parameter in module._parameters.items():
                self._owners[id(parameter)].append((module, name))

    def pack(self, modules: Sequence[nn.Module], name: str, is_exact: bool = False) -> None:
        """Packs the modules' parameters of that name as one matrix, or raises `Unfit`."""
        parameters = [self._packable(module, name) for module in modules]
        if len(parameters) > len(set(map(id, parameters))):
            raise Unfit("its layers share a weight")
        is_transposed = is_conv1d(modules[0])
        plain = [p.unpack() if isinstance(p, PackedWeight) else p.detach() for p in parameters]
        parts = [part.T for part in plain] if is_transposed else plain
        weights = torch.cat(parts) if len(parts) > 1 else parts[0]
        if weights.data_ptr() % weights.element_size():  # As in some mapped files.
            weights = weights.clone()
        format_name = fitting_format(None if is_exact else self._wanted, weights.shape[-1])
        packed = tw.pack(weights, format_name or _exact_dtype(weights))
        _check(packed, weights)
        start = 0
        for parameter, part in zip(parameters, parts, strict=True):
            rows = Rows(packed, start, start + len(part))
            like = torch.empty_like(parameter, device="meta", memory_format=torch.contiguous_format)
            weight = PackedWeight(like, rows, is_transposed).as_parameter(parameter.requires_grad)
            self._owners[id(weight)] = self._owners.pop(id(parameter))
            for owner, key in self._owners[id(weight)]:
                owner._parameters[key] = weight  # type: ignore[assignment]
                if save_unpacked not in owner._state_dict_hooks.values():
                    owner.register_state_dict_post_hook(save_unpacked)
            start = rows.stop

    def is_done(self, module: nn.Module, name: str) -> bool:
        weight = module._parameters.get(name)
        if not isinstance(weight, PackedWeight) or weight.rows is None:
            return False
        packed = weight.rows.packed
        return fitting_format(self._wanted, packed.shape[-1]) in (packed.dtype, None)

    @staticmethod
    def _packable(module: nn.Module, name: str) -> Tensor:
        weight = module._parameters.get(name)
        if weight is None:
            raise Unfit("its weight is computed, not stored")
        if not isinstance(weight, PackedWeight) and not is_plain(weight):
            raise Unfit("its weight is not a dense tensor on the CPU")
        if weight.dtype not in FLOATS:
            raise Unfit(f"its weight is {weight.dtype}")
        if weight.numel() == 0 or weight.ndim != (2 if name == "weight" else 3):
            raise Unfit("its weight is no matrix")
        return weight


def trim_heap() -> None:
    """glibc keeps freed weights that lie between the packed ones, unless it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def release_mapped_file(model: nn.Module) -> None:
    """Copies the parameters that lie in a mapped file, since any of them keeps all of it mapped."""
    copies: dict[tuple[object, ...], Tensor] = {}
    for tensor in (*model.parameters(), *model.buffers()):
        if is_plain(tensor) and not tensor.untyped_storage().resizable() and not tensor.is_shared():
            place = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            if place not in copies:
                copies[place] = tensor.detach().clone()
            tensor.data = copies[place]
