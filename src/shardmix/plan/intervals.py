"""What each lane has left of an order, as a table of intervals.

A row is the start and length of some places in the order, and the lane that delivers them. The rows are sorted by
lane, and a lane's rows are in the order of delivery. Laid end to end, the rows are the table's line.
"""

import numpy as np

from shardmix.util.arrays import Ints, ranges, runs, starts_of


def table(start: Ints, length: Ints, lane: Ints) -> Ints:
    """A table of these intervals, without the empty ones."""
    kept = length > 0
    return np.column_stack([start, length, lane]).astype(np.int64)[kept][
        np.argsort(lane[kept], kind="stable")
    ]


def line_of(intervals: Ints) -> Ints:
    """Where each interval starts in the table's line, followed by the length of the line."""
    _, length, _ = intervals.T
    return starts_of(length)


def totals(intervals: Ints, lanes: int) -> Ints:
    """The places that each lane has."""
    _, _, lane = intervals.T
    return np.diff(line_of(intervals)[lane.searchsorted(np.arange(lanes + 1))])


def dealt(intervals: Ints, wanted: Ints) -> Ints:
    """The same places, with at least `wanted[lane]` in each lane. There must be enough in all.

    Every lane keeps the head of what it has, so what it has fetched ahead stays useful. Lanes with too little get the
    tails of those with too much.
    """
    lanes, (start, length, lane) = len(wanted), intervals.T
    intervals = table(start, length, lane % lanes)
    owned = totals(intervals, lanes)
    first, kept = starts_of(owned)[:-1], np.minimum(owned, wanted)
    heads, tails = _cut(intervals, first, kept), _cut(intervals, first + kept, owned - kept)
    lacking, surplus = starts_of(wanted - kept), starts_of(owned - kept)
    given = _cut(tails, lacking[:-1], np.diff(lacking))
    not_given = np.maximum(surplus, lacking[-1])
    spare = _cut(tails, not_given[:-1], np.diff(not_given))
    return table(*np.concatenate([heads, given, spare]).T)


def after(intervals: Ints, used: Ints) -> Ints:
    """What is left once each lane has delivered its first `used[lane]` places."""
    owned = totals(intervals, len(used))
    return _rejoined(_cut(intervals, starts_of(owned)[:-1] + used, owned - used))


def _cut(intervals: Ints, first: Ints, count: Ints) -> Ints:
    """A table in which each lane has `count[lane]` places of the line of `intervals`, from `first[lane]` on."""
    start, line, lane = intervals[:, 0], line_of(intervals), np.flatnonzero(count)
    low, high = first[lane], first[lane] + count[lane]
    first_row = line.searchsorted(low, "right") - 1
    rows = line.searchsorted(high, "left") - first_row
    row = ranges(first_row, rows)
    low, high = (
        np.maximum(np.repeat(low, rows), line[row]),
        np.minimum(np.repeat(high, rows), line[row + 1]),
    )
    return np.column_stack([start[row] + low - line[row], high - low, np.repeat(lane, rows)])


def _rejoined(intervals: Ints) -> Ints:
    """Give back the tails that no lane has begun. So there is about one interval a lane, after any number of deals."""
    if not len(intervals):
        return intervals
    start, length, lane = intervals.T.copy()
    is_head = np.zeros(len(lane), bool)
    is_head[runs(lane)[0]] = True
    order = np.argsort(start)
    stays = is_head[order] | np.concatenate(
        [[True], start[order[1:]] != (start + length)[order[:-1]]]
    )
    length[order[stays]] = np.add.reduceat(length[order], np.flatnonzero(stays))
    length[order[~stays]] = 0
    return table(start, length, lane)
