"""Where epochs start and end in the global stream, and how a position moves through them."""

from dataclasses import dataclass, replace

import numpy as np
from cachetools import LRUCache

from shardmix.errors import ConfigError
from shardmix.plan import draw_table
from shardmix.plan.draw_table import DrawTable
from shardmix.plan.draws import NEVER, Draws, Joined, Synced, Timeline
from shardmix.plan.randomness import key_of
from shardmix.plan.scales import Scale, scale_table
from shardmix.plan.spec import Recipe
from shardmix.plan.stop import End, coverage_end, first_shortage, first_true
from shardmix.util.arrays import Floats, ceil_div

STAIR_TABLE = 2**18  # picks for a stretch of weights that is short or one of many


@dataclass(frozen=True)
class Position:
    """A place in the global stream, counted in batches. It is the same on every rank."""

    epoch: int
    start: int  # the epoch's first batch
    end: int  # the epoch's end, before it is rounded to whole steps
    next: int  # the first batch not yet delivered
    clock: int = 0  # the batches before batch 0 of this stream, which a schedule counts too
    era: int = 0  # tells this stream from those before a change of weights, scales or samples


@dataclass(frozen=True)
class Course:
    """The draws of one stream, and the end that its stop rule gives."""

    draws: Draws
    scales: tuple[Scale, ...]
    shares: Floats  # at the stream's start
    end: End
    constraining: int | None = None


