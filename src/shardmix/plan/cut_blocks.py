"""Permutes blocks of unequal length, for subsets whose blocks are cut where the data asks for it.

A Parquet file is decoded by row groups, so a block that ends inside one wastes the rest of it. Such
subsets say how long each block is. A position then has to be looked up in a table of the permuted
blocks, which is made for one group of shards at a time.
"""

import bisect
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from cachetools import LRUCache

from shardmix.plan.randomness import permutation
from shardmix.plan.shard_lines import ShardLine, ShardLines
from shardmix.util.arrays import Hashes, Ints, places_by_value, runs, starts_of

_CACHED_ENTRIES = 2**21  # of 16 bytes each
_ENTRIES_OF_OVERHEAD = 32  # what Python's objects add to a table

# Given some shards, it returns the lengths of their blocks in items, shard after shard.
BlockLengths: TypeAlias = Callable[[Ints], Ints]


class Cuts(NamedTuple):
    """How the shards of one order are cut into blocks."""

    lengths_of: BlockLengths
    group_shards: int  # blocks are permuted among so many shards, or more in the last group


class _Table(NamedTuple):
    """The permuted blocks of one group."""

    ends: Ints  # where each block ends in the pass
    shifts: Ints  # its distance from where it is stored


class CutBlocks:
    """Maps positions in the rotated passes of some orders to items.

    Args:
        cuts: By order, or None for an order whose blocks are all of one length.
        lines: The shards of those orders.
    """

    def __init__(self, cuts: list[Cuts | None], lines: ShardLines) -> None:
        self._cuts = {order: found for order, found in enumerate(cuts) if found}
        self._lines = lines
        self._tables: LRUCache[tuple[int, int, int], _Table]
        self._tables = LRUCache(_CACHED_ENTRIES, _entries_in)

    def items_at(self, order: Ints, keys: Hashes, in_pass: Ints) -> Ints:
        """Return the item at each position. Those of one pass should stand together."""
        items = in_pass.copy()
        run_starts, run_lengths = runs(keys, order)
        passes = zip(order[run_starts].tolist(), keys[run_starts].tolist())
        lowest = np.minimum.reduceat(in_pass, run_starts).tolist()
        highest = np.maximum.reduceat(in_pass, run_starts).tolist()
        bounds = zip(run_starts.tolist(), (run_starts + run_lengths).tolist())
        for (number, key), low, high, (start, stop) in zip(passes, lowest, highest, bounds):
            run = items[start:stop]
            group_ends = self._group_ends(number, key)
            group = bisect.bisect_right(group_ends, low)
            if group == bisect.bisect_right(group_ends, high):
                run += self._shifts(number, key, group, run)
                continue
            for group, rows in places_by_value(group_ends.searchsorted(run, "right")):
                run[rows] += self._shifts(number, key, group, run[rows])
        return items

    def position_of(self, order: int, key: int, item: int) -> int:
        """Return the position at which `items_at` finds an item."""
        group_ends = self._group_ends(order, key)
        group = bisect.bisect_right(group_ends, self._line(order, key).position_of(item))
        ends, shifts = self._table(order, key, group)
        starts = np.append(group_ends[group - 1] if group else 0, ends[:-1])
        by_block = item - shifts
        return int(by_block[(starts <= by_block) & (by_block < ends)][0])

    def _line(self, order: int, key: int) -> ShardLine:
        return self._lines.of(order, key, 0)  # the key's other permutations are for the groups

    def _group_ends(self, order: int, key: int) -> Ints:
        """Return where each group but the last ends in a pass."""
        group_shards = self._cuts[order].group_shards
        return self._line(order, key).starts[group_shards:-group_shards:group_shards]

    def _shifts(self, order: int, key: int, group: int, in_pass: Ints) -> Ints:
        """Return how far some positions of one group are from their items."""
        table = self._table(order, key, group)
        return table.shifts[table.ends.searchsorted(in_pass, "right")]

    def _table(self, order: int, key: int, group: int) -> _Table:
        table = self._tables.get((order, key, group))
        if table is None:
            table = self._tables[order, key, group] = self._permute_blocks(order, key, group)
        return table

    def _permute_blocks(self, order: int, key: int, group: int) -> _Table:
        cuts = self._cuts[order]
        line = self._line(order, key)
        first = group * cuts.group_shards
        is_last = group == len(self._group_ends(order, key))
        lengths = cuts.lengths_of(
            line.shards[first : None if is_last else first + cuts.group_shards]
        )
        lengths = lengths[lengths > 0]
        in_line = line.starts[first] + starts_of(lengths)[:-1]
        stored = in_line + line.shifts_at(in_line)

        blocks = permutation(key, 1 + group, len(lengths))
        starts = line.starts[first] + starts_of(lengths[blocks])
        return _Table(ends=starts[1:], shifts=stored[blocks] - starts[:-1])


def _entries_in(table: _Table) -> int:
    return min(_CACHED_ENTRIES, len(table.ends) + _ENTRIES_OF_OVERHEAD)
