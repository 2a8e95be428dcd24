"""Lanes: how each pass of a subset is cut into one slice per lane.

Batch g belongs to lane g mod L. A lane's slice is as long as its number of draws in that pass, so the lanes finish
the pass together, and fairness is exact with no communication.
"""

import numpy as np
from cachetools import LRUCache

from shardmix.plan.draws import NEVER, Draws
from shardmix.plan.shuffle import Stretch
from shardmix.plan.spec import PlanSpec
from shardmix.plan.stop import End
from shardmix.util.arrays import Ints, runs

_CELLS = 2**18  # (pass, lane) counts worked out at once


class Slices:
    """The slices of the lanes in `owned`, worked out once per pass.

    A slice has a cut where `end` falls, so that no shuffle window straddles the end of the epoch. That place is the
    stop rule's own and not the rounded one, or another world size would change the order.
    """

    def __init__(
        self, spec: PlanSpec, draws: Draws, lanes: int, owned: Ints, end: End | None
    ) -> None:
        self._spec, self._draws, self._lanes, self._owned, self._end = (
            spec,
            draws,
            lanes,
            owned,
            end,
        )
        self._known: LRUCache[tuple[int, int], Ints] = LRUCache(2 * len(spec.subsets) + 16)

    def find(self, subset: Ints, passes: Ints, lane: Ints) -> Ints:
        """For each query: the lane's draws before the pass, and its slice's offset, length and cut in samples."""
        first, lengths = runs(subset, passes)
        keys = list(zip(subset[first].tolist(), passes[first].tolist()))
        found = {key: self._known[key] for key in keys if key in self._known}
        missing = [key for key in dict.fromkeys(keys) if key not in found]
        step = max(1, _CELLS // self._lanes)
        for start in range(0, len(missing), step):
            step_keys = missing[start : start + step]
            fresh = dict(zip(step_keys, self._cut(*np.array(step_keys).T)))
            found.update(fresh)
            self._known.update(fresh)
        table = np.stack([found[key] for key in keys])
        return table[np.repeat(np.arange(len(keys)), lengths), np.searchsorted(self._owned, lane)].T

    def stretch(self, subset: Ints, passes: Ints, lane: Ints, draw: Ints, within: Ints) -> Stretch:
        """Where a sample falls in its lane's slice. `draw` counts the lane's draws of the subset in all passes."""
        before, offset, length, cut = self.find(subset, passes, lane)
        place = (draw - before) * self._spec.samples_per_draw[subset] + within
        late = place >= cut
        return Stretch(offset + cut * late, np.where(late, length - cut, cut), place - cut * late)

    def _cut(self, subset: Ints, passes: Ints) -> Ints:
        owned = self._owned
        before, length = self.lengths(subset, passes, self._spec.sizes[subset], owned[-1] + 1)
        offset = (np.cumsum(length, axis=1) - length)[:, owned]
        before, length = before[:, owned], length[:, owned]
        cut = length
        if self._end is not None:
            at_end = self._draws.count(
                subset[:, None], self._end.batches, self._end.extra, owned, self._lanes
            )
            cut = np.clip((at_end - before) * self._spec.samples_per_draw[subset, None], 0, length)
        return np.stack([before, offset, length, cut], axis=-1)

    def lengths(
        self, subset: Ints, passes: Ints, sizes: Ints, first_lanes: int
    ) -> tuple[Ints, Ints]:
        """By pass and lane: the draws before the pass, and the samples in it. `sizes` decide a short last batch."""
        spec, draws, every = self._spec, self._draws, np.arange(first_lanes)
        draws_per_pass, samples_per_draw = (
            spec.draws_per_pass[subset],
            spec.samples_per_draw[subset, None],
        )

        def counts_at(draw: Ints) -> Ints:
            batch, within = draws.when(subset, draw)
            return draws.count(subset[:, None], batch[:, None], within[:, None], every, self._lanes)

        before = counts_at(passes * draws_per_pass)
        length = (counts_at((passes + 1) * draws_per_pass) - before) * samples_per_draw
        # The lane that has the pass's last draw has its short batch.
        last = draws.when(subset, (passes + 1) * draws_per_pass - 1)[0][:, None]
        shortfall = np.maximum(0, draws_per_pass[:, None] * samples_per_draw - sizes[:, None])
        return before, length - shortfall * ((last % self._lanes == every) & (last < NEVER // 2))
