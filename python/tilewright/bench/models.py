"""The `models` cases: Hugging Face models with random weights, with and without the drop-in."""

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench.case import (
    FLOATS,
    Array,
    Case,
    Contender,
    Workload,
    arithmetic_ceiling,
    as_array,
)

# The first two are SmolLM2-135M and GPT-2 with a fraction of their layers and vocabulary.
_CONFIGS: dict[str, tuple[str, dict[str, int]]] = {
    "Llama": (
        "llama",
        {
            "num_hidden_layers": 6,
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "vocab_size": 9830,
        },
    ),
    "GPT-2": ("gpt2", {"n_layer": 3, "vocab_size": 12564, "bos_token_id": 0, "eos_token_id": 0}),
    "tiny Llama": (
        "llama",
        {
            "num_hidden_layers": 2,
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "vocab_size": 256,
        },
    ),
}


def _forward_pass(model: Any, rows: int, context: int) -> Callable[[], Any]:
    import torch
    from transformers import DynamicCache

    torch.manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (1, context + rows))
    cache = DynamicCache(config=model.config) if context else None
    # The argument's name differs between releases of transformers.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    if context:
        with torch.inference_mode(), tw.torch.enabled():
            model(tokens[:, :context], logits_to_keep=1, **{name: cache})

    @torch.inference_mode()
    def call() -> Any:
        logits = model(tokens[:, context:], logits_to_keep=1, **{name: cache}).logits
        if cache is not None:
            cache.crop(-rows)
        return logits

    return call


def _prepare(name: str, rows: int, context: int, dtype: str) -> Workload:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    kind, sizes = _CONFIGS[name]
    config = AutoConfig.for_model(kind, **sizes, tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    call = _forward_pass(model, rows, context)
    expected = as_array(call()).astype(float)

    def is_right(logits: Array) -> bool:
        error = np.linalg.norm(logits.astype(float) - expected) / np.linalg.norm(expected)
        return bool(error < (1e-4 if dtype == "float32" else 0.05))

    def in_float32() -> Contender | None:
        if dtype == "float32":
            return None
        return Contender(_forward_pass(copy.deepcopy(model).float(), rows, context))

    width = config.hidden_size * config.num_hidden_layers
    kv_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    cached = 2 * width * context * kv_heads // config.num_attention_heads
    return Workload(
        ours=Contender(call, around=tw.torch.enabled),
        peers={"PyTorch": lambda: Contender(call), "PyTorch, fp32": in_float32},
        is_right=is_right,
        ceiling="read" if context else arithmetic_ceiling(dtype),
        bytes=(model.num_parameters() + cached) * model.dtype.itemsize,
        flops=2 * rows * (model.num_parameters(exclude_embeddings=True) + width * rows),
    )


def cases() -> Iterator[Case]:
    if find_spec("transformers") is None:
        print("transformers is not installed, so the models are left out.")
        return
    for model, rows, context, dtypes in (
        ("Llama", 512, 0, FLOATS),
        ("Llama", 4096, 0, ("float32",)),
        ("Llama", 1, 4096, FLOATS),
        ("GPT-2", 64, 0, FLOATS),
        ("GPT-2", 1, 512, FLOATS),
        ("tiny Llama", 16, 0, FLOATS),
        ("tiny Llama", 1, 16, FLOATS),
    ):
        name = f"{model}, " + (f"a token after {context}" if context else f"prompt of {rows}")
        for dtype in dtypes:
            prepare = partial(_prepare, model, rows, context, dtype)
            yield Case("models", name, dtype, prepare, group="the drop-in")
