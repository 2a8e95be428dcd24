"""Packs documents into rows by best-fit decreasing, within fixed groups of neighbouring documents.

An item is then a row, and the plan needs only each shard's count of rows. A reader packs a group
again when it comes to it. Since groups are fixed, a block of rows is one range of a shard.

Those rows only decide which lengths go together. `exchange` then permutes the pieces of many rows
among the places of their length, so that every pass has new rows with the same fill.
"""

import bisect

import numpy as np

from shardmix.plan.pools import Contents
from shardmix.plan.randomness import derive
from shardmix.util.arrays import (
    Bools,
    Hashes,
    Ints,
    ceil_div,
    ranges,
    runs,
    stable_order,
    starts_of,
)

# The columns of a table of pieces: a piece's start and length in its document, and the length of
# the whole document. In `Batches.pieces` they are followed by the piece's row in its batch.
START, LENGTH, DOCUMENT_LENGTH, ROW = range(4)

# Each group ends in a row that is not full, so groups must not be small.
_MIN_GROUP_DOCUMENTS = 1000
_MIN_GROUP_ROWS = 100


def group_starts(lengths: Ints, row_length: int) -> Ints:
    """Return where the groups of a shard's documents start, followed by the end."""
    by_documents = len(lengths) // _MIN_GROUP_DOCUMENTS
    by_rows = int(lengths.sum()) // (_MIN_GROUP_ROWS * row_length)
    group_count = max(1, min(by_documents, by_rows))
    return len(lengths) * np.arange(group_count + 1) // group_count


def pack_documents(lengths: Ints, row_length: int, too_long: str) -> Contents:
    """Pack one group, and return its rows. The pieces of a row are in stored order.

    Args:
        lengths: The length of each document. One of length 0 makes no piece.
        row_length: The capacity of a row.
        too_long: "truncate" or "drop" for documents that exceed a row. Otherwise they are split.
    """
    if too_long == "truncate":
        kept = np.minimum(lengths, row_length)
    elif too_long == "drop":
        kept = lengths * (lengths <= row_length)
    else:
        kept = lengths
    piece_counts = ceil_div(kept, row_length)
    document = np.repeat(np.arange(len(lengths)), piece_counts)
    start = ranges(0, piece_counts) * row_length
    length = np.minimum(kept[document] - start, row_length)

    longest_first = stable_order(row_length - length)
    row = np.empty_like(length)
    row[longest_first] = _best_fit(length[longest_first], row_length)

    # Put the rows in the order of their first documents.
    by_row = stable_order(row)
    pieces = np.column_stack([start, length, lengths[document]]).take(by_row, axis=0)
    rows = Contents(starts_of(np.bincount(row)), document[by_row], pieces)
    return rows.select(np.argsort(by_row[rows.starts[:-1]]))


def thinned(rows: Contents, is_kept: Bools) -> Contents:
    """Return the rows of one group with only some of its documents, and without empty rows."""
    stays = is_kept[rows.samples]
    counts = np.diff(starts_of(stays)[rows.starts])
    return Contents(starts_of(counts[counts > 0]), rows.samples[stays], rows.pieces[stays])


def _best_fit(sizes: Ints, row_length: int) -> Ints:
    """Put each size into the row with the least room that is enough, and return those rows.

    The best row for a size stays the best until it is too full, so equal sizes are placed together.
    """
    # A row is one integer, ``room << 32 | number``, so that a sorted list can be bisected by room.
    rows: list[int] = []
    chosen_rows = []
    placed_counts = []
    run_starts, run_lengths = runs(sizes)
    for size, left in zip(sizes[run_starts].tolist(), run_lengths.tolist()):
        needed = size << 32
        while left:
            place = bisect.bisect_left(rows, needed)
            row = rows.pop(place) if place < len(rows) else row_length << 32 | len(rows)
            count = 1 if left == 1 else min(left, row // needed)
            chosen_rows.append(row & 0xFFFFFFFF)
            placed_counts.append(count)
            bisect.insort(rows, row - count * needed)
            left -= count
    return np.array(chosen_rows, np.int64).repeat(placed_counts)


def exchange(rows: Contents, pool_sizes: Ints, keys: Hashes) -> Contents:
    """Permute the pieces of each pool at random, each among the places of its length.

    The result does not depend on the documents' numbers, which change when shards are added.

    Args:
        rows: The rows of some pools, one pool after the other.
        pool_sizes: The number of rows in each pool.
        keys: The random key of each pool.
    """
    piece_counts = np.diff(rows.starts[starts_of(pool_sizes)])
    pool = np.repeat(np.arange(len(keys)), piece_counts)
    lengths = rows.pieces[:, LENGTH]
    kind = pool * (lengths.max() + 1) + lengths  # pieces of one kind may change places
    # The hashes of one pool all differ, so every algorithm sorts them alike.
    shuffled = np.argsort(derive(keys[pool], ranges(0, piece_counts)))
    source = np.empty_like(shuffled)
    source[stable_order(kind)] = shuffled[stable_order(kind[shuffled])]
    return Contents(rows.starts, rows.samples[source], rows.pieces.take(source, axis=0))
