"""Under attn_implementation="tilewright", a model matches "eager" or is refused."""

import random
from unittest import mock

import model_sweep
import pytest
import tiny_models
import torch
import transformers
from torch.testing import assert_close
from transformers.masking_utils import create_causal_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import tilewright as tw
import tilewright.transformers
from tilewright._transformers.mask import LazyMask

pytestmark = pytest.mark.filterwarnings("ignore:.*computes attention itself")
SHARED_KV = {"num_kv_shared_layers": 2, "num_hidden_layers": 4}
SHARED_KV |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
TOKENS = torch.arange(3, 27).view(2, 12)


def pair(kind, **settings):
    config = tiny_models.tiny_config(kind, **settings)
    return [tiny_models.build(kind, config, name) for name in ("tilewright", "eager")]


def assert_same(ours, eager, run=tiny_models.left_padded):
    with torch.no_grad():
        assert_close(run(ours), run(eager), atol=1e-4, rtol=1e-4)


@pytest.fixture
def kernel():
    with mock.patch.object(tilewright.transformers, "attention", wraps=tw.attention) as spy:
        yield spy


@pytest.mark.parametrize(
    "kind",
    [
        *("pegasus_x", "nllb-moe", "splinter"),  # `is_causal` is wrong or absent.
        *("inkling2_text", "gpt_oss"),  # Sinks, for each row and for each head.
        *("longt5", "switch_transformers", "markuplm"),  # They do not support "sdpa".
        *("gemma2", "deepseek_v32", "jetmoe", "glm5_next_text", "clip"),
    ],
)
def test_these_match_on_our_kernels(kind):
    assert model_sweep.compare(kind).verdict == "matches"


@pytest.mark.parametrize("kind", ["bloom", "xglm", "mpnet", "roformer", "mpt", "gpt_neo"])
def test_models_with_attention_of_their_own_match_and_say_so(kind):
    with pytest.warns(UserWarning, match="computes attention itself.*runs as 'eager'"):
        assert model_sweep.compare(kind).verdict == "matches without our kernels"


@pytest.mark.parametrize("kind", ["bloom", "mpnet", "mpt", "git"])
def test_such_models_are_right_even_if_the_name_is_forced_on_them(kind):
    ours, eager = pair(kind)
    ours.config._attn_implementation = "tilewright"
    for run in (tiny_models.unpadded, tiny_models.right_padded):
        assert_same(ours, eager, run)


def test_a_seeded_part_of_the_sweep():
    kinds = random.Random(0).sample(sorted(tiny_models.CLASS_NAMES), 36)
    verdicts = [model_sweep.compare(kind).verdict for kind in filter(tiny_models.takes_text, kinds)]
    assert verdicts.count("matches") >= 10


@pytest.mark.slow
def test_the_whole_sweep():
    assert model_sweep.main([]) == 0


def test_a_model_may_drop_query_rows(kernel):
    ours, eager = pair("gemma4_text", **SHARED_KV)
    assert_same(ours, eager, lambda model: model(TOKENS, logits_to_keep=4).logits)
    assert kernel.call_args.args[0].shape[2] == 4
    assert (kernel.call_args.kwargs["causal"], kernel.call_args.kwargs["bias"]) == (True, [])
    assert_same(ours, eager, tiny_models.generate_static)


def test_block_selection_is_refused():
    outcome = model_sweep.compare("minimax_m3_vl_text")
    assert outcome.verdict == "refused"
    assert "`block_indices`" in outcome.cause


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"new_trick": torch.ones(1)}, "`new_trick`"),
        ({"new_trick": False}, "`new_trick`"),
        ({"output_attentions": True}, "output_attentions"),
        ({"softcap": 1.0}, "computes something"),  # Llama's eager function would drop it.
    ],
)
def test_a_keyword_is_never_ignored(inputs, cause):
    with pytest.raises(NotImplementedError, match=f"LlamaAttention.*{cause}.*'eager'"):
        pair("llama")[0](TOKENS, **inputs)


def test_float64_and_dropout_are_refused():
    model, _ = pair("llama", attention_dropout=0.1)
    with pytest.raises(NotImplementedError, match=r"dropout.*model\.eval"):
        model.train()(TOKENS)
    with pytest.raises(NotImplementedError, match=r"float64.*float32"):
        model.eval().double()(TOKENS)


def test_switching_reaches_each_part(kernel):
    _, model = pair("llava")
    run = torch.no_grad()(lambda: model(TOKENS).logits)
    expected = run()
    model.set_attn_implementation({"text_config": "tilewright"})
    assert_close(run(), expected, atol=1e-4, rtol=1e-4)
    assert kernel.call_count == tiny_models.LAYERS


def test_a_part_with_attention_of_its_own_stays_eager(kernel):
    parts = [tiny_models.tiny_config(kind) for kind in ("mpnet", "bert")]
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*parts)
    ours, eager = (tiny_models.build("encoder-decoder", config, x) for x in ("tilewright", "eager"))
    assert_same(ours, eager, tiny_models.right_padded)
    assert kernel.call_count == 2 * tiny_models.LAYERS


def eager_variant(module, query, key, value, attention_mask, scaling, **kwargs):
    """As in remote code, it takes its settings from the layer."""
    key, value = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (key, value))
    scores = module.change(query @ key.mT * scaling)
    scores = scores if attention_mask is None else scores + attention_mask
    return (scores.softmax(-1) @ value).transpose(1, 2), None


