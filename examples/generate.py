"""Generates text with a pretrained model, on stock PyTorch and through Tilewright's attention."""

import argparse
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright.transformers  # noqa: F401  Adds attn_implementation="tilewright".

DEFAULT_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")


def load(names: tuple[str, ...], dtype: str) -> tuple[Any, Any]:
    """The tokenizer and the model for the first name that can be had."""
    for name in names:
        try:
            tokenizer = AutoTokenizer.from_pretrained(name)
            return tokenizer, AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        except OSError as error:
            print(f"Could not load {name}: {error}")
    raise SystemExit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--dtype", default="float32", choices=("float32", "float16", "bfloat16"))
    parser.add_argument("--tokens", type=int, default=64)
    arguments = parser.parse_args()

    tokenizer, model = load(
        (arguments.model,) if arguments.model else DEFAULT_MODELS, arguments.dtype
    )
    prompt = arguments.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    inputs = tokenizer(prompt, return_tensors="pt")
    options = {**inputs, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}

    for label, implementation in (("PyTorch", "sdpa"), ("Tilewright", "tilewright")):
        model.set_attn_implementation(implementation)
        with torch.inference_mode():
            model.generate(**options, max_new_tokens=2)  # Warms up.
            start = time.perf_counter()
            output = model.generate(**options, max_new_tokens=arguments.tokens)
            seconds = time.perf_counter() - start
        tokens = output[0, inputs["input_ids"].shape[1] :]
        print(f"{label}: {len(tokens) / seconds:.1f} tokens a second")
        print(tokenizer.decode(tokens, skip_special_tokens=True), end="\n\n")


if __name__ == "__main__":
    main()
