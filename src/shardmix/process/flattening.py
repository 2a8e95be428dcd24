"""Joins the rows of a packed batch into one, as variable-length attention takes them."""

from collections.abc import Mapping
from typing import Any

import torch

from shardmix.config.lengths import IGNORED_LABEL, LABELS
from shardmix.errors import ConfigError


def flatten(batch: Mapping[str, Any], shift_labels: bool = False) -> dict[str, Any]:
    """Return a packed batch as one row, with the bounds of its segments.

    A segment is a piece of a document, or the padding at the end of a row.

    >>> flat = shardmix.flatten(batch)
    >>> flat["input_ids"].shape, flat["cu_seqlens"][-1]  # [1, rows * length], and that length

    Args:
        batch: Has `position_ids` of the shape [rows, length], on any device. It is not changed.
        shift_labels: Give each token the label of the next one, for a loss that does not shift.
            The last token of a segment gets -100.

    Returns:
        Each tensor that has an entry for each token, in the shape [1, rows * length], and the other
        fields as they were. `sequence_ids` now number the segments of the whole row, with -1 in
        padding. `cu_seqlens` has each segment's start and then the end, as int32, and `max_seqlen`
        is the length of the longest.
    """
    positions = batch.get("position_ids")
    if not isinstance(positions, torch.Tensor) or positions.ndim != 2:
        raise ConfigError("flatten needs a batch of packed tokens, which has position_ids")
    flat = dict(batch)
    for name, value in batch.items():
        if is_per_token(value, positions.shape):
            flat[name] = value.flatten(0, 1)[None]

    segments = segment_numbers(flat["position_ids"])
    lengths = torch.bincount(segments[0])
    flat["cu_seqlens"] = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    flat["max_seqlen"] = int(lengths.max())
    if "sequence_ids" in flat:
        flat["sequence_ids"] = segments.masked_fill(flat["sequence_ids"] < 0, -1)
    if shift_labels:
        is_last = (flat["position_ids"] == 0).roll(-1, 1)
        flat[LABELS] = flat[LABELS].roll(-1, 1).masked_fill(is_last, IGNORED_LABEL)
    return flat


def segment_numbers(positions: torch.Tensor) -> torch.Tensor:
    """Number the pieces of each row from 0. The row's padding counts as one more."""
    return (positions == 0).cumsum(1) - 1


def is_per_token(value: Any, shape: tuple[int, ...]) -> bool:
    """Return whether a value is a tensor with an entry for each token of a batch of this shape."""
    return isinstance(value, torch.Tensor) and value.shape[:2] == shape
