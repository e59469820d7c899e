"""One rank of test_ring.py."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

import tilewright as tw
from tilewright.torch import ring_attention, ring_gather, ring_shard


def compare():
    options = {"window": (30, 4), "softcap": 3.0, "alibi_slopes": [0.1] * 4, "sinks": [1.0] * 4}
    for length, dtype, more in [
        (301, torch.float32, {"causal": True}),
        (100, torch.float32, options),
        (96, torch.bfloat16, {}),
        (2, torch.float32, {"causal": True}),
    ]:
        whole = [torch.randn(2, heads, length, 16, dtype=dtype) for heads in (4, 2, 2)]
        out, lse = ring_attention(*map(ring_shard, whole), return_lse=True, **more)
        expected = tw.attention(whole[0].float(), *whole[1:], return_lse=True, **more)
        torch.testing.assert_close(ring_gather(out), expected[0].to(dtype))
        torch.testing.assert_close(ring_gather(lse, -1), expected[1])
    uneven = torch.ones(1, 4 + 4 * dist.get_rank(), 8)
    with pytest.raises(ValueError, match="expected ring_shard's lengths"):
        ring_attention(uneven, uneven, uneven)


def lose_a_rank():
    if dist.get_rank() == 1:
        tw.merge_attention = lambda *_: os._exit(0)  # In the middle of the ring.
    shard = torch.ones(1, 64, 8)
    with pytest.raises(RuntimeError):
        ring_attention(shard, shard, shard)


torch.manual_seed(0)
dist.init_process_group("gloo")
globals()[sys.argv[1]]()
print("passed", flush=True)
dist.destroy_process_group()
