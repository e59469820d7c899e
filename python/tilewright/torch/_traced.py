"""The extension's functions, written with the custom ops, for autograd and torch.compile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright import _fuse, _native
from tilewright._arguments import DTYPE_NAMES
from tilewright._quantized import BLOCK_BYTES, Quantized
from tilewright.torch import _custom_ops as ops
from tilewright.torch._expressions import dump_expression


def _deliver(op: str, result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    if out.dtype != result.dtype:
        raise TypeError(f"{op}: out must be {result.dtype}, got {out.dtype}")
    if out.shape != result.shape:
        raise ValueError(f"{op}: out must have the shape {result.shape}, got {out.shape}")
    return out.copy_(result)


def _plain(name: str) -> Callable[..., Tensor]:
    """For an op whose arguments are the extension's, less the last: out."""
    op = getattr(ops, name)
    return lambda *arguments: _deliver(name, op(*arguments[:-1]), arguments[-1])


gather, index_select, index_update = map(_plain, ("gather", "index_select", "index_update"))
select_scatter, slice_scatter = map(_plain, ("select_scatter", "slice_scatter"))
nll_loss, matmul, linear = map(_plain, ("nll_loss", "matmul", "linear"))


def _tensor(value: Any) -> Any:
    if isinstance(value, Quantized):
        return _tensor(value.data)
    is_ready = value is None or isinstance(value, (Tensor, int, float))
    return value if is_ready else torch.as_tensor(value)


def _blocks(value: Any) -> str | None:
    return value.dtype if isinstance(value, Quantized) else None


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _attention_arguments(q: Any, k: Any, v: Any, options: tuple[Any, ...]) -> tuple[Any, ...]:
    return (q, _tensor(k), _tensor(v), _blocks(k), _blocks(v), *map(_tensor, options))


def attention(q: Any, k: Any, v: Any, options: Any, return_lse: bool, out: Any) -> Any:
    is_eager = not torch.compiler.is_compiling() and type(q) is Tensor
    op = ops.EagerAttention.apply if is_eager else ops.attention
    result, lse = op(*_attention_arguments(q, k, v, options))
    result = _deliver("attention", result, out)
    return (result, lse) if return_lse else result


def attention_backward(*given: Any) -> tuple[Tensor | None, ...]:
    grad_out, q, k, v, out, lse, grad_lse, options, flags = given
    sources = (q, k, v, options[1], options[2], options[9])
    wanted = [
        flag and source is not None and not isinstance(source, Quantized)
        for flag, source in zip(flags, sources, strict=True)
    ]
    arguments = _attention_arguments(q, k, v, options)
    gradients = iter(ops.attention_backward(wanted, grad_out, grad_lse, out, lse, *arguments))
    return tuple([next(gradients) if flag else None for flag in wanted])


def merge_attention(outs: tuple[Tensor, ...], lses: tuple[Tensor, ...]) -> Any:
    return ops.merge_attention(list(outs), list(lses))


def append_kv(*arguments: Any) -> None:
    tensors = [_tensor(argument) for argument in arguments]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors[:4]):
        raise NotImplementedError("append_kv: an argument requires grad, and this op has none")
    ops.append_kv(*tensors[:4], *map(_blocks, arguments[:4]), *tensors[4:])


def scatter(x: Tensor, dim: int, index: Tensor, src: Any, reduce: int, out: Any) -> Tensor:
    tensor, value = (src, 0) if isinstance(src, Tensor) else (None, src)
    return _deliver("scatter", ops.scatter(x, dim, index, tensor, value, reduce), out)


def copy(source: Any, code: int | None, out: Any) -> Any:
    dtype = _name((source if out is None else out).dtype) if code is None else DTYPE_NAMES[code]
    result = ops.cast(_tensor(source), _blocks(source), dtype)
    if out is None:
        return result.contiguous() if code is None or dtype in BLOCK_BYTES else result
    target = _tensor(out)
    _deliver("copy", result.expand(target.shape) if code is None else result, target)
    return out


def scale(x: Tensor, factor: Any, bias: Any, out: Any) -> Tensor:
    has_float = isinstance(factor, float) or (isinstance(bias, float) and bias != 0)
    natural = torch.float32 if has_float else torch.int64 if x.dtype == torch.bool else x.dtype
    dtype = out.dtype if out is not None else x.dtype if x.is_floating_point() else natural
    return _deliver("scale", ops.scale(x, factor, bias, dtype), out)


def _evaluate(op: str, expression: str, operands: Any, outs: Any) -> list[Tensor]:
    tensors = [x if isinstance(x, Tensor) else None for x in operands]
    numbers = [x for x in operands if not isinstance(x, Tensor)]
    dtypes = " ".join(["-" if out is None else _name(out.dtype) for out in outs])
    results = ops.elementwise(expression, tensors, numbers, dtypes)
    return [_deliver(op, result, out) for result, out in zip(results, outs, strict=True)]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _single_expression(op: int | None, count: int) -> str:
    inputs = tuple(map(_native.Expr.input, range(count)))
    result = _native.clamp(inputs, None) if op is None else _native.apply(op, inputs, None)
    return dump_expression(_native.Fused((result,)))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _fused_expression(token: str, count: int) -> tuple[str, int | None]:
    fused, outputs = _fuse.TRACERS[token](count)
    return dump_expression(fused), outputs


def apply(op: int | None, operands: tuple[Any, ...], out: Any) -> Tensor:
    return _evaluate("elementwise", _single_expression(op, len(operands)), operands, (out,))[0]


def clamp(operands: tuple[Any, ...], out: Any) -> Tensor:
    return apply(None, operands, out)


def run_fused(token: str, inputs: tuple[Any, ...], out: Any) -> Any:
    expression, outputs = _fused_expression(token, len(inputs))
    results = _evaluate("fuse", expression, inputs, _fuse.outs_for(outputs, out))
    return results[0] if outputs is None else tuple(results)
