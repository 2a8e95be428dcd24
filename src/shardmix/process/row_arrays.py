"""Fills the four arrays of a batch of packed rows, in a few numpy calls for the whole batch.

A row is a run of segments: its pieces, and then its padding if it has any. Each array is made by
repeating one number for each segment.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from shardmix.config.lengths import IGNORED_LABEL
from shardmix.util.arrays import Ints, IntsLike, round_up

_PADDING = -1  # in sequence_ids

_Gap: TypeAlias = tuple[int, int, int]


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
    segments = _Segments(row_length)
    all_lengths = lengths.tolist()
    rows = zip(itertools.pairwise(bounds.tolist()), _by_row(padding), _by_row(multiple))
    for (first, stop), row_padding, row_multiple in rows:
        segments.add_row(all_lengths[first:stop], row_padding, row_multiple)
    sizes = np.array(segments.sizes)
    return fill_segments(ids, sizes, np.array(segments.numbers), row_length, labels, segments.gaps)


def fill_segments(
    ids: NDArray[Any],
    sizes: Ints,
    numbers: Ints,
    row_length: int,
    labels: NDArray[Any] | None = None,
    gaps: Sequence[_Gap] = (),
) -> dict[str, torch.Tensor]:
    """Do as `fill_rows`, given the attributes of `_Segments`. Full rows have no gaps."""
    input_ids = _spread(ids, gaps)
    all_labels = input_ids.copy() if labels is None else _spread(labels, gaps)
    sequence_ids = numbers.repeat(sizes)
    starts = sizes.cumsum() - sizes
    position_ids = starts.repeat(sizes)
    np.subtract(_counted_to(len(position_ids)), position_ids, out=position_ids)
    all_labels[starts] = IGNORED_LABEL  # a piece's first token is not predicted from the one before
    for start, stop, padding in gaps:
        input_ids[start:stop] = padding
        sequence_ids[start:stop] = _PADDING
        all_labels[start:stop] = IGNORED_LABEL
    return {
        "input_ids": torch.from_numpy(input_ids.reshape(-1, row_length)),
        "position_ids": torch.from_numpy(position_ids.reshape(-1, row_length)),
        "sequence_ids": torch.from_numpy(sequence_ids.reshape(-1, row_length)),
        "labels": torch.from_numpy(all_labels.reshape(-1, row_length)),
    }


class _Segments:
    """Where the pieces and the padding of a batch lie, with its rows laid end to end.

    A batch has only a few dozen segments, for which lists are quicker than arrays.

    Attributes:
        sizes: The size of each segment.
        numbers: Its number in its row.
        gaps: The start, the stop and the id of each run of padding.
    """

    def __init__(self, row_length: int) -> None:
        self._row_length = row_length
        self._end = 0
        self.sizes: list[int] = []
        self.numbers: list[int] = []
        self.gaps: list[_Gap] = []

    def add_row(self, lengths: list[int], padding: int, multiple: int) -> None:
        """Add a row whose pieces have these lengths."""
        start = self._end
        self._end += self._row_length
        sizes = lengths
        if multiple > 1:
            sizes = [round_up(length, multiple) for length in lengths]
            for first, length, size in zip(itertools.accumulate([start, *sizes]), lengths, sizes):
                if length < size:
                    self.gaps.append((first + length, first + size, padding))
        if left := self._row_length - sum(sizes):
            sizes = [*sizes, left]
            self.gaps.append((self._end - left, self._end, padding))
        self.sizes += sizes
        self.numbers += range(len(sizes))


def _by_row(value: IntsLike) -> Iterable[int]:
    return value.tolist() if isinstance(value, np.ndarray) else itertools.repeat(value)


def _spread(values: NDArray[Any], gaps: Sequence[_Gap]) -> Ints:
    """Return a copy of some values as int64, with zeros put in where the gaps are."""
    if not gaps:
        return values.astype(np.int64)
    parts: list[memoryview | bytes] = []
    stored = np.ascontiguousarray(values).data
    taken = inserted = 0
    for start, stop, _ in gaps:
        parts += stored[taken : start - inserted], bytes((stop - start) * values.itemsize)
        taken = start - inserted
        inserted += stop - start
    spread = bytearray().join([*parts, stored[taken:]])
    return np.frombuffer(spread, values.dtype).astype(np.int64, copy=False)


def joined(parts: list[Any]) -> NDArray[Any]:
    """Concatenate sequences of integers. If they are views of one type, the result has that."""
    if set(map(type, parts)) == {memoryview} and len({part.format for part in parts}) == 1:
        # This takes a tenth of the time that numpy needs to make an array of each.
        return np.frombuffer(b"".join(parts), np.asarray(parts[0]).dtype)
    return np.concatenate(parts or [[]], dtype=np.int64, casting="unsafe")


@functools.lru_cache(1)
def _counted_to(stop: int) -> Ints:
    return np.arange(stop)
