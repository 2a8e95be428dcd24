"""Keeps a schedule's place in the run when `adapt` changes how many samples a step holds.

The stages and the end of the run have to move together, or a final anneal would start too early or never come.
"""

from dataclasses import replace
from fractions import Fraction
from itertools import pairwise

from shardmix.errors import StateError
from shardmix.mixture.changing import batch_stretch
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.overrides import MovedStage
from shardmix.plan.epochs import Epochs, Position


def rescheduled(mixture: Mixture, group_size: int, earlier: Epochs, position: Position) -> Mixture:
    """Return the mixture with its stages at the steps that now lie where they lay in the `earlier` plan.

    `group_size` is the new number of ranks in a step. A stage that the user has added or moved since is left as it is
    written, and counts the steps that the run really takes.
    """
    times = [stage[:2] for stage in mixture.spec.stages]
    earlier_times = [stage[:2] for stage in earlier.spec.stages]
    unchanged = [
        number for number, pair in enumerate(zip(times, earlier_times)) if pair[0] == pair[1]
    ]
    now = Fraction(position.batches_before + position.next, earlier.group_size)
    if any(sum(times[number]) > now for number in unchanged):
        stretch = batch_stretch(earlier, mixture.epochs(group_size)) * Fraction(
            earlier.group_size, group_size
        )
        stretched_until = _end_of_stretch(earlier, position, now)

        def moved(step: int) -> int:
            if stretched_until is None:
                return round(now + (step - now) * stretch)
            return round(step + (min(Fraction(step), stretched_until) - now) * (stretch - 1))

        if stretched_until != now:
            for number in unchanged:
                step, ramp = times[number]
                times[number] = moved(step), moved(step + ramp) - moved(step)
    return _with_times(mixture, times)


def _end_of_stretch(earlier: Epochs, position: Position, now: Fraction) -> Fraction | None:
    """The earlier step up to which the run keeps its samples, and so takes another number of steps. None for all of it.

    Beyond that step, the length of the run is a number of steps of whatever size.
    """
    if earlier.stop.endless or not now:
        return now
    if not earlier.stop.steps:  # the data decides the length of every epoch
        return None
    if position.next == position.start:
        return now
    return Fraction(position.batches_before + position.end, earlier.group_size)


def _with_times(mixture: Mixture, times: list[tuple[int, int]]) -> Mixture:
    schedule = mixture.settings.schedule
    stages = [MovedStage(stage.step, stage.ramp, *time) for stage, time in zip(schedule, times)]
    for first, second in pairwise(stages):
        if second.step < first.step + first.ramp:
            raise StateError(
                f"schedule: the stages at the steps {first.configured_step} and {second.configured_step} would "
                f"overlap. The size of a step has changed in this run, so they start at the steps {first.step} and "
                f"{second.step}. Write both as steps that the run will really take"
            )
    any_moved = any(
        (stage.step, stage.ramp) != (stage.configured_step, stage.configured_ramp)
        for stage in stages
    )
    return mixture.with_overrides(
        replace(mixture.overrides, moved_stages=tuple(stages) if any_moved else ())
    )