class Variant(modeling_llama.LlamaAttention):
    def forward(self, hidden_states, attention_mask, **kwargs):
        layers = (self.q_proj, self.k_proj, self.v_proj)
        qkv = [f(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for f in layers]
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, eager_variant
        )
        out, _ = attend(self, *qkv, self.edit(attention_mask), scaling=self.scaling)
        return self.o_proj(out.flatten(2)), None


def variants(change=lambda scores: scores, edit=lambda mask: mask):
    models = pair("llama")
    for layer in (layer for model in models for layer in model.model.layers):
        layer.self_attn.__class__ = Variant
        layer.self_attn.change, layer.self_attn.edit = change, edit
    return models


@pytest.mark.parametrize(
    "change", [lambda s: 50 * torch.tanh(s / 50), lambda s: s + torch.arange(s.shape[-1]) / 8]
)
def test_an_eager_function_that_does_more_is_refused(change):
    with pytest.raises(NotImplementedError, match="`eager_variant` computes something"):
        variants(change)[0](TOKENS)


def test_an_eager_function_may_be_causal_by_itself(kernel):
    def hide_future(scores):
        return scores + torch.full_like(scores, -1e9).triu(scores.shape[3] - scores.shape[2] + 1)

    assert_same(*variants(hide_future, edit=lambda mask: None), tiny_models.unpadded)
    assert kernel.called


def hide_a_key(mask):
    mask[:, :, :, 1:3][..., 0] = -1e9
    return mask


@pytest.mark.parametrize(
    "edit", [hide_a_key, lambda mask: mask.mT, lambda mask: torch.cat([mask[:1], mask[1:] * 0])]
)
@pytest.mark.parametrize("run", [tiny_models.unpadded, tiny_models.right_padded])
def test_a_model_may_edit_its_mask(edit, run, kernel):
    assert_same(*variants(edit=edit), run)
    assert kernel.called


def test_every_slice_of_a_mask_is_eagers():
    rng, masks = random.Random(0), {}
    for _ in range(100):
        for name in ("tilewright", "eager"):
            config = transformers.LlamaConfig(attn_implementation=name)
            masks[name] = create_causal_mask(config, torch.empty(2, 7, 0), None, None)
        ends = [None, *range(-8, 8)]
        box = (slice(None), slice(None), *(slice(*rng.choices(ends, k=2)) for _ in range(2)))
        part, expected = masks["tilewright"][box], masks["eager"][box]
        visible = torch.ones(part.shape).tril(part.pattern.first_position).bool()
        assert torch.equal(visible, expected == 0)
        assert torch.equal(part, expected)


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("mistral", {"sliding_window": 99})])
def test_a_plain_causal_mask_is_never_built(kind, settings, kernel):
    model, _ = pair(kind, **settings)
    with mock.patch.object(LazyMask, "materialize", side_effect=AssertionError):
        tiny_models.generate_default(model)
        tiny_models.unpadded(model)
        assert all(call.kwargs.get("mask") is None for call in kernel.call_args_list)
        tiny_models.generate_static_padded(model)  # Booleans will do here.
    assert kernel.called
    assert not any(call.kwargs["bias"] for call in kernel.call_args_list)


@pytest.mark.parametrize("run", [tiny_models.unpadded, tiny_models.generate_static])
def test_a_compiled_model_is_one_graph_on_our_kernel(run):
    ours, eager = pair("llama")
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    ours.model.forward = torch.compile(ours.model.forward, fullgraph=True, backend=backend)
    assert_same(ours, eager, run)
    assert "tilewright.attention" in graphs[0]
    assert "tril" not in graphs[0]


def test_an_exported_model_matches():
    ours, eager = pair("llama", use_cache=False)
    program = torch.export.export(ours, (TOKENS,), strict=True)
    assert "tilewright.attention" in program.graph_module.code
    assert_same(program.module(), eager, lambda model: model(TOKENS).logits)


@pytest.mark.parametrize("kind", ["llama", "inkling2_text"])
@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": True}, {"use_reentrant": False}])
def test_gradients_match(kind, checkpointing):
    gradients = []
    for model in pair(kind):
        if checkpointing:
            model.gradient_checkpointing_enable(checkpointing)
        model.train()(TOKENS, use_cache=False)[0].square().mean().backward()
        gradients.append([weight.grad for weight in model.parameters()])
    assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_autocast_is_that_of_the_tensors_device(kernel):
    attend = ALL_ATTENTION_FUNCTIONS["tilewright"]
    kernel.side_effect = lambda *args, **options: None
    for device, expected in [("cpu", torch.float32), ("cuda", torch.float16)]:
        with torch._subclasses.FakeTensorMode():
            x = torch.empty(1, 2, 3, 8, device=device)
            torch.set_autocast_enabled("cuda", True)
            try:
                assert attend(torch.nn.Module(), x, x, x, None)[0].dtype == expected
            finally:
                torch.set_autocast_enabled("cuda", False)
    with torch.autocast("cpu", torch.bfloat16):
        x = torch.zeros(1, 2, 3, 8)
        assert attend(torch.nn.Module(), x, x, x, None)[0].dtype == torch.bfloat16
