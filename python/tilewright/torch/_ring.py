"""Attention over a sequence that is sharded across a process group.

The sequence is cut into two chunks for each rank. Rank r of n holds chunks r and 2n - 1 - r, an
early one and a late one, so that under a causal mask all ranks have the same work.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import tilewright as tw
from tilewright._arguments import DTYPES, dtype_name
from tilewright._attention_options import Window

Group = Any  # A torch.distributed.ProcessGroup, or None for the default one.


def _chunks(length: int, rank: int, ranks: int) -> list[range]:
    count = 2 * ranks
    return [range(length * i // count, length * (i + 1) // count) for i in (rank, count - 1 - rank)]


def _shard_length(length: int, rank: int, ranks: int) -> int:
    return sum(map(len, _chunks(length, rank, ranks)))


def _split(shard: Tensor, chunks: list[range], dim: int = -2) -> Sequence[Tensor]:
    parts: Sequence[Tensor] = shard.split([len(chunk) for chunk in chunks], dim)
    return parts


def _agree_on_length(op: str, shards: Sequence[Tensor], dim: int, group: Group) -> int:
    """The whole length. If the shards don't fit together, every rank gets the same error."""
    own = torch.full((len(shards), 10), -1)
    for row, shard in zip(own, shards, strict=True):
        others = list(shard.shape)
        length = others.pop(dim)
        dtype = list(DTYPES).index(dtype_name(op, shard.dtype))
        row[: len(others) + 2] = torch.tensor([length, dtype, *others])
    ranks = dist.get_world_size(group)
    everyone = [torch.empty_like(own) for _ in range(ranks)]
    dist.all_gather(everyone, own, group)
    if any(not torch.equal(other[:, 1:], own[:, 1:]) for other in everyone):
        raise ValueError(f"{op}: the ranks' tensors must differ in their length alone")
    lengths = [other[:, 0].tolist() for other in everyone]
    total: int = sum(some[0] for some in lengths)
    expected = [_shard_length(total, rank, ranks) for rank in range(ranks)]
    if any(set(some) != {wanted} for some, wanted in zip(lengths, expected, strict=True)):
        raise ValueError(f"{op}: expected ring_shard's lengths {expected}, got {lengths}")
    return total


def ring_shard(x: Tensor, dim: int = -2, group: Group = None) -> Tensor:
    """This rank's part of a whole sequence that lies along `dim`."""
    chunks = _chunks(x.shape[dim], dist.get_rank(group), dist.get_world_size(group))
    return torch.cat([x.narrow(dim, chunk.start, len(chunk)) for chunk in chunks], dim)


def ring_gather(shard: Tensor, dim: int = -2, group: Group = None) -> Tensor:
    """The inverse of `ring_shard`. Every rank calls it and gets the whole."""
    length = _agree_on_length("ring_gather", [shard], dim, group)
    ranks = dist.get_world_size(group)
    parts: dict[int, Tensor] = {}
    for rank in range(ranks):
        part = _buffer_like(shard, _shard_length(length, rank, ranks), dim)
        if rank == dist.get_rank(group):
            part.copy_(shard)
        dist.broadcast(part, group=group, group_src=rank)
        early, late = _split(part, _chunks(length, rank, ranks), dim)
        parts |= {rank: early, 2 * ranks - 1 - rank: late}
    return torch.cat([parts[number] for number in sorted(parts)], dim)


def _buffer_like(shard: Tensor, length: int, dim: int = -2) -> Tensor:
    shape = list(shard.shape)
    shape[dim] = length
    return shard.new_empty(shape)


def _pass_on(held: list[Tensor], arriving: list[Tensor], group: Group) -> list[Any]:
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    transfers = []
    for tag, (sent, received) in enumerate(zip(held, arriving, strict=True)):
        transfers += [
            dist.irecv(received, group=group, group_src=(rank - 1) % ranks, tag=tag),
            dist.isend(sent, group=group, group_dst=(rank + 1) % ranks, tag=tag),
        ]
    return transfers


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | Sequence[float] | None = None,
    sinks: Tensor | Sequence[float] | None = None,
    return_lse: bool = False,
) -> Any:
    """Self-attention over a sharded sequence. Every rank of the group calls it. Forward only.

    K and V travel round the ring while each rank attends to the shard that it holds.

    Args:
        q, k, v: This rank's `ring_shard` of [..., heads, length, d].
        group: The process group. By default, all processes.
        scale, causal, window, softcap, alibi_slopes, sinks, return_lse: As in `attention`.

    Returns:
        This rank's shard of the result, or that and its shard of the log-sum-exp.

    Raises:
        RuntimeError: A rank died, or did not answer within the group's timeout.
    """
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
        raise NotImplementedError("ring_attention: there is no gradient: use torch.no_grad()")
    length = _agree_on_length("ring_attention", (q, k, v), -2, group)
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    own_chunks = _chunks(length, rank, ranks)
    # float32 queries give float32 parts, so that the result is rounded once.
    queries = _split(q.float() if q.dtype.itemsize == 2 else q, own_chunks)
    options: dict[str, Any] = {
        "scale": scale,
        "causal": causal,
        "window": window,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "return_lse": True,
    }
    # No keys yet, which counts the sinks once and checks the arguments before any transfer.
    results = [
        tw.attention(part, k[..., :0, :], v[..., :0, :], sinks=sinks, **options) for part in queries
    ]

    held = [k.contiguous(), v.contiguous()]
    for step in range(ranks):
        arriving_length = _shard_length(length, (rank - step - 1) % ranks, ranks)
        arriving = [_buffer_like(x, arriving_length) for x in held] if step + 1 < ranks else []
        transfers = _pass_on(held, arriving, group) if arriving else []
        chunks = _chunks(length, (rank - step) % ranks, ranks)
        for keys, some_k, some_v in zip(chunks, *(_split(x, chunks) for x in held), strict=True):
            for at, rows in enumerate(own_chunks):
                if causal and keys.start >= rows.stop:
                    continue
                position = rows.start - keys.start
                part = tw.attention(queries[at], some_k, some_v, first_position=position, **options)
                results[at] = tw.merge_attention(*zip(results[at], part, strict=True))
        for transfer in transfers:
            transfer.wait()
        held = arriving

    outs, lses = zip(*results, strict=True)
    out = torch.cat(outs, -2).to(q.dtype)
    return (out, torch.cat(lses, -1)) if return_lse else out
