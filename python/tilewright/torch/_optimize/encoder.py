"""An encoder's layers as one program, over the tokens that are no padding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import tilewright as tw
from tilewright.torch._optimize.block import Attention, working_dtype
from tilewright.torch._optimize.families import Reader
from tilewright.torch._optimize.packing import Unfit, probe
from tilewright.torch._optimize.program import Program
from tilewright.torch._optimize.replacement import Checker, Stack, refuse_options
from tilewright.torch._optimize.tokens import Tokens
from tilewright.torch._optimize.weight import is_plain

# A program for more values is not kept: its buffers are large, and planning is cheap beside it.
_MOST_KEPT_VALUES = 1 << 15


def _real_tokens(mask: Any, batch: int, length: int) -> Any:
    """A boolean NumPy array, if the mask only hides padding."""
    if mask is None:
        return None
    mask = mask.materialize() if hasattr(mask, "materialize") else mask
    shapes = ((batch, 1, length, length), (batch, 1, 1, length))
    if is_plain(mask) and mask.shape in shapes and not mask.requires_grad:
        first = mask[:, :, :1]
        real = first if mask.dtype == torch.bool else first == 0
        is_binary = mask.dtype == torch.bool or (
            mask.is_floating_point() and (real | (first <= torch.finfo(mask.dtype).min)).all()
        )
        is_by_key = mask.stride(2) == 0 or mask.equal(first.expand_as(mask))
        if is_binary and is_by_key:
            if not real[..., 0].all():
                raise Unfit("it is padded on the left, where poolers read the results")
            return real.reshape(batch, length).numpy()
    raise Unfit("its mask does more than hide padding")


class Encoder(Stack):
    def __init__(self, module: Any, read: Reader) -> None:
        super().__init__(module, read)
        self._dtype, self._width = self.weight.dtype, self.weight.shape[1]
        self._kept: list[tuple[tuple[int, int], Program, Any]] = []
        if getattr(self.config, "is_causal", False):
            raise Unfit("its config is causal")

    @staticmethod
    def layers_of(module: Any) -> list[nn.Module]:
        return list(getattr(module, "layer", [module]))

    def forward(self, options: dict[str, Any]) -> Any:
        hidden, mask = options.pop("hidden_states", None), options.pop("attention_mask", None)
        # Positions matter only to attention functions that look for packed sequences in them.
        options.pop("position_ids", None)
        refuse_options(options | {"use_cache": options.get("use_cache") or None})
        fits = is_plain(hidden) and hidden.shape[2:] == (self._width,) and hidden.numel()
        if not fits or hidden.dtype != self._dtype:
            raise Unfit("its input is no batch of tokens on the CPU")
        batch, length, _ = hidden.shape
        tokens = Tokens(batch, length, _real_tokens(mask, batch, length))
        result = self.compute(lambda: self._run(hidden, tokens), hidden)
        return result if self.result_type is Tensor else self.result_type(last_hidden_state=result)

    def _run(self, hidden: Tensor, tokens: Tokens) -> Tensor:
        key = (tokens.count, tokens.batch)
        try:
            kept = self._kept.pop()  # No other thread can take it now.
        except IndexError:
            kept = None
        is_new = kept is None or kept[0] != key
        if kept is None or is_new:
            program = Program(working_dtype(self.blocks, self._dtype))
            kept = key, program, np.empty_like(tokens.offsets)
        _, program, offsets = kept
        offsets[:] = tokens.offsets
        x = program.buffer("x", tokens.count, self._width)
        tokens.gather(hidden, x)

        def attend(own: Attention, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
            program.add(tw.attention_varlen, q, k, v, offsets, offsets, out=out, **own.options)

        if is_new:
            self.add_layers(program, x, lambda _, block: block.add_to(program, x, None, attend))
        else:
            program.run()
        result = tokens.scatter(x, self._dtype)
        if x.numel() <= _MOST_KEPT_VALUES:
            self._kept[:] = [kept]
        return result

    def check(self, checker: Checker) -> type:
        """Two padded batches, of which the second runs on kept plans."""
        self._dtype = torch.float32
        for hidden, lengths in zip(probe(2, 2, 6, self._width), ([6, 3], [4, 5]), strict=True):
            real = torch.arange(6) < torch.tensor(lengths)[:, None]
            mask = torch.where(real, 0, torch.finfo(torch.float32).min).float()[:, None, None]
            own = self.module(hidden, mask)
            self.result_type = type(own)
            checker.expect(real)
            ours = self.forward({"hidden_states": hidden, "attention_mask": mask})
            own, ours = (own, ours) if isinstance(own, Tensor) else (own[0], ours[0])
            checker.compare(ours[real], own[real])
        return self.result_type
