"""The keywords that reach an attention function and that it has no use for."""

from collections import defaultdict
from typing import Any, NoReturn

import torch

from tilewright._transformers import code

# These describe the mask to kernels that take none. Eager goes by the mask alone, and so do we.
_IN_THE_MASK = """
    sliding_window position_ids cache_position seq_idx
    cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k
"""
# Models hand their own arguments down to every layer.
_FOR_THE_MODEL = """
    use_cache return_dict output_hidden_states output_router_logits logits_to_keep
    labels shift_labels num_items_in_batch token_type_ids mm_token_type_ids deterministic
"""
_INERT = frozenset((_IN_THE_MASK + _FOR_THE_MODEL).split())

# For each class of config, the arguments that the models built on it declare.
declared: defaultdict[type, set[str]] = defaultdict(set)

_CAUSES = {
    "output_attentions": "output_attentions asks for the weights, which the kernel never holds",
    "indices": "it selects keys by `indices` and gives no mask",
    "block_indices": "it selects blocks of keys by `block_indices`, which the kernel cannot",
}


def refuse(module: object, cause: str, way_out: str = "") -> NoReturn:
    raise NotImplementedError(
        f"attn_implementation='tilewright' cannot run {type(module).__name__}: {cause}. "
        f"Use attn_implementation='eager'{way_out and ', or ' + way_out}."
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_inert(module: object, name: str) -> bool:
    layer: type = type(module)
    eager = code.eager_function(layer)
    if eager is None:
        return name in _INERT
    if name in code.names_read(eager):
        return False
    # An argument of another part of the model, such as `image_sizes`, that only passes through.
    return name in _INERT or (
        name in declared[type(getattr(module, "config", None))]
        and name not in code.names_passed(layer)
        and not code.reads_other_keywords(eager)
    )


def check_keywords(module: object, options: dict[str, Any], has_mask: bool) -> None:
    for name, value in options.items():
        if value is None or (name == "output_attentions" and not value):
            continue
        if name == "indices" and has_mask:
            continue  # The mask holds the selection.
        if name in _CAUSES:
            refuse(module, _CAUSES[name])
        if not _is_inert(module, name):
            refuse(module, f"the kernel has nothing for the keyword `{name}`", "leave it out")
