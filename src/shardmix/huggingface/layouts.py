"""The ways to tell a model where the documents of a packed batch start. The probe finds out which one it heeds."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from transformers import masking_utils

from shardmix.huggingface.models import Arguments, base_model, text_config

Keywords: TypeAlias = dict[str, Any]

# From a batch's fields and the base model to the keywords that are added or replaced. The fields have `input_ids` and
# `position_ids` of one shape, [rows, length], and each document starts where its position is 0.
Layout: TypeAlias = Callable[[Keywords, Any], Keywords]

_SETTINGS_OF_LOCAL_ATTENTION = (
    "sliding_window",
    "local_attention",
    "attention_window",
    "attention_chunk_size",
)


def rows_with_positions(fields: Keywords, model: Any) -> Keywords:
    """Most of transformers' models make their own mask from the positions, unless they use flash attention."""
    return {}


def rows_with_document_numbers(fields: Keywords, model: Any) -> Keywords:
    """The kernels of convolutions and state spaces start afresh where `seq_idx` changes."""
    return {"seq_idx": document_numbers(fields["position_ids"]).int()}


def rows_with_causal_mask(fields: Keywords, model: Any) -> Keywords:
    """For models that make no mask from the positions. transformers builds this one, with any sliding windows."""
    create_masks = getattr(
        model, "create_masks_for_generate", masking_utils.create_masks_for_generate
    )
    token_types = {
        name: fields[name] for name in ("token_type_ids", "mm_token_type_ids") if name in fields
    }
    mask = create_masks(
        model.config,
        _like_embeddings(fields, model),
        None,
        None,
        fields["position_ids"],
        **token_types,
    )
    return {"attention_mask": mask}


def rows_with_bidirectional_mask(fields: Keywords, model: Any) -> Keywords:
    """For encoders, in which a token sees the whole of its document."""
    config = text_config(model)
    if any(getattr(config, name, None) for name in _SETTINGS_OF_LOCAL_ATTENTION):
        raise ValueError(
            "this mask would replace the model's window, which a probe of short documents cannot notice"
        )
    if hasattr(model, "create_masks_for_generate"):
        raise ValueError("this model's mask depends on the types of its tokens")
    same_document = masking_utils.packed_sequence_mask_function(
        document_numbers(fields["position_ids"])
    )
    mask = masking_utils.create_bidirectional_mask(
        config, _like_embeddings(fields, model), None, and_mask_function=same_document
    )
    return {"attention_mask": mask}


def one_flat_row(fields: Keywords, model: Any) -> Keywords:
    """Flash attention and the kernels of linear attention take all rows end to end, with the documents' bounds."""
    shape = fields["input_ids"].shape
    flat = {
        name: value.flatten(0, 1)[None]
        for name, value in fields.items()
        if is_per_token(value, shape)
    }
    numbers = document_numbers(flat["position_ids"])
    lengths = torch.bincount(numbers[0])
    bounds = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    longest = int(lengths.max())
    if "sequence_ids" in flat:  # each row has counted from 0
        flat["sequence_ids"] = numbers.masked_fill(flat["sequence_ids"] < 0, -1)
    return flat | {
        "seq_idx": numbers.int(),
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
    }


# The cheapest comes first. Attention that is not flash would pay for a flat row with the square of its length.
LAYOUTS: tuple[Layout, ...] = (
    rows_with_positions,
    rows_with_document_numbers,
    rows_with_causal_mask,
    rows_with_bidirectional_mask,
    one_flat_row,
)


def arranged(
    fields: Mapping[str, Any], layout: Layout, model: Any, arguments: Arguments
) -> Keywords:
    """Return a packed batch's fields as the model's keywords in one layout."""
    keywords = dict(fields)
    if "sequence_ids" in arguments.named and "sequence_ids" not in keywords:
        keywords["sequence_ids"] = document_numbers(keywords["position_ids"])
    keywords |= layout(keywords, base_model(model))
    if not arguments.takes("position_ids"):
        del keywords["position_ids"]
    return keywords | without_cache(model, arguments)


def without_cache(model: Any, arguments: Arguments) -> Keywords:
    """With a cache, transformers does not look for documents. Only the keyword reaches a nested language model."""
    if "use_cache" in arguments.named or (
        arguments.takes("use_cache") and text_config(model) is not None
    ):
        return {"use_cache": False}
    return {}


def document_numbers(positions: torch.Tensor) -> torch.Tensor:
    """Number the documents of each row from 0. The row's padding counts as one more."""
    return (positions == 0).cumsum(1) - 1


def is_per_token(value: Any, shape: tuple[int, ...]) -> bool:
    """Return whether a value is a tensor with an entry for each token of a batch of this shape."""
    return isinstance(value, torch.Tensor) and value.shape[:2] == shape


def _like_embeddings(fields: Keywords, model: Any) -> torch.Tensor:
    """transformers takes a mask's size, type and device from the embeddings, so these hold no values."""
    ids = fields["input_ids"]
    return torch.empty((*ids.shape, 0), dtype=model.dtype, device=ids.device)
