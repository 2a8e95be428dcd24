"""The endless sequence of draws, and the three questions that the rest of the plan asks of it.

A draw chooses a subset, which is called its pick. `Timeline` and `Concatenation` are the two kinds
of sequence. `SyncedDraws` and `DrawsAfterChange` each wrap another sequence.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shardmix.plan.draw_table import DrawTable
from shardmix.util.arrays import Ints, IntsLike, ceil_div, ranges, runs, starts_of

NEVER = 2**50  # the batch of a draw that does not come


class Picks(NamedTuple):
    """The draws of some batches."""

    widths: Ints  # by batch: its number of draws
    subsets: NDArray[Any]  # by draw, for one batch after the other
    scales: Ints  # by batch: the number of its scale


class Draws(Protocol):
    """The endless sequence of draws. Each method is a look-up, and none replays the sequence."""

    def take(self, batches: Ints) -> Picks:
        """Return the draws of some batches, which must be in rising order."""

    def count(
        self,
        subset: IntsLike,
        batch: IntsLike,
        within: IntsLike = 0,
        lane: IntsLike = 0,
        lanes: int = 1,
    ) -> Ints:
        """Return how often a subset is drawn before some draw. The arguments broadcast.

        Args:
            subset: The subset whose draws are counted.
            batch: The batch up to which they are counted.
            within: How many draws of that batch are counted too.
            lane: Only the batches whose numbers are `lane` modulo `lanes` are counted.
            lanes: The number of lanes.
        """

    def when(self, subset: Ints, draw: Ints) -> tuple[Ints, Ints]:
        """Return the batch of each subset's `draw`-th draw, and its index within that batch."""


class _Period(NamedTuple):
    """Some batches with constant weights."""

    start: int
    end: int
    table: DrawTable


def _count_in(
    periods: Sequence[_Period],
    subset: IntsLike,
    batch: IntsLike,
    within: IntsLike,
    lane: IntsLike,
    lanes: int,
) -> Ints:
    """Answer `Draws.count`, with only the draws of some periods."""
    total: Any = 0
    earliest = np.min(batch)
    for start, end, table in periods:
        table_lane = (lane - start) % lanes
        if end <= earliest:  # one batch stands for all, which leaves far less to broadcast
            total = total + table.count(subset, end - start, 0, table_lane, lanes)
            continue
        is_inside = (batch >= start) & (batch < end)
        in_period = np.clip(batch, start, end) - start
        total = total + table.count(subset, in_period, within * is_inside, table_lane, lanes)
    return total


def _count_by_lane(
    periods: Sequence[_Period], subset: Ints, batch: Ints, within: Ints, lane: Ints, lanes: int
) -> Ints:
    """Answer as `_count_in` does, for a column of subsets with their batches and a row of lanes.

    A whole period is far quicker to count than a part, and each batch lies in only one of many.
    """
    total = np.zeros((len(subset), len(lane)), np.int64)
    for start, end, table in periods:
        table_lane = (lane - start) % lanes
        over = np.flatnonzero(batch >= end)
        if len(over):
            total[over] += table.count(subset[over], end - start, 0, table_lane, lanes)
        inside = np.flatnonzero((batch >= start) & (batch < end))
        if len(inside):
            in_period = batch[inside] - start
            total[inside] += table.count(
                subset[inside], in_period, within[inside], table_lane, lanes
            )
    return total


class Timeline:
    """Draws from tables that follow each other, one for each period of constant weights.

    Args:
        starts: The first batch of each period. The last period has no end.
        tables: The table of each period.
    """

    def __init__(self, starts: Sequence[int], tables: Sequence[DrawTable]) -> None:
        self._periods = list(map(_Period, starts, [*starts[1:], NEVER], tables))
        self._starts = np.asarray(starts)
        subsets = np.arange(len(tables[0].totals))
        counts = [np.zeros_like(subsets)]
        for start, end, table in self._periods[:-1]:
            counts.append(table.count(subsets, end - start, 0, 0, 1))
        self._draws_before = np.cumsum(counts, axis=0)  # by period and subset
        # For the latest period and number of lanes: the same as a row of that, for single lanes.
        self._draws_in_lane: dict[tuple[int, int], dict[int, Ints]] = {}

    def take(self, batches: Ints) -> Picks:
        periods = np.searchsorted(self._starts, batches, side="right") - 1
        parts = []
        for first, length in zip(*runs(periods)):
            start, _, table = self._periods[periods[first]]
            in_period = batches[first : first + length] - start
            widths, subsets = table.take(in_period)
            parts.append(Picks(widths, subsets, table.scales_of(in_period)))
        return Picks._make(map(np.concatenate, zip(*parts)))

    def count(
        self,
        subset: IntsLike,
        batch: IntsLike,
        within: IntsLike = 0,
        lane: IntsLike = 0,
        lanes: int = 1,
    ) -> Ints:
        if len(self._periods) == 1:
            return self._periods[0].table.count(subset, batch, within, lane, lanes)
        # The periods before the `first` are over for all these batches, and their sums are kept.
        first, last = (
            self._starts[1:].searchsorted([np.min(batch), np.max(batch)], "right").tolist()
        )
        total: Any = 0
        if lanes == 1:
            total = self._draws_before[first, subset]
        elif np.shape(subset)[1:] == np.shape(batch)[1:] == (1,) and np.ndim(lane) == 1:
            subset, batch, within = np.broadcast_arrays(subset, batch, within)
            periods = self._periods[: last + 1]
            return _count_by_lane(periods, subset, batch, within, np.asarray(lane), lanes)
        elif first and np.ndim(lane) == np.ndim(subset) == 1:
            total = self._lane_draws_before(first, subset, lane, lanes)
        else:  # a table of all lanes, which is seldom asked for and too large to keep
            first = 0
        periods = self._periods[first : last + 1]
        return total + _count_in(periods, subset, batch, within, lane, lanes)

    def _lane_draws_before(self, period: int, subset: Ints, lane: Ints, lanes: int) -> Ints:
        """Return how often each subset is drawn in its lane before a period."""
        known = self._draws_in_lane.get((period, lanes), {})
        distinct, nth_lane = np.unique(lane, return_inverse=True)
        if missing := [number for number in distinct.tolist() if number not in known]:
            subsets = np.arange(self._draws_before.shape[1])
            start = self._periods[period].start
            counts = _count_in(
                self._periods[:period], subsets, start, 0, np.array(missing)[:, None], lanes
            )
            known = known | dict(zip(missing, counts))
            self._draws_in_lane = {(period, lanes): known}
        return np.array([known[number] for number in distinct.tolist()])[nth_lane, subset]

    def when(self, subset: Ints, draw: Ints) -> tuple[Ints, Ints]:
        periods = (self._draws_before[:, subset] <= draw).sum(axis=0) - 1
        batch = np.full(len(subset), NEVER)
        within = np.zeros(len(subset), np.int64)
        for period in np.unique(periods):
            start, _, table = self._periods[period]
            found = (periods == period) & (table.totals[subset] > 0)
            nth = draw[found] - self._draws_before[period, subset[found]]
            in_period, within[found] = table.when(subset[found], nth)
            batch[found] = start + in_period
        return batch, within


