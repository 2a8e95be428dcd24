"""Packs documents into rows by best-fit decreasing, within fixed groups of neighbouring documents.

An item is then a row, and the plan needs only each shard's count of rows. A reader packs a group
again when it comes to it. Since groups are fixed, a block of rows is one range of a shard.
"""

import bisect

import numpy as np

from shardmix.util.arrays import Ints, ceil_div, ranges

# The columns of a table of pieces: the row that a piece is in, its document, its start and length
# in that document, and the length of the whole document.
ROW, DOCUMENT, START, LENGTH, DOCUMENT_LENGTH = range(5)

# Each group ends in a row that is not full, so groups must not be small.
_MIN_GROUP_DOCUMENTS = 1000
_MIN_GROUP_ROWS = 100


def group_starts(lengths: Ints, row_length: int) -> Ints:
    """Return where the groups of a shard's documents start, followed by the end."""
    by_documents = len(lengths) // _MIN_GROUP_DOCUMENTS
    by_rows = int(lengths.sum()) // (_MIN_GROUP_ROWS * row_length)
    group_count = max(1, min(by_documents, by_rows))
    return len(lengths) * np.arange(group_count + 1) // group_count


def pack_documents(lengths: Ints, row_length: int, too_long: str) -> Ints:
    """Pack one group, and return its table of pieces, sorted by row and then in stored order.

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

    longest_first = np.argsort(-length, kind="stable")
    row = np.empty_like(length)
    row[longest_first] = _best_fit(length[longest_first].tolist(), row_length)

    # Renumber the rows in the order of their first documents.
    first_pieces = np.unique(row, return_index=True)[1]
    row = np.argsort(np.argsort(first_pieces))[row]
    pieces = np.column_stack([row, document, start, length, lengths[document]])
    return pieces[np.argsort(row, kind="stable")]


def _best_fit(sizes: list[int], row_length: int) -> list[int]:
    """Put each size into the row with the least room that is enough, and return those rows."""
    # A row is one integer, ``room << 32 | number``, so that a sorted list can be bisected by room.
    rows: list[int] = []
    chosen = []
    for size in sizes:
        place = bisect.bisect_left(rows, size << 32)
        row = rows.pop(place) if place < len(rows) else row_length << 32 | len(rows)
        chosen.append(row & 0xFFFFFFFF)
        bisect.insort(rows, row - (size << 32))
    return chosen
