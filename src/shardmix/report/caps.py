"""Works out when each subset reaches its `max_passes`, and the shares from then on."""

from typing import NamedTuple

import numpy as np

from shardmix.mixture.stream_state import StreamState
from shardmix.plan.draws import NEVER
from shardmix.util.arrays import Floats, Ints

# Where passes start afresh, each epoch is planned for itself. So many caps in all are planned.
_MOST_PLANNED_CAPS = 1000
_MOST_EPOCHS = 100
_BEFORE = -1  # the step of a cap that was reached before the present draws began


class CapReached(NamedTuple):
    """Some subsets that have their last draws in one step."""

    step: int | None  # counted as a schedule does. None if that was before the latest change
    subsets: list[int]
    shares: Floats  # of all subsets, after that step


def caps_reached(state: StreamState, world: int) -> list[CapReached]:
    """Return the caps that the run reaches if nothing is changed, in the order of their steps."""
    spec = state.mixture.spec
    if not spec.has_caps:
        return []
    steps = _last_steps(state, world)
    found = []
    for step in np.unique(steps[steps < NEVER]).tolist():
        next_step = state.step if step == _BEFORE else step + 1
        shares = state.scheduled_shares(next_step) * (steps > step)
        subsets = np.flatnonzero(steps == step).tolist()
        known_step = None if step == _BEFORE else step
        found.append(CapReached(known_step, subsets, shares / (shares.sum() or 1)))
    return found


def _last_steps(state: StreamState, world: int) -> Ints:
    """Return the step in which each subset reaches its cap, or `NEVER` if that is not in sight."""
    epochs = state.epochs
    position = state.position
    is_capped = np.isfinite(epochs.spec.max_passes)
    steps = np.full(len(is_capped), NEVER)
    goes_on = epochs.stop.continuous and not epochs.stop.amount  # with the same draws, for ever
    for _ in range(int(np.clip(_MOST_PLANNED_CAPS // is_capped.sum(), 1, _MOST_EPOCHS))):
        batches = epochs.last_batches(position)
        end = position.next + epochs.steps_left(position, world) * world
        is_new = (steps == NEVER) & (batches < (NEVER if goes_on else end))
        in_run = (position.batches_before + batches) // epochs.group_size
        steps[is_new] = np.where(batches < 0, _BEFORE, in_run)[is_new]
        is_done = epochs.stop.continuous or (steps[is_capped] < NEVER).all()
        if is_done or not epochs.can_fill(position, world):
            break
        position = epochs.next_epoch(position, world)
    return steps
