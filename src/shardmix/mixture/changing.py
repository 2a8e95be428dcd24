"""Hands a running stream over to another mixture, and keeps each subset's pass."""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from shardmix.errors import ConfigError
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.replaying import history_after
from shardmix.mixture.shares import stage_weights
from shardmix.mixture.stream_state import StreamState
from shardmix.plan.epochs import Epochs, Position
from shardmix.plan.passes import Pass
from shardmix.plan.plan import Layout, Plan
from shardmix.plan.tally import Tally
from shardmix.plan.weights import Weight
from shardmix.util.arrays import Ints, ceil_div

# An epoch under `down` that is expected to last so many steps surely has at least one.
_SURELY_ENOUGH_STEPS = 100


def reweighted(
    state: StreamState, latest: Mixture, weights: Any, world: int
) -> tuple[StreamState, Mixture]:
    """Return the state with other weights from its next batch on, and `latest` with them too.

    Args:
        state: The position of the next batch.
        latest: The mixture with the overrides that wait for the next epoch.
        weights: What the user has passed to `reweight`.
        world: The world size.
    """
    if state.mixture.spec.stop.each_once:
        raise ConfigError(
            "reweight cannot go with stop: once, under which every sample comes once whatever its "
            "weight"
        )
    mixture = _with_weights(state.mixture, weights, state)
    overrides_wait = latest.overrides != state.mixture.overrides
    latest = _with_weights(latest, weights, state) if overrides_wait else mixture
    if mixture is state.mixture:
        return state, latest
    _refuse_empty_epochs(latest, state.layout.group_size, world)
    layout = mixture.layout_like(state.layout)
    changed = taken_over(state.epochs, state.layout, state.position, mixture, layout, {}, world)
    if changed.position.next > changed.position.start:  # or else the run may just have ended
        changed.check_caps(world)
    return changed, latest


def _with_weights(mixture: Mixture, weights: Any, state: StreamState) -> Mixture:
    """Return the mixture with some other weights, in which subsets at weight 0 are paused.

    A subset that is not named keeps the weight that its size or a schedule gives it at `state`.
    """
    asked = mixture.overrides.with_weights(weights, "reweight")
    if asked == mixture.overrides:
        return mixture
    _refuse_weights_of_buckets(mixture, asked.weights)
    overrides = replace(
        mixture.overrides,
        weights=_weights_at(mixture, state),
        # The subsets get weights now, which must not change how their splits are read.
        together={**mixture.overrides.together, **_shared_reads(mixture)},
    )
    overrides = overrides.with_weights(weights, "reweight")
    changed = mixture.with_overrides(overrides)
    paused = frozenset(mixture.spec.names) - changed.drawn_names
    return changed.with_overrides(replace(overrides, paused=paused))


def _refuse_weights_of_buckets(mixture: Mixture, weights: Mapping[str, Weight]) -> None:
    """Refuse a weight for one of the values of a split that are read as buckets of one subset."""
    for subset in mixture.subsets:
        weighted = [value.name for value in subset.shown if value.name in weights]
        if weighted and len(subset.shown) > 1:
            raise ConfigError(
                f"reweight: {weighted[0]!r} shares its reads and its pass with the other values of "
                f"{subset.name!r}. To weight them one by one in mid-epoch, start the run with "
                "share_reads: false on that subset"
            )


def _weights_at(mixture: Mixture, state: StreamState) -> dict[str, Weight]:
    """Return the weights at a state that come from overrides, a schedule or the subsets' sizes."""
    stages = stage_weights(mixture.settings, mixture.overrides)
    reached = sum(state.step_at(start) <= state.step for start, _, _ in mixture.spec.stages)
    scheduled = {
        name: weight for name, weight in stages[reached].items() if weight != stages[0].get(name)
    }
    return {**mixture.overrides.weights, **scheduled, **mixture.weights_by_size[reached]}


def _shared_reads(mixture: Mixture) -> dict[str, bool]:
    """Return, for each subset with `split_by`, whether its values share their reads."""
    return {
        subset.catalog.name: len(subset.shown) > 1
        for subset in mixture.subsets
        if mixture.settings.subsets[subset.catalog.name].split_by
    }


def _refuse_empty_epochs(mixture: Mixture, group_size: int, world: int) -> None:
    """Refuse a mixture whose epochs have no steps now, and not when the next epoch begins.

    Planning that epoch is slow, so it is done only if there is doubt.
    """
    spec = mixture.spec
    needed = spec.largest_shares * spec.draws_per_batch * world * _SURELY_ENOUGH_STEPS
    if spec.stop.down_samples and (spec.draws_per_pass < needed).any():
        mixture.epochs(group_size).first(world)


