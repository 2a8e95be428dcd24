"""Locates draws in the passes that were carried over a change of the mix."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardmix.plan import intervals
from shardmix.plan.passes import Part
from shardmix.plan.shuffle import Order, PassPosition
from shardmix.plan.spec import PlanSpec
from shardmix.util.arrays import Ints, IntsLike, ceil_div, find_runs, sorted_distinct, starts_of


class _AssignedPart(NamedTuple):
    """A part, with how much of it each lane of the new plan takes."""

    part: Part
    taken: Ints  # by lane: the items that it takes from this part
    taken_with_older: Ints  # by lane: those that it takes from this part and all older ones


def _evenly_spread(count: IntsLike, chosen: IntsLike, total: IntsLike) -> Ints:
    """Return how many of the first `count` places are chosen, if `chosen` of `total` are.

    The chosen places are spread evenly, as in Bresenham's line algorithm.
    """
    count, chosen, total = (np.asarray(value).astype(np.uint64) for value in (count, chosen, total))
    return (count * chosen // np.maximum(total, 1)).astype(np.int64)


def _assign_to_lanes(parts: Sequence[Part], lane_items: Ints) -> list[_AssignedPart]:
    """Divide each lane's items among the parts of one pass. The result has the newest first."""
    assigned = []
    items_left = sum(part.items_left for part in parts)
    for part in reversed(parts):
        taken = lane_items
        if part.items_left < items_left:
            taken = np.diff(_evenly_spread(starts_of(lane_items), part.items_left, items_left))
        assigned.append(_AssignedPart(part, taken, lane_items))
        lane_items = lane_items - taken
        items_left -= part.items_left
    return assigned


class _Tables:
    """Finds the items of some lanes in assigned parts.

    The tables of all parts are concatenated, so that thousands of subsets take no more numpy calls
    than one. A cell is one lane's share of one part.

    Args:
        assigned: The parts. Those of one pass stand together, the newest first.
        sizes: The size of each one's order.
        owned_lanes: The lanes that will be asked about, sorted.
    """

    def __init__(
        self, assigned: Sequence[_AssignedPart], sizes: Sequence[int], owned_lanes: Ints
    ) -> None:
        self._owned_lanes = owned_lanes
        self._concatenate_intervals(assigned)
        self._concatenate_segments([part for part, _, _ in assigned], sizes)

    def _concatenate_intervals(self, assigned: Sequence[_AssignedPart]) -> None:
        """Divide each part among the lanes, and lay the owned lanes' intervals end to end."""
        tables = []
        cells = []
        for part, taken, taken_with_older in assigned:
            # A part that is not divided among the lanes has only lane 0.
            lanes = self._owned_lanes if len(taken) > 1 else np.zeros(1, np.int64)
            is_owned = np.zeros(len(taken), bool)
            is_owned[lanes] = True
            table = intervals.redistribute(part.left, taken, is_owned)
            sizes = intervals.totals(table, len(taken))
            tables.append(table)
            cells.append(np.column_stack([taken[lanes], taken_with_older[lanes], sizes[lanes]]))
        self._first_cell = starts_of(list(map(len, cells)))
        self._cell_taken, self._cell_taken_with_older, cell_sizes = np.concatenate(cells).T
        self._has_older_parts = (self._cell_taken < self._cell_taken_with_older).any()
        self._cell_starts = starts_of(cell_sizes)
        left = np.concatenate(tables)
        self._interval_starts = left[:, 0]
        self._interval_offsets = intervals.offsets(left)

    def _concatenate_segments(self, parts: Sequence[Part], sizes: Sequence[int]) -> None:
        """Lay the orders of all parts end to end, and note each segment's start and clock."""
        self._part_starts = starts_of(sizes)
        edges = [start + part.edges for start, part in zip(self._part_starts, parts)]
        self._segment_starts = sorted_distinct(np.concatenate([self._part_starts, *edges]))
        self._segment_clocks = np.zeros(len(self._segment_starts), np.int64)
        for part, part_start, part_edges in zip(parts, self._part_starts, edges):
            if part.clock:
                starts = part_edges if len(part_edges) else [part_start]
                segments = self._segment_starts.searchsorted(starts)
                self._segment_clocks[segments] = part.clock[1 : 1 + len(starts)]

    def find_in_parts(self, newest_part: Ints, lane: Ints, nth: Ints) -> tuple[Ints, Ints]:
        """Return the part that a lane's `nth` item is from, and where in the part's order."""
        part = newest_part
        nth_lane = self._owned_lanes.searchsorted(lane)
        cell = self._first_cell[part] + nth_lane
        taken_before = nth
        while self._has_older_parts:
            taken = self._cell_taken[cell]
            total = self._cell_taken_with_older[cell]
            taken_before = _evenly_spread(nth, taken, total)
            is_older = (_evenly_spread(nth + 1, taken, total) == taken_before) & (taken < total)
            if not is_older.any():
                break
            # These items move on to the next older part, and count only what this one leaves.
            part = part + is_older
            cell = self._first_cell[part] + nth_lane
            nth = nth - taken_before * is_older
        interval, within = find_runs(self._interval_offsets, self._cell_starts[cell] + taken_before)
        return part, self._interval_starts[interval] + within

    def find_in_segments(self, part: Ints, in_part: Ints) -> tuple[Ints, Ints, Ints]:
        """Return each position's place in its segment, and the segment's length and clock."""
        segment, place = find_runs(self._segment_starts, self._part_starts[part] + in_part)
        length = self._segment_starts[segment + 1] - self._segment_starts[segment]
        return place, length, self._segment_clocks[segment]


