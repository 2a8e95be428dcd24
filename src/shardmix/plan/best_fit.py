"""Best fit: puts each size in turn into the row with the least room that is enough.

Of rows with equal room, the oldest is taken. A row is one integer, ``room << bits | number``, so
the best row is the smallest one that is at least ``size << bits``.

A Python loop does that for one group at a time, and numpy for many side by side. Both give the same
rows, so only their speed decides between them.
"""

import bisect
from collections.abc import Sequence

import numpy as np

from shardmix.util.arrays import Ints, runs

# About how many nanoseconds each kind of work takes.
_PLACEMENT_IN_PYTHON = 1000
_STEP_IN_NUMPY = 8000
_ROW_IN_NUMPY = 0.3


def best_fit(groups: Sequence[Ints], row_length: int) -> list[Ints]:
    """Return the row of each size of some groups. Each group has rows of its own, from 0.

    Args:
        groups: The sizes of each group, which are above 0 and fall.
        row_length: The capacity of a row.
    """
    rows = [int(sizes.sum()) // row_length for sizes in groups]
    distinct_sizes = sum(np.count_nonzero(sizes[1:] != sizes[:-1]) for sizes in groups)
    in_python = (distinct_sizes + sum(rows)) * _PLACEMENT_IN_PYTHON
    in_numpy = max(map(len, groups)) * (_STEP_IN_NUMPY + len(groups) * max(rows) * _ROW_IN_NUMPY)
    if in_numpy < in_python:
        return side_by_side(groups, row_length)
    return [one_group(sizes, row_length) for sizes in groups]


def one_group(sizes: Ints, row_length: int) -> Ints:
    """Bisect a sorted list of the rows.

    The best row for a size stays the best until it is too full, so equal sizes are placed together.
    """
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


def side_by_side(groups: Sequence[Ints], row_length: int) -> list[Ints]:
    """Place the next size of every group in each step. The tables have a column for each group."""
    # No two rows are half empty, since they would have become one.
    most_rows = 2 * max(int(sizes.sum()) for sizes in groups) // row_length + 1
    bits = most_rows.bit_length()
    # With one spare bit, a row that lacks room wraps around to more than any row that has enough.
    unsigned = np.min_scalar_type(2 * (row_length + 1) << bits)
    needed = np.zeros((max(map(len, groups)), len(groups)), unsigned)  # a size of 0 changes no row
    for column, sizes in enumerate(groups):
        needed[: len(sizes), column] = sizes << bits

    empty_rows = (row_length << bits | np.arange(most_rows)).astype(unsigned)
    rows = empty_rows[:, None].repeat(len(groups), axis=1)
    afterwards = np.empty_like(rows)
    chosen = np.empty_like(needed)
    columns = np.arange(len(groups))
    reach = 1  # the rows that any group has begun, and an empty one
    for step, sizes in enumerate(needed):
        best = np.subtract(rows[:reach], sizes, out=afterwards[:reach]).min(axis=0)
        numbers = chosen[step] = best & (2**bits - 1)
        rows[numbers, columns] = best
        reach = max(reach, int(numbers.max()) + 2)
    return [chosen[: len(sizes), column].astype(np.int64) for column, sizes in enumerate(groups)]
