"""Where epochs start and end in the global stream, and how a position moves through them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from cachetools import LRUCache

from shardmix.errors import ConfigError
from shardmix.plan import draw_table
from shardmix.plan.draw_table import DrawTable
from shardmix.plan.draws import NEVER, Continued, Draws, Joined, Synced, Timeline
from shardmix.plan.passes import Change, Pass
from shardmix.plan.randomness import key_of
from shardmix.plan.scales import Scale
from shardmix.plan.spec import PlanSpec
from shardmix.plan.stop import End
from shardmix.util.arrays import Floats, Ints, ceil_div

STAIR_TABLE = (
    2**18
)  # picks for a stretch of weights that is short or one of many, or that follows a change


@dataclass(frozen=True)
class Position:
    """A place in the global stream, counted in batches. It is the same on every rank."""

    epoch: int
    start: int  # the epoch's first batch
    end: int  # the epoch's end, before it is rounded to whole steps
    next: int  # the first batch not yet delivered
    batches_before: int = (
        0  # the batches before batch 0 of this stream, which a schedule counts too
    )
    generation: int = (
        0  # tells this stream from those before a change of weights, scales or samples
    )
    change: Change | None = None  # the latest that has kept the passes

    @property
    def can_rewind(self) -> bool:
        """Whether the present draws reach back to the epoch's start."""
        return self.start >= (self.change.batch if self.change else 0)


@dataclass(frozen=True)
class EpochDraws:
    """The draws of one stream, and the end that its stop rule gives."""

    draws: Draws
    scales: tuple[Scale, ...]
    shares: Floats  # at the stream's start
    end: End


