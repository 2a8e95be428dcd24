"""Hands a running stream over to another mixture, and keeps each subset's pass."""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

from shardmix.errors import ConfigError
from shardmix.mixture.mixture import Mixture, stage_weights
from shardmix.mixture.stream_state import StreamState
from shardmix.plan.epochs import Epochs, Position
from shardmix.plan.passes import Pass
from shardmix.plan.plan import Layout, Plan
from shardmix.util.arrays import Ints, ceil_div

_SURELY_ENOUGH = (
    100  # steps that an epoch under `down` is expected to last. It then has at least one
)


def reweighted(
    state: StreamState, latest: Mixture, weights: Any, world: int
) -> tuple[StreamState, Mixture]:
    """The state with some other weights from its next batch on, and the same for the `latest` mixture."""
    if state.mixture.spec.stop.each_once:
        raise ConfigError(
            "reweight cannot go with stop: once, under which every sample comes once whatever its weight"
        )
    mixture = _with_weights(state.mixture, weights, state.step)
    others_wait = latest.overrides != state.mixture.overrides
    latest = _with_weights(latest, weights, state.step) if others_wait else mixture
    if mixture is state.mixture:
        return state, latest
    _refuse_empty_epochs(latest, state.layout.group_size, world)
    layout = mixture.layout(state.layout.lanes, state.layout.group_size, state.layout)
    return taken_over(
        state.epochs, state.layout, state.position, mixture, layout, {}, world
    ), latest


def _with_weights(mixture: Mixture, weights: Any, step: int) -> Mixture:
    """Subsets that are not named keep the weight that a schedule or their size gave them. Those at 0 are paused."""
    overrides = mixture.overrides
    if overrides.with_weights(weights, "reweight") == overrides:
        return mixture
    buckets = {
        value.name: own.name for own in mixture.subsets for value in own.shown if len(own.shown) > 1
    }
    for name in buckets.keys() & overrides.with_weights(weights, "reweight").weights.keys():
        raise ConfigError(
            f"reweight: {name!r} shares its reads and its pass with the other values of {buckets[name]!r}. To weight "
            "them one by one in mid-epoch, start the run with share_reads: false on that subset"
        )
    stages = stage_weights(mixture.settings, overrides)
    reached = sum(first_step <= step for first_step, _, _ in mixture.spec.stages)
    scheduled = {
        name: weight for name, weight in stages[reached].items() if weight != stages[0].get(name)
    }
    kept = {**overrides.weights, **scheduled, **mixture.weights_by_size[reached]}
    # The subsets get weights now, which must not change how their splits are read.
    together = {
        own.catalog.name: len(own.shown) > 1
        for own in mixture.subsets
        if mixture.settings.subsets[own.catalog.name].split_by
    }
    overrides = replace(
        overrides, weights=kept, together={**overrides.together, **together}
    ).with_weights(weights, "reweight")
    changed = mixture.with_overrides(overrides)
    drawn = {name for name, share in zip(changed.spec.names, changed.spec.largest_shares) if share}
    return changed.with_overrides(replace(overrides, paused=frozenset(mixture.spec.names) - drawn))


def _refuse_empty_epochs(mixture: Mixture, group_size: int, world: int) -> None:
    """Say so now, and not when the next epoch begins. Planning that epoch is slow, so it is done only if in doubt."""
    spec = mixture.spec
    needed = spec.largest_shares * spec.draws_per_batch * world * _SURELY_ENOUGH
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
    """The state in which `mixture` and `layout` go on from a position of the `earlier` plan.

    `old_shards` has, for each subset that has grown, the present numbers of the shards that it had.
    """
    epochs = mixture.epochs(layout.group_size)
    # A schedule goes by steps, which may now be those of another number of ranks.
    clock = ceil_div(
        (position.batches_before + position.next) * layout.group_size, earlier_layout.group_size
    )
    moved = replace(position, batches_before=clock - position.next)
    if position.next == position.start and not (
        mixture.spec.stop.continuous and (position.next or position.change)
    ):
        return StreamState(
            mixture, layout, epochs.restart_passes(moved, world)
        )  # no pass has begun

    if layout.lanes == earlier_layout.lanes:
        layout = _with_earlier_blocks(layout, earlier_layout)
    unfinished = Plan(earlier, earlier_layout, position, range(0)).passes_at(position.next)
    passes = {}
    for subset in mixture.subsets:
        name, own = subset.name, unfinished.get(subset.name, Pass())
        if name in old_shards:
            sizes, sequential = layout.sizes[name], layout.is_sequential(subset)
            own = own.with_more_shards(subset, old_shards[name], sizes, sequential, layout.lanes)
        passes[name] = own
    return StreamState(
        mixture, layout, epochs.carry_on(moved, passes, batch_stretch(earlier, epochs), world)
    )


def _with_earlier_blocks(layout: Layout, earlier: Layout) -> Layout:
    """Blocks decide where the next pass starts to read, so they stay while they are about right."""
    sizes = {}
    for name, (window, block) in layout.sizes.items():
        was = earlier.sizes[name][1] if name in earlier.sizes else block
        sizes[name] = window, was if block / 2 < was < block * 2 else block
    return replace(layout, sizes=sizes)


def batch_stretch(earlier: Epochs, later: Epochs) -> Fraction:
    """How many batches it now takes to hold the samples of one, on average over the subsets that are now drawn."""
    old, new = earlier.spec, later.spec
    if not new.rules.per_subset:
        return Fraction(old.rules.batch_size, new.rules.batch_size)
    had = dict(zip(old.names, old.samples_per_draw))
    sizes = [had.get(name, size) for name, size in zip(new.names, new.samples_per_draw)]
    return Fraction(
        new.largest_shares @ sizes / (new.largest_shares @ new.samples_per_draw)
    ).limit_denominator()
