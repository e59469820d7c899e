"""Continuous batching over a paged cache, for a toy model of one attention layer.

Requests join when there are pages for them and leave when they finish. Each step is one call, in
which new prompts and single tokens are packed together.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate

import torch
import torch.nn.functional as F

import tilewright as tw

HEADS, KV_HEADS, HEAD_SIZE, VOCABULARY = 8, 2, 32, 100
PAGES, PAGE_SIZE = 12, 16


@dataclass
class Request:
    tokens: list[int]
    final_length: int
    cached: int = 0
    pages: list[int] = field(default_factory=list)


class Model:
    def __init__(self) -> None:
        self.embedding = torch.randn(VOCABULARY, HEADS + 2 * KV_HEADS, HEAD_SIZE)
        self.head = torch.randn(VOCABULARY, HEADS * HEAD_SIZE)

    def qkv(self, tokens: list[int]) -> tuple[torch.Tensor, ...]:
        return tuple(self.embedding[tokens].split([HEADS, KV_HEADS, KV_HEADS], 1))

    def next_token(self, attended: torch.Tensor) -> int:
        return int((self.head @ attended.flatten()).argmax())


def step(model: Model, cache: torch.Tensor, running: list[Request]) -> None:
    fresh = [request.tokens[request.cached :] for request in running]
    offsets = [0, *accumulate(map(len, fresh))]
    lengths = [len(request.tokens) for request in running]
    table = [request.pages + [-1] * (PAGES - len(request.pages)) for request in running]

    q, k, v = model.qkv([token for tokens in fresh for token in tokens])
    tw.append_kv(k, v, cache[0], cache[1], table, lengths, q_offsets=offsets)
    out = tw.attention_paged(q, cache[0], cache[1], table, lengths, q_offsets=offsets, causal=True)
    for request, end in zip(running, offsets[1:], strict=True):
        request.cached = len(request.tokens)
        request.tokens.append(model.next_token(out[end - 1]))


def serve(model: Model, requests: list[Request]) -> int:
    """Finishes all requests and returns the number of steps."""
    cache = torch.empty(2, PAGES, PAGE_SIZE, KV_HEADS, HEAD_SIZE)
    free, waiting, steps = list(range(PAGES)), deque(requests), 0
    running: list[Request] = []
    while waiting or running:
        while waiting and (needed := -(-waiting[0].final_length // PAGE_SIZE)) <= len(free):
            waiting[0].pages = [free.pop() for _ in range(needed)]
            running.append(waiting.popleft())
        step(model, cache, running)
        steps += 1
        for request in running:
            if len(request.tokens) == request.final_length:
                free += request.pages
        running = [request for request in running if len(request.tokens) < request.final_length]
    return steps


def last_token_by_pytorch(model: Model, tokens: list[int]) -> int:
    q, k, v = (x.transpose(0, 1) for x in model.qkv(tokens))
    return model.next_token(F.scaled_dot_product_attention(q[:, -1:], k, v, enable_gqa=True))


def main() -> None:
    torch.manual_seed(0)
    model = Model()
    sizes = [(40, 50), (3, 30), (70, 75), (9, 60), (20, 24), (55, 90)]
    requests = [Request(torch.randint(VOCABULARY, (n,)).tolist(), final) for n, final in sizes]
    steps = serve(model, requests)
    same = all(r.tokens[-1] == last_token_by_pytorch(model, r.tokens[:-1]) for r in requests)
    print(f"{sum(final - n for n, final in sizes)} tokens in {steps} steps")
    print("The output", "matches" if same else "differs from", "PyTorch.")


if __name__ == "__main__":
    main()
