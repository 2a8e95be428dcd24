"""Finds where each draw falls in its subset's pass, and what a pass has left."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardmix.plan import intervals
from shardmix.plan.carried import CarriedPasses
from shardmix.plan.epochs import Epochs, Position
from shardmix.plan.passes import Change, Part, Pass
from shardmix.plan.randomness import derive, key_of
from shardmix.plan.shuffle import Order, PassPosition
from shardmix.plan.slices import Slices
from shardmix.util.arrays import Hashes, Ints, ceil_div, runs, sorted_distinct


class DrawnItems(NamedTuple):
    """What counting the draws tells about some items. Each array has an entry for each item."""

    subset: Ints
    pass_number: Ints
    nth: Ints  # how many items of the pass all lanes together drew before it
    # These two count only for sliced subsets.
    lane: Ints
    nth_in_lane: Ints  # how many items of the subset its lane drew before it, in all passes

    def select(self, rows: Ints) -> "DrawnItems":
        """Return some of the items."""
        return DrawnItems._make(column[rows] for column in self)


class Passes(NamedTuple):
    """Some passes of a subset that have one order, or one part of a carried pass."""

    subset: int
    order: int  # as in a `PassPosition`
    numbers: Ints
    keys: Hashes

    def select(self, rows: Ints | slice) -> "Passes":
        """Return some of the passes. They may come several times."""
        return self._replace(numbers=self.numbers[rows], keys=self.keys[rows])


class PassLocator:
    """Turns counts of draws into a `PassPosition`, for the stream that `position` lies in.

    - A small subset goes by the draws of all lanes together: its n-th draw has position n.
    - A large one is sliced, and a lane's n-th draw in the pass has position n of its slice.
    - In a pass that was carried over a change, a lane goes through the intervals left to it.

    Args:
        epochs: The subsets and their draws.
        position: Any position of the stream.
        orders: The order of each subset.
        lanes: The number of lanes of all processes together.
        owned_lanes: The lanes that `locate` will be asked about, sorted.

    Attributes:
        orders: What `PassPosition.order` refers to: the given orders, then those of carried passes.
    """

    def __init__(
        self,
        epochs: Epochs,
        position: Position,
        orders: Sequence[Order],
        lanes: int,
        owned_lanes: Ints,
    ) -> None:
        spec = epochs.spec
        self.orders = list(orders)
        self._spec = spec
        self._lanes = lanes
        self._draws = epochs.epoch_draws(position).draws
        self._slices = Slices(spec, self._draws, lanes, owned_lanes, epochs.slice_cut(position))
        self._sliced = np.array([order.sliced for order in orders])
        self._places_per_step = np.array([order.places_per_step for order in orders])
        self.has_slices = bool(self._sliced.any())

        epoch = -1 if spec.stop.continuous else position.epoch
        stream = (spec.rules.seed, position.generation, epoch)
        self._subset_keys = np.array([key_of(*stream, name) for name in spec.names], np.uint64)

        # By subset: the draws before the latest change, and the pass that it carried over, or -1.
        self._draws_before_change = np.zeros_like(spec.sizes)
        self._carried_pass = np.full_like(spec.sizes, -1)
        self._carried_sizes = spec.sizes
        self._carried: CarriedPasses | None = None
        # With a single lane, or without slices, a carried pass is not divided among the lanes.
        self._carried_by_lane = self._sliced & (lanes > 1)
        if position.change:
            self._carry_over(position.change, owned_lanes)

    def _carry_over(self, change: Change, owned_lanes: Ints) -> None:
        """Divide the rest of each unfinished pass among the lanes, by their draws until it ends."""
        spec = self._spec
        self._draws_before_change, self._carried_pass, items_left = change.progress(spec)
        self._carried_sizes = change.apparent_sizes(spec)
        carried = np.flatnonzero(self._carried_pass >= 0)
        if not len(carried):
            return
        lane_items = {subset: items_left[subset : subset + 1] for subset in carried.tolist()}
        by_lane = carried[self._carried_by_lane[carried]]
        if len(by_lane):
            _, lengths = self._slices.lengths(
                by_lane, self._carried_pass[by_lane], self._carried_sizes[by_lane], self._lanes
            )
            lane_items.update(zip(by_lane.tolist(), lengths))
        parts = {subset: change.passes[spec.names[subset]].parts for subset in lane_items}
        for subset, (part, *_) in parts.items():
            if part.awaits_order:
                [key] = derive(self._subset_keys[[subset]], np.zeros(1, np.int64)).tolist()
                parts[subset] = (part.with_order(self.orders[subset], key, lane_items[subset]),)
        self._carried = CarriedPasses(spec, parts, lane_items, owned_lanes, self.orders[0].version)
        self.orders += self._carried.orders

    def pass_sizes(self, subset: Ints, pass_number: Ints) -> Ints:
        """Return the sizes that decide how short the last batch of each pass is."""
        is_carried = pass_number == self._carried_pass[subset]
        return np.where(is_carried, self._carried_sizes[subset], self._spec.sizes[subset])

    def locate(self, drawn: DrawnItems) -> PassPosition:
        """Return the position of each drawn item in its pass."""
        if not self.has_slices and not self._carried:
            return self._in_whole_pass(drawn)
        sliced = self._sliced[drawn.subset]
        cases = [(sliced, self._in_slice), (~sliced, self._in_whole_pass)]
        if self._carried:
            carried = drawn.pass_number == self._carried_pass[drawn.subset]
            cases = [(applies & ~carried, find) for applies, find in cases]
            cases.append((carried, self._in_carried_pass))
        for applies, find in cases:
            if applies.all():
                return find(drawn)

        count = len(sliced)
        order, start, length, place, clock = np.empty((5, count), np.int64)
        position = PassPosition(order, np.empty(count, np.uint64), start, length, place, clock)
        for applies, find in cases:
            if applies.any():
                rows = np.flatnonzero(applies)
                for column, values in zip(position, find(drawn.select(rows))):
                    column[rows] = values
        return position

    def _in_whole_pass(self, drawn: DrawnItems) -> PassPosition:
        clock = drawn.nth
        if self._places_per_step.any():
            clock = clock + self._clock_at_start(drawn.subset, drawn.pass_number)
        return PassPosition(
            order=drawn.subset,
            key=self._pass_keys(drawn),
            start=np.broadcast_to(0, drawn.nth.shape),
            length=self._spec.sizes.take(drawn.subset),
            place=drawn.nth,
            clock=clock,
        )

    def _in_slice(self, drawn: DrawnItems) -> PassPosition:
        drawn_before, start, length, cut = self._slices.find(
            drawn.subset, drawn.pass_number, drawn.lane
        )
        place = drawn.nth_in_lane - drawn_before
        # The two sides of the cut are separate segments.
        is_after_cut = place >= cut
        skipped = cut * is_after_cut
        return PassPosition(
            order=drawn.subset,
            key=self._pass_keys(drawn),
            start=start + skipped,
            length=np.where(is_after_cut, length - cut, cut),
            place=place - skipped,
            clock=drawn.nth_in_lane,
        )

    def _in_carried_pass(self, drawn: DrawnItems) -> PassPosition:
        assert self._carried is not None
        spec = self._spec
        used_at_change = self._draws_before_change % spec.draws_per_pass * spec.items_per_draw
        by_lane = self._carried_by_lane[drawn.subset]
        # The counts of a lane start from 0 at a change. See `DrawsAfterChange`.
        nth = np.where(by_lane, drawn.nth_in_lane, drawn.nth - used_at_change[drawn.subset])
        return self._carried.locate(drawn.subset, drawn.lane * by_lane, nth)

    def _pass_keys(self, drawn: DrawnItems) -> Hashes:
        """Return the key of each item's pass. Neighbours mostly share one, so derive it by runs."""
        first, lengths = runs(drawn.subset, drawn.pass_number)
        keys = derive(self._subset_keys[drawn.subset[first]], drawn.pass_number[first])
        return keys.repeat(lengths)

    def _clock_at_start(self, subset: Ints, pass_number: Ints) -> Ints:
        """Return how far into a training step each pass starts, for passes that are not sliced."""
        first_draw = pass_number * self._spec.draws_per_pass[subset]
        since_change = first_draw - self._draws_before_change[subset]
        return since_change % np.maximum(self._places_per_step[subset], 1)

    def passes_at(self, batch: int) -> dict[str, Pass]:
        """Return each subset's pass as it stands before a global batch. All lanes must be owned."""
        spec = self._spec
        batch = ceil_div(batch, spec.rules.repeats)
        subsets = np.arange(len(spec.names))
        draws = self._draws.count(subsets, batch)
        if spec.stop.each_once:  # later draws are padding
            draws = np.minimum(draws, spec.draws_per_pass)
        pass_numbers, draws_in_pass = np.divmod(draws, spec.draws_per_pass)
        keys = derive(self._subset_keys, pass_numbers).tolist()
        clocks = self._clock_at_start(subsets, pass_numbers).tolist()

        sliced = np.flatnonzero(self._sliced)
        lanes = np.arange(self._lanes)
        lane_draws = self._draws.count(sliced[:, None], batch, 0, lanes, self._lanes)
        lane_items = dict(zip(sliced.tolist(), lane_draws * spec.items_per_draw[sliced, None]))
        used_in_pass = (draws_in_pass * spec.items_per_draw).tolist()
        used_since_change = (draws - self._draws_before_change) * spec.items_per_draw

        passes = {}
        for subset, number in enumerate(pass_numbers.tolist()):
            parts: tuple[Part, ...]
            if self._carried and number == self._carried_pass[subset]:
                used = used_since_change[subset : subset + 1]
                if self._carried_by_lane[subset]:
                    used = lane_items[subset]
                parts = self._carried.parts_after(subset, used)
            elif not used_in_pass[subset]:
                parts = ()
            elif self._sliced[subset]:
                parts = (self._rest_of_slices(subset, number, keys[subset], lane_items[subset]),)
            else:
                used_items = used_in_pass[subset]
                parts = (self._rest_of_whole(subset, keys[subset], used_items, clocks[subset]),)
            passes[spec.names[subset]] = Pass(number, parts)
        return passes

    # These go from positions back to draws, for tracing.py. All lanes must be owned.

    def passes_during(self, subset: int, batches: range, at_once: int) -> Iterator[Passes]:
        """Yield the passes that a subset draws from in some batches, which have no `repeats`."""
        first, stop = self._draws.count(subset, np.array([batches.start, batches.stop])).tolist()
        if first == stop:
            return
        per_pass = int(self._spec.draws_per_pass[subset])
        numbers = range(first // per_pass, ceil_div(stop, per_pass))
        if self._carried and numbers.start == self._carried_pass[subset]:
            for order, part in self._carried.parts_of(subset).items():
                key = np.array([part.key], np.uint64)
                yield Passes(subset, order, np.array([numbers.start]), key)
            numbers = numbers[1:]
        for start in numbers[::at_once]:
            chosen = np.arange(start, min(start + at_once, numbers.stop))
            yield Passes(subset, subset, chosen, derive(self._subset_keys[[subset]], chosen))

    def positions_at(self, passes: Passes, offset: Ints) -> tuple[Ints, PassPosition]:
        """Return those of some offsets that lie in a segment, by their rows, and their positions.

        Args:
            passes: The pass of each offset.
            offset: How far each is from the start of its pass, or of its part of that.
        """
        rows = np.arange(len(offset))
        if passes.order != passes.subset:
            assert self._carried is not None
            return rows, self._carried.position_at(np.full_like(rows, passes.order), offset)
        lane = nth_in_lane = np.zeros_like(offset)
        if self._sliced[passes.subset]:
            lane, nth_in_lane = self._slices.holding(passes.subset, passes.numbers, offset)
        subset = np.full_like(rows, passes.subset)
        drawn = DrawnItems(subset, passes.numbers, offset, lane, nth_in_lane)
        if not self._sliced[passes.subset]:
            return rows, self._in_whole_pass(drawn)
        rows = np.flatnonzero(nth_in_lane >= 0)
        return rows, self._in_slice(drawn).select(rows)

    def batches_at(self, passes: Passes, offset: Ints, batches: range) -> Ints:
        """Return the one of some batches that draws each offset of its pass, or else -1."""
        lane, draw = self._draws_at(passes, offset)
        lanes = self._lanes if self._sliced[passes.subset] else 1

        def draws_before(batch: Ints) -> Ints:
            return self._draws.count(passes.subset, batch, 0, lane, lanes)

        low = np.full_like(draw, batches.start)
        high = np.full_like(draw, batches.stop)
        is_inside = (draws_before(low) <= draw) & (draw < draws_before(high))
        while (is_inside & (high - low > 1)).any():  # a bisection
            middle = (low + high) // 2
            is_later = draws_before(middle) <= draw
            low = np.where(is_later, middle, low)
            high = np.where(is_later, high, middle)
        return np.where(is_inside, low, -1)

    def _draws_at(self, passes: Passes, offset: Ints) -> tuple[Ints, Ints]:
        """Return the lane that draws each offset, and the draw's number, which is -1 for none.

        A sliced subset's draws are numbered in their lanes, and another's in all lanes together.
        """
        subset = passes.subset
        per_pass = self._spec.draws_per_pass[subset]
        per_draw = self._spec.items_per_draw[subset]
        if passes.order != subset:
            assert self._carried is not None
            taken = [self._carried.taken_by(subset, passes.order, at) for at in offset.tolist()]
            lane, nth = np.array(taken).T
            is_by_lane = self._carried_by_lane[subset]
            first_draw = self._draws_before_change[subset]
        elif self._sliced[subset]:
            lane, nth = self._slices.holding(subset, passes.numbers, offset)
            is_by_lane = True
            first_draw = 0
        else:
            lane, nth = np.zeros_like(offset), offset
            is_by_lane = False
            first_draw = passes.numbers * per_pass
        if is_by_lane:
            return lane, nth // per_draw
        draw = first_draw + nth // per_draw
        return lane, np.where((nth >= 0) & (draw // per_pass == passes.numbers), draw, -1)

    def _rest_of_whole(self, subset: int, key: int, used: int, clock: int) -> Part:
        """Return what is left of a pass that is not sliced, after its first `used` items."""
        order = self.orders[subset]
        part = Part.unsliced(_all_shards(order), key, used, order.size)
        if not order.places_per_step:
            return part
        return replace(part, clock=(order.places_per_step, clock))

    def _rest_of_slices(self, subset: int, pass_number: int, key: int, lane_items: Ints) -> Part:
        """Return what is left of a sliced pass, once each lane has drawn `lane_items` in all."""
        order = self.orders[subset]
        lanes = np.arange(self._lanes)
        drawn_before, start, length, cut = self._slices.find(
            np.full_like(lanes, subset), np.full_like(lanes, pass_number), lanes
        )
        edges = sorted_distinct(np.concatenate([start, start + cut, start + length, [order.size]]))
        first_unused = start + lane_items - drawn_before
        # The last lane also gets what no slice holds, such as the remainder under drop_last.
        end = np.append(start[1:], order.size)
        clock: tuple[int, ...] = ()
        if order.places_per_step:
            lane = start.searchsorted(edges, "right") - 1
            clock = (order.places_per_step, *(drawn_before[lane] + edges - start[lane]).tolist())
        return Part(
            shards=_all_shards(order),
            key=key,
            sizes=order.sizes,
            sequential=order.sequential,
            edges=edges,
            left=intervals.table(first_unused, end - first_unused, lanes),
            clock=clock,
        )


def _all_shards(order: Order) -> Ints:
    """Return all shards of an order in the form of `Part.shards`."""
    return np.array([[0, len(order.counts)]])
