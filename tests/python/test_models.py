"""Whole models, with and without the drop-in."""

from unittest import mock

import pytest
import torch
import transformers

import tilewright as tw
import tilewright.transformers


def text(rows=24):
    real = torch.arange(rows) < torch.tensor([[rows], [rows - 9]])
    return {"input_ids": torch.randint(1000, 5000, (2, rows)), "attention_mask": real.long()}


def speech():
    tokens = torch.randint(1000, 5000, (1, 6))
    return {"input_features": torch.randn(1, 80, 3000) / 2, "decoder_input_ids": tokens}


PRETRAINED = {
    "openai-community/gpt2": text,
    "google-bert/bert-base-uncased": text,
    "google/vit-base-patch16-224": lambda: {"pixel_values": torch.randn(1, 3, 224, 224)},
    "openai/whisper-tiny": speech,
}


def small_llama(**options):
    sizes = {"hidden_size": 96, "intermediate_size": 160, "vocab_size": 5000}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "num_hidden_layers": 2}
    return transformers.LlamaConfig(**sizes, **heads, **options)


@torch.no_grad()
def check_against_stock(model, inputs, dtypes):
    def run(dtype):
        given = {k: x.to(dtype) if x.is_floating_point() else x for k, x in inputs.items()}
        states = model(**given).last_hidden_state.float()
        return states[inputs["attention_mask"].bool()] if "attention_mask" in inputs else states

    def error(states):
        return (states - exact).norm() / exact.norm()

    exact = run(torch.float32)
    for dtype in (torch.float32, *dtypes):
        model.to(dtype)
        tw.torch.report(reset=True)
        with tw.torch.enabled(force=True):
            ours = run(dtype)
        report = tw.torch.report()
        assert report["scaled_dot_product_attention"].ran
        assert not any(calls.fell_back for calls in report.values()), str(report)
        # In half precision, the yardstick is how far stock PyTorch is from float32.
        assert error(ours) <= (2e-5 if dtype == torch.float32 else 2 * error(run(dtype)))


@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained_models_match(name):
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    for weight in model.parameters():
        weight.data = weight.data.clone()  # GPT-2's file maps them at odd addresses.
    check_against_stock(model, PRETRAINED[name](), [torch.bfloat16])


def test_grouped_heads_and_left_padding_match():
    model = transformers.LlamaModel(small_llama(initializer_range=0.1)).eval()
    inputs = text(150)
    inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    check_against_stock(model, inputs, [torch.float16, torch.bfloat16])


@pytest.mark.parametrize("route", ["drop-in", "direct"])
def test_training_follows_the_same_loss_curve(route):
    def train(implementation="sdpa"):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(small_llama(attn_implementation=implementation))
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        losses = []
        for _ in range(30):
            tokens = (torch.randint(50, (4, 1)) + torch.arange(40)) % 50
            loss = model(tokens, labels=tokens).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    expected = train()
    tw.torch.report(reset=True)
    with (
        tw.torch.enabled(only=None if route == "drop-in" else [], force=True),
        mock.patch.object(tilewright.transformers, "attention", wraps=tw.attention) as direct,
    ):
        losses = train("sdpa" if route == "drop-in" else "tilewright")
    ran = {op: calls.ran for op, calls in tw.torch.report().items()}
    layer_steps = 2 * len(losses)
    if route == "drop-in":
        assert ran["scaled_dot_product_attention"] == 2 * layer_steps  # Forward and backward.
        assert ran["mm"] >= 3 * 7 * layer_steps  # Seven weights, and two gradients for each.
    else:
        assert (direct.call_count, ran) == (layer_steps, {})
    assert expected[-1] < expected[0] / 4
    assert losses == pytest.approx(expected, rel=1e-3)
