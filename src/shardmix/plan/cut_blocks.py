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

from shardmix.plan.randomness import derive
from shardmix.util.arrays import Hashes, Ints, places_by_value, runs, starts_of

_CACHED_ENTRIES = 2**21  # of 16 bytes each
_ENTRIES_OF_OVERHEAD = 32  # what Python's objects add to a table

# Given some shards, it returns the lengths of their blocks in items, shard after shard.
BlockLengths: TypeAlias = Callable[[Ints], Ints]


class Cuts(NamedTuple):
    """How the shards of one order are cut into blocks."""

    counts: Ints  # the items in each shard
    lengths_of: BlockLengths
    group_shards: int  # blocks are permuted among so many shards


class _Groups(NamedTuple):
    """The shards of one pass, in its order. The last group also takes those that are left over."""

    shards: Ints
    stored_starts: Ints  # of each of those shards
    first_shards: list[int]  # by group, followed by the number of shards
    starts: list[int]  # by group: its first position in the pass


class _Table(NamedTuple):
    """The permuted blocks of one group."""

    ends: Ints  # where each block ends in the pass
    shifts: Ints  # its distance from where it is stored


class CutBlocks:
    """Maps positions in the rotated passes of some orders to items.

    Args:
        cuts: By order, or None for an order whose blocks are all of one length.
    """

    def __init__(self, cuts: list[Cuts | None]) -> None:
        self._cuts = cuts
        self._groups: LRUCache[tuple[int, int], _Groups] = LRUCache(2 * len(cuts) + 8)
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
            group_starts = self._groups_of(number, key).starts
            group = bisect.bisect_right(group_starts, low) - 1
            if group == bisect.bisect_right(group_starts, high) - 1:
                run += self._shifts(number, key, group, run)
                continue
            for group, rows in places_by_value(np.searchsorted(group_starts, run, "right") - 1):
                run[rows] += self._shifts(number, key, group, run[rows])
        return items

    def _shifts(self, order: int, key: int, group: int, in_pass: Ints) -> Ints:
        """Return how far some positions of one group are from their items."""
        table = self._tables.get((order, key, group))
        if table is None:
            table = self._tables[order, key, group] = self._permute_blocks(order, key, group)
        return table.shifts[table.ends.searchsorted(in_pass, "right")]

    def _groups_of(self, order: int, key: int) -> _Groups:
        groups = self._groups.get((order, key))
        if groups is None:
            groups = self._groups[order, key] = self._permute_shards(order, key)
        return groups

    def _permute_shards(self, order: int, key: int) -> _Groups:
        cuts = self._cuts[order]
        assert cuts is not None
        shard_count = len(cuts.counts)
        shards = _permutation(key, 0, shard_count)
        group_count = max(1, shard_count // cuts.group_shards)
        first_shards = np.arange(group_count) * cuts.group_shards
        return _Groups(
            shards=shards,
            stored_starts=starts_of(cuts.counts)[shards],
            first_shards=[*first_shards.tolist(), shard_count],
            starts=starts_of(cuts.counts[shards])[first_shards].tolist(),
        )

    def _permute_blocks(self, order: int, key: int, group: int) -> _Table:
        cuts = self._cuts[order]
        assert cuts is not None
        groups = self._groups_of(order, key)
        members = slice(*groups.first_shards[group : group + 2])
        shards = groups.shards[members]
        lengths = cuts.lengths_of(shards)
        lengths = lengths[lengths > 0]

        # Find where each block is stored, from where it starts if the shards are laid end to end.
        block_starts = starts_of(lengths)[:-1]
        shard_starts = starts_of(cuts.counts[shards])
        shard = shard_starts.searchsorted(block_starts, "right") - 1
        stored = groups.stored_starts[members][shard] + block_starts - shard_starts[shard]

        blocks = _permutation(key, 1 + group, len(lengths))
        starts = groups.starts[group] + starts_of(lengths[blocks])
        return _Table(ends=starts[1:], shifts=stored[blocks] - starts[:-1])


def _permutation(key: int, number: int, size: int) -> Ints:
    """Return the `number`-th permutation of ``range(size)`` that a key gives."""
    return np.argsort(derive(derive(np.array([key], np.uint64), number), np.arange(size)))


def _entries_in(table: _Table) -> int:
    return min(_CACHED_ENTRIES, len(table.ends) + _ENTRIES_OF_OVERHEAD)
