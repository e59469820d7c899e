"""Importing this module adds `attn_implementation="tilewright"` to Hugging Face transformers."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from tilewright._attention import attention

__all__: list[str] = []


def _attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if dropout:
        raise NotImplementedError(
            "tilewright attention has no dropout: set it to 0, or call model.eval()"
        )
    if options.get("output_attentions"):
        raise NotImplementedError("output_attentions needs attn_implementation='eager'")
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)

    _, heads, rows, _ = query.shape
    biases = [] if position_bias is None else [position_bias]
    mask = None
    if attention_mask is None:
        # The mask is left out only where PyTorch's top-left causality means the same.
        is_causal = rows > 1 and (
            getattr(module, "is_causal", True) if is_causal is None else is_causal
        )
    else:
        is_causal = False
        if attention_mask.shape[-1] > key.shape[2]:
            attention_mask = attention_mask[..., : key.shape[2]]
        if attention_mask.dtype == torch.bool:
            mask = attention_mask
        else:
            biases.append(attention_mask)

    # Models want [batch, rows, heads, dv], so write it that way at once.
    out = query.new_empty(max(query.shape[0], key.shape[0]), rows, heads, value.shape[-1])
    attention(
        query,
        key,
        value,
        scale=scaling,
        bias=biases,
        mask=mask,
        causal="top_left" if is_causal else False,
        softcap=softcap,
        sinks=s_aux,
        out=out.transpose(1, 2),
    )
    return out, None


AttentionInterface.register("tilewright", _attention_forward)
AttentionMaskInterface.register("tilewright", sdpa_mask)
