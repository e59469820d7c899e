"""Serves SmolLM2 with continuous batching from a paged cache, on Tilewright's kernels alone.

Requests join when there are pages for them and leave when they finish. In each step, new prompts
and single tokens are packed together. transformers only supplies the tokenizer and the weights,
and checks the answers at the end.
"""

import time
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright as tw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = None  # Or a format, such as "q8_0".
PAGES, PAGE_SIZE = 16, 16
QUESTIONS = {  # With the most tokens for each answer.
    "What is the capital of France?": 12,
    "Why is the sky blue?": 30,
    "Name three fruits.": 20,
    "Write a Python function that adds two numbers.": 24,
    "Who wrote Hamlet?": 8,
    "What is the boiling point of water?": 16,
}

gated = tw.fuse(lambda gate, up: tw.silu(gate) * up)


@dataclass
class Request:
    tokens: list[int]
    most_tokens: int
    cached: int = 0
    pages: list[int] = field(default_factory=list)


class Layer:
    def __init__(self, layer: Any, weights: str | None) -> None:
        def pack(*linears: Any) -> tw.Packed:
            return tw.pack(torch.cat([linear.weight for linear in linears]), weights)

        attention, mlp = layer.self_attn, layer.mlp
        self.attention_norm = layer.input_layernorm.weight
        self.qkv = pack(attention.q_proj, attention.k_proj, attention.v_proj)
        self.out = pack(attention.o_proj)
        self.mlp_norm = layer.post_attention_layernorm.weight
        self.gate_up, self.down = pack(mlp.gate_proj, mlp.up_proj), pack(mlp.down_proj)


class Model:
    def __init__(self, loaded: Any, weights: str | None) -> None:
        config = loaded.config
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_size, self.eps = config.head_dim, config.rms_norm_eps
        self.end_of_answer = config.eos_token_id
        self.embedding = tw.pack(loaded.lm_head.weight, weights)  # The two are tied.
        self.layers = [Layer(layer, weights) for layer in loaded.model.layers]
        self.norm = loaded.model.norm.weight
        turns = config.rope_parameters["rope_theta"] ** -np.linspace(0, 1, self.head_size // 2 + 1)
        angles = np.arange(PAGES * PAGE_SIZE)[:, None, None] * turns[:-1]
        self.cos, self.sin = np.cos(angles).astype("f4"), np.sin(angles).astype("f4")
        self.cache = torch.empty(
            len(self.layers), 2, PAGES, PAGE_SIZE, self.kv_heads, self.head_size
        )

    def step(self, running: list[Request]) -> None:
        """Gives each request one more token."""
        fresh = [request.tokens[request.cached :] for request in running]
        offsets = np.array([0, *accumulate(map(len, fresh))])
        lengths = np.array([len(request.tokens) for request in running])
        table = np.array([each.pages + [-1] * (PAGES - len(each.pages)) for each in running])
        positions = np.concatenate([np.arange(each.cached, len(each.tokens)) for each in running])
        cos, sin = (tw.index_select(each, 0, positions) for each in (self.cos, self.sin))

        x = tw.index_select(self.embedding, 0, np.concatenate(fresh))
        for layer, (keys, values) in zip(self.layers, self.cache, strict=True):
            qkv = tw.linear(tw.rms_norm(x, layer.attention_norm, self.eps), layer.qkv)
            heads = qkv.view(len(x), -1, self.head_size)
            q, k, v = heads.split([self.heads, self.kv_heads, self.kv_heads], 1)
            q, k = tw.rope(q, cos, sin), tw.rope(k, cos, sin)
            tw.append_kv(k, v, keys, values, table, lengths, q_offsets=offsets)
            out = tw.attention_paged(
                q, keys, values, table, lengths, q_offsets=offsets, causal=True
            )
            tw.linear(out.flatten(1), layer.out, residual=x, out=x)
            gate_up = tw.linear(tw.rms_norm(x, layer.mlp_norm, self.eps), layer.gate_up)
            tw.linear(gated(*gate_up.chunk(2, 1)), layer.down, residual=x, out=x)
        last = tw.index_select(x, 0, offsets[1:] - 1)
        logits = tw.linear(tw.rms_norm(last, self.norm, self.eps), self.embedding)
        for request, token in zip(running, logits.numpy().argmax(1), strict=True):
            request.cached = len(request.tokens)
            request.tokens.append(int(token))


def serve(model: Model, requests: list[Request]) -> int:
    """Finishes all requests and returns the number of steps."""
    free, waiting, steps = list(range(PAGES)), deque(requests), 0
    running: list[Request] = []
    while waiting or running:
        while waiting and (needed := -(-waiting[0].most_tokens // PAGE_SIZE)) <= len(free):
            waiting[0].pages = [free.pop() for _ in range(needed)]
            running.append(waiting.popleft())
        if not running:
            raise ValueError(f"a request needs {needed} pages, and the cache has {PAGES}")
        model.step(running)
        steps += 1
        for each in running:
            if len(each.tokens) == each.most_tokens or each.tokens[-1] == model.end_of_answer:
                free += each.pages
                each.pages = []
        running = [each for each in running if each.pages]
    return steps


@torch.no_grad()
def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    loaded = AutoModelForCausalLM.from_pretrained(MODEL)
    model = Model(loaded, WEIGHTS)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    limits = zip(prompts, QUESTIONS.values(), strict=True)
    requests = [Request(list(prompt), len(prompt) + most) for prompt, most in limits]

    start = time.perf_counter()
    steps = serve(model, requests)
    seconds = time.perf_counter() - start

    same = count = 0
    loaded.float()
    for question, prompt, request in zip(QUESTIONS, prompts, requests, strict=True):
        answer = request.tokens[len(prompt) :]
        print(question, repr(tokenizer.decode(answer, skip_special_tokens=True)))
        logits = loaded(torch.tensor([request.tokens[:-1]]), logits_to_keep=len(answer)).logits
        same += int((logits[0].argmax(1) == torch.tensor(answer)).sum())
        count += len(answer)
    print(f"{count} tokens in {steps} steps and {seconds:.2f} s")
    if same == count:
        print("The output matches PyTorch.")
    else:
        print(f"PyTorch in float32 would choose {same} of them.")


if __name__ == "__main__":
    main()
