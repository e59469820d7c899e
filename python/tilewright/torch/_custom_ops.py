"""The direct API as `torch.ops.tilewright.*`.

Each op has a function that only allocates its results. That is its fake kernel, and the real one
calls it too, so the two agree on every stride.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright import _native
from tilewright._arguments import dtype_code
from tilewright._quantized import BLOCK_BYTES, BLOCK_VALUES, Quantized
from tilewright.torch._expressions import load_expression

_kernels = _native.below_autograd


def _define(
    schema: str,
    allocate: Callable[..., Any],
    fill: Callable[..., Any] | None = None,
    mutates: Sequence[str] = (),
) -> Any:
    """`fill` takes the arguments and then the results. By default it is the extension's own."""
    name = schema[: schema.index("(")]
    kernel = fill or getattr(_kernels, name)

    def run(*arguments: Any) -> Any:
        results = allocate(*arguments)
        kernel(*arguments, results)
        return results

    op = torch.library.custom_op(
        f"tilewright::{name}", run, mutates_args=mutates, schema=schema.removeprefix(name)
    )
    op.register_fake(allocate)
    return op


def _stored(data: Tensor, blocks: Any) -> Any:
    return data if blocks is None else Quantized(data, blocks)


def _row_length(data: Tensor, blocks: str | None) -> int:
    return (
        data.shape[-1] if blocks is None else data.shape[-1] // BLOCK_BYTES[blocks] * BLOCK_VALUES
    )


def _like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


# The second half is the tuple of attention_options.
_ATTENTION = (
    "Tensor q, Tensor k, Tensor v, str? k_blocks, str? v_blocks, "
    "float? scale, Tensor? bias, Tensor? second_bias, Tensor? mask, int causal, SymInt? left, "
    "SymInt? right, float? softcap, Tensor? alibi_slopes, Tensor? sinks, Tensor? kv_lengths, "
    "SymInt? first_position, Tensor? q_offsets, Tensor? kv_offsets, Tensor? page_table"
)
_DIFFERENTIABLE = (0, 1, 2, 6, 7, 14)  # q, k, v, the biases and the sinks.
_ALIBI_SLOPES = 13


def _attention_results(
    q: Tensor, k: Tensor, v: Tensor, _: Any, v_blocks: str | None, *options: Any
) -> tuple[Tensor, Tensor]:
    q_offsets, kv_offsets, page_table = options[-3:]
    if q_offsets is not None or max(q.ndim, k.ndim, v.ndim) == 2:
        rows = tuple(q.shape[:-1])
    else:
        if page_table is not None:
            batch = (page_table.shape[0],)
        elif kv_offsets is not None:
            batch = (kv_offsets.shape[0] - 1,)
        else:
            batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        rows = (*batch, q.shape[-3] if q.ndim > 2 else 1, q.shape[-2])
    return q.new_empty((*rows, _row_length(v, v_blocks))), q.new_empty(rows, dtype=torch.float32)


def _attention(q: Tensor, k: Tensor, v: Tensor, k_blocks: Any, v_blocks: Any, *rest: Any) -> None:
    out, lse = rest[-1]
    _kernels.attention(q, _stored(k, k_blocks), _stored(v, v_blocks), rest[:-1], lse, out)


def _gradient_results(wanted: list[bool], *rest: Any) -> list[Tensor]:
    arguments = rest[4:]
    return [_like(arguments[at]) for at, flag in zip(_DIFFERENTIABLE, wanted, strict=True) if flag]


def _attention_backward(
    wanted: list[bool], grad_out: Tensor, grad_lse: Any, out: Tensor, lse: Tensor, *rest: Any
) -> None:
    q, k, v, k_blocks, v_blocks = rest[:5]
    results = iter(rest[-1])
    targets = tuple(next(results) if flag else False for flag in wanted)
    k, v = _stored(k, k_blocks), _stored(v, v_blocks)
    _kernels.attention_backward(grad_out, q, k, v, out, lse, grad_lse, rest[5:-1], targets)


