"""Makes a custom op of a function that calls the extension."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tilewright import _native
from tilewright.torch._fake import fake_kernel

kernels = _native.custom_op
_library = torch.library.Library("tilewright", "FRAGMENT")
_core: Any = torch._C


class _WithoutGradient(torch.autograd.Function):
    """Ties results to the arguments that require grad, so that a backward pass fails."""

    @staticmethod
    def forward(ctx: Any, name: str, results: list[Tensor], *sources: Tensor) -> Any:
        ctx.op = name
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError(f"{ctx.op}: this op has no autograd formula, so no gradient")


def _autograd_kernel(name: str, op: Any, differentiable: Any) -> Callable[..., Any]:
    """PyTorch's own overlooks tensors in a list with gaps, and drops forward-mode tangents."""
    written = [at for at, argument in enumerate(op._schema.arguments) if argument.is_write]

    def kernel(keyset: Any, *arguments: Any) -> Any:
        def compute(*given: Any) -> Any:
            with _core._AutoDispatchBelowAutograd():
                return op.redispatch(keyset & _core._after_autograd_keyset, *given)

        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
        if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
            raise NotImplementedError(f"{name}: no op carries a forward-mode tangent")
        sources = [tensor for tensor in tensors if tensor.requires_grad and torch.is_grad_enabled()]
        if not sources:
            if written:
                torch.autograd.graph.increment_version([arguments[at] for at in written])
            return compute(*arguments)
        if differentiable is not None:
            return differentiable.apply(*arguments, compute)
        if written:
            raise NotImplementedError(f"{name}: an argument requires grad, and this op has none")
        results, structure = tree_flatten(compute(*arguments))
        return tree_unflatten(_WithoutGradient.apply(name, results, *sources), structure)

    return kernel


def define(
    schema: str, kernel: Callable[..., Any] | None = None, differentiable: Any = None
) -> Any:
    """Defines `torch.ops.tilewright.<name>`, with its fake kernel.

    Args:
        schema: The op's name and signature.
        kernel: Takes the op's arguments. By default, the extension's function of that name.
        differentiable: An autograd function that takes those arguments and then the kernel.
    """
    name = schema[: schema.index("(")]
    kernel = kernel or partial(getattr(kernels, name))
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    op = getattr(torch.ops.tilewright, name).default
    opaque = torch._compile._disable_dynamo
    _library.impl(name, opaque(kernel), "CompositeExplicitAutograd")
    autograd = opaque(_autograd_kernel(name, op, differentiable))
    _library.impl(name, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake_kernel(op, kernel), lib=_library)
    return op
