"""Builds the draws of a stream from the schedule, the caps and the latest change."""

import functools
import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from cachetools import LRUCache

from shardmix.plan import draw_table
from shardmix.plan.caps import UNCAPPED, CappedDraws, Stage
from shardmix.plan.draw_table import DrawTable
from shardmix.plan.draws import Concatenation, Draws, DrawsAfterChange, Picks, SyncedDraws, Timeline
from shardmix.plan.passes import Change
from shardmix.plan.randomness import key_of
from shardmix.plan.scales import Scale
from shardmix.plan.spec import FEW_CAPS, PlanSpec
from shardmix.plan.stop import End
from shardmix.util.arrays import Bools, Floats, Ints, ceil_div, ranges

# The picks in the table of a period that ends, and so may be one of many, or that follows a change.
STAIR_TABLE = 2**18


@dataclass(frozen=True, eq=False)
class EpochDraws:
    """The draws of one stream, and the end that its stop rule gives."""

    draws: Draws
    scales: tuple[Scale, ...]
    shares: Floats  # at the stream's start
    end: End
    padding_from: Ints | None = None  # under `once`: the first draw of each subset that is padding
    capacity: End | None = None  # where the draws end, if `max_passes` leaves nothing to draw from

    def count(self, batch: int) -> Ints:
        """Return how often each subset is drawn before a batch, without padding."""
        subsets = np.arange(len(self.shares))
        is_cut = self.end.extra or self.padding_from is not None
        if is_cut and batch > self.end.batches:
            counts = self.draws.count(subsets, self.end.batches, self.end.extra)
        else:
            counts = self.draws.count(subsets, batch)
        return counts if self.padding_from is None else np.minimum(counts, self.padding_from)

    def take(self, batches: Ints) -> Picks:
        """Return the draws of some batches, with the batch at the end cut short."""
        picks = self.draws.take(batches)
        if not self.end.extra or self.end.batches not in batches:
            return picks
        widths = np.where(batches == self.end.batches, self.end.extra, picks.widths)
        is_kept = ranges(0, picks.widths) < widths.repeat(picks.widths)
        return Picks(widths, picks.subsets[is_kept], picks.scales)


