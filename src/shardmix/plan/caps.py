"""Plans the draws of a mix in which `max_passes` caps some subsets.

The draws are those of the uncapped mix until the batch in which a subset would go beyond its cap.
That batch gets a table of its own, with exactly the draws that the subset has left. Then a new
period begins, in which the other subsets divide all draws in proportion to their shares.

Counting a lane's draws takes a look-up in each period, so hundreds of caps cannot have one each.
Caps that would be reached at about the same time then share a *stair*: a period in which each of
those subsets spreads the draws that it has left. A stair lasts at most a quarter of the time before
it, so the number of stairs grows only with the logarithm of the run's length.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shardmix.errors import StateError
from shardmix.plan.draw_table import DrawTable, counted_table, next_prime
from shardmix.plan.draws import NEVER, Timeline
from shardmix.plan.passes import Change
from shardmix.plan.randomness import frozen_rng
from shardmix.plan.spec import FEW_CAPS, PlanSpec
from shardmix.plan.stop import End
from shardmix.plan.tally import Tally, as_whole_if_near, items_used_before
from shardmix.util.arrays import Bools, Floats, Ints, ceil_div, starts_of
from shardmix.util.text import first_few

UNCAPPED = 2**44  # the draws that a subset without a cap has left. No run has so many
CAP_STAIR_GROWTH = 0.25
CAP_STAIR_TABLE = 2**17  # picks
CAP_STAIR_PICKS_OF_A_SUBSET = 16  # that table is larger if it would have fewer on average


def draws_left(spec: PlanSpec, change: Change | None, given: Tally) -> Ints:
    """Return how often each subset may be drawn from the start of a stream, or from a change.

    Args:
        spec: The subsets and their caps.
        change: The change, if the draws begin with one.
        given: What the run has given until then.
    """
    is_capped = np.isfinite(spec.max_passes)
    passes = np.where(is_capped, given.passes_of(spec), 0)
    if np.isnan(passes).any():
        names = first_few(repr(spec.names[subset]) for subset in np.flatnonzero(np.isnan(passes)))
        raise StateError(
            f"max_passes cannot cap {names}, because the run went on from a state of an earlier "
            "release, which does not say how many passes it had made. Remove max_passes, or give "
            "the subset another name, so that it counts from 0"
        )
    in_run = as_whole_if_near(np.minimum(spec.max_passes, 2 * UNCAPPED) * spec.sizes)
    allowed = np.floor(in_run - as_whole_if_near(passes * spec.sizes))
    allowed_items = np.clip(allowed, 0, UNCAPPED).astype(np.int64)

    # This finds the most draws whose `items_used` are allowed.
    number, in_pass = np.divmod(items_used_before(spec, change) + allowed_items, spec.sizes)
    earlier_draws = np.zeros_like(spec.sizes)
    if change:
        earlier_draws, carried_pass, _ = change.progress(spec)
        in_pass -= (spec.sizes - change.apparent_sizes(spec)) * (number == carried_pass)
    draws_in_pass = np.minimum(in_pass // spec.items_per_draw, spec.draws_per_pass - 1)
    left = number * spec.draws_per_pass + draws_in_pass - earlier_draws
    return np.where(allowed_items < UNCAPPED, left, UNCAPPED)


class Stage(NamedTuple):
    """Some batches in which the schedule has constant shares."""

    start: int
    shares: Floats
    table_without: Callable[[Bools], DrawTable]  # gives the table without these subsets


class CappedDraws:
    """Lays out the periods of a stream in which no subset is drawn more often than it may be.

    Args:
        stages: The schedule. The first starts at batch 0, and the last has no end.
        left: How often each subset may be drawn, or `UNCAPPED`.
        width: The number of draws in a batch, unless it goes by a scale.
        step_batches: How many consecutive batches share a draw of their scale, or else 1.
        even: Whether each batch holds the shares as exactly as it can.
        key: The seed.

    Attributes:
        timeline: The draws.
        capacity: Where they end, because every subset with a share has reached its cap. None if
            they go on for ever. Batches from there on have no draws.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        left: Ints,
        width: int,
        step_batches: int,
        even: bool,
        key: int,
    ) -> None:
        self._left = left.copy()
        self._is_capped = left < UNCAPPED
        self._width = width
        self._step_batches = step_batches
        self._even = even
        self._rng = frozen_rng(key)
        self._has_stairs = np.count_nonzero(self._is_capped) > FEW_CAPS
        self._batch = 0  # the first that has no table yet
        self._starts: list[int] = []
        self._tables: list[DrawTable] = []
        self.capacity: End | None = None

        ends = [stage.start for stage in stages[1:]] + [NEVER]
        for stage, end in zip(stages, ends):
            while self._batch < min(end, NEVER) and self.capacity is None:
                self._add_periods(stage, end - self._batch)
        if self.capacity is not None:
            no_draws = DrawTable(np.empty(0, np.uint8), np.zeros(1, np.int64), len(left))
            self._add(no_draws, 1)
        self.timeline = Timeline(self._starts, self._tables)

    def _add(self, table: DrawTable, batches: int) -> None:
        """Add a period, unless it has no batches."""
        if not batches:
            return
        self._starts.append(self._batch)
        self._tables.append(table)
        self._batch += batches
        capped = np.flatnonzero(self._is_capped)
        self._left[capped] -= table.count(capped, batches, 0, 0, 1)

    def _add_periods(self, stage: Stage, most_batches: int) -> None:
        """Go on until the next cap has been reached, or else for the `most_batches`."""
        is_used_up = self._left == 0
        shares = stage.shares * ~is_used_up
        if not shares.any():
            self.capacity = End(self._batch)
            return

        # The capped subsets that are still drawn, and in about how many batches they would end.
        capped = np.flatnonzero(self._is_capped & (shares > 0))
        draws_away = self._left[capped] * math.fsum(shares) / shares[capped]
        capped = capped[draws_away < UNCAPPED]
        batches_away = draws_away[draws_away < UNCAPPED] / self._width
        is_near = batches_away <= min(self._batch * CAP_STAIR_GROWTH, most_batches)
        if self._has_stairs and is_near.any():
            self._add_stair(shares, capped[is_near], math.ceil(batches_away[is_near].max()))
        else:
            self._add_until_cap(stage.table_without(is_used_up), shares, capped, most_batches)

    def _add_until_cap(
        self, table: DrawTable, shares: Floats, capped: Ints, most_batches: int
    ) -> None:
        """Draw from a table until one of the `capped` subsets would go beyond its cap."""
        capped = capped[table.totals[capped] > 0]
        beyond_cap, _ = table.when(capped, self._left[capped])
        if (beyond_cap >= most_batches).all():
            self._add(table, most_batches)
            return
        # The batches of a step share their scale, and so must be in one period.
        step = self._step_batches
        batches = int(beyond_cap.min()) // step * step
        self._add(table, batches)
        last = np.arange(batches, min(batches + step, most_batches))
        ending = capped[beyond_cap <= last[-1]]
        if self._left[ending].any():
            widths, _ = table.take(last)
            self._add_counted(shares, ending, widths, table.scales_of(last))

    def _add_stair(self, shares: Floats, ending: Ints, batches: int) -> None:
        """Add some batches over which the `ending` subsets spread all draws that they have left.

        A table is repeated as often as fits. A shorter stair follows for what that leaves over.
        """
        width = self._width
        batches = min(batches, max(1, self._draws_left(shares) // width))
        capped_count = int(np.count_nonzero(self._is_capped))
        least_picks = max(CAP_STAIR_TABLE, CAP_STAIR_PICKS_OF_A_SUBSET * capped_count)
        rows = next_prime(ceil_div(least_picks, width))
        # Each capped subset may lose up to one pick of the table to rounding.
        while (cycles := batches * width // (rows * width + capped_count)) > 1:
            in_stair = self._counts(shares, ending, batches * width)
            counts = _apportion(rows * width, in_stair, self._left // cycles, self._rng)
            table = counted_table(counts, np.full(rows, width), None, self._even, self._rng)
            self._add(table, rows * cycles)
            batches -= rows * cycles
        if batches:
            self._add_counted(shares, ending, np.full(batches, width), None)

    def _add_counted(self, shares: Floats, ending: Ints, widths: Ints, scales: Ints | None) -> None:
        """Add batches of these widths and scales, with all that the `ending` subsets have left."""
        possible = np.diff(np.minimum(starts_of(widths), self._draws_left(shares)))
        whole = int(np.count_nonzero(possible == widths))
        if whole < len(widths):
            self.capacity = End(self._batch + whole, int(possible[whole]))
        counts = self._counts(shares, ending, int(possible.sum()))
        self._add(counted_table(counts, possible, scales, self._even, self._rng), len(widths))

    def _draws_left(self, shares: Floats) -> int:
        """Return how many draws the subsets with a share have left together."""
        return int(min(UNCAPPED, self._left[shares > 0].sum(dtype=np.float64)))

    def _counts(self, shares: Floats, ending: Ints, total: int) -> Ints:
        """Divide some draws. The `ending` subsets get all that they have left, if that fits."""
        of_ending = np.zeros_like(self._left)
        of_ending[ending] = self._left[ending]
        first = _apportion(min(total, int(of_ending.sum())), of_ending, of_ending, self._rng)
        return first + _apportion(total - int(first.sum()), shares, self._left - first, self._rng)


def _apportion(
    total: int, weights: Floats | Ints, limits: Ints, rng: np.random.RandomState
) -> Ints:
    """Divide a total in proportion to some weights, but give none more than its limit.

    This is water-filling: what one cannot take goes to the others. The limits of those with a
    weight must add up to the total at least.
    """
    counts = np.zeros_like(limits)
    free = np.flatnonzero(weights)
    while len(free):
        rest = total - int(counts.sum())
        quotas = weights[free] / math.fsum(weights[free]) * rest
        is_full = quotas >= limits[free]
        if not is_full.any():
            counts[free] = _rounded(quotas, rest, rng)
            break
        counts[free[is_full]] = limits[free[is_full]]
        free = free[~is_full]
    return counts


def _rounded(quotas: Floats, total: int, rng: np.random.RandomState) -> Ints:
    """Round each quota up or down so that they keep their total, by chance and by its fraction."""
    counts = np.floor(quotas).astype(np.int64)
    claims = (quotas - counts) / (1 - rng.random_sample(len(quotas)))
    counts[np.argsort(-claims, kind="stable")[: total - counts.sum()]] += 1
    return counts
