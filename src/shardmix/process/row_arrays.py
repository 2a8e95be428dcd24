"""Fills the four arrays of a batch of packed rows, in a few numpy calls for the whole batch.

A row is a run of segments: its pieces, and then its padding if it has any. Each array is made by
repeating one number for each segment.
"""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardmix.config.lengths import IGNORED_LABEL
from shardmix.util.arrays import Ints, IntsLike, round_up

_PADDING = -1  # in sequence_ids


def fill_rows(
    ids: NDArray[Any],
    lengths: Ints,
    bounds: Ints,
    row_length: int,
    padding: IntsLike,
    labels: NDArray[Any] | None = None,
    multiple: IntsLike = 1,
) -> dict[str, torch.Tensor]:
    """Return `input_ids`, `position_ids`, `sequence_ids` and `labels`, as int64 [rows, length].

    Args:
        ids: The ids of all pieces, end to end, in any integer type.
        lengths: The length of each piece. None is empty.
        bounds: Each row's first piece, followed by the end.
        row_length: The length of a row.
        padding: The id that fills what is left, or an array with that of each row.
        labels: The label of each of the `ids`, unless the ids are their own labels.
        multiple: Each piece is padded to a multiple of this, or of its row's entry in an array.
            The positions go on through that padding, which is thus part of the piece's segment.
    """
    rows = len(bounds) - 1
    shape = (rows, row_length)
    piece_counts = bounds[1:] - bounds[:-1]
    numbers = np.arange(len(lengths)) - bounds[:-1].repeat(piece_counts)

    if len(ids) == rows * row_length:  # there is no padding
        sizes = lengths
        sequence_ids = numbers.repeat(sizes)
        input_ids = ids.astype(np.int64)
        all_labels = (input_ids if labels is None else labels).astype(np.int64)
    else:
        sizes, sequence_ids = _with_padding(lengths, numbers, bounds, row_length, multiple)
        is_token = sequence_ids != _PADDING
        input_ids = _spread(ids, is_token, padding, shape)
        all_labels = _spread(ids if labels is None else labels, is_token, IGNORED_LABEL, shape)

    starts = sizes.cumsum() - sizes
    position_ids = starts.repeat(sizes)
    np.subtract(_counted_to(len(position_ids)), position_ids, out=position_ids)
    all_labels[starts] = IGNORED_LABEL  # a piece's first token is not predicted from the one before
    return {
        "input_ids": torch.from_numpy(input_ids.reshape(shape)),
        "position_ids": torch.from_numpy(position_ids.reshape(shape)),
        "sequence_ids": torch.from_numpy(sequence_ids.reshape(shape)),
        "labels": torch.from_numpy(all_labels.reshape(shape)),
    }


def _with_padding(
    lengths: Ints, numbers: Ints, bounds: Ints, row_length: int, multiple: IntsLike
) -> tuple[Ints, Ints]:
    """Return the size of each segment, and the `sequence_ids` of all rows, end to end."""
    rows = np.arange(len(bounds) - 1)
    row_of_piece = rows.repeat(bounds[1:] - bounds[:-1])
    is_by_row = isinstance(multiple, np.ndarray)
    padded = round_up(lengths, multiple[row_of_piece] if is_by_row else multiple)

    # The table has a line for each segment, with its tokens and its padding. Each row ends in a
    # segment that has only padding, and may be empty.
    piece_lines = np.arange(len(lengths)) + row_of_piece
    counts = np.zeros((len(lengths) + len(rows), 2), np.int64)
    counts[piece_lines, 0] = lengths
    counts[piece_lines, 1] = padded - lengths
    counts[bounds[1:] + rows, 1] = row_length - np.bincount(row_of_piece, padded, len(rows))
    values = np.full_like(counts, _PADDING)
    values[piece_lines, 0] = numbers
    sizes = counts[:, 0] + counts[:, 1]
    return sizes[sizes > 0], values.repeat(counts.ravel())


def _spread(
    values: NDArray[Any], is_token: NDArray[np.bool_], fill: IntsLike, shape: tuple[int, int]
) -> Ints:
    """Put values at the places of the tokens, and `fill` or each row's entry of it elsewhere."""
    spread = np.empty(shape, np.int64)
    spread.T[...] = fill
    flat = spread.ravel()
    flat[is_token] = values
    return flat


@functools.lru_cache(1)
def _counted_to(stop: int) -> Ints:
    return np.arange(stop)