attention = _define(f"attention({_ATTENTION}) -> (Tensor, Tensor)", _attention_results, _attention)
attention_backward = _define(
    "attention_backward(bool[] wanted, Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, "
    f"{_ATTENTION}) -> Tensor[]",
    _gradient_results,
    _attention_backward,
)


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    if ctx.needs_input_grad[_ALIBI_SLOPES]:
        raise NotImplementedError("attention: alibi_slopes has no gradient: detach it")
    ctx.save_for_backward(*output, *(x if isinstance(x, Tensor) else None for x in inputs))
    ctx.others = [None if isinstance(x, Tensor) else x for x in inputs]


def _saved_inputs(ctx: Any) -> list[Any]:
    """The result and its log-sum-exp, then the arguments."""
    out, lse, *tensors = ctx.saved_tensors
    return [out, lse, *(y if x is None else x for x, y in zip(tensors, ctx.others, strict=True))]


def _differentiate_attention(ctx: Any, grad_out: Tensor, grad_lse: Any) -> tuple[Any, ...]:
    wanted = [ctx.needs_input_grad[at] for at in _DIFFERENTIABLE]
    # A graph of the backward pass needs the op, which refuses a second derivative.
    is_plain = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    op = _eager_backward if is_plain and type(grad_out) is Tensor else attention_backward
    gradients = iter(op(wanted, grad_out, grad_lse, *_saved_inputs(ctx)))
    return tuple([next(gradients) if flag else None for flag in ctx.needs_input_grad])


def _eager_backward(*arguments: Any) -> list[Tensor]:
    results = _gradient_results(*arguments)
    _attention_backward(*arguments, results)
    return results


attention.register_autograd(_differentiate_attention, setup_context=_save_attention)


