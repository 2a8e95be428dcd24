"""Lays shards end to end in a random order, which is the first step of shuffling a pass."""

from collections.abc import Sequence
from typing import NamedTuple

from cachetools import LRUCache

from shardmix.plan.randomness import permutation
from shardmix.util.arrays import Ints, starts_of


class ShardLine(NamedTuple):
    """Some shards in the order of one pass."""

    shards: Ints
    starts: Ints  # each one's first position in the line, followed by the total
    shifts: Ints  # its distance from where it is stored

    def shifts_at(self, positions: Ints) -> Ints:
        """Return how far the items at some positions of the line are from where they are stored."""
        return self.shifts[self.starts[1:].searchsorted(positions, "right")]

    def position_of(self, item: int) -> int:
        """Return where a stored item stands in the line."""
        by_shard = item - self.shifts
        return int(by_shard[(self.starts[:-1] <= by_shard) & (by_shard < self.starts[1:])][0])


class ShardLines:
    """Makes and caches the lines of the latest passes.

    Args:
        counts: For each order, the items in each of its shards.
    """

    def __init__(self, counts: Sequence[Ints]) -> None:
        self._counts = counts
        self._lines: LRUCache[tuple[int, int, int], ShardLine]
        self._lines = LRUCache(2 * len(counts) + 8)  # a call of the plan may span two passes

    def of(self, order: int, key: int, number: int) -> ShardLine:
        """Return an order's shards in the `number`-th permutation that a key gives."""
        line = self._lines.get((order, key, number))
        if line is None:
            counts = self._counts[order]
            shards = permutation(key, number, len(counts))
            starts = starts_of(counts[shards])
            line = ShardLine(shards, starts, starts_of(counts)[shards] - starts[:-1])
            self._lines[order, key, number] = line
        return line
