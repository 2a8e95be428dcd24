"""Tables of intervals, which say what each lane has left of an order.

A row has the start and the length of a range of positions in the order, and the lane that delivers
them. Rows are sorted by lane, and a lane's rows are in the order of delivery. An offset counts
positions as if all rows of the table were laid end to end.
"""

import numpy as np

from shardmix.util.arrays import Bools, Ints, ranges, runs, starts_of


def table(start: Ints, length: Ints, lane: Ints) -> Ints:
    """Return a table of these intervals, without the empty ones."""
    kept = np.flatnonzero(length > 0)
    rows = kept[np.argsort(lane[kept], kind="stable")]
    return np.column_stack([start, length, lane]).astype(np.int64, copy=False).take(rows, axis=0)


def offsets(intervals: Ints) -> Ints:
    """Return the offset of each interval, followed by their total length."""
    _, length, _ = intervals.T
    return starts_of(length)


def totals(intervals: Ints, lanes: int) -> Ints:
    """Return the number of positions that each lane has."""
    _, _, lane = intervals.T
    return np.diff(offsets(intervals)[starts_of(np.bincount(lane, minlength=lanes)[:lanes])])


def complement(intervals: Ints, size: int) -> Ints:
    """Return the other positions of an order of this size, all in lane 0."""
    start, length, _ = intervals[np.argsort(intervals[:, 0])].T
    gap_start = np.append(0, start + length)
    return table(gap_start, np.append(start, size) - gap_start, np.zeros_like(gap_start))


def redistribute(intervals: Ints, wanted: Ints, is_asked: Bools | bool = True) -> Ints:
    """Return the same positions, with at least `wanted[lane]` in each lane.

    There must be enough in all. Every lane keeps the head of what it has, so what it has fetched
    ahead stays useful. Lanes with too little get the tails of those with too much.

    The result has only the rows of the lanes that `is_asked` flags.
    """
    start, length, lane = intervals.T
    if lane.max(initial=0) >= len(wanted):
        intervals = table(start, length, lane % len(wanted))
    available = totals(intervals, len(wanted))
    kept = np.minimum(available, wanted)
    first = starts_of(available)[:-1]
    heads = _extract(intervals, first, kept * is_asked)
    tails = _extract(intervals, first + kept, available - kept)

    deficit_offsets = starts_of(wanted - kept)
    moved = _extract(tails, deficit_offsets[:-1], np.diff(deficit_offsets) * is_asked)
    # The tails that no lane needs stay with their lanes.
    unneeded_offsets = np.maximum(starts_of(available - kept), deficit_offsets[-1])
    unneeded = _extract(tails, unneeded_offsets[:-1], np.diff(unneeded_offsets) * is_asked)
    return table(*np.concatenate([heads, moved, unneeded]).T)


def after(intervals: Ints, wanted: Ints, used: Ints) -> Ints:
    """Redistribute as `wanted`, and return what is left once each lane has used `used[lane]`."""
    start, length, lane = intervals.T
    has_one_each = np.array_equal(lane, np.arange(len(wanted)))
    if has_one_each and (used < np.minimum(length, wanted)).all():
        # No lane has reached a tail, so all tails would be merged back to where they came from.
        return np.column_stack([start + used, length - used, lane])
    intervals = redistribute(intervals, wanted)
    available = totals(intervals, len(used))
    first = starts_of(available)[:-1]
    return _merge_adjacent(_extract(intervals, first + used, available - used))


def _extract(intervals: Ints, first: Ints, count: Ints) -> Ints:
    """Return a table in which each lane has `count[lane]` positions, from offset `first[lane]`."""
    row_offsets = offsets(intervals)
    lane = np.flatnonzero(count)
    low = first[lane]
    high = low + count[lane]
    first_row = row_offsets.searchsorted(low, "right") - 1
    row_count = row_offsets.searchsorted(high, "left") - first_row

    # Clip each lane's range to each row that it overlaps.
    row = ranges(first_row, row_count)
    low = np.maximum(np.repeat(low, row_count), row_offsets[row])
    high = np.minimum(np.repeat(high, row_count), row_offsets[row + 1])
    start = intervals[row, 0] + low - row_offsets[row]
    return np.column_stack([start, high - low, np.repeat(lane, row_count)])


def _merge_adjacent(intervals: Ints) -> Ints:
    """Merge each interval that no lane has begun into the one that ends where it starts.

    This keeps the table at about one interval for each lane, after any number of changes.
    """
    if not len(intervals):
        return intervals
    start, length, lane = intervals.T.copy()
    is_begun = np.zeros(len(lane), bool)
    is_begun[runs(lane)[0]] = True
    order = np.argsort(start)
    follows_gap = np.concatenate([[True], start[order[1:]] != (start + length)[order[:-1]]])
    stays = is_begun[order] | follows_gap
    length[order[stays]] = np.add.reduceat(length[order], np.flatnonzero(stays))
    length[order[~stays]] = 0
    return table(start, length, lane)
