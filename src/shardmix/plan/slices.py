"""Cuts each pass of a subset into one contiguous slice for each lane.

Batch g belongs to lane g mod `lanes`. A lane's slice has exactly as many items as that lane draws
during the pass. So the lanes finish the pass together, and every item comes once before any comes
again, without communication.
"""

from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from shardmix.plan.draws import NEVER, Draws
from shardmix.plan.spec import PlanSpec
from shardmix.plan.stop import End
from shardmix.util.arrays import Ints, runs

_CELLS = 2**18  # the most (pass, lane) pairs that are worked out in one call


class Slice(NamedTuple):
    """Some lanes' slices of some passes. All arrays count items."""

    drawn_before: Ints  # what the lane drew of the subset before this pass
    start: Ints  # in the pass
    length: Ints
    cut: Ints  # the part of its length that comes before the epoch's end


class Slices:
    """Finds the slices of the lanes that one process reads, and caches them by pass.

    Args:
        spec: The subsets.
        draws: The stream's draws.
        lanes: The number of lanes of all processes together.
        owned_lanes: The lanes that will be asked about, sorted.
        end: Where slices are cut, so that no shuffle window straddles the epoch's end. It is the
            stop rule's end before that is rounded to whole steps, or else another world size would
            change the order. None if passes go on from one epoch to the next.
    """

    def __init__(
        self, spec: PlanSpec, draws: Draws, lanes: int, owned_lanes: Ints, end: End | None
    ) -> None:
        self._spec = spec
        self._draws = draws
        self._lanes = lanes
        self._owned_lanes = owned_lanes
        self._end = end
        # By subset and pass: a row for each owned lane, with the columns of `Slice`.
        self._tables: LRUCache[tuple[int, int], Ints] = LRUCache(2 * len(spec.subsets) + 16)

    def find(self, subset: Ints, pass_number: Ints, lane: Ints) -> Slice:
        """Return the slice of each (subset, pass, lane)."""
        run_starts, run_lengths = runs(subset, pass_number)
        passes = list(zip(subset[run_starts].tolist(), pass_number[run_starts].tolist()))
        tables = self._tables_of(passes)
        run = np.repeat(np.arange(len(passes)), run_lengths)
        return Slice._make(tables[run, np.searchsorted(self._owned_lanes, lane)].T)

    def holding(self, subset: int, pass_number: Ints, offset: Ints) -> tuple[Ints, Ints]:
        """Find the lane whose slice has each offset of a pass. All lanes must be owned.

        Return the lanes, and how many items of the subset each draws before that offset. An offset
        that no slice has, such as the remainder under `drop_last`, gets -1 for the latter.
        """
        passes, row = np.unique(pass_number, return_inverse=True)
        tables = self._tables_of([(subset, number) for number in passes.tolist()])
        starts = Slice._make(tables.T).start.T
        lane = (starts[row] <= offset[:, None]).sum(axis=1) - 1
        drawn_before, start, length, _ = tables[row, lane].T
        return lane, np.where(offset < start + length, drawn_before + offset - start, -1)

    def _tables_of(self, passes: list[tuple[int, int]]) -> Ints:
        """Return the stacked tables of some (subset, pass) pairs, and compute the new ones."""
        found = {key: self._tables[key] for key in passes if key in self._tables}
        missing = [key for key in dict.fromkeys(passes) if key not in found]
        passes_per_call = max(1, _CELLS // self._lanes)
        for first in range(0, len(missing), passes_per_call):
            keys = missing[first : first + passes_per_call]
            subset, pass_number = np.array(keys).T
            computed = dict(zip(keys, self._compute_tables(subset, pass_number)))
            found.update(computed)
            self._tables.update(computed)
        return np.stack([found[key] for key in passes])

    def _compute_tables(self, subset: Ints, pass_number: Ints) -> Ints:
        owned = self._owned_lanes
        items_per_draw = self._spec.items_per_draw[subset, None]
        # A slice starts where those of all lower lanes end.
        sizes = self._spec.sizes[subset]
        earlier_draws, length = self.lengths(subset, pass_number, sizes, owned[-1] + 1)
        start = (np.cumsum(length, axis=1) - length)[:, owned]
        earlier_draws = earlier_draws[:, owned]
        length = length[:, owned]

        cut = length
        if end := self._end:
            at_end = self._draws.count(subset[:, None], end.batches, end.extra, owned, self._lanes)
            cut = np.clip((at_end - earlier_draws) * items_per_draw, 0, length)
        return np.stack([earlier_draws * items_per_draw, start, length, cut], axis=-1)

    def lengths(
        self, subset: Ints, pass_number: Ints, sizes: Ints, lane_count: int
    ) -> tuple[Ints, Ints]:
        """Return, by pass and lane, the lane's draws before the pass and its items in the pass.

        Args:
            subset: The subset of each pass.
            pass_number: The number of each pass.
            sizes: The items of each pass, which decide how short its last batch is.
            lane_count: How many lanes to answer for, from lane 0 on.
        """
        draws = self._draws
        lanes = np.arange(lane_count)
        draws_per_pass = self._spec.draws_per_pass[subset]
        items_per_draw = self._spec.items_per_draw[subset, None]

        def lane_draws_before(draw: Ints) -> Ints:
            batch, within = draws.when(subset, draw)
            return draws.count(subset[:, None], batch[:, None], within[:, None], lanes, self._lanes)

        first_draw = pass_number * draws_per_pass
        earlier_draws = lane_draws_before(first_draw)
        length = (lane_draws_before(first_draw + draws_per_pass) - earlier_draws) * items_per_draw

        # The lane that has the pass's last draw gets its short batch.
        last_batch = draws.when(subset, first_draw + draws_per_pass - 1)[0][:, None]
        has_last_draw = (last_batch % self._lanes == lanes) & (last_batch < NEVER // 2)
        shortfall = np.maximum(0, draws_per_pass[:, None] * items_per_draw - sizes[:, None])
        return earlier_draws, length - shortfall * has_last_draw
