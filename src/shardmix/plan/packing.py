"""Packs documents into rows by best-fit decreasing, within fixed groups of neighbouring documents.

An item is then a row, and the plan needs only each shard's count of rows. A reader packs a group
again when it comes to it. Since groups are fixed, a block of rows is one range of a shard.

Those rows only decide which lengths go together. `exchange` then permutes the pieces of many rows
among the places of their length, so that every pass has new rows with the same fill.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from shardmix.plan.best_fit import best_fit
from shardmix.plan.pools import Contents
from shardmix.plan.randomness import derive
from shardmix.util.arrays import (
    Bools,
    Hashes,
    Ints,
    ceil_div,
    ranges,
    round_up,
    stable_order,
    starts_of,
)

# The columns of a table of pieces: a piece's start and length in its document, and the length of
# the whole document. In `Batches.pieces` they are followed by the piece's row in its batch.
START, LENGTH, DOCUMENT_LENGTH, ROW = range(4)

# Each group ends in a row that is not full, so groups must not be small.
_MIN_GROUP_DOCUMENTS = 1000
_MIN_GROUP_ROWS = 100
_PIECES_AT_ONCE = 2**19  # since best fit is far quicker for hundreds of groups together


def group_starts(lengths: Ints, row_length: int) -> Ints:
    """Return where the groups of a shard's documents start, followed by the end."""
    by_documents = len(lengths) // _MIN_GROUP_DOCUMENTS
    by_rows = int(lengths.sum()) // (_MIN_GROUP_ROWS * row_length)
    group_count = max(1, min(by_documents, by_rows))
    return len(lengths) * np.arange(group_count + 1) // group_count


def pack_groups(
    groups: Iterable[Ints], row_length: int, too_long: str, multiple: int = 1
) -> Iterator[Contents]:
    """Pack some groups, and yield the rows of each. The pieces of a row are in stored order.

    Args:
        groups: The lengths of each group's documents. One of length 0 makes no piece.
        row_length: The capacity of a row.
        too_long: "truncate" or "drop" for documents that exceed a row. Otherwise they are split.
        multiple: A piece takes room up to the next multiple of this, which divides `row_length`.
    """
    waiting = []
    piece_count = 0
    for lengths in groups:
        waiting.append(_Pieces(lengths, row_length, too_long, multiple))
        piece_count += max(len(lengths), len(waiting[-1].documents))
        if piece_count >= _PIECES_AT_ONCE:
            yield from _packed_together(waiting, row_length)
            waiting = []
            piece_count = 0
    if waiting:
        yield from _packed_together(waiting, row_length)


def within_limit(lengths: Ints, row_length: int, too_long: str) -> Ints:
    """Return how much of each document is delivered. The arguments are as for `pack_groups`."""
    if too_long == "truncate":
        return np.minimum(lengths, row_length)
    if too_long == "drop":
        return lengths * (lengths <= row_length)
    return lengths


class _Pieces:
    """The pieces of one group's documents. The arguments are as for `pack_groups`.

    Attributes:
        documents: The document of each piece.
        short_sizes: The falling room that those take which do not fill a row by themselves.
    """

    def __init__(self, lengths: Ints, row_length: int, too_long: str, multiple: int) -> None:
        kept = within_limit(lengths, row_length, too_long)
        piece_counts = ceil_div(kept, row_length)
        self.documents = np.repeat(np.arange(len(lengths)), piece_counts)
        start = ranges(0, piece_counts) * row_length
        length = np.minimum(kept[self.documents] - start, row_length)
        self._table = np.column_stack([start, length, lengths[self.documents]])
        room = round_up(length, multiple)
        self._longest_first = stable_order(row_length - room)
        self._full_rows = np.count_nonzero(room == row_length)
        self.short_sizes = room[self._longest_first[self._full_rows :]]

    def in_rows(self, rows_of_short: Ints) -> Contents:
        """Return the group's rows, in the order of their first documents."""
        full = self._full_rows
        row = np.empty_like(self.documents)
        row[self._longest_first] = np.concatenate([np.arange(full), full + rows_of_short])
        by_row = stable_order(row)
        pieces = self._table.take(by_row, axis=0)
        rows = Contents(starts_of(np.bincount(row)), self.documents[by_row], pieces)
        return rows.select(np.argsort(by_row[rows.starts[:-1]]))


def _packed_together(groups: list[_Pieces], row_length: int) -> Iterator[Contents]:
    rows = best_fit([pieces.short_sizes for pieces in groups], row_length)
    return map(_Pieces.in_rows, groups, rows)


def thinned(rows: Contents, is_kept: Bools) -> Contents:
    """Return the rows of one group with only some of its documents, and without empty rows."""
    stays = is_kept[rows.samples]
    counts = np.diff(starts_of(stays)[rows.starts])
    return Contents(starts_of(counts[counts > 0]), rows.samples[stays], rows.pieces[stays])


def exchange(rows: Contents, pool_sizes: Ints, keys: Hashes, multiple: int = 1) -> Contents:
    """Permute the pieces of each pool at random, each among the places of its length.

    The result does not depend on the documents' numbers, which change when shards are added.

    Args:
        rows: The rows of some pools, one pool after the other.
        pool_sizes: The number of rows in each pool.
        keys: The random key of each pool.
        multiple: Lengths count as rounded up to a multiple of this.
    """
    piece_counts = np.diff(rows.starts[starts_of(pool_sizes)])
    pool = np.repeat(np.arange(len(keys)), piece_counts)
    lengths = round_up(rows.pieces[:, LENGTH], multiple)
    kind = pool * (lengths.max() + 1) + lengths  # pieces of one kind may change places
    # The hashes of one pool all differ, so every algorithm sorts them alike.
    shuffled = np.argsort(derive(keys[pool], ranges(0, piece_counts)))
    source = np.empty_like(shuffled)
    source[stable_order(kind)] = shuffled[stable_order(kind[shuffled])]
    return Contents(rows.starts, rows.samples[source], rows.pieces.take(source, axis=0))
