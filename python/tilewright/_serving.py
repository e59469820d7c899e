"""Attention over packed batches and paged caches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tilewright._arguments import Tensor
from tilewright._attention_options import Integers, ScoreOptions, attention_options
from tilewright._dispatch import native
from tilewright._quantized import Quantized

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _require(op: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is None:
            raise TypeError(f"{op}: {name} must be a tensor or a list, got None")


def attention_varlen(
    q: Tensor,
    k: Tensor | Quantized,
    v: Tensor | Quantized,
    q_offsets: Integers,
    kv_offsets: Integers,
    *,
    kv_lengths: Integers | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    **options: Unpack[ScoreOptions],
) -> Any:
    """`attention` over sequences that are packed end to end. Any of them may be empty.

    Args:
        q: [tokens, heads, d].
        k: [kv_tokens, kv_heads, d].
        v: [kv_tokens, kv_heads, dv].
        q_offsets: [sequences + 1], rising from 0 to tokens. Sequence i has the rows from
            q_offsets[i] up to q_offsets[i + 1].
        kv_offsets: The same for k and v.
        kv_lengths: The keys in use in each sequence, if not all.
        options: Those of `attention`. Biases and the mask are padded: they broadcast to
            [sequences, heads, most rows, most keys].

    Returns:
        [tokens, heads, dv], or that and the log-sum-exp, [tokens, heads].
    """
    _require("attention_varlen", q_offsets=q_offsets, kv_offsets=kv_offsets)
    packed = attention_options(
        kv_lengths=kv_lengths, q_offsets=q_offsets, kv_offsets=kv_offsets, **options
    )
    return native(q).attention(q, k, v, packed, bool(return_lse), out)


def attention_paged(
    q: Tensor,
    k_pages: Tensor | Quantized,
    v_pages: Tensor | Quantized,
    page_table: Tensor | Sequence[Sequence[int]],
    kv_lengths: Integers,
    *,
    q_offsets: Integers | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    **options: Unpack[ScoreOptions],
) -> Any:
    """`attention` over a paged cache. Sequences may share pages.

    Args:
        q: [sequences, heads, rows, d], or [tokens, heads, d] with `q_offsets`.
        k_pages: [pages, page_size, kv_heads, d], with any strides.
        v_pages: [pages, page_size, kv_heads, dv].
        page_table: [sequences, pages of one]. Key j of sequence i lies in the page
            page_table[i, j // page_size]. Entries past a sequence's length are never read.
        kv_lengths: The keys of each sequence.
        q_offsets: As in `attention_varlen`. It lets prefill and decode share a call.
        options: Those of `attention`.

    Raises:
        IndexError: A page in use does not exist.
    """
    _require("attention_paged", page_table=page_table, kv_lengths=kv_lengths)
    packed = attention_options(
        kv_lengths=kv_lengths, q_offsets=q_offsets, page_table=page_table, **options
    )
    return native(q).attention(q, k_pages, v_pages, packed, bool(return_lse), out)


def append_kv(
    k: Tensor | Quantized,
    v: Tensor | Quantized,
    k_pages: Tensor | Quantized,
    v_pages: Tensor | Quantized,
    page_table: Tensor | Sequence[Sequence[int]],
    kv_lengths: Integers,
    *,
    q_offsets: Integers | None = None,
) -> None:
    """Writes k and v into a paged cache, converted to its dtype, as each sequence's last keys.

    k and v are [sequences, kv_heads, rows, d], or [tokens, kv_heads, d] with `q_offsets`. The other
    arguments are those of the next `attention_paged` call: `kv_lengths` counts the new keys.
    """
    native(k).append_kv(
        k,
        v,
        k_pages,
        v_pages,
        page_table,
        kv_lengths,
        q_offsets,
    )
