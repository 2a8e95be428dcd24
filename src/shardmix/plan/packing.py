"""Fills rows with documents: by best fit, the longest first, within fixed groups of neighbouring documents.

The plan then takes a row for a sample, and needs only each shard's count of rows. A reader packs a group again when it
comes to it, and a block of rows is one stretch of a shard.
"""

import bisect

import numpy as np

from shardmix.util.arrays import Ints, ceil_div, ranges

ROW, DOCUMENT, START, LENGTH, WHOLE = range(
    5
)  # the columns of a table of pieces. WHOLE is the document's length
_GROUP_DOCUMENTS, _GROUP_ROWS = (
    1000,
    100,
)  # a group has at least so many, since each ends in a row that is not full


def group_starts(lengths: Ints, row_length: int) -> Ints:
    """Where the groups of a shard's documents start, and then the end."""
    groups = max(
        1, min(len(lengths) // _GROUP_DOCUMENTS, int(lengths.sum()) // (_GROUP_ROWS * row_length))
    )
    return len(lengths) * np.arange(groups + 1) // groups


def packed(lengths: Ints, row_length: int, too_long: str) -> Ints:
    """The pieces of one group's documents, by row and then in stored order. A length of 0 makes no piece."""
    kept = {
        "truncate": np.minimum(lengths, row_length),
        "drop": lengths * (lengths <= row_length),
    }.get(too_long, lengths)
    counts = ceil_div(kept, row_length)
    document, start = np.repeat(np.arange(len(lengths)), counts), ranges(0, counts) * row_length
    length = np.minimum(kept[document] - start, row_length)
    longest_first = np.argsort(-length, kind="stable")
    row = np.empty_like(length)
    row[longest_first] = _best_fit(length[longest_first].tolist(), row_length)
    first_pieces = np.unique(row, return_index=True)[1]
    row = np.argsort(np.argsort(first_pieces))[
        row
    ]  # rows come in the order of their first documents
    return np.column_stack([row, document, start, length, lengths[document]])[
        np.argsort(row, kind="stable")
    ]


def _best_fit(sizes: list[int], row_length: int) -> list[int]:
    """For each size, the row with the least room that is enough."""
    open_rows: list[int] = []  # sorted, each as its room above its number
    chosen, rows = [], 0
    for size in sizes:
        place = bisect.bisect_left(open_rows, size << 32)
        if place == len(open_rows):
            entry, rows = row_length << 32 | rows, rows + 1
        else:
            entry = open_rows.pop(place)
        chosen.append(entry & 0xFFFFFFFF)
        bisect.insort(open_rows, entry - (size << 32))
    return chosen
