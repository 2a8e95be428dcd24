"""Serves the draws of the passes that were carried over a change."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from shardmix.plan import intervals
from shardmix.plan.buckets import Spot
from shardmix.plan.passes import Part
from shardmix.plan.shuffle import Shuffle, Stretch, whole_pass
from shardmix.plan.spec import PlanSpec, SubsetSpec
from shardmix.util.arrays import Ints, IntsLike, find_runs, places_by_value, stable_order, starts_of


def _share(count: IntsLike, part: IntsLike, whole: IntsLike) -> Ints:
    """How many of the first `count` of `whole` places go to a `part` that is spread evenly over them."""
    count, part, whole = (np.asarray(value).astype(np.uint64) for value in (count, part, whole))
    return (count * part // np.maximum(whole, 1)).astype(np.int64)


class CarriedPasses:
    """The parts of some subsets' passes, dealt to the lanes. `wanted` has the samples that each lane draws of a pass.

    A lane takes from the parts of a pass in turn, in proportion to what they have left, so that added shards are mixed
    with the others. The tables of all parts are joined, so that thousands of subsets cost no more calls than one.
    """

    def __init__(
        self, spec: PlanSpec, parts: Mapping[int, Sequence[Part]], wanted: Mapping[int, Ints]
    ) -> None:
        self._shuffled = spec.rules.shuffle
        self._parts: list[Part] = []
        self._of_subset: dict[int, range] = {}  # the numbers of its parts, the newest first
        self._taken: list[Ints] = []  # by part and lane: the samples that the lane takes from it
        self._among: list[Ints] = []  # the same, for the part and all older ones together
        specs: list[SubsetSpec] = []
        self._stored: dict[
            int, tuple[Ints, Ints]
        ] = {}  # for a part of a subset's shards: their starts in both
        for subset, own in parts.items():
            self._of_subset[subset] = range(len(self._parts), len(self._parts) + len(own))
            among, left, counts = (
                wanted[subset],
                sum(part.samples_left for part in own),
                spec.subsets[subset].counts,
            )
            for part in reversed(own):
                taken, shards = (
                    np.diff(_share(starts_of(among), part.samples_left, left)),
                    part.shard_numbers,
                )
                if len(shards) < len(counts):
                    self._stored[len(self._parts)] = (
                        starts_of(counts[shards]),
                        starts_of(counts)[shards],
                    )
                self._parts.append(replace(part, left=intervals.dealt(part.left, taken)))
                self._taken.append(taken)
                self._among.append(among)
                specs.append(SubsetSpec(spec.names[subset], counts[shards]))
                among, left = among - taken, left - part.samples_left
        self._newest = np.zeros(len(spec.names), np.int64)
        self._newest[list(parts)] = [own.start for own in self._of_subset.values()]
        self._join_tables(specs)

    def _join_tables(self, specs: list[SubsetSpec]) -> None:
        parts = self._parts
        self._first_cell = starts_of(
            [len(taken) for taken in self._taken]
        )  # a cell is one lane of one part
        self._cell_taken, self._cell_among = (
            np.concatenate(self._taken),
            np.concatenate(self._among),
        )
        self._cell_start = starts_of(
            np.concatenate(
                [intervals.totals(part.left, len(taken)) for part, taken in zip(parts, self._taken)]
            )
        )
        left = np.concatenate([part.left for part in parts])
        self._interval_start, self._line = left[:, 0], intervals.line_of(left)
        self._sizes = np.array([own.size for own in specs])
        self._part_start = starts_of(self._sizes)
        self._edges = np.unique(
            np.concatenate(
                [
                    self._part_start,
                    *(start + part.edges for start, part in zip(self._part_start, parts)),
                ]
            )
        )
        self._keys = np.array([part.key for part in parts], np.uint64)
        self._sliced = np.array([len(part.edges) > 0 for part in parts])
        sizes, sequential = (
            [(part.window, part.block) for part in parts],
            [part.sequential for part in parts],
        )
        self._shuffle = Shuffle(specs, sizes, np.array(sequential))

    def samples(self, subset: Ints, lane: Ints, nth: Ints) -> Ints:
        """The `nth` sample that a lane takes of a subset after the change."""
        part, place = self._places(subset, lane, nth)
        order = stable_order(part)  # the shuffle is fastest on long runs of one part
        part, sample = part[order], place[order]
        if self._shuffled:
            sample = self._shuffled_samples(part, sample)
        for number, rows in places_by_value(part) if self._stored else ():
            if number in self._stored:
                in_part, in_subset = self._stored[number]
                shard, index = find_runs(in_part, sample[rows])
                sample[rows] = in_subset[shard] + index
        place[order] = sample
        return place

    def spots(self, subset: Ints, lane: Ints, nth: Ints) -> list[Spot]:
        """The same for draws of subsets in buckets."""
        found = []
        for number, place in zip(*(own.tolist() for own in self._places(subset, lane, nth))):
            part = self._parts[number]
            edges = part.edges if len(part.edges) else np.array([0, self._sizes[number]])
            edge = int(edges.searchsorted(place, "right")) - 1
            start, stop = edges[edge : edge + 2].tolist()
            stride, phase = (part.clock[0], part.clock[1 + edge]) if part.clock else (0, 0)
            order = part.key, part.window * bool(len(part.edges)), part.block, part.sequential
            found.append(Spot(*order, start, stop - start, phase, stride, place - start))
        return found

    def _places(self, subset: Ints, lane: Ints, nth: Ints) -> tuple[Ints, Ints]:
        """The part that each sample is from, and its place in that part's order."""
        part = self._newest[subset]
        while True:
            cell = self._first_cell[part] + lane
            taken, among = self._cell_taken[cell], self._cell_among[cell]
            before = _share(nth, taken, among)
            older = (_share(nth + 1, taken, among) == before) & (taken < among)
            if not older.any():
                row, within = find_runs(self._line, self._cell_start[cell] + before)
                return part, self._interval_start[row] + within
            part, nth = part + older, nth - before * older

    def _shuffled_samples(self, part: Ints, place: Ints) -> Ints:
        sample, sliced = np.empty_like(place), self._sliced[part]
        if not sliced.all():
            own = part[~sliced]
            sample[~sliced] = whole_pass(place[~sliced], self._sizes[own], self._keys[own])
        if sliced.any():
            own, keys = part[sliced], self._keys[part[sliced]]
            edge, within = find_runs(self._edges, self._part_start[own] + place[sliced])
            length = self._edges[edge + 1] - self._edges[edge]
            sample[sliced] = self._shuffle.samples(
                own, keys, Stretch(place[sliced] - within, length, within)
            )
        return sample

    def parts_after(self, subset: int, used: Ints) -> tuple[Part, ...]:
        """What is left of a subset's pass once each lane has taken `used[lane]` samples of it."""
        parts = []
        for number in self._of_subset[subset]:
            part, of_part = (
                self._parts[number],
                _share(used, self._taken[number], self._among[number]),
            )
            parts.append(replace(part, left=intervals.after(part.left, of_part)))
            used = used - of_part
        return tuple(part for part in reversed(parts) if len(part.left))