class Concatenation:
    """Draws the subsets one after another, for `stop: once` without shuffling. It has one lane.

    Args:
        counts: How often each subset is drawn before the next.
        width: The number of draws in a batch.
    """

    def __init__(self, counts: Ints, width: int) -> None:
        self._counts = counts
        self._starts = starts_of(counts)
        self._width = width

    def take(self, batches: Ints) -> Picks:
        widths = np.full(len(batches), self._width)
        positions = ranges(batches * self._width, widths) % self._starts[-1]
        subsets = np.searchsorted(self._starts, positions, side="right") - 1
        return Picks(widths, subsets, np.zeros_like(widths))

    def count(
        self,
        subset: IntsLike,
        batch: IntsLike,
        within: IntsLike = 0,
        lane: IntsLike = 0,
        lanes: int = 1,
    ) -> Ints:
        cycles, position = np.divmod(batch * self._width + within, self._starts[-1])
        in_cycle = np.clip(position - self._starts[subset], 0, self._counts[subset])
        return cycles * self._counts[subset] + in_cycle

    def when(self, subset: Ints, draw: Ints) -> tuple[Ints, Ints]:
        cycles, nth = np.divmod(draw, np.maximum(self._counts[subset], 1))
        return np.divmod(cycles * self._starts[-1] + self._starts[subset] + nth, self._width)


class SyncedDraws:
    """The draws of `sync_ranks`: each draw of `steps` goes to `group_size` consecutive batches.

    The number of lanes must be one, or a multiple of `group_size`.
    """

    def __init__(self, steps: Draws, group_size: int) -> None:
        self._steps = steps
        self._group_size = group_size

    def take(self, batches: Ints) -> Picks:
        return self._steps.take(batches // self._group_size)

    def count(
        self,
        subset: IntsLike,
        batch: IntsLike,
        within: IntsLike = 0,
        lane: IntsLike = 0,
        lanes: int = 1,
    ) -> Ints:
        group_size = self._group_size
        if lanes > 1:  # a lane then has the same rank in all its steps
            steps = ceil_div(batch - lane % group_size, group_size)
            return self._steps.count(subset, steps, 0, lane // group_size, lanes // group_size)
        step, rank = np.divmod(batch, group_size)
        before = self._steps.count(subset, step)
        in_step = self._steps.count(subset, step + 1) - before
        return before * group_size + in_step * rank

    def when(self, subset: Ints, draw: Ints) -> tuple[Ints, Ints]:
        group_size = self._group_size
        step, within = self._steps.when(subset, draw // group_size)
        step = np.minimum(step, NEVER // group_size)
        return step * group_size + draw % group_size, within


class DrawsAfterChange:
    """The draws that take over at a change of the mix.

    Counts within one of several lanes start from 0 at the change, since only their differences are
    used.

    Args:
        draws: The new draws, numbered from batch 0.
        origin: The batch at which they start.
        earlier_draws: How often each subset counts as drawn by then.
    """

    def __init__(self, draws: Draws, origin: int, earlier_draws: Ints) -> None:
        self._draws = draws
        self._origin = origin
        self._earlier_draws = earlier_draws

    def take(self, batches: Ints) -> Picks:
        return self._draws.take(batches - self._origin)

    def count(
        self,
        subset: IntsLike,
        batch: IntsLike,
        within: IntsLike = 0,
        lane: IntsLike = 0,
        lanes: int = 1,
    ) -> Ints:
        batch = np.maximum(batch - self._origin, 0)
        lane = (lane - self._origin) % lanes
        since = self._draws.count(subset, batch, within, lane, lanes)
        return since + self._earlier_draws[subset] if lanes == 1 else since

    def when(self, subset: Ints, draw: Ints) -> tuple[Ints, Ints]:
        since = draw - self._earlier_draws[subset]
        batch, within = self._draws.when(subset, np.maximum(since, 0))
        is_new = since >= 0  # a draw from before the change is placed at the origin
        return self._origin + batch * is_new, within * is_new