class DrawBuilder:
    """Builds `EpochDraws` for one `PlanSpec`, and keeps the tables that several streams share.

    Args:
        spec: The subsets, their shares and the rules.
        group_size: The world size that steps were first planned for.

    Attributes:
        synced_ranks: How many consecutive batches draw the same subset.
        step_length: How far a step moves the schedule on, in the unit of its stages.
    """

    def __init__(self, spec: PlanSpec, group_size: int) -> None:
        self._spec = spec
        self._rules = spec.rules
        self._stop = spec.stop
        self._group_size = group_size
        self.synced_ranks = group_size if spec.rules.sync_ranks else 1
        self.step_length = 1
        if spec.stage_unit != "step":
            self.step_length = group_size * spec.amount_in_batch(spec.stage_unit)
        tables = len(spec.schedule) + 1 + FEW_CAPS * spec.has_caps
        self._tables: LRUCache[object, DrawTable] = LRUCache(tables)

    def build(
        self,
        elapsed: Fraction,
        scales: tuple[Scale, ...],
        change: Change | None,
        left: Ints | None,
    ) -> EpochDraws:
        """Build the draws that start once so much of the schedule has `elapsed`, in its unit.

        If there are caps, `left` says how often each subset may be drawn.
        """
        spec = self._spec
        origin = 0
        earlier_draws = np.zeros_like(spec.sizes)
        salt: tuple[int, ...] = ()
        if change:
            origin = change.batch // self._rules.repeats
            earlier_draws = change.progress(spec).draws
            # Each change gets new tables, or frequent changes would repeat the same first picks.
            salt = (change.batch, int(earlier_draws.sum()))

        def in_stream(new_draws: Draws) -> Draws:
            synced = self._synced(new_draws)
            return DrawsAfterChange(synced, origin, earlier_draws) if change else synced

        if self._stop.each_once:
            needed = np.clip(spec.draws_per_pass - earlier_draws, 0, left)
            draws = in_stream(self._exact_draws(ceil_div(needed, self.synced_ranks), salt))
            _, shares = spec.schedule[0]
            end = self.end_of(draws, needed, shares)
            end = end._replace(batches=origin + end.batches)
            return EpochDraws(draws, scales, shares, end, padding_from=earlier_draws + needed)

        stages = self._stages(elapsed, scales, salt)
        shares = stages[0].shares
        none = np.zeros(len(shares), bool)
        starts = [stage.start for stage in stages]
        uncapped = Timeline(starts, [stage.table_without(none) for stage in stages])
        draws = in_stream(uncapped)
        capacity = None
        if left is not None:
            capped = self._capped_draws(stages, scales, salt, left)
            draws = in_stream(capped.timeline)
            if capped.capacity is not None:
                batches = origin + capped.capacity.batches * self.synced_ranks
                capacity = End(batches, 0 if self._rules.drop_last else capped.capacity.extra)
            shares = _without(shares, left < self.synced_ranks)

        if self._stop.continuous:
            # The rule gives a length, which is the same wherever the epoch starts. A paused subset
            # adds nothing to it.
            needed = spec.draws_per_pass * (spec.largest_shares > 0)
            end = self.end_of(self._synced(uncapped), needed, shares)
        else:
            end = self._within(self.end_of(draws, spec.draws_per_pass, shares), capacity)
        return EpochDraws(draws, scales, shares, end, capacity=capacity)

    def _synced(self, draws: Draws) -> Draws:
        return SyncedDraws(draws, self.synced_ranks) if self.synced_ranks > 1 else draws

    def end_of(self, draws: Draws, needed: Ints, shares: Floats) -> End:
        """Return where the stop rule ends some draws. It waits for the `needed` of each subset."""
        width = self._spec.draws_per_batch
        return self._stop.end(
            draws, needed, shares, width, self.synced_ranks, self._rules.drop_last
        )

    def _within(self, end: End, capacity: End | None) -> End:
        """Return an end in place of one that the draws never come to.

        `down` ends with the draws. Another rule gets an end that `Epochs.can_fill` refuses.
        """
        if capacity is None or end.batches <= capacity.all_batches:
            return end
        if self._stop.down_samples:
            return capacity
        return End((capacity.batches + 1) * self._rules.repeats)

    def _capped_draws(
        self, stages: list[Stage], scales: tuple[Scale, ...], salt: tuple[int, ...], left: Ints
    ) -> CappedDraws:
        """Return the draws of some stages, with no more of each subset than it has `left`."""
        return CappedDraws(
            stages,
            left=np.where(left < UNCAPPED, left // self.synced_ranks, left),
            width=scales[0].batch_size if scales else self._spec.draws_per_batch,
            step_batches=self._group_size if len(scales) > 1 else 1,
            even=self._rules.even_draws,
            key=key_of(self._rules.seed, "caps", *salt),
        )

    def _exact_draws(self, counts: Ints, salt: tuple[int, ...]) -> Draws:
        """Return draws that start with exactly so many picks of each subset."""
        width = self._spec.draws_per_batch
        if not counts.any():  # only padding is left
            return Concatenation(self._spec.draws_per_pass, width)
        if not self._rules.shuffle:
            return Concatenation(counts, width)
        key = key_of(self._rules.seed, "once", *salt)
        ranks = self._rows_in(1) if self._rules.draws_by_rank else 1
        tables, lengths = zip(*draw_table.exact_tables(counts, width, ranks, key))
        return Timeline([0, *lengths[:-1]], tables)

    def _stages(
        self, elapsed: Fraction, scales: tuple[Scale, ...], salt: tuple[int, ...]
    ) -> list[Stage]:
        """Return the schedule's periods that lie ahead."""
        # Each period starts on a whole step. Of those that start together, the last one counts.
        periods_by_start = {}
        for period, (time, _) in enumerate(self._spec.schedule):
            periods_by_start[self._rows_during(max(Fraction(0), time - elapsed))] = period
        stages = []
        for start, period in periods_by_start.items():
            _, shares = self._spec.schedule[period]
            stages.append(
                Stage(start, shares, functools.partial(self._table, period, scales, salt))
            )
        return stages

    def _rows_in(self, steps: int) -> int:
        """Return how many rows of a draw table some steps use."""
        return steps * self._group_size // self.synced_ranks

    def _rows_during(self, time: Fraction | int) -> int:
        """Return the rows of the whole steps in which so much of the schedule passes."""
        return self._rows_in(math.ceil(Fraction(time, self.step_length * self._rules.repeats)))

    def _table(
        self, period: int, scales: tuple[Scale, ...], salt: tuple[int, ...], is_used_up: Bools
    ) -> DrawTable:
        """Return the draw table of one period of the schedule, without the subsets at their cap."""
        cache_key = (period, scales, salt, is_used_up.tobytes())
        if cache_key in self._tables:
            return self._tables[cache_key]
        spec = self._spec
        time, shares = spec.schedule[period]
        if is_used_up.any():
            shares = _without(shares, is_used_up)
            salt = (*salt, int(is_used_up.sum()))
        rows = None
        if period + 1 < len(spec.schedule):
            next_time, _ = spec.schedule[period + 1]
            rows = self._rows_during(next_time - time)
        size = draw_table.table_size(int(spec.draws_per_pass.sum()), spec.smallest_share)
        if rows is not None or salt:
            size = min(size, max(STAIR_TABLE, int(100 / spec.smallest_share)))
        # The 16 stairs of a ramp even out each other's rounding, and large tables for them all
        # would take gigabytes where some shares are tiny. Ramps in steps must keep their order.
        is_in_ramp = any(start <= time < start + ramp for start, ramp, _ in spec.stages)
        if is_in_ramp and spec.stage_unit != "step":
            size = min(size, STAIR_TABLE)
        if np.count_nonzero(shares) == 1 and not scales:  # any size then gives the same draws
            size = 0
        table = draw_table.weighted_table(
            shares,
            [scale.batch_size for scale in scales] or [spec.draws_per_batch],
            size=size,
            even=self._rules.even_draws,
            group_size=self._group_size,
            batches=rows,
            key=key_of(self._rules.seed, "draws", period, *salt),
        )
        self._tables[cache_key] = table
        return table


def _without(shares: Floats, is_used_up: Bools) -> Floats:
    """Give the shares of some subsets to the others, if any other has a share."""
    others = shares * ~is_used_up
    return others / math.fsum(others) if others.any() else shares