class Epochs:
    """Epoch arithmetic for one recipe. `group` is the world size that steps were first planned for."""

    def __init__(self, recipe: Recipe, group: int) -> None:
        self.recipe, self.rules, self.stop, self.group = recipe, recipe.rules, recipe.stop, group
        self._tables: LRUCache[object, DrawTable] = LRUCache(len(recipe.stairs) + 1)
        self._courses: LRUCache[object, Course] = LRUCache(2)

    def first(self, world: int, epoch: int = 0, clock: int = 0, era: int = 0) -> Position:
        """The start of a new stream."""
        return self.fitted(Position(epoch, 0, 0, 0, clock, era), world)

    def fitted(self, position: Position, world: int) -> Position:
        """The start of an epoch, with the end that this recipe and world size give it."""
        course = self.course(position)
        length = NEVER if self.stop.rule == "never" else course.end.batches + bool(course.end.extra)
        if self.stop.steps:
            length = min(self.stop.steps * world, NEVER)
        elif not self.rules.truncate_repeats:
            length = min(length * self.rules.repeats, NEVER)
        position = replace(position, end=position.start + length)
        if not self.steps_left(position, world):
            subset = int(np.argmin(self.recipe.sizes)) if course.constraining is None else course.constraining
            raise ConfigError(
                f"an epoch has no steps: subset {self.recipe.names[subset]!r} ({self.recipe.sizes[subset]} samples) "
                f"ends it after {length} batches, and a step takes {world}. Use stop: up_down, a smaller batch_size, "
                "or other weights"
            )
        return position

    def steps_left(self, position: Position, world: int) -> int:
        left = max(0, position.end - position.next)
        return left // world if self.stop.rule == "down" else ceil_div(left, world)

    def following(self, position: Position, world: int) -> Position:
        """The start of the next epoch."""
        epoch = position.epoch + 1
        if self.stop.rule == "never":
            if position.next == position.start:  # there is no place to go on from
                return self.first(world, epoch, position.clock + position.next, era=epoch)
            position = replace(position, end=position.next)
        if not self.stop.continuous:
            steps = self.steps_left(replace(position, next=0), self.group)
            return self.first(world, epoch, position.clock + steps * self.group)
        start = position.next + self.steps_left(position, world) * world
        after = replace(position, epoch=epoch, start=start, next=start)
        same_scales = self._scales(epoch) == self._scales(position.epoch)
        return self.fitted(after, world) if same_scales else self.restarted(after, world)

    def restarted(self, position: Position, world: int) -> Position:
        """The start of an epoch in which every subset starts a new pass, because the draws have changed."""
        era = position.epoch if self.stop.continuous else 0
        return self.first(world, position.epoch, position.clock + position.start, era)

    def grafted(self, position: Position) -> Position:
        """The rest of a started epoch as a new stream, after a resume with other weights or subsets.

        The epoch keeps its end, unless `down` would repeat a sample before that.
        """
        done, era = position.next - position.start, key_of(position.era, position.epoch, position.next)
        rest = Position(position.epoch, -done, position.end - position.next, 0, position.clock + position.next, era)
        if self.stop.rule != "down":
            return rest
        return replace(rest, end=min(rest.end, self.course(rest).end.batches * self.rules.repeats))

    def walk(self, epoch: int, world: int, origin: Position | None = None) -> Position:
        """The start of `epoch`, reached from `origin` or from the very beginning."""
        position = origin or self.first(world)
        while position.epoch < epoch:
            position = self.following(position, world)
        return position

    def course(self, position: Position) -> Course:
        per_step = self.group * self.rules.repeats
        clock = min(position.clock, self.recipe.stairs[-1][0] * self.group + per_step)  # later ones are all alike
        key = (clock, self._scales(position.epoch))
        if key not in self._courses:
            self._courses[key] = self._course(*key)
        return self._courses[key]

    def _scales(self, epoch: int) -> tuple[Scale, ...]:
        scales = self.rules.scales
        if scales is None:
            return ()
        if self.stop.rule == "once":
            return (Scale(*scales.base, self.rules.batch_size),)
        return scale_table(scales, self.rules.batch_size, epoch)

    def _course(self, clock: int, scales: tuple[Scale, ...]) -> Course:
        recipe, rules = self.recipe, self.rules
        sync = self.group if rules.sync_ranks else 1
        draws: Draws
        if self.stop.rule == "once":
            shares, units = recipe.stairs[0][1], ceil_div(recipe.units, sync)
            draws = Joined(units, recipe.width)
            if rules.shuffle:
                tables, lengths = zip(*draw_table.exact_tables(units, recipe.width, key_of(rules.seed, "once")))
                draws = Timeline([0, *lengths[:-1]], tables)
        else:
            draws, shares = self._timeline(clock, scales, sync)
        if sync > 1:
            draws = Synced(draws, sync)
        end, constraining = self._end(draws, shares, sync)
        return Course(draws, scales, shares, End(end.batches) if rules.drop_last else end, constraining)

    def _timeline(self, clock: int, scales: tuple[Scale, ...], sync: int) -> tuple[Timeline, Floats]:
        """The schedule's stairs that lie ahead of `clock`, each starting on a whole step."""
        recipe, rules = self.recipe, self.rules
        per_step = self.group * rules.repeats
        ahead = {
            max(0, ceil_div(step * self.group - clock, per_step)) * self.group // sync: number
            for number, (step, _) in enumerate(recipe.stairs)
        }
        size = draw_table.table_size(int(recipe.units.sum()), recipe.smallest_share)
        tables = []
        for number in ahead.values():
            step, shares = recipe.stairs[number]
            ends = number + 1 < len(recipe.stairs)
            batches = (
                ceil_div(recipe.stairs[number + 1][0] - step, rules.repeats) * self.group // sync if ends else None
            )
            key = (number, scales)
            if key not in self._tables:
                self._tables[key] = draw_table.weighted_table(
                    shares,
                    [scale.batch_size for scale in scales] or [recipe.width],
                    size=min(size, max(STAIR_TABLE, int(100 / recipe.smallest_share))) if ends else size,
                    even=rules.draws == "even",
                    group=self.group,
                    batches=batches,
                    key=key_of(rules.seed, "draws", number),
                )
            tables.append(self._tables[key])
        return Timeline(list(ahead), tables), recipe.stairs[ahead[0]][1]

    def _end(self, draws: Draws, shares: Floats, sync: int) -> tuple[End, int | None]:
        units, width, rule = self.recipe.units, self.recipe.width, self.stop.rule
        if rule == "down":
            return first_shortage(draws, units)
        if rule in ("up_down", "all_exhausted"):
            return coverage_end(draws, units, shares, self.stop.up_down if rule == "up_down" else None), None
        if rule == "once":
            return End(*divmod(int(ceil_div(units, sync).sum()) * sync, width)), None
        if rule == "total":
            # The first batch count that holds all samples, or under drop_last the last that does not hold more.
            subsets, spare = np.arange(len(units)), int(self.rules.drop_last)
            return End(first_true(lambda n: draws.count(subsets, n).sum() >= units.sum() + spare) - spare), None
        return End(NEVER), None
