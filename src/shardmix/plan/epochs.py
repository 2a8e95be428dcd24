"""Says where epochs start and end in the global stream, and moves a position through them.

A stream is one sequence of draws, with batches numbered from 0. Under a continuous stop rule the
epochs are consecutive ranges of one stream. Under the others each epoch is a stream of its own.
A run that stops at an amount of tokens or samples has one epoch, and stays at its end.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from shardmix.errors import ConfigError
from shardmix.plan.caps import UNCAPPED, draws_left
from shardmix.plan.draws import NEVER
from shardmix.plan.epoch_draws import DrawBuilder, EpochDraws
from shardmix.plan.passes import Change, History, Pass
from shardmix.plan.randomness import key_of
from shardmix.plan.scales import Scale
from shardmix.plan.spec import PlanSpec
from shardmix.plan.stop import End, StopRule, first_true
from shardmix.plan.tally import Tally, items_delivered, items_used, items_used_before
from shardmix.util.arrays import Ints, ceil_div
from shardmix.util.text import first_few


@dataclass(frozen=True)
class Position:
    """A place in the global stream, counted in batches. It is the same on every rank."""

    epoch: int
    start: int  # the epoch's first batch
    end: int  # the epoch's end, before it is rounded to whole steps
    next: int  # the first batch not yet delivered
    batches_before: int = 0  # those of earlier streams, which a schedule counts too
    generation: int = 0  # tells this stream from those before new weights, scales or samples
    change: Change | None = None  # the latest change that kept the passes
    # What the run had given at that change, or else at the start of the stream.
    given: Tally = field(default_factory=Tally, hash=False)

    @property
    def origin(self) -> int:
        """The batch at which the present draws begin."""
        return self.change.batch if self.change else 0

    @property
    def can_rewind(self) -> bool:
        """Whether the present draws reach back to the epoch's start."""
        return self.start >= self.origin

    def is_first_stream(self, stop: StopRule, first_generation: int = 0) -> bool:
        """Return whether the passes have never been started afresh since that generation began."""
        return self.generation == first_generation and (stop.continuous or not self.epoch)


class EarlierRun(NamedTuple):
    """What a run that has `after` counts on from."""

    steps: int
    steps_in_epoch: int  # those of them that were in its unfinished epoch
    given: Tally
    # The part of the passes in `given` that this run goes on with. A subset with a cap counts
    # that again by its present size, so that a whole cap ends where a pass does.
    unfinished: Tally = Tally()


