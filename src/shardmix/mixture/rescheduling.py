"""Keeps a schedule's place in the run when `adapt` changes how many samples a step holds.

The stages and the end of the run have to move together. Otherwise a final anneal would start too
early, or never come. Stages in tokens or samples need no moving, since the plan finds their steps
from what the run has given.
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
    """Return the mixture with each stage moved to where it lay in the samples of the earlier run.

    A stage that the user has added or moved since is left as it is written, and counts the steps
    that the run really takes.

    Args:
        mixture: The mixture that takes over.
        group_size: The new number of ranks in a step.
        earlier: The epochs of the saved run.
        position: The saved position.
    """
    if mixture.spec.stage_unit != "step":
        position.given.total(mixture.spec.stage_unit)  # this refuses a run that does not know it
        return mixture.with_overrides(replace(mixture.overrides, moved_stages=()))
    times = [stage[:2] for stage in mixture.spec.stages]
    earlier_times = []
    if earlier.spec.stage_unit == "step":
        earlier_times = [stage[:2] for stage in earlier.spec.stages]
    pairs = enumerate(zip(times, earlier_times))
    unchanged = [number for number, (time, earlier_time) in pairs if time == earlier_time]
    now = Fraction(position.batches_before + position.next, earlier.group_size)
    if all(sum(times[number]) <= now for number in unchanged):  # these stages are over
        return _with_times(mixture, times)

    batch_ratio = batch_stretch(earlier, mixture.epochs(group_size))
    step_ratio = batch_ratio * Fraction(earlier.group_size, group_size)  # new steps per earlier one
    scaled_until = _last_scaled_step(earlier, position, now)

    def moved(step: int) -> int:
        if scaled_until is None:
            return round(now + (step - now) * step_ratio)
        scaled_steps = min(Fraction(step), scaled_until) - now
        return round(step + scaled_steps * (step_ratio - 1))

    if scaled_until != now:
        for number in unchanged:
            step, ramp = times[number]
            times[number] = moved(step), moved(step + ramp) - moved(step)
    return _with_times(mixture, times)


def _last_scaled_step(earlier: Epochs, position: Position, now: Fraction) -> Fraction | None:
    """Return the earlier step up to which the run keeps its samples. None if it keeps all.

    Up to there it takes another number of steps. Beyond it, the length of the run is a number of
    steps of whatever size.
    """
    if earlier.stop.endless or not now:
        return now
    if not earlier.stop.steps:  # the data or an amount decides the length of every epoch
        return None
    if position.next == position.start:
        return now
    return Fraction(position.batches_before + position.end, earlier.group_size)


def _with_times(mixture: Mixture, times: list[tuple[int, int]]) -> Mixture:
    """Return the mixture with these steps and ramps for its stages."""
    schedule = mixture.settings.schedule
    stages = [MovedStage(stage.start, stage.ramp, *time) for stage, time in zip(schedule, times)]
    for first, second in pairwise(stages):
        if second.step < first.step + first.ramp:
            raise StateError(
                f"schedule: the stages at the steps {first.configured_step} and "
                f"{second.configured_step} would overlap. The size of a step has changed in this "
                f"run, so they start at the steps {first.step} and {second.step}. Write both as "
                "steps that the run will really take"
            )
    any_moved = any((stage.start, stage.ramp) != time for stage, time in zip(schedule, times))
    moved_stages = tuple(stages) if any_moved else ()
    return mixture.with_overrides(replace(mixture.overrides, moved_stages=moved_stages))
