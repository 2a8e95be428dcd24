"""Finds the batches that have a sample, by taking the plan's steps backwards.

Each pass has the sample once, or once for each piece of it. So the work grows with the passes, and
not with the batches:

1. The shuffle is undone, which gives the item's position in the pass.
2. If items exchange their samples, that position's pool is filled, and the sample is looked for.
3. The position says which lane draws it, and as which of its draws. Bisection gives the batch.

Each batch that is found is then planned forward, as a check.
"""

from collections.abc import Callable, Iterator

import numpy as np

from shardmix.plan.epochs import Epochs, Position
from shardmix.plan.plan import Layout, Plan
from shardmix.plan.pools import Filler, positions_in
from shardmix.plan.positions import Passes
from shardmix.plan.shuffle import Order, PassPosition
from shardmix.util.arrays import Ints, ceil_div, find_runs, ranges, starts_of

_CELLS = 2**18  # the most lanes, or draws of batches, of the passes that are traced together
_POOLED_ITEMS = 2**13  # in the pools that are filled together


class Tracer:
    """Traces some samples of one subset through one stream.

    Args:
        epochs: The subsets, their draws, and the stop rule.
        layout: The lanes and the shuffle sizes.
        position: Any position of the stream.
        subset: The subset's number.
        samples: The samples' numbers in the subset.
        filler_of: Returns the subset's filler for an order, or None if its items are samples.

    Attributes:
        carried_offsets: For each part of a carried pass that was looked at, by its key: where the
            samples stand in it. Later changes leave that as it is.
    """

    def __init__(
        self,
        epochs: Epochs,
        layout: Layout,
        position: Position,
        subset: int,
        samples: Ints,
        filler_of: Callable[[Order], Filler | None],
    ) -> None:
        self._plan = Plan(epochs, layout, position, range(0))  # which owns all lanes
        self._end = epochs.epoch_draws(position).end
        self._repeats = epochs.rules.repeats
        self._subset = subset
        self._samples = samples
        self._filler_of = filler_of
        self.carried_offsets: dict[int, Ints] = {}
        widest = max(layout.lanes, epochs.rules.batch_size)
        self._passes_at_once = max(1, _CELLS // widest // len(samples))

    def batches_in(self, numbers: range) -> Ints:
        """Return those of some consecutive global batches that have any of the samples."""
        repeats = self._repeats
        locator = self._plan.locator
        drawn = range(numbers.start // repeats, ceil_div(numbers.stop, repeats))
        found = [np.empty(0, np.int64)]
        for passes in locator.passes_during(self._subset, drawn, self._passes_at_once):
            in_passes = np.empty(0, np.int64)
            for rows, position in self._positions_in(passes):
                offsets = position.start + position.place
                in_passes = np.append(in_passes, offsets)
                batches = locator.batches_at(passes.select(rows), offsets, drawn)
                hits = np.flatnonzero(batches >= 0)
                found.append(self._confirmed(batches[hits], position.select(hits)))
            if passes.order != passes.subset:
                self.carried_offsets[int(passes.keys[0])] = in_passes
        first_copies = np.unique(np.concatenate(found)) * repeats
        copies = ranges(first_copies, np.full(len(first_copies), repeats))
        return copies[(copies >= numbers.start) & (copies < numbers.stop)]

    def _positions_in(self, passes: Passes) -> Iterator[tuple[Ints, PassPosition]]:
        """Yield the positions that deliver the samples, each with its row in `passes`."""
        shuffle = self._plan.shuffle
        order = shuffle.orders[passes.order]
        filler = self._filler_of(order)
        is_pooled = filler is not None and shuffle.enabled and filler.exchanges(order)
        if filler and is_pooled:
            by_pass = [filler.items_with(self._samples, order, key) for key in passes.keys.tolist()]
        else:
            by_pass = [self._unpooled_items(filler, order)] * len(passes.keys)
        rows = np.repeat(np.arange(len(by_pass)), list(map(len, by_pass)))
        items = order.among_its_items(np.concatenate(by_pass))
        rows, items = rows[items >= 0], items[items >= 0]
        if not len(rows):
            return

        offsets = shuffle.offsets_of(passes.order, passes.keys[rows], items)
        kept, position = self._plan.locator.positions_at(passes.select(rows), offsets)
        if not len(kept):
            return
        position = shuffle.after_windows(position)
        if not np.array_equal(shuffle.items_at(position), order.in_subset(items[kept])):
            raise _went_astray()
        if filler and is_pooled:
            yield from self._positions_in_pools(filler, order, rows[kept], position)
        else:
            yield rows[kept], position

    def _unpooled_items(self, filler: Filler | None, order: Order) -> Ints:
        """Return the items that have the samples in every pass."""
        if filler is None:
            return self._samples
        items = filler.items_with(self._samples, order, key=0)
        if not len(items):
            return items
        contents = filler.as_stored(items)  # under `drop_last`, it may lack them
        return np.unique(items.repeat(contents.counts)[np.isin(contents.samples, self._samples)])

    def _positions_in_pools(
        self, filler: Filler, order: Order, rows: Ints, position: PassPosition
    ) -> Iterator[tuple[Ints, PassPosition]]:
        """Fill the pools of some positions, and yield those of their places that get a sample."""
        shuffle = self._plan.shuffle
        members = filler.find_pools(shuffle, position).by_pool()
        all_pools = list(members)
        at_once = max(1, _POOLED_ITEMS // max(pool.size for pool in all_pools))
        for first in range(0, len(all_pools), at_once):
            pools = all_pools[first : first + at_once]
            contents = filler.fill(shuffle, pools)
            entries = np.flatnonzero(np.isin(contents.samples, self._samples))
            if not len(entries):  # `drop_last` has left them out
                continue
            places = np.unique(find_runs(contents.starts, entries)[0])
            pool_of_place = find_runs(starts_of([pool.size for pool in pools]), places)[0]
            pool_rows = rows[[members[pool][0] for pool in pools]]
            in_pools = positions_in(pools).select(places)
            yield pool_rows[pool_of_place], filler.delivered_at(order, in_pools)

    def _confirmed(self, batches: Ints, position: PassPosition) -> Ints:
        """Return the batches that have these positions when they are planned forward.

        That is all of them, but for the batch that the epoch's end cuts short.
        """
        if not len(batches):
            return batches
        numbers, planned = self._plan.entries_of(self._subset, np.unique(batches) * self._repeats)
        near = np.flatnonzero(np.isin(planned.place, position.place))
        entries = set(_entries(numbers // self._repeats, planned, near))
        is_there = np.array([entry in entries for entry in _entries(batches, position)])
        is_cut_short = (batches == self._end.batches) & (self._end.extra > 0)
        if not (is_there | is_cut_short).all():
            raise _went_astray()
        return batches[is_there]


def _entries(
    batches: Ints, position: PassPosition, rows: Ints | slice = slice(None)
) -> Iterator[tuple[int, ...]]:
    columns = batches, position.order, position.key, position.start, position.place
    return zip(*(column[rows].tolist() for column in columns))


def _went_astray() -> RuntimeError:
    return RuntimeError("a sample is not where it was traced to. This is a bug in shardmix")