class Epochs:
    """Epoch arithmetic for one `PlanSpec`.

    Args:
        spec: The subsets, their shares and the rules.
        group_size: The world size that steps were first planned for. The `world` that the methods
            take is the present one.
        earlier: The run that this one goes on from, if any.
    """

    def __init__(self, spec: PlanSpec, group_size: int, earlier: EarlierRun | None = None) -> None:
        self.spec = spec
        self.earlier = earlier
        self.rules = spec.rules
        self.stop = spec.stop
        self.group_size = group_size
        self._builder = DrawBuilder(spec, group_size)
        # Whether an epoch has the length that it would have without `repeats`, and so ends early.
        self._is_truncated = spec.rules.truncate_repeats and spec.rules.repeats > 1
        self._epoch_draws: LRUCache[object, EpochDraws] = LRUCache(2)
        # Seeking goes through all earlier epochs, and most of them have the same items.
        self._items: LRUCache[tuple[EpochDraws, int], tuple[Ints, Ints]] = LRUCache(1)
        self._amount_ends: LRUCache[tuple[EpochDraws, int], int] = LRUCache(1)

    def first(self, world: int) -> Position:
        """Return the start of the run."""
        if self.earlier is None:
            return self._new_stream(world, 0, 0, 0, Tally())
        steps, _, given, unfinished = self.earlier
        spec = self.spec
        if self.stop.amount and (earlier_amount := given.total(self.stop.name)) >= self.stop.amount:
            raise ConfigError(
                f"after goes on from a run that has had {earlier_amount:,} {self.stop.name}, so "
                f"{self.stop.describe()} is reached already. It counts from the start of that run, "
                f"so add those to the {self.stop.name} that this mix should give"
            )
        is_capped = np.isfinite(spec.max_passes)
        given = given.without_passes(unfinished, itertools.compress(spec.names, is_capped))
        given = given.plus(spec, used=items_used_before(spec, self._first_change) * is_capped)
        return self._new_stream(world, 0, steps * self.group_size, 0, given)

    def _new_stream(
        self, world: int, epoch: int, batches_before: int, generation: int, given: Tally
    ) -> Position:
        """Return the start of a new stream, before which the run has `given` so much."""
        change = None if epoch else self._first_change
        generation = self._own_generation(generation)
        start = Position(epoch, 0, 0, 0, batches_before, generation, change, given)
        return self.with_end(start, world)

    @cached_property
    def _first_change(self) -> Change | None:
        """The passes that an earlier run has left unfinished, as a change before batch 0."""
        subsets = self.spec.subsets
        if not any(subset.unused for subset in subsets):
            return None
        return Change(0, {subset.name: Pass.first(subset) for subset in subsets})

    def _own_generation(self, generation: int) -> int:
        """Keep a run from repeating the orders that an earlier one had with the same seed."""
        return key_of(generation, self.earlier.steps) if self.earlier else generation

    def is_first_stream(self, position: Position) -> bool:
        """Return whether the passes have never been started afresh since the start of the run."""
        return position.is_first_stream(self.stop, self._own_generation(0))

    def steps_of_earlier_run(self, epoch: int) -> int:
        """Return how many steps of an epoch an earlier run has taken. Only the first has any."""
        if epoch or not self.earlier:
            return 0
        steps = self.earlier.steps_in_epoch
        return 0 if self.stop.steps and self.stop.steps <= steps else steps

    def with_end(self, position: Position, world: int) -> Position:
        """Return the start of an epoch, with the end that this spec and world size give it."""
        if self.stop.amount:
            end_of_run = self._end_by_amount(position, self.stop.amount)
            return replace(position, end=max(end_of_run, position.next))
        end = self._end_of_first_passes(position) or self.epoch_draws(position).end
        length = NEVER if self.stop.endless else end.all_batches
        if self.stop.steps:
            steps = self.stop.steps - self.steps_of_earlier_run(position.epoch)
            length = min(steps * world, NEVER)
        elif not self.rules.truncate_repeats:
            length = min(length * self.rules.repeats, NEVER)
        position = replace(position, end=position.start + length)
        # A run whose caps allow no further epoch must still be able to end, and to save its state.
        if self.steps_left(position, world) or self.spec.has_caps:
            return position
        if self._first_change and not position.epoch:
            raise ConfigError(
                f"after leaves {length} batches for the first epoch under stop: {self.stop.name}, "
                f"and a step takes {world}. Use stop: total, whose passes go on across epochs"
            )
        raise self._no_steps(end, length, world)

    def _end_by_amount(self, position: Position, amount: int) -> int:
        """Return the first batch before which the run has given so many tokens or samples.

        If the caps do not allow so many, that is a batch beyond them, which `can_fill` refuses.
        """
        unit = self.stop.name
        missing = max(0, amount - position.given.total(unit))
        epoch_draws = self.epoch_draws(position)
        capacity = epoch_draws.capacity
        scaled_sizes = [scale.batch_size for scale in epoch_draws.scales]
        largest_batch = max(scaled_sizes, default=self.spec.amount_in_batch(unit))
        earliest = position.origin + ceil_div(missing, largest_batch)

        def is_enough(later: int) -> bool:
            batch = earliest + later
            if capacity and batch > capacity.batches * self.rules.repeats:
                return True
            delivered, _ = self._items_between(position, position.origin, batch)
            return int(delivered.sum()) * self.spec.amount_in_item(unit) >= missing

        key = epoch_draws, missing
        if key not in self._amount_ends:
            self._amount_ends[key] = earliest + first_true(is_enough)
        return self._amount_ends[key]

    def has_ended(self, position: Position) -> bool:
        """Return whether the run has given all tokens or samples that its stop asks for."""
        return bool(self.stop.amount) and position.next >= position.end

    def _no_steps(self, end: End, length: int, world: int) -> ConfigError:
        subset = int(np.argmin(self.spec.sizes)) if end.constraining is None else end.constraining
        return ConfigError(
            f"an epoch has no steps: subset {self.spec.names[subset]!r} "
            f"({self.spec.sizes[subset]} samples) ends it after {length} batches, and a step takes "
            f"{world}. Use stop: up_down, a smaller batch_size, or other weights"
        )

    def _end_of_first_passes(self, position: Position) -> End | None:
        """Return where `total` ends an epoch that an earlier run has begun, if this is one."""
        is_begun = self.stop.name == "total" and self.steps_of_earlier_run(position.epoch)
        if not is_begun or position.change is None:
            return None
        spec = self.spec
        whole = self.epoch_draws(position)
        earlier_draws = position.change.progress(spec).draws
        needed = np.where(spec.largest_shares > 0, spec.draws_per_pass, earlier_draws)
        end = self._builder.end_of(whole.draws, needed, whole.shares)
        return end if 0 < end.batches < whole.end.batches else None

    def can_fill(self, position: Position, world: int) -> bool:
        """Return whether `max_passes` leaves enough for the rest of a position's epoch."""
        if not self.spec.has_caps:
            return True
        steps = self.steps_left(position, world)
        if not steps:
            return position.next > position.start
        return steps <= self._steps_within_caps(position, world)

    def _steps_within_caps(self, position: Position, world: int) -> int:
        """Return how many steps can follow a position before there is nothing left to draw."""
        capacity = self.epoch_draws(position).capacity
        if capacity is None:
            return 2 * NEVER
        batches = capacity.all_batches if self.stop.down_samples else capacity.batches
        return max(0, batches * self.rules.repeats - position.next) // world

    def check_caps(self, position: Position, world: int) -> None:
        """Refuse to go on from a position unless `can_fill`. All ranks do that alike."""
        if self.can_fill(position, world):
            return
        end = self.epoch_draws(position).end
        steps = self.steps_left(position, world)
        if not steps and end.constraining is not None:
            raise self._no_steps(end, position.end - position.start, world)
        possible = self._steps_within_caps(position, world) if steps else 0
        needed = f"stop: {self.stop.name} asks for more"
        if self.stop.amount:
            in_all = self.given_at(position, position.next + possible * world).total(self.stop.name)
            needed = (
                f"the run then has {in_all:,} {self.stop.name}, short of {self.stop.describe()}"
            )
        elif self.stop.continuous and not self.stop.endless:
            needed = f"it takes {steps:,}"
        capped = [subset.name for subset in self.spec.subsets if subset.max_passes]
        cure = f"end the run before epoch {position.epoch}"
        if self.stop.amount:
            cure = f"stop after fewer {self.stop.name}"
        elif not position.epoch or position.next > position.start:
            cure = "shorten the epoch. stop: down ends one where the caps do"
        raise ConfigError(
            f"max_passes of {first_few(map(repr, capped))} leaves data for {possible:,} more steps "
            f"of epoch {position.epoch}, and {needed}. Raise max_passes, give weight to a subset "
            f"without it, or {cure}"
        )

    def last_batches(self, position: Position) -> Ints:
        """Return the batch in which each subset reaches its cap, in the stream of a position.

        That is -1 if it had before the present draws began, and `NEVER` if it never does.
        """
        change = position.change
        left = draws_left(self.spec, change, position.given)
        capped = np.flatnonzero(left < UNCAPPED)
        if not self.stop.each_once:  # which pads a step of synced ranks
            left -= left % self._builder.synced_ranks
        last_draw = left - 1 + (change.progress(self.spec).draws if change else 0)
        epoch_draws = self.epoch_draws(position)
        if epoch_draws.padding_from is not None:
            capped = capped[last_draw[capped] < epoch_draws.padding_from[capped]]
        batches = np.full_like(left, NEVER)
        batches[capped], _ = epoch_draws.draws.when(capped, np.maximum(last_draw[capped], 0))
        is_reached = batches < NEVER // 2 // self.rules.repeats
        last_copies = np.where(is_reached, (batches + 1) * self.rules.repeats - 1, NEVER)
        return np.where(left > 0, last_copies, -1)

    def steps_left(self, position: Position, world: int) -> int:
        """Return how many batches each rank gets from a position to the end of its epoch."""
        batches = max(0, position.end - position.next)
        return batches // world if self.stop.down_samples else ceil_div(batches, world)

    def next_epoch(self, position: Position, world: int) -> Position:
        """Return the start of the next epoch."""
        if self.stop.amount:
            raise ConfigError(
                f"{self.stop.describe()} makes the whole run one epoch, so nothing comes after "
                "epoch 0. For several epochs, use stop: {steps: N}"
            )
        epoch = position.epoch + 1
        if self.stop.endless:
            if position.next == position.start:  # there is no place to go on from
                batches_before = position.batches_before + position.next
                given = self.given_at(position)
                return self._new_stream(world, epoch, batches_before, epoch, given)
            position = replace(position, end=position.next)
        end = position.next + self.steps_left(position, world) * world
        if not self.stop.continuous:
            steps = self.steps_left(replace(position, next=0), self.group_size)
            batches_before = position.batches_before + steps * self.group_size
            return self._new_stream(world, epoch, batches_before, 0, self.given_at(position, end))
        following = replace(position, epoch=epoch, start=end, next=end)
        if self._scales(epoch) != self._scales(position.epoch):
            return self.restart_passes(following, world, self.given_at(position, end))
        return self.with_end(following, world)

    def given_at(self, position: Position, batch: int | None = None) -> Tally:
        """Return what the run has given before a position, or before a `batch` of its stream."""
        batch = position.next if batch is None else batch
        origin = position.origin
        if batch == origin:
            return position.given
        key = self.epoch_draws(position), batch
        items = self._items.get(key)
        if items is None:
            items = self._items[key] = self._items_between(position, origin, batch)
        return position.given.plus(self.spec, *items)

    def used_in_stream(self, position: Position) -> Ints:
        """Return the `items_used` before a position, since the passes were last started afresh."""
        draws = self.epoch_draws(position).count(ceil_div(position.next, self.rules.repeats))
        return items_used(self.spec, position.change, draws)

    def _items_between(self, position: Position, origin: int, batch: int) -> tuple[Ints, Ints]:
        """Return the items that are delivered and used from the start of the draws to a batch."""
        spec = self.spec
        repeats = self.rules.repeats
        count = self.epoch_draws(position).count
        # Under `repeats`, only some copies of the latest batch may have come.
        finished, copies = divmod(batch, repeats)
        draws = np.array(
            [count(origin // repeats), count(finished), count(finished + bool(copies))]
        )
        at_origin, of_finished, of_begun = items_delivered(spec, position.change, draws)
        delivered = (of_finished - at_origin) * repeats + (of_begun - of_finished) * copies
        used_at_origin, _, used = items_used(spec, position.change, draws)
        return delivered, used - used_at_origin

    def seek_epoch(self, epoch: int, world: int, origin: Position | None = None) -> Position:
        """Return the start of `epoch`, reached from `origin` or else from the very beginning."""
        position = origin or self.first(world)
        while position.epoch < epoch:
            position = self.next_epoch(position, world)
        return position

    def restart_passes(self, position: Position, world: int, given: Tally) -> Position:
        """Return the start of an epoch as a new stream, because the draws have changed.

        Every subset then starts a new pass. `given` is what the run has given until then.
        """
        generation = position.epoch if self.stop.continuous else 0
        batches_before = position.batches_before + position.start
        return self._new_stream(world, position.epoch, batches_before, generation, given)

    def carry_on(
        self,
        position: Position,
        passes: Mapping[str, Pass],
        history: History | None,
        batch_ratio: Fraction,
        world: int,
    ) -> Position:
        """Return the position at which this spec takes over from another, and keeps its passes.

        Args:
            position: Where the other spec has come to. Its `given` is that up to there, but
                without the `items_used` of the stream, which the `passes` stand for.
            passes: The passes that it has left unfinished, by subset.
            history: The plans that have led to them, if those are to be saved.
            batch_ratio: How many new batches hold the samples of an old one. An epoch of a fixed
                length keeps its number of samples.
            world: The number of ranks.
        """
        rules = self.rules
        # Batches keep their numbers, and so their lanes. But new draws cannot start in the middle
        # of the batches that share a draw.
        sharing_a_draw = rules.repeats
        if rules.sync_ranks or rules.scales:
            sharing_a_draw *= self.group_size
        first = ceil_div(position.next, sharing_a_draw) * sharing_a_draw

        batches_done = math.ceil((position.next - position.start) * batch_ratio)
        batches_left = NEVER
        if not self.stop.endless:
            batches_left = math.ceil((position.end - position.next) * batch_ratio)
        change = Change(first, passes, history)
        changed = replace(
            position,
            start=first - batches_done,
            end=first + batches_left,
            next=first,
            batches_before=position.batches_before + position.next - first,
            change=change,
            given=position.given.plus(self.spec, used=items_used_before(self.spec, change)),
        )
        if self.stop.continuous:
            keeps_end = batches_done and not self.stop.amount
            return changed if keeps_end else self.with_end(changed, world)
        by_rule = self.epoch_draws(changed).end.all_batches * rules.repeats
        end = max(first, min(by_rule, NEVER))
        return replace(changed, end=min(end, changed.end) if self._is_truncated else end)

    def slice_cut(self, position: Position) -> End | None:
        """Return the draw at which a position's epoch stops using its passes, if it does."""
        if self.stop.continuous:
            return None
        end = self.epoch_draws(position).end
        if self.rules.draws_by_rank:  # a batch of padding then has neighbours, not a whole window
            return End(ceil_div(end.all_batches, self.group_size) * self.group_size)
        return End(ceil_div(end.batches, self.rules.repeats)) if self._is_truncated else end

    def epoch_draws(self, position: Position) -> EpochDraws:
        """Return the draws of the stream that a position lies in."""
        change = position.change
        # All streams that start after the schedule's last stage have the same draws.
        last_time, _ = self.spec.schedule[-1]
        elapsed = min(self._elapsed(position), Fraction(last_time))
        scales = self._scales(position.epoch)
        left = draws_left(self.spec, change, position.given) if self.spec.has_caps else None
        key = (elapsed, scales, change, None if left is None else left.tobytes())
        if key not in self._epoch_draws:
            self._epoch_draws[key] = self._builder.build(elapsed, scales, change, left)
        return self._epoch_draws[key]

    def _elapsed(self, position: Position) -> Fraction:
        """Return the schedule's steps, tokens or samples before the draws of a position begin."""
        if self.spec.stage_unit == "step":
            return Fraction(position.batches_before + position.origin, self.group_size)
        return Fraction(position.given.total(self.spec.stage_unit))

    def step_at(self, time: int, position: Position) -> int:
        """Return the step of a place in the schedule, as if all steps were those of a position."""
        if self.spec.stage_unit == "step":
            return time
        steps_away = math.ceil((time - self._elapsed(position)) / self._builder.step_length)
        steps_before = (position.batches_before + position.origin) // self.group_size
        return max(0, steps_before + steps_away) if time else 0

    def _scales(self, epoch: int) -> tuple[Scale, ...]:
        return self.rules.scales(epoch) if self.rules.scales else ()
