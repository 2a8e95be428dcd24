"""The layouts of a packed batch: the ways to tell a model where each document starts.

Models differ in which one they honour, so `probe.py` tries them in turn.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from transformers import masking_utils

from shardmix.huggingface.models import ForwardSignature, base_model, text_config
from shardmix.process.flattening import flatten, segment_numbers

Keywords: TypeAlias = dict[str, Any]

# A layout takes a batch's fields and the base model, and returns the keywords to add or replace.
# The fields include `input_ids` and `position_ids`, both of shape [rows, length]. A document starts
# wherever the position is 0.
Layout: TypeAlias = Callable[[Keywords, Any], Keywords]

_LOCAL_ATTENTION_SETTINGS = (
    "sliding_window",
    "local_attention",
    "attention_window",
    "attention_chunk_size",
)


def rows_with_positions(fields: Keywords, model: Any) -> Keywords:
    """Add nothing. Most transformers models derive a block-diagonal mask from the positions.

    They do not with flash attention.
    """
    return {}


def rows_with_document_numbers(fields: Keywords, model: Any) -> Keywords:
    """Add `seq_idx`. Convolution and state-space kernels reset their state where it changes."""
    return {"seq_idx": segment_numbers(fields["position_ids"]).int()}


def rows_with_causal_mask(fields: Keywords, model: Any) -> Keywords:
    """Add a causal block-diagonal mask, for models that derive none from the positions.

    transformers builds it, so it includes any sliding windows of the model.
    """
    default = masking_utils.create_masks_for_generate
    create_masks = getattr(model, "create_masks_for_generate", default)
    token_types = {
        name: fields[name] for name in ("token_type_ids", "mm_token_type_ids") if name in fields
    }
    embeddings = _empty_embeddings(fields, model)
    attention_mask = cache = None
    mask = create_masks(
        model.config, embeddings, attention_mask, cache, fields["position_ids"], **token_types
    )
    return {"attention_mask": mask}


def rows_with_bidirectional_mask(fields: Keywords, model: Any) -> Keywords:
    """Add a block-diagonal mask for encoders, in which a token sees the whole of its document."""
    config = text_config(model)
    if any(getattr(config, name, None) for name in _LOCAL_ATTENTION_SETTINGS):
        # The probe's documents are too short for it to notice that.
        raise ValueError("a bidirectional mask would replace the model's local attention window")
    if hasattr(model, "create_masks_for_generate"):
        raise ValueError("this model's mask depends on the types of its tokens")
    documents = segment_numbers(fields["position_ids"])
    same_document = masking_utils.packed_sequence_mask_function(documents)
    mask = masking_utils.create_bidirectional_mask(
        config, _empty_embeddings(fields, model), None, and_mask_function=same_document
    )
    return {"attention_mask": mask}


def one_flat_row(fields: Keywords, model: Any) -> Keywords:
    """Join all rows into one, and add the documents' cumulative lengths (the "varlen" format).

    This is what flash attention and the kernels of linear attention take.
    """
    flat = flatten(fields)
    cumulative_lengths = flat.pop("cu_seqlens")
    longest = flat.pop("max_seqlen")
    return flat | {
        "seq_idx": segment_numbers(flat["position_ids"]).int(),
        "cu_seq_lens_q": cumulative_lengths,
        "cu_seq_lens_k": cumulative_lengths,
        "max_length_q": longest,
        "max_length_k": longest,
    }


# These are tried in order, cheapest first. Without flash attention, the cost of a flat row is
# quadratic in the length of the whole batch.
LAYOUTS: tuple[Layout, ...] = (
    rows_with_positions,
    rows_with_document_numbers,
    rows_with_causal_mask,
    rows_with_bidirectional_mask,
    one_flat_row,
)


def apply_layout(
    layout: Layout, fields: Mapping[str, Any], model: Any, signature: ForwardSignature
) -> Keywords:
    """Return a packed batch's fields as the model's keywords in one layout."""
    keywords = dict(fields)
    if "sequence_ids" in signature.named and "sequence_ids" not in keywords:
        keywords["sequence_ids"] = segment_numbers(keywords["position_ids"])
    keywords |= layout(keywords, base_model(model))
    if not signature.takes("position_ids"):
        del keywords["position_ids"]
    return keywords | no_cache_keywords(model, signature)


def no_cache_keywords(model: Any, signature: ForwardSignature) -> Keywords:
    """Return ``use_cache=False``, if the model takes it.

    With a key-value cache, transformers does not look for documents in the positions. Turning it
    off in the config would not do, since only the keyword reaches a nested language model.
    """
    if "use_cache" in signature.named:
        return {"use_cache": False}
    if signature.takes("use_cache") and text_config(model) is not None:
        return {"use_cache": False}
    return {}


def _empty_embeddings(fields: Keywords, model: Any) -> torch.Tensor:
    """Return embeddings of width 0. A mask takes only its size, dtype and device from them."""
    input_ids = fields["input_ids"]
    return torch.empty((*input_ids.shape, 0), dtype=model.dtype, device=input_ids.device)
