"""How much of each subset lies between a position and the end of its epoch."""

from typing import NamedTuple

import numpy as np

from shardmix.mixture.cursor import Mix, Run
from shardmix.util.arrays import Ints, ceil_div

NEVER_STEPS = 10_000  # the stretch that is described under stop: never


class Stretch(NamedTuple):
    steps: int
    draws: Ints  # by subset, on all ranks together
    samples: Ints  # the same, without padding and before `repeats`


def stretch_ahead(mix: Mix, run: Run, world: int) -> Stretch:
    recipe, settings, position = mix.blend(run.edits).recipe, mix.settings, run.position
    course = mix.epochs(run.edits, run.layout.group).course(position)
    steps = NEVER_STEPS if settings.stop.rule == "never" else mix.steps_left(run, world)

    everyone = np.arange(len(recipe.names))
    first, last = position.next // settings.repeats, ceil_div(position.next + steps * world, settings.repeats)
    short = course.end.extra and last > course.end.batches
    ends = course.draws.count(everyone, *(course.end if short else (last,)))
    if settings.stop.rule == "once":
        ends = np.minimum(ends, recipe.units)
    starts = np.minimum(ends, course.draws.count(everyone, first))

    def samples_in(draws: Ints) -> Ints:
        per_pass = np.minimum(recipe.sizes, recipe.units * recipe.per_draw)
        return draws // recipe.units * per_pass + draws % recipe.units * recipe.per_draw

    return Stretch(steps, ends - starts, samples_in(ends) - samples_in(starts))