class EagerAttention(torch.autograd.Function):
    """The `attention` op, without the dispatcher's Python layers, which outlast a small call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        q, k, v, k_blocks, v_blocks = inputs[:5]
        k, v = _stored(k, k_blocks), _stored(v, v_blocks)
        results = _kernels.attention(q, k, v, inputs[5:], True, None)
        _save_attention(ctx, inputs, results)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return _differentiate_attention(ctx, *gradients)


def _merge(outs: list[Tensor], lses: list[Tensor], results: tuple[Tensor, Tensor]) -> None:
    for result, merged in zip(results, _kernels.merge_attention((*outs,), (*lses,)), strict=True):
        result.copy_(merged)


def _append(*arguments: Any) -> None:
    tensors, blocks = arguments[:4], arguments[4:8]
    _kernels.append_kv(*map(_stored, tensors, blocks), *arguments[8:-1])


merge_attention = _define(
    "merge_attention(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)",
    lambda outs, lses: (_like(outs[0]), _like(lses[0])),
    _merge,
)
append_kv = _define(
    "append_kv(Tensor k, Tensor v, Tensor(a!) k_pages, Tensor(b!) v_pages, str? k_blocks, "
    "str? v_blocks, str? k_pages_blocks, str? v_pages_blocks, Tensor page_table, "
    "Tensor kv_lengths, Tensor? q_offsets) -> ()",
    lambda *_: None,
    _append,
    mutates=("k_pages", "v_pages"),
)


def _operands(tensors: list[Tensor | None], numbers: list[Any]) -> tuple[Any, ...]:
    rest = iter(numbers)
    return tuple(next(rest) if tensor is None else tensor for tensor in tensors)


def _elementwise_results(
    expression: str, tensors: list[Tensor | None], numbers: list[Any], dtypes: str
) -> list[Tensor]:
    fused, reads = load_expression(expression)
    # A number's value may be symbolic, and only its kind matters.
    stand_ins = {torch.SymBool: False, torch.SymInt: 0, torch.SymFloat: 0.0}
    kinds = tuple(
        (dtype_code("fuse", x.dtype), x.ndim)
        if isinstance(x, Tensor)
        else stand_ins.get(type(x), x)
        for x in _operands(tensors, numbers)
    )
    first = next(tensor for tensor in tensors if tensor is not None)
    shapes = [() if tensor is None else tensor.shape for tensor in tensors]
    return [
        first.new_empty(
            torch.broadcast_shapes(*(shapes[at] for at in inputs)),
            dtype=getattr(torch, natural if chosen == "-" else chosen),
        )
        for inputs, natural, chosen in zip(
            reads, fused.result_dtypes(kinds), dtypes.split(), strict=True
        )
    ]


def _elementwise(expression: str, tensors: Any, numbers: Any, _: str, outs: list[Tensor]) -> None:
    detached = [None if tensor is None else tensor.detach() for tensor in tensors]
    load_expression(expression)[0].run(_operands(detached, numbers), tuple(outs))


def _cast_result(x: Tensor, blocks: str | None, dtype: str) -> Tensor:
    if blocks is None and dtype not in BLOCK_BYTES:
        return torch.empty_like(x, dtype=getattr(torch, dtype))
    length = _row_length(x, blocks)
    if dtype in BLOCK_BYTES:
        length, dtype = length // BLOCK_VALUES * BLOCK_BYTES[dtype], "uint8"
    return x.new_empty((*x.shape[:-1], length), dtype=getattr(torch, dtype))


def _cast(x: Tensor, blocks: str | None, dtype: str, out: Tensor) -> None:
    _kernels.copy(_stored(x, blocks), None, _stored(out, dtype if dtype in BLOCK_BYTES else None))


elementwise = _define(
    "elementwise(str expression, Tensor?[] tensors, Scalar[] numbers, str dtypes) -> Tensor[]",
    _elementwise_results,
    _elementwise,
)
cast = _define("cast(Tensor x, str? blocks, str dtype) -> Tensor", _cast_result, _cast)
scale = _define(
    "scale(Tensor x, Scalar factor, Scalar bias, ScalarType dtype) -> Tensor",
    lambda x, _factor, _bias, dtype: torch.empty_like(x, dtype=dtype),
    lambda x, factor, bias, _dtype, out: _kernels.scale(x, factor, bias, out),
)


def _selection(x: Tensor, dim: int, index: Tensor) -> Tensor:
    shape = list(x.shape)
    shape[dim] = index.numel()
    return x.new_empty(shape)


def _loss_result(grad: Tensor | None, x: Tensor, target: Tensor, *options: Any) -> Tensor:
    return x.new_empty(x.shape if grad is not None else () if options[-1] else target.shape)


gather = _define(
    "gather(Tensor x, int dim, Tensor index) -> Tensor",
    lambda x, _, index: x.new_empty(index.shape),
)
index_select = _define("index_select(Tensor x, int dim, Tensor index) -> Tensor", _selection)
scatter = _define(
    "scatter(Tensor x, int dim, Tensor index, Tensor? src, Scalar value, int reduce) -> Tensor",
    _like,
    lambda x, dim, index, src, value, reduce, out: _kernels.scatter(
        x, dim, index, value if src is None else src, reduce, out
    ),
)
index_update = _define(
    "index_update(bool adds, Tensor x, int dim, Tensor index, Tensor src) -> Tensor",
    lambda _, x, *rest: _like(x),
)
select_scatter = _define(
    "select_scatter(Tensor x, Tensor src, int dim, SymInt index) -> Tensor", _like
)
slice_scatter = _define(
    "slice_scatter(Tensor x, Tensor src, int dim, SymInt? start, SymInt? end, SymInt step) "
    "-> Tensor",
    _like,
)
nll_loss = _define(
    "nll_loss(Tensor? grad_output, Tensor x, Tensor target, Tensor? weight, SymInt ignore_index, "
    "int reduction) -> Tensor",
    _loss_result,
)


def _product_result(a: Tensor, b: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ())))


matmul = _define("matmul(Tensor a, Tensor b) -> Tensor", _product_result)
linear = _define(
    "linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    lambda x, weight, _: x.new_empty((*x.shape[:-1], *weight.shape[:-1])),
)
