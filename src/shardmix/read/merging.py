"""Decides which members are fetched by one request. It does no I/O, so `plan` can count with it too.

Members wait as their chunks come into view. When one is needed, its request takes along all waiting neighbours,
whenever they are due. With a whole shuffle window in view that is the window's block, fetched once. With less in view
the requests are smaller, and the order is the same.
"""

from typing import NamedTuple

import numpy as np

from shardmix.formats.base import OFFSET, SIZE
from shardmix.read.budget import Budget
from shardmix.util.arrays import Ints, runs

SHARD, TICKET, GAP = (
    4,
    5,
    6,
)  # further columns of a table of members. Tickets count members in the order of delivery
FIELD_GAP = (
    2**14
)  # unwanted bytes that a request reads through: headers and small fields that were not picked
SELECTION_GAP = (
    2**18
)  # the same between the samples of a selection. A request costs about as much as these bytes


def longest_request(budget: Budget) -> int:
    """Long requests are cheap, but many must be in flight at once."""
    return max(2**16, min(4 * 2**20, budget.in_flight // 8))


class Range(NamedTuple):
    """The members of one request, in stored order."""

    ticket: int  # the first of theirs
    shard: int
    start: int
    end: int
    size: int  # of the members together
    members: Ints


class RangeMerger:
    """Joins the byte ranges of the members in view into few requests, each of up to about `longest` bytes."""

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self.tickets = 0
        self.clear()

    def clear(self) -> None:
        """Drop the members that wait."""
        self._tables = [np.empty((0, 7), np.int64)]

    def add(self, members: Ints, shard: Ints, gap: Ints) -> None:
        """Give tickets to members. `gap` is how many unwanted bytes may lie before each in its request."""
        tickets = np.arange(self.tickets, self.tickets + len(members))
        self._tables.append(np.column_stack([members, shard, tickets, gap]))
        self.tickets += len(members)

    def take(self, due: int) -> list[Range]:
        """The requests for all members whose tickets are below `due`, the most urgent first."""
        if all(table[:, TICKET].min(initial=due) >= due for table in self._tables):
            return []
        table = np.concatenate(self._tables)
        table = table.take(np.lexsort((table[:, OFFSET], table[:, SHARD])), 0)
        shard, start, end = table[:, SHARD], table[:, OFFSET], table[:, OFFSET] + table[:, SIZE]
        apart = np.cumsum(np.concatenate([[True], start[1:] - end[:-1] > table[1:, GAP]]))
        first, lengths = runs(shard, apart)
        first, lengths = runs(
            shard, apart, (start - np.repeat(start[first], lengths)) // self._longest
        )
        soonest = np.minimum.reduceat(table[:, TICKET], first)
        needed = soonest < due
        self._tables = [table[~np.repeat(needed, lengths)]]
        ends, sizes = np.maximum.reduceat(end, first), np.add.reduceat(table[:, SIZE], first)
        found = np.column_stack([soonest, shard[first], start[first], ends, sizes, first, lengths])
        return [
            Range(ticket, number, begin, stop, size, table[row : row + length])
            for ticket, number, begin, stop, size, row, length in sorted(found[needed].tolist())
        ]
