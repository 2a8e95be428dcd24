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
    spec, settings, position = mix.blend(run.edits).spec, mix.settings, run.position
    epoch_draws = mix.epochs(run.edits, run.layout.group_size).epoch_draws(position)
    steps = NEVER_STEPS if spec.stop.endless else mix.steps_left(run, world)

    everyone = np.arange(len(spec.names))
    first, last = position.next // settings.repeats, ceil_div(position.next + steps * world, settings.repeats)
    short = epoch_draws.end.extra and last > epoch_draws.end.batches
    ends = epoch_draws.draws.count(everyone, *(epoch_draws.end if short else (last,)))
    if spec.stop.each_once:
        ends = np.minimum(ends, spec.draws_per_pass)
    starts = np.minimum(ends, epoch_draws.draws.count(everyone, first))

    def samples_in(draws: Ints) -> Ints:
        per_pass = np.minimum(spec.sizes, spec.draws_per_pass * spec.samples_per_draw)
        return draws // spec.draws_per_pass * per_pass + draws % spec.draws_per_pass * spec.samples_per_draw

    return Stretch(steps, ends - starts, samples_in(ends) - samples_in(starts))
