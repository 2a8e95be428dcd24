"""`model_inputs`: the keywords that keep a packed batch's documents apart in a model."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from shardmix.config.lengths import IGNORED_LABEL
from shardmix.errors import ConfigError
from shardmix.huggingface.layouts import (
    LAYOUTS,
    Keywords,
    Layout,
    arranged,
    is_per_token,
    one_flat_row,
)
from shardmix.huggingface.models import (
    Arguments,
    base_model,
    text_config,
    token_embedding,
    without_replication,
)
from shardmix.huggingface.probe import Probe
from shardmix.util.text import describe_error

TO_ACCEPT = (
    "To accept that documents see each other, add isolate to the mix's pack: pack: {isolate: false}"
)

# What the probe has found, by model and then by attention implementation.
_layouts: weakref.WeakKeyDictionary[Any, dict[str | None, Layout]] = weakref.WeakKeyDictionary()


def model_inputs(batch: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """Return the keywords with which `model` computes each document of a packed batch as if it stood alone.

    The first call probes the model with a few short documents, so a sharded model needs that call on every rank. The
    keywords are on the model's device, and may hold all rows as one flat row. Rows that `__pad__` marks get no labels.

    Args:
        batch: A batch of a mix with `pack`. Of its other fields, those are passed on that the model names.
        model: A model of transformers or of your own, also inside DDP, FSDP, PEFT or torch.compile.

    Raises:
        ConfigError: No inputs keep documents apart in this model.

    >>> loss = model(**model_inputs(batch, model)).loss
    """
    arguments = Arguments(model)
    wanted = arguments.named | {"input_ids", "position_ids", "attention_mask"}
    if arguments.takes("labels"):
        wanted.add("labels")
    fields = {name: value for name, value in batch.items() if name in wanted}
    if "labels" in fields and isinstance(padding := batch.get("__pad__"), torch.Tensor):
        fields["labels"] = fields["labels"].masked_fill(
            padding[:, None].to(fields["labels"].device), IGNORED_LABEL
        )
    return isolated(fields, model, _device_for(fields.get("input_ids"), model))


def isolated(fields: Mapping[str, Any], model: Any, device: torch.device) -> Keywords:
    """Do the work of `model_inputs` for fields that have been picked already. `device` is where the model computes."""
    checked = _checked(fields)
    layout = layout_for(model, device)
    if layout is one_flat_row and isinstance(model, torch.nn.DataParallel):
        raise ConfigError(
            "this model keeps packed documents apart only in one flat row, which DataParallel cannot divide among its "
            "GPUs. Start one process for each GPU, with torchrun"
        )
    moved = {
        name: value.to(device) if torch.is_tensor(value) else value
        for name, value in checked.items()
    }
    return arranged(moved, layout, model, Arguments(model))


def _checked(fields: Mapping[str, Any]) -> Keywords:
    """Return the fields without an `attention_mask`, with which transformers would not look for documents."""
    checked = dict(fields)
    ids, positions, mask = (
        checked.get("input_ids"),
        checked.get("position_ids"),
        checked.pop("attention_mask", None),
    )
    if not (
        isinstance(ids, torch.Tensor) and isinstance(positions, torch.Tensor) and ids.ndim == 2
    ):
        raise ConfigError(
            "to keep packed documents apart, a batch needs the tensors input_ids and position_ids, of shape "
            f"[rows, length], with positions that start at 0 in each document. {TO_ACCEPT}"
        )
    if positions.shape != ids.shape or positions[:, 0].any():
        raise ConfigError(
            f"to keep packed documents apart, position_ids must have the shape of input_ids, {list(ids.shape)}, and "
            f"start at 0 in each document. {TO_ACCEPT}"
        )
    if mask is None:
        return checked
    if (
        not is_per_token(mask, ids.shape)
        or mask.ndim != 2
        or (mask[:, 1:].bool() > mask[:, :-1].bool()).any()
    ):
        raise ConfigError(
            "the attention_mask of a packed batch may mask only the padding at the end of each row, since it is "
            "replaced by what keeps the documents apart. Leave it out. To give the model your own mask as it is, add "
            "isolate to the mix's pack: pack: {isolate: false}"
        )
    is_padding = mask == 0
    checked["position_ids"] = torch.where(
        is_padding, is_padding.cumsum(1) - 1, positions
    )  # as one more document
    return checked


def layout_for(model: Any, device: torch.device) -> Layout:
    """Return the layout that keeps documents apart in a model, or refuse it. Only the first call probes."""
    found = _layouts.setdefault(without_replication(model), {})
    attention = getattr(text_config(model), "_attn_implementation", None)
    if attention not in found:
        found[attention] = _first_right_layout(model, device, attention)
    return found[attention]


def _first_right_layout(model: Any, device: torch.device, attention: str | None) -> Layout:
    name = type(base_model(model)).__name__ + (f" with {attention} attention" if attention else "")
    probe = Probe(model, device)
    try:
        alone = probe.alone()
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:
        raise ConfigError(
            f"cannot check that {name} keeps packed documents apart, because a call with input_ids alone raised "
            f"{describe_error(error)}. {TO_ACCEPT}"
        ) from error
    faults = []
    for layout in LAYOUTS:
        try:
            fault = probe.fault_of(layout, alone)
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:  # most models take only some of the layouts
            fault = f"a call with packed rows raised {describe_error(error)}"
        if fault is None:
            return layout
        faults.append(fault)
    raise ConfigError(
        f"{name} cannot keep the documents of a packed row apart: {faults[0]}. If it has recurrent, convolutional or "
        "linear-attention layers, install their kernels, such as flash-linear-attention, causal-conv1d or mamba-ssm. "
        f"Or give each document a row of its own, with batching: by_length and pad: true in place of pack. {TO_ACCEPT}"
    )


def _device_for(ids: Any, model: Any) -> torch.device:
    """A batch that the caller has moved stays where it is, since offloaded weights do not show where a model runs."""
    if isinstance(ids, torch.Tensor) and ids.device.type != "cpu":
        return ids.device
    weight = next((token_embedding(model) or model).parameters(), None)
    return torch.device("cpu") if weight is None or weight.is_meta else weight.device