def taken_over(
    earlier: Epochs,
    earlier_layout: Layout,
    position: Position,
    mixture: Mixture,
    layout: Layout,
    old_shards: Mapping[str, Ints],
    world: int,
) -> StreamState:
    """Return the state in which a mixture goes on from a position of an earlier plan.

    Args:
        earlier: The epochs of the earlier plan.
        earlier_layout: Its layout.
        position: The position in it.
        mixture: The mixture that takes over.
        layout: The layout for that mixture.
        old_shards: For each subset that has grown, the present numbers of the shards that it had.
        world: The world size.
    """
    epochs = mixture.epochs(layout.group_size)
    # A schedule goes by steps, which may now be those of another number of ranks.
    earlier_batches = position.batches_before + position.next
    batches = ceil_div(earlier_batches * layout.group_size, earlier_layout.group_size)
    moved = replace(position, batches_before=batches - position.next)
    given = mixture.inherited(earlier.given_at(position), earlier.spec.names)
    passes_span_epochs = mixture.spec.stop.continuous and (position.next or position.change)
    if position.next == position.start and not passes_span_epochs:  # no pass has begun
        return StreamState(mixture, layout, epochs.restart_passes(moved, world, given))

    if layout.lanes == earlier_layout.lanes:
        layout = _with_earlier_blocks(layout, earlier_layout)
    unfinished = Plan(earlier, earlier_layout, position, range(0)).passes_at(position.next)
    passes = {}
    for subset in mixture.subsets:
        name = subset.name
        passes[name] = unfinished.get(name) or Pass.first(subset)
        if name in old_shards:
            sizes = layout.sizes[name]
            sequential = layout.is_sequential(subset)
            passes[name] = passes[name].with_more_shards(
                subset, old_shards[name], sizes, sequential, layout.lanes, layout.version
            )
    history = None
    # A replay would have only the present shards, and would give each new subset a whole pass.
    joining = [subset for subset in mixture.subsets if subset.name not in unfinished]
    if not old_shards and not any(subset.unused for subset in joining):
        history = history_after(earlier.spec, earlier_layout, position, mixture.spec, passes)
    if epochs.earlier:
        going_on = [subset.name for subset in joining if subset.unused]
        given = given.without_passes(epochs.earlier.unfinished, going_on)
    moved = replace(moved, given=_without_carried_passes(given, earlier, position, passes))
    carried = epochs.carry_on(moved, passes, history, batch_stretch(earlier, epochs), world)
    return StreamState(mixture, layout, carried)


def _without_carried_passes(
    given: Tally, earlier: Epochs, position: Position, passes: Mapping[str, Pass]
) -> Tally:
    """Take this stream's passes out of the tally at a position, for the subsets that go on.

    The new plan counts them again by its own sizes. So a subset that has grown has reached the end
    of its second pass when that ends, wherever in it the shards were added.
    """
    spec = earlier.spec
    goes_on = np.array([name in passes for name in spec.names])
    return given.plus(spec, used=-earlier.used_in_stream(position) * goes_on)


def _with_earlier_blocks(layout: Layout, earlier: Layout) -> Layout:
    """Keep each earlier block size that is within a factor of 2 of the new one.

    Blocks decide where the next pass starts to read.
    """
    sizes = dict(layout.sizes)
    for name in sizes.keys() & earlier.sizes.keys():
        window, block, _ = sizes[name]
        if block / 2 < earlier.sizes[name].block < block * 2:
            sizes[name] = earlier.sizes[name]._replace(window=window)
    return replace(layout, sizes=sizes)


def batch_stretch(earlier: Epochs, later: Epochs) -> Fraction:
    """Return how many later batches hold the samples of one earlier batch.

    This is an average over the subsets that are now drawn.
    """
    old, new = earlier.spec, later.spec
    if not new.rules.per_subset:
        return Fraction(old.rules.batch_size, new.rules.batch_size)
    old_by_name = dict(zip(old.names, old.items_per_draw))
    old_sizes = [old_by_name.get(name, size) for name, size in zip(new.names, new.items_per_draw)]
    old_mean = new.largest_shares @ old_sizes
    new_mean = new.largest_shares @ new.items_per_draw
    return Fraction(old_mean / new_mean).limit_denominator()
