"""Records the passes that a change of a running mix finds unfinished, so that they can go on.

A pass keeps its order through a change. Only its remaining positions are divided among the lanes
anew, by their new draws. carried.py does that.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardmix.plan import intervals
from shardmix.plan.history import ReplacedPlan
from shardmix.plan.randomness import key_of
from shardmix.plan.shuffle import Order, ShuffleSizes
from shardmix.plan.spec import PlanSpec, SubsetSpec, draws_in_pass, is_sliced
from shardmix.util.arrays import Ints, ranges, runs, sorted_distinct, starts_of


@dataclass(frozen=True, eq=False)
class Part:
    """One shuffled order of some shards, and what is left of it.

    A pass has one part, and gets another each time that shards are added before it ends.
    """

    shards: Ints  # run-length encoded: each row has a first shard and a number of shards
    key: int
    sizes: ShuffleSizes
    sequential: bool
    edges: Ints  # where its segments start, followed by its size. Empty if it is not sliced
    left: Ints  # a table as in intervals.py
    # If the ranks agree on buckets: `Order.places_per_step`, and the clock at each edge.
    clock: tuple[int, ...] = ()
    of_unused: bool = False  # whether it has all of `SubsetSpec.unused`, and not the subset's items

    @classmethod
    def unsliced(cls, shards: Ints, key: int, used: int, size: int) -> "Part":
        """Return what a perfect shuffle, or no shuffle, has left after its first `used` items."""
        no_edges = np.empty(0, np.int64)
        left = np.array([[used, size - used, 0]])
        return cls(shards, key, ShuffleSizes(1, 1), sequential=False, edges=no_edges, left=left)

    @property
    def awaits_order(self) -> bool:
        """Whether it is a part of `Pass.first`, which has only its size for an edge."""
        return len(self.edges) == 1

    def with_order(self, order: Order, key: int, lane_items: Ints) -> "Part":
        """Return it shuffled as the whole subset is, with a slice for what each lane draws."""
        size = self.items_left
        if order.sliced:
            starts = starts_of(lane_items)
            edges = sorted_distinct(np.append(starts, size))
            # The last lane also gets what no slice holds, such as the remainder under drop_last.
            lengths = np.diff(starts[:-1], append=size)
            left = intervals.table(starts[:-1], lengths, np.arange(len(lane_items)))
            part = Part(self.shards, key, order.sizes, order.sequential, edges, left)
        else:
            part = Part.unsliced(self.shards, key, 0, size)
        clock: tuple[int, ...] = ()
        if order.places_per_step:
            clock = (order.places_per_step, *[0] * max(1, len(part.edges)))
        return replace(part, clock=clock, of_unused=True)

    @cached_property
    def items_left(self) -> int:
        return int(self.left[:, 1].sum())

    @property
    def shard_numbers(self) -> Ints:
        return ranges(self.shards[:, 0], self.shards[:, 1])

    def order(self, subset: SubsetSpec, version: int) -> Order:
        """Return how the part is shuffled, in a run whose order has this version."""
        items = self._items_of(subset)
        assert items is not None
        order = items.order(
            self.sizes,
            version,
            self.sequential,
            sliced=len(self.edges) > 0,
            places_per_step=self.clock[0] if self.clock else 0,
            shards=self.shard_numbers,
        )
        return order._replace(of_unused=self.of_unused)

    def _items_of(self, subset: SubsetSpec) -> SubsetSpec | None:
        return subset.unused if self.of_unused else subset

    def fits(self, subset: SubsetSpec) -> bool:
        """Return whether the part lies within the subset, and holds no position twice."""
        items = self._items_of(subset)
        if not items or not len(self.shards) or self.shards.sum(axis=1).max() > len(items.counts):
            return False
        size = items.counts[self.shard_numbers].sum()
        is_all_unused = self.of_unused and size == items.size
        if self.of_unused != is_all_unused:
            return False
        if self.awaits_order and not (is_all_unused and self.items_left == size):
            return False
        start, length, _ = self.left[np.argsort(self.left[:, 0])].T
        overlaps = (start + length > np.append(start[1:], size)).any()
        return bool(length.all() and not overlaps and (self.edges <= size).all())


def _run_length_encode(shards: Ints) -> Ints:
    """Return some shard numbers in the form of `Part.shards`."""
    first, lengths = runs(shards - np.arange(len(shards)))
    return np.column_stack([shards[first], lengths])


@dataclass(frozen=True, eq=False)
class Pass:
    """How far a subset has come: the number of its pass, and what is left of that pass."""

    number: int = 0
    parts: tuple[Part, ...] = ()  # none if the pass has not begun

    @classmethod
    def first(cls, subset: SubsetSpec) -> "Pass":
        """Return the pass that a subset starts with.

        If an earlier run has used some of its samples, that is a pass of the others. It counts as
        partly used, and gets its order from the first plan that it is carried into.
        """
        unused = subset.unused
        if unused is None:
            return cls()
        if not unused.size:
            return cls(number=1)
        whole = Part.unsliced(np.array([[0, len(unused.counts)]]), 0, 0, unused.size)
        return cls(0, (replace(whole, edges=np.array([unused.size]), of_unused=True),))

    @property
    def items_left(self) -> int:
        return sum(part.items_left for part in self.parts)

    @property
    def of_unused(self) -> bool:
        """Whether it is a first pass that has only what an earlier run has left."""
        return any(part.of_unused for part in self.parts)

    def fits(self, subset: SubsetSpec) -> bool:
        """Return whether this can be a pass of the subset. A saved one may be corrupt."""
        if self.of_unused and len(self.parts) > 1:
            return False
        return all(part.fits(subset) for part in self.parts) and self.items_left <= subset.size

    def finished_part(self, subset: SubsetSpec) -> Part | None:
        """Return the shards that no part has any more, if there are any, as a part that is over."""
        if self.of_unused:
            return None
        is_finished = subset.counts > 0
        for part in self.parts:
            is_finished[part.shard_numbers] = False
        shards = np.flatnonzero(is_finished)
        if not len(shards):
            return None
        size = int(subset.counts[shards].sum())
        return Part.unsliced(_run_length_encode(shards), 0, size, size)

    def without_shards(self) -> "Pass":
        """Return a stand-in of the same length. That is all that bears on other subsets' draws."""
        if not self.items_left:
            return self
        return replace(self, parts=(Part.unsliced(np.array([[0, 1]]), 0, 0, self.items_left),))

    def with_more_shards(
        self,
        subset: SubsetSpec,
        old_shards: Ints,
        sizes: ShuffleSizes,
        sequential: bool,
        lanes: int,
        version: int,
    ) -> "Pass":
        """Return the pass of a subset that has grown, with a new part for the added shards.

        A pass that has just ended is opened again for them.

        Args:
            subset: The subset as it is now.
            old_shards: The present numbers of the shards that it had.
            sizes: Its shuffle window and block.
            sequential: Whether its shards are read from their start.
            lanes: The number of lanes.
            version: The version of the run's order.
        """
        parts = tuple(
            replace(part, shards=_run_length_encode(old_shards[part.shard_numbers]))
            for part in self.parts
        )
        added = np.setdiff1d(np.arange(len(subset.counts)), old_shards)
        size = int(subset.counts[added].sum())
        number = self.number if parts else self.number - 1
        if number < 0 or not size:
            return replace(self, parts=parts)

        shards = _run_length_encode(added)
        key = key_of(parts[-1].key if parts else number, subset.name, subset.size)
        # Added items go by their number alone, however many samples each stands for.
        if not is_sliced(size, 1, sizes.window, sequential, lanes):
            return Pass(number, (*parts, Part.unsliced(shards, key, 0, size)))
        # The part gets its share of the window, so that its windows last as long as the others.
        window = max(1, sizes.window * size // (size + self.items_left))
        blocks_in_slice = 200 if version == 2 else 4
        block = max(1, min(sizes.block, window // 4, size // (blocks_in_slice * lanes)))
        sizes = sizes._replace(window=window, block=block)
        edges = size * np.arange(lanes + 1) // lanes
        left = intervals.table(edges[:-1], np.diff(edges), np.arange(lanes))
        return Pass(number, (*parts, Part(shards, key, sizes, sequential, edges, left)))


class History(NamedTuple):
    """The plans that have led to a change. It can be far smaller than the change's passes."""

    first_passes: Mapping[str, Pass]  # those that the first plan began with
    plans: tuple[ReplacedPlan, ...]


class Progress(NamedTuple):
    """How far each subset had come at a change."""

    draws: Ints  # those that count as made
    carried_pass: Ints  # the number of its unfinished pass, or -1 if it has none
    items_left: Ints  # in that pass


@dataclass(frozen=True, eq=False)
class Change:
    """The latest change of a stream: the batch at which the present draws start, and the passes.

    The passes are the result of all earlier changes, and are all that a plan needs of them.
    """

    batch: int
    passes: Mapping[str, Pass]  # by subset. One that is missing is at the start of its first pass
    history: History | None = None  # if given, a state saves this in place of the passes

    def progress(self, spec: PlanSpec) -> Progress:
        """Return how far each subset had come, in the draws of the new `spec`.

        Draws are counted back from the end of the pass, so that it ends on a multiple of
        `draws_per_pass` as every pass does. Slices and stop rules thus need not know of the change.
        """
        passes = [self.passes.get(name, Pass()) for name in spec.names]
        number = np.array([subset_pass.number for subset_pass in passes])
        items_left = np.array([subset_pass.items_left for subset_pass in passes])
        draws_left = draws_in_pass(items_left, spec.items_per_draw, spec.rules.drop_last)
        passes_begun = number + (items_left > 0)
        return Progress(
            draws=passes_begun * spec.draws_per_pass - draws_left,
            carried_pass=np.where(draws_left > 0, number, -1),
            items_left=items_left,
        )

    def apparent_sizes(self, spec: PlanSpec) -> Ints:
        """Return the sizes at which a whole pass would end in the carried pass's short batch."""
        draws, _, items_left = self.progress(spec)
        return draws % spec.draws_per_pass * spec.items_per_draw + items_left