class CarriedPasses:
    """The unfinished passes of some subsets, with what is left of each divided among the lanes.

    A lane takes from the parts of a pass in turn, in proportion to what they have left, so that
    added shards are mixed with the others.

    Args:
        spec: The subsets after the change.
        parts: By subset, the parts of its pass, the oldest first.
        lane_items: By subset, the items that each lane draws until the pass ends.
        owned_lanes: The lanes that `locate` will be asked about, sorted.
        version: The version of the run's order.

    Attributes:
        orders: The `Order` of each part. Positions number these after the orders of the subsets.
    """

    def __init__(
        self,
        spec: PlanSpec,
        parts: Mapping[int, Sequence[Part]],
        lane_items: Mapping[int, Ints],
        owned_lanes: Ints,
        version: int,
    ) -> None:
        self.orders: list[Order] = []
        self._first_order = len(spec.subsets)
        self._assigned: list[_AssignedPart] = []
        self._parts_of: dict[int, range] = {}  # by subset: indices into `_assigned`
        self._newest_part = np.zeros(len(spec.subsets), np.int64)
        for subset, subset_parts in parts.items():
            first = len(self._assigned)
            self._parts_of[subset] = range(first, first + len(subset_parts))
            self._newest_part[subset] = first
            for assigned in _assign_to_lanes(subset_parts, lane_items[subset]):
                self._assigned.append(assigned)
                self.orders.append(assigned.part.order(spec.subsets[subset], version))
        self._keys = np.array([assigned.part.key for assigned in self._assigned], np.uint64)
        self._owned_lanes = owned_lanes

    @cached_property
    def _tables(self) -> _Tables:
        """These are slow to build for thousands of lanes, and `parts_after` does without them."""
        return _Tables(self._assigned, [order.size for order in self.orders], self._owned_lanes)

    def locate(self, subset: Ints, lane: Ints, nth: Ints) -> PassPosition:
        """Return the position of the `nth` item that a lane takes of a subset after the change."""
        part, in_part = self._tables.find_in_parts(self._newest_part[subset], lane, nth)
        return self.position_at(self._first_order + part, in_part)

    def position_at(self, order: Ints, in_part: Ints) -> PassPosition:
        """Return the position of some offsets of the parts that have these orders."""
        part = order - self._first_order
        place, length, clock = self._tables.find_in_segments(part, in_part)
        return PassPosition(
            order=order,
            key=self._keys[part],
            start=in_part - place,
            length=length,
            place=place,
            clock=clock + place,
        )

    def parts_of(self, subset: int) -> dict[int, Part]:
        """Return the parts of a subset's pass, by their `PassPosition.order`."""
        return {self._first_order + n: self._assigned[n].part for n in self._parts_of[subset]}

    def taken_by(self, subset: int, order: int, offset: int) -> tuple[int, int]:
        """Undo `locate`: return the lane that takes an offset of a part, and its `nth`.

        That is -1 if the offset was used before the change, or if no lane needs it.
        """
        number = order - self._first_order
        part, taken, taken_with_older = self._assigned[number]
        table = intervals.redistribute(part.left, taken)
        start, length, lanes = table.T
        rows = np.flatnonzero((start <= offset) & (offset < start + length))
        if not len(rows):
            return 0, -1
        row = rows[0]
        lane = int(lanes[row])
        nth = int(length[:row][lanes[:row] == lane].sum() + offset - start[row])
        if nth >= taken[lane]:
            return lane, -1
        # Find its place among those that this part is spread over, and then among those that each
        # newer part leaves to the older ones.
        nth = ceil_div((nth + 1) * int(taken_with_older[lane]), int(taken[lane])) - 1
        for newer in reversed(self._assigned[self._parts_of[subset].start : number]):
            total = int(newer.taken_with_older[lane])
            nth = nth * total // (total - int(newer.taken[lane]))
        return lane, nth

    def parts_after(self, subset: int, used: Ints) -> tuple[Part, ...]:
        """Return what is left of a subset's pass once each lane has taken `used[lane]` items."""
        parts = []
        for number in self._parts_of[subset]:
            part, taken, taken_with_older = self._assigned[number]
            used_of_part = _evenly_spread(used, taken, taken_with_older)
            parts.append(replace(part, left=intervals.after(part.left, taken, used_of_part)))
            used = used - used_of_part
        return tuple(part for part in reversed(parts) if len(part.left))
