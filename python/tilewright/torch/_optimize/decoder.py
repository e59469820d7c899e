"""The whole of a decoder's `forward` as one program, which is kept from token to token."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

import tilewright as tw
from tilewright.torch._optimize.block import Attention, Block, working_dtype
from tilewright.torch._optimize.cache import Store, layers_of
from tilewright.torch._optimize.families import Reader, norm_of
from tilewright.torch._optimize.packing import Unfit
from tilewright.torch._optimize.program import Program
from tilewright.torch._optimize.replacement import EXTRA_OUTPUTS, Checker, Stack, refuse_options
from tilewright.torch._optimize.tokens import Tokens
from tilewright.torch._optimize.weight import is_plain

# A program for more tokens is not kept: its buffers are large, and planning is cheap beside it.
_MOST_KEPT_TOKENS = 256


@dataclass
class _Kept:
    key: tuple[int, bool]  # The tokens, and whether there is padding.
    program: Program
    offsets: Any


@dataclass
class _Session:
    """What belongs to one cache."""

    stores: dict[int | None, Store] = field(default_factory=dict)
    kept: _Kept | None = None


def _part(model: Any, *names: str) -> Any:
    """The part of either name: Llama's, or GPT-2's."""
    return next((model._modules[name] for name in names if name in model._modules), None)


class Decoder(Stack):
    def __init__(self, module: Any, read: Reader) -> None:
        super().__init__(module, read)
        config = self.config = module.config
        self._attentions = [block.attention for block in self.blocks]
        self._norm = norm_of(_part(module, "norm", "ln_f"))
        self._embed, self._rotary = (
            _part(module, "embed_tokens", "wte"),
            _part(module, "rotary_emb"),
        )
        self._dtype, self._width = self.weight.dtype, config.hidden_size
        self._cache_name = "cache" if "cache" in self.parameter_names else "past_key_values"
        self._sessions: WeakKeyDictionary[Any, _Session] = WeakKeyDictionary()
        # Gemma 3 turns the two kinds of layer by different angles.
        by_kind = isinstance(getattr(self._rotary, "rope_type", None), dict)
        self._angle_kinds = [
            (config.layer_types[i],) if by_kind else () for i in range(len(self.blocks))
        ]
        if len(self.blocks) != config.num_hidden_layers or not getattr(config, "is_causal", True):
            raise Unfit("its config leaves out layers, or is not causal")
        if any(getattr(config, name, False) for name in EXTRA_OUTPUTS):
            raise Unfit("its config asks for inner values")
        if len({(a.head_size, a.kv_groups) for a in self._attentions}) > 1:
            raise Unfit("its layers have different heads")
        self._check_windows_and_numbers()

    def _check_windows_and_numbers(self) -> None:
        """The model's own code takes windows from its config, and they are too long to try."""
        kinds = getattr(self.config, "layer_types", None)
        for number, block in enumerate(self.blocks):
            own, window = _part(block.layer, "self_attn", "attn"), block.attention.window
            slides = kinds[number] == "sliding_attention" if kinds else window is not None
            if hasattr(own, "sliding_window") and window != (
                self.config.sliding_window if slides else None
            ):
                raise Unfit("its layers and its config disagree on the window")
            if own.layer_idx != number:
                raise Unfit("its layers are not numbered in order")

    @staticmethod
    def layers_of(module: Any) -> list[nn.Module]:
        return list(_part(module, "layers", "h"))

    @staticmethod
    def called_by(module: Any) -> list[nn.Module]:
        return [_part(module, "embed_tokens", "wte"), _part(module, "rotary_emb", "wpe")]

    def forward(self, options: dict[str, Any]) -> Any:
        take = options.pop
        ids, embeds = take("input_ids", None), take("inputs_embeds", None)
        mask, positions = take("attention_mask", None), take("position_ids", None)
        cache, use_cache = take(self._cache_name, None), take("use_cache", None)
        return_dict = take("return_dict", self.config.return_dict)
        if cache is None:
            cache = take("past_key_values", None)
        refuse_options(options)
        batch, length = self._shape_of(ids, embeds)
        if use_cache is None:
            use_cache = self.config.use_cache
        if cache is None and use_cache:
            from transformers import DynamicCache

            cache = DynamicCache(config=self.config)
        elif cache is not None and not use_cache:
            raise Unfit("it was given a cache, and told not to use one")

        layers = [] if cache is None else layers_of(cache, self._attentions)
        past = layers[0].get_seq_length() if layers else 0
        real = self._read_mask(mask, batch, past + length)
        positions = self._read_positions(
            positions, batch, length, past, mask is None and not layers
        )
        session = _Session() if cache is None else self._session_of(cache, batch, length, past)
        tokens = Tokens(batch, length, None if real is None else real[:, past:])
        hidden = self.compute(
            lambda: self._run(ids, embeds, positions, tokens, real, session, layers), embeds
        )
        result = self.result_type(last_hidden_state=hidden, **{self._cache_name: cache})
        return result.to_tuple() if return_dict is False else result

    def _shape_of(self, ids: Any, embeds: Any) -> tuple[int, int]:
        if embeds is None and is_plain(ids) and ids.ndim == 2 and ids.numel():
            return ids.shape  # type: ignore[no-any-return]
        fits = ids is None and is_plain(embeds) and embeds.shape[2:] == (self._width,)
        if fits and embeds.dtype == self._dtype and embeds.numel():
            return embeds.shape[:2]  # type: ignore[no-any-return]
        raise Unfit("its input is no batch of tokens on the CPU")

    def _read_mask(self, mask: Any, batch: int, total: int) -> Any:
        """A boolean NumPy array, or None if there is no padding."""
        if mask is None:
            return None
        if not is_plain(mask) or mask.shape != (batch, total):
            raise Unfit("its mask is not [batch, tokens]")
        real = mask.bool().numpy()
        if real.all():
            return None
        if not real[:, -1].all():
            raise Unfit("it is padded on the right, where callers may read the results")
        # A window counts the padding between two turns, which we leave out.
        has_window = any(a.window is not None and a.window < total for a in self._attentions)
        if has_window and (real[:, :-1] > real[:, 1:]).any():
            raise Unfit("it has padding within a sliding window")
        return real

    @staticmethod
    def _read_positions(given: Any, batch: int, length: int, past: int, may_be_packed: bool) -> Any:
        if given is None:
            return torch.arange(past, past + length, device="cpu")[None]
        if not is_plain(given) or given.shape not in ((batch, length), (1, length)):
            raise Unfit("its positions are not [batch, tokens]")
        if may_be_packed and (given.diff() != 1).any():
            raise Unfit("its positions tell of packed sequences")
        return given

    def _session_of(self, cache: Any, batch: int, length: int, past: int) -> _Session:
        by_window = defaultdict(list)
        for layer in cache.layers:
            by_window[layer.sliding_window if layer.is_sliding else None].append(layer)
        session = self._sessions.get(cache) or self._sessions.setdefault(cache, _Session())
        for window, layers in by_window.items():
            store = session.stores.get(window)
            if layers[0].get_seq_length() != past:
                raise Unfit("the layers of its cache have different lengths")
            if store is None or not store.can_take(layers, batch, length):
                session.kept = None
                session.stores[window] = Store(
                    layers, self._attentions[0], batch, length, self._dtype
                )
        return session

    def _run(
        self,
        ids: Tensor | None,
        embeds: Tensor | None,
        positions: Tensor,
        tokens: Tokens,
        real: Any,
        session: _Session,
        layers: list[Any],
    ) -> Tensor:
        key = (tokens.count, real is not None)
        kept, session.kept = session.kept, None
        is_new = kept is None or kept.key != key
        if kept is None or is_new:
            program = Program(working_dtype(self.blocks, self._dtype))
            kept = _Kept(key, program, np.empty_like(tokens.offsets))
        kept.offsets[:] = tokens.offsets
        x = kept.program.buffer("x", tokens.count, self._width)
        embeds = self._embed(ids) if embeds is None else embeds
        if self._rotary is None:
            embeds = embeds + self.module.wpe(positions)
        tokens.gather(embeds, x)
        angles = {
            kind: self._angles(kept.program, kind, positions, tokens)
            for kind in set(self._angle_kinds)
        }
        for store in session.stores.values():
            store.prepare(tokens.length, real)
        if is_new:
            self._add_all(kept, x, angles, session, layers)
        else:
            kept.program.run()
        for store in session.stores.values():
            store.show(tokens.length)
        if tokens.count <= _MOST_KEPT_TOKENS:
            session.kept = kept
        return tokens.scatter(x, self._dtype)

    def _angles(
        self, program: Program, kind: tuple[str, ...], positions: Tensor, tokens: Tokens
    ) -> tuple[Tensor, Tensor] | None:
        """The model's own rotary embedding gives them, so that every way to scale them works."""
        if self._rotary is None:
            return None
        half = self._attentions[0].head_size // 2
        both = program.buffer(f"angles {kind}", 2, tokens.count, half, dtype=torch.float32)
        for given, place in zip(self._rotary(both, positions, *kind), both, strict=True):
            tokens.gather(given[..., :half], place)
        cos, sin = both.unsqueeze(2)
        return cos, sin

    def _add_all(
        self, kept: _Kept, x: Tensor, angles: dict[Any, Any], session: _Session, layers: list[Any]
    ) -> None:
        program, offsets = kept.program, kept.offsets

        def add(number: int, block: Block) -> None:
            def attend(own: Attention, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
                options = own.options | {"causal": True, "out": out}
                if not layers:
                    program.add(tw.attention_varlen, q, k, v, offsets, offsets, **options)
                    return
                store = session.stores[getattr(layers[number], "sliding_window", None)]
                pages = (*store.pages(layers[number], kept.key[1]), store.lengths)
                program.add(tw.append_kv, k, v, *pages, q_offsets=offsets)
                program.add(tw.attention_paged, q, *pages, q_offsets=offsets, **options)

            block.add_to(program, x, angles[self._angle_kinds[number]], attend)

        self.add_layers(program, x, add)
        self._norm.add_to(program, x, x)

    def check(self, checker: Checker) -> type:
        """A padded prompt and two more tokens, of which the second runs on kept plans."""
        self._dtype = torch.float32
        for embedding in filter(None, (self._embed, _part(self.module, "wpe"))):
            embedding.register_forward_hook(lambda _, __, rows: rows.float())
        ids = torch.randint(self.config.vocab_size, (2, 7), generator=torch.Generator())
        real = torch.arange(7) >= torch.tensor([[0], [2]])
        own_cache = our_cache = None
        for start, end in ((0, 5), (5, 6), (6, 7)):
            given = {"input_ids": ids[:, start:end], "attention_mask": real[:, :end]}
            given |= {"use_cache": True, "return_dict": True}  # type: ignore[dict-item]
            own = self.module(**given, **{self._cache_name: own_cache})
            self.result_type, new = type(own), real[:, start:end]
            checker.expect(new)
            ours = self.forward(given | {self._cache_name: our_cache})
            checker.compare(ours.last_hidden_state[new], own.last_hidden_state[new])
            own_cache, our_cache = own[self._cache_name], ours[self._cache_name]
        return self.result_type
