import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import tilewright as tw
import tilewright.transformers

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/generate.py"))


@pytest.fixture(scope="module")
def pretrained():
    tokenizer, model = EXAMPLE["load"](EXAMPLE["DEFAULT_MODELS"], "float32")
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    return tokenizer, model


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("prompts", [["The sea is"], ["Hi", "The capital of France is a city of"]])
def test_greedy_tokens_are_the_same(pretrained, prompts, cache, monkeypatch):
    tokenizer, model = pretrained
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    calls = []
    monkeypatch.setattr(
        tilewright.transformers, "attention", lambda *a, **k: calls.append(tw.attention(*a, **k))
    )
    tokens = []
    for implementation in ("sdpa", "tilewright"):
        model.set_attn_implementation(implementation)
        tokens.append(
            model.generate(**inputs, max_new_tokens=12, do_sample=False, cache_implementation=cache)
        )
    assert torch.equal(*tokens)
    assert len(calls) >= model.config.num_hidden_layers


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bert", {}),
        ("gemma2", {"sliding_window": 4, "attn_logit_softcapping": 0.5}),
        ("gpt_oss", {"sliding_window": 4, "num_local_experts": 4}),
    ],
)
def test_other_kinds_of_attention_match_eager(kind, options, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(
        kind, initializer_range=0.3, **sizes, **heads, **options
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="tilewright").eval()
    kernel = mock.Mock(wraps=tw.attention)
    monkeypatch.setattr(tilewright.transformers, "attention", kernel)
    ids, real = torch.randint(50, (2, 11)), torch.arange(11) < torch.tensor([[11], [7]])
    with torch.no_grad():
        ours = model(ids, attention_mask=real).last_hidden_state
        model.set_attn_implementation("eager")
        eager = model(ids, attention_mask=real).last_hidden_state
    torch.testing.assert_close(ours[real], eager[real], atol=1e-4, rtol=1e-4)
    assert kernel.call_count == config.num_hidden_layers


def test_the_example_prints_both_speeds(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["generate.py", "--tokens", "4"])
    EXAMPLE["main"]()
    assert capsys.readouterr().out.count("tokens a second") == 2
