"""`model_inputs`: the keywords that keep a packed batch's documents apart in a model."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from shardmix.config.lengths import IGNORED_LABEL
from shardmix.errors import ConfigError
from shardmix.huggingface.layouts import (
    LAYOUTS,
    Keywords,
    Layout,
    apply_layout,
    one_flat_row,
)
from shardmix.huggingface.models import (
    ForwardSignature,
    base_model,
    text_config,
    token_embedding,
    without_replication,
)
from shardmix.huggingface.probe import Probe
from shardmix.process.flattening import is_per_token
from shardmix.util.text import describe_error

ISOLATE_FALSE = "add isolate to the mix's pack: pack: {isolate: false}"
HOW_TO_SKIP_ISOLATION = f"To accept that documents see each other, {ISOLATE_FALSE}"


class Probed(NamedTuple):
    """What the probe has found out about a model."""

    layout: Layout  # the one that keeps documents apart
    looks_ahead: bool  # whether a token sees those after it


# By model, and then by attention implementation.
_probed: weakref.WeakKeyDictionary[Any, dict[str | None, Probed]] = weakref.WeakKeyDictionary()


def model_inputs(batch: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """Return the keywords with which `model` computes each packed document as if it stood alone.

    The first call probes the model with a few short documents, so a sharded model needs that call
    on every rank.

    Args:
        batch: A batch of a mix with `pack`. Its other fields are passed on if the model's `forward`
            names them.
        model: A model from transformers or your own. It may be inside DDP, FSDP, PEFT or
            torch.compile.

    Returns:
        The keywords, on the model's device. They may hold all rows as one flat row. The labels of
        rows that ``__pad__`` marks are -100.

    Raises:
        ConfigError: No inputs keep documents apart in this model.

    Example:
        >>> for batch in loader:
        ...     loss = model(**model_inputs(batch, model)).loss
    """
    signature = ForwardSignature(model)
    wanted = signature.named | {"input_ids", "position_ids", "attention_mask"}
    if signature.takes("labels"):
        wanted.add("labels")
    fields = {name: value for name, value in batch.items() if name in wanted}
    is_padding_row = batch.get("__pad__")
    if "labels" in fields and isinstance(is_padding_row, torch.Tensor):
        labels = fields["labels"]
        is_padding = is_padding_row[:, None].to(labels.device)
        fields["labels"] = labels.masked_fill(is_padding, IGNORED_LABEL)
    device = _device_for(fields.get("input_ids"), model)
    return isolate_documents(fields, model, device, batch.get("sequence_ids"))


def isolate_documents(
    fields: Mapping[str, Any], model: Any, device: torch.device, sequence_ids: Any = None
) -> Keywords:
    """Do the work of `model_inputs` on fields that are all meant for the model, on `device`.

    The batch's `sequence_ids` show its padding, whether or not the model takes them.
    """
    _check_positions(fields)
    keywords = _without_attention_mask(fields)
    layout, looks_ahead = probed(model, device)
    positions = keywords["position_ids"]
    if looks_ahead and is_per_token(sequence_ids, positions.shape):
        keywords["position_ids"] = _with_padding_apart(positions, sequence_ids)
    if layout is one_flat_row and isinstance(model, torch.nn.DataParallel):
        raise ConfigError(
            "this model keeps packed documents apart only in one flat row, which DataParallel "
            "cannot divide among its GPUs. Start one process for each GPU, with torchrun"
        )
    for name, value in keywords.items():
        if torch.is_tensor(value):
            keywords[name] = value.to(device)
    return apply_layout(layout, keywords, model, ForwardSignature(model))


def probed(model: Any, device: torch.device) -> Probed:
    """Return how documents are kept apart in a model, or raise `ConfigError`.

    Only the first call for a model and its attention implementation runs the probe.
    """
    by_attention = _probed.setdefault(without_replication(model), {})
    attention = getattr(text_config(model), "_attn_implementation", None)
    if attention not in by_attention:
        by_attention[attention] = _find_layout(model, device, attention)
    return by_attention[attention]


def _find_layout(model: Any, device: torch.device, attention: str | None) -> Probed:
    """Find the first of `LAYOUTS` that passes the probe."""
    model_name = type(base_model(model)).__name__
    if attention:
        model_name += f" with {attention} attention"
    probe = Probe(model, device)
    try:
        reference = probe.run_unpacked()
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:
        raise ConfigError(
            f"cannot check that {model_name} keeps packed documents apart, because a call with "
            f"input_ids alone raised {describe_error(error)}. {HOW_TO_SKIP_ISOLATION}"
        ) from error

    failures = []
    for layout in LAYOUTS:
        try:
            failure = probe.check_layout(layout, reference)
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:  # most models take only some of the layouts
            failure = f"a call with packed rows raised {describe_error(error)}"
        if failure is None:
            return Probed(layout, probe.looks_ahead(reference))
        failures.append(failure)
    raise ConfigError(
        f"{model_name} cannot keep the documents of a packed row apart: {failures[0]}. If it has "
        "recurrent, convolutional or linear-attention layers, install their kernels, such as "
        "flash-linear-attention, causal-conv1d or mamba-ssm. Or give each document a row of its "
        f"own, with batching: by_length and pad: true in place of pack. {HOW_TO_SKIP_ISOLATION}"
    )


def _check_positions(fields: Mapping[str, Any]) -> None:
    """Refuse a batch whose `position_ids` cannot show where its documents start."""
    input_ids = fields.get("input_ids")
    positions = fields.get("position_ids")
    if not (
        isinstance(input_ids, torch.Tensor)
        and isinstance(positions, torch.Tensor)
        and input_ids.ndim == 2
    ):
        raise ConfigError(
            "to keep packed documents apart, a batch needs the tensors input_ids and position_ids, "
            "of shape [rows, length], with positions that start at 0 in each document. "
            f"{HOW_TO_SKIP_ISOLATION}"
        )
    if positions.shape != input_ids.shape:
        raise ConfigError(
            "to keep packed documents apart, position_ids must have the shape of input_ids, "
            f"{list(input_ids.shape)}, but it has {list(positions.shape)}. {HOW_TO_SKIP_ISOLATION}"
        )
    if positions[:, 0].any():
        raise ConfigError(
            "to keep packed documents apart, position_ids must start at 0 in each document, but a "
            f"row starts at another position. {HOW_TO_SKIP_ISOLATION}"
        )


def _without_attention_mask(fields: Mapping[str, Any]) -> Keywords:
    """Return a copy of the fields in which the positions take the place of an `attention_mask`.

    Given a mask, transformers would not look for documents in the positions. So the padding that it
    masks becomes one more document instead.
    """
    keywords = dict(fields)
    mask = keywords.pop("attention_mask", None)
    if mask is None:
        return keywords
    if not _masks_only_row_ends(mask, keywords["input_ids"].shape):
        raise ConfigError(
            "the attention_mask of a packed batch may mask only the padding at the end of each "
            "row, since it is replaced by what keeps the documents apart. Leave it out. To give "
            f"the model your own mask as it is, {ISOLATE_FALSE}"
        )
    is_padding = mask == 0
    padding_positions = is_padding.cumsum(1) - 1
    keywords["position_ids"] = torch.where(is_padding, padding_positions, keywords["position_ids"])
    return keywords


def _with_padding_apart(positions: torch.Tensor, sequence_ids: torch.Tensor) -> torch.Tensor:
    """Return positions that start again where padding does, which makes that one more document.

    Under `pack.multiple` a piece's padding belongs to it. Only causal attention hides it there.
    """
    is_padding = sequence_ids.to(positions.device) < 0
    is_start = (positions == 0) | (is_padding & ~is_padding.roll(1, 1))
    columns = torch.arange(positions.shape[1], device=positions.device)
    starts = (columns * is_start).cummax(1).values
    return torch.where(is_padding, columns - starts, positions)


def _masks_only_row_ends(mask: Any, shape: tuple[int, ...]) -> bool:
    """Return whether `mask` is a 2-D mask of right padding, so that no 1 follows a 0."""
    if not is_per_token(mask, shape) or mask.ndim != 2:
        return False
    is_real = mask.bool()
    return not (is_real[:, 1:] & ~is_real[:, :-1]).any()


def _device_for(input_ids: Any, model: Any) -> torch.device:
    """Return the device that the model's inputs belong on.

    A batch that the caller has moved off the CPU stays where it is, since offloaded weights do not
    show where a model runs.
    """
    if isinstance(input_ids, torch.Tensor) and input_ids.device.type != "cpu":
        return input_ids.device
    first_layer = token_embedding(model) or model
    weight = next(first_layer.parameters(), None)
    if weight is None or weight.is_meta:
        return torch.device("cpu")
    return weight.device