class Epochs:
    """Epoch arithmetic for one `PlanSpec`. `group_size` is the world size that steps were first planned for."""

    def __init__(self, spec: PlanSpec, group_size: int) -> None:
        self.spec, self.rules, self.stop, self.group_size = spec, spec.rules, spec.stop, group_size
        self._tables: LRUCache[object, DrawTable] = LRUCache(len(spec.schedule) + 1)
        self._known_draws: LRUCache[object, EpochDraws] = LRUCache(2)

    def first(
        self, world: int, epoch: int = 0, batches_before: int = 0, generation: int = 0
    ) -> Position:
        """The start of a new stream."""
        return self.with_end(Position(epoch, 0, 0, 0, batches_before, generation), world)

    def with_end(self, position: Position, world: int) -> Position:
        """The start of an epoch, with the end that this spec and world size give it."""
        epoch_draws = self.epoch_draws(position)
        length = (
            NEVER if self.stop.endless else epoch_draws.end.batches + bool(epoch_draws.end.extra)
        )
        if self.stop.steps:
            length = min(self.stop.steps * world, NEVER)
        elif not self.rules.truncate_repeats:
            length = min(length * self.rules.repeats, NEVER)
        position = replace(position, end=position.start + length)
        if not self.steps_left(position, world):
            subset = (
                int(np.argmin(self.spec.sizes))
                if epoch_draws.end.constraining is None
                else epoch_draws.end.constraining
            )
            raise ConfigError(
                f"an epoch has no steps: subset {self.spec.names[subset]!r} ({self.spec.sizes[subset]} samples) "
                f"ends it after {length} batches, and a step takes {world}. Use stop: up_down, a smaller batch_size, "
                "or other weights"
            )
        return position

    def steps_left(self, position: Position, world: int) -> int:
        """The batches that each rank gets from a position to the end of its epoch."""
        left = max(0, position.end - position.next)
        return left // world if self.stop.down_samples else ceil_div(left, world)

    def next_epoch(self, position: Position, world: int) -> Position:
        """The start of the next epoch."""
        epoch = position.epoch + 1
        if self.stop.endless:
            if position.next == position.start:  # there is no place to go on from
                return self.first(
                    world, epoch, position.batches_before + position.next, generation=epoch
                )
            position = replace(position, end=position.next)
        if not self.stop.continuous:
            steps = self.steps_left(replace(position, next=0), self.group_size)
            return self.first(world, epoch, position.batches_before + steps * self.group_size)
        start = position.next + self.steps_left(position, world) * world
        after = replace(position, epoch=epoch, start=start, next=start)
        same_scales = self._scales(epoch) == self._scales(position.epoch)
        return self.with_end(after, world) if same_scales else self.restart_passes(after, world)

    def restart_passes(self, position: Position, world: int) -> Position:
        """The start of an epoch in which every subset starts a new pass, because the draws have changed."""
        generation = position.epoch if self.stop.continuous else 0
        return self.first(
            world, position.epoch, position.batches_before + position.start, generation
        )

    def restart_mid_epoch(self, position: Position) -> Position:
        """The rest of a started epoch as a new stream, after a resume with other weights or subsets.

        The epoch keeps its end, unless `down` would repeat a sample before that.
        """
        done, generation = (
            position.next - position.start,
            key_of(position.generation, position.epoch, position.next),
        )
        rest = Position(
            position.epoch,
            -done,
            position.end - position.next,
            0,
            position.batches_before + position.next,
            generation,
        )
        if not self.stop.down_samples:
            return rest
        return replace(
            rest, end=min(rest.end, self.epoch_draws(rest).end.batches * self.rules.repeats)
        )

    def carry_on(
        self, position: Position, passes: Mapping[str, Pass], stretch: Fraction, world: int
    ) -> Position:
        """Where this spec takes over from another, which has come to `position` and left these passes unfinished.

        `stretch` is how many new batches hold the samples of an old one. An epoch that is a length keeps its samples.
        """
        rules = self.rules
        # Batches keep their numbers, and so their lanes. But new draws cannot start among batches that share a draw.
        together = rules.repeats * (self.group_size if rules.sync_ranks or rules.scales else 1)
        first = ceil_div(position.next, together) * together
        changed = replace(
            position,
            start=first - math.ceil((position.next - position.start) * stretch),
            end=first
            + (NEVER if self.stop.endless else math.ceil((position.end - position.next) * stretch)),
            next=first,
            batches_before=position.batches_before + position.next - first,
            change=Change(first, passes),
        )
        if self.stop.continuous:
            return self.with_end(changed, world) if changed.start == first else changed
        end = self.epoch_draws(changed).end
        by_rule = max(first, min((end.batches + bool(end.extra)) * rules.repeats, NEVER))
        return replace(changed, end=min(by_rule, changed.end) if self._cut_short else by_rule)

    @property
    def _cut_short(self) -> bool:
        """Whether an epoch has the length that it would have without `repeats`, and so ends before its rule says."""
        return self.rules.truncate_repeats and self.rules.repeats > 1

    def seek_epoch(self, epoch: int, world: int, origin: Position | None = None) -> Position:
        """The start of `epoch`, reached from `origin` or from the very beginning."""
        position = origin or self.first(world)
        while position.epoch < epoch:
            position = self.next_epoch(position, world)
        return position

    def epoch_draws(self, position: Position) -> EpochDraws:
        """The draws of the stream that a position lies in."""
        per_step, change = self.group_size * self.rules.repeats, position.change
        clock = position.batches_before + (change.batch if change else 0)
        clock = min(
            clock, self.spec.schedule[-1][0] * self.group_size + per_step
        )  # later ones are all alike
        key = (clock, self._scales(position.epoch), change)
        if key not in self._known_draws:
            self._known_draws[key] = self._make_draws(*key)
        return self._known_draws[key]

    def _scales(self, epoch: int) -> tuple[Scale, ...]:
        return self.rules.scales(epoch) if self.rules.scales else ()

    def _make_draws(
        self, clock: int, scales: tuple[Scale, ...], change: Change | None
    ) -> EpochDraws:
        """`clock` is the number of batches that the schedule has counted when these draws start."""
        spec, rules = self.spec, self.rules
        sync = self.group_size if rules.sync_ranks else 1
        drawn = change.progress(spec)[0] if change else np.zeros_like(spec.sizes)
        # Draws after a change get tables of their own, or frequent changes would repeat the same first picks.
        salt = (change.batch, int(drawn.sum())) if change else ()
        # What the stop rule counts on: a paused subset adds nothing to a length, and `once` draws only what is left.
        draws_per_pass = (
            spec.draws_per_pass * (spec.largest_shares > 0)
            if self.stop.continuous
            else spec.draws_per_pass
        )
        draws: Draws
        if self.stop.each_once:
            shares, draws_per_pass = spec.schedule[0][1], np.maximum(0, draws_per_pass - drawn)
            draws = self._each_once(ceil_div(draws_per_pass, sync), salt)
        else:
            draws, shares = self._timeline(clock, scales, sync, salt)
        if sync > 1:
            draws = Synced(draws, sync)
        origin = change.batch // rules.repeats if change else 0
        continued = Continued(draws, origin, drawn) if change else draws
        counted = (
            draws if self.stop.continuous else continued
        )  # a length is the same wherever it starts
        end = self.stop.end(
            counted, draws_per_pass, shares, spec.draws_per_batch, sync, rules.drop_last
        )
        if self.stop.each_once:
            end = end._replace(batches=origin + end.batches)
        return EpochDraws(continued, scales, shares, end)

    def _each_once(self, counts: Ints, salt: tuple[int, ...]) -> Draws:
        """Draws that start with so many picks of each subset."""
        width = self.spec.draws_per_batch
        if not (self.rules.shuffle and counts.any()):
            return Joined(counts if counts.any() else self.spec.draws_per_pass, width)
        tables, lengths = zip(
            *draw_table.exact_tables(counts, width, key_of(self.rules.seed, "once", *salt))
        )
        return Timeline([0, *lengths[:-1]], tables)

    def _timeline(
        self, batches_before: int, scales: tuple[Scale, ...], sync: int, salt: tuple[int, ...]
    ) -> tuple[Timeline, Floats]:
        """The schedule's stretches of constant shares that lie ahead, each starting on a whole step."""
        spec, rules = self.spec, self.rules
        per_step = self.group_size * rules.repeats
        ahead = {
            max(0, ceil_div(step * self.group_size - batches_before, per_step))
            * self.group_size
            // sync: number
            for number, (step, _) in enumerate(spec.schedule)
        }
        size = draw_table.table_size(int(spec.draws_per_pass.sum()), spec.smallest_share)
        tables = []
        for number in ahead.values():
            step, shares = spec.schedule[number]
            ends = number + 1 < len(spec.schedule)
            batches = (
                ceil_div(spec.schedule[number + 1][0] - step, rules.repeats)
                * self.group_size
                // sync
                if ends
                else None
            )
            key = (number, scales, salt)
            if key not in self._tables:
                self._tables[key] = draw_table.weighted_table(
                    shares,
                    [scale.batch_size for scale in scales] or [spec.draws_per_batch],
                    size=min(size, max(STAIR_TABLE, int(100 / spec.smallest_share)))
                    if ends or salt
                    else size,
                    even=rules.even_draws,
                    group_size=self.group_size,
                    batches=batches,
                    key=key_of(rules.seed, "draws", number, *salt),
                )
            tables.append(self._tables[key])
        return Timeline(list(ahead), tables), spec.schedule[ahead[0]][1]
