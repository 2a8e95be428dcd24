"""Loads a saved state into a mix: checks that it fits, and says what to do if it does not."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from shardmix.config.rules import COUNTED_RULES
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, StateError
from shardmix.mixture.changing import taken_over
from shardmix.mixture.differences import setting_differences, subset_differences
from shardmix.mixture.earlier_plan import GO_ON_AFTER, RESTORE_FOLDER, earlier_data, earlier_plan
from shardmix.mixture.fingerprints import (
    Row,
    has_same_shards,
    rows_of,
    saved_access,
    shares_digest,
    short,
)
from shardmix.mixture.mixture import Mixture, configured_name
from shardmix.mixture.overrides import Overrides
from shardmix.mixture.rescheduling import rescheduled
from shardmix.mixture.saved_changes import restore_change
from shardmix.mixture.saved_tally import restore_tally
from shardmix.mixture.saving import SavedOverrides, SavedRun, corrupt_state
from shardmix.mixture.stream_state import StreamState, fitting_lanes
from shardmix.plan.epochs import Position
from shardmix.plan.plan import Layout
from shardmix.plan.spec import PlanSpec
from shardmix.util.text import printable

_ADAPT = "To go on with this mix and keep each subset's pass, pass adapt=True"
_NAME_THE_SHARDS = (
    "If the run read files that a folder or glob leaves out, such as those in _temporary, list all "
    "its shards in a text file, and set shards to that file"
)
_SHOWN_DIFFERENCES = 6


class _Comparison(NamedTuple):
    """How a mixture compares with a state."""

    rows: dict[str, Row]  # the saved subsets
    layout: Layout  # the mixture's, for the saved lanes and access
    differences: list[str]

    def saved_layout(self) -> Layout:
        """Return the layout with the saved shuffle sizes, if there are no differences."""
        sizes = {name: row.sizes for name, row in self.rows.items()}
        return replace(self.layout, sizes=sizes)


def load(present: Mixture, saved: SavedRun, world: int) -> tuple[StreamState, Mixture]:
    """Return the position that was saved, and the mixture for the next epoch."""
    _refuse_another_after(present, saved)
    if changed := setting_differences(present, saved):
        message = f"the state is from a mix with other settings: {'; '.join(changed.values())}"
        can_adapt = changed.keys() <= _adaptable_settings(present.settings, saved)
        raise StateError(f"{message}. {_ADAPT if can_adapt else GO_ON_AFTER}")
    mixture = _saved_mixture(_split_as_saved(present, saved), saved)
    comparison = _compare(mixture, saved)
    if comparison.differences:
        raise _another_mix(comparison.differences, _cures(mixture, saved, comparison))
    state = _resumed(mixture, saved, comparison)
    _check(state, world)
    if saved.era.next_edits is None:
        return state, mixture
    return state, _with_saved_overrides(mixture, saved, saved.era.next_edits)


def adapt(present: Mixture, saved: SavedRun, world: int, workers: int) -> StreamState:
    """Return the saved position, with each subset's pass carried into the `present` mixture.

    Its lanes are those that fit so many ranks and workers.
    """
    _refuse_another_after(present, saved)
    settings = present.settings
    changed = setting_differences(present, saved)
    adaptable = _adaptable_settings(settings, saved)
    if refused := [text for key, text in changed.items() if key not in adaptable]:
        raise StateError(
            "the state is from a mix with other settings, which cannot be adapted: "
            f"{'; '.join(refused)}. {GO_ON_AFTER}"
        )
    present = _split_as_saved(present, saved)
    overrides = replace(
        present.overrides,
        bounds=saved.era.edits.bounds,
        paused=_subsets_to_pause(present, saved),
        moved_stages=saved.era.edits.moved_stages,
    )
    mixture = _overridden(present, overrides)
    comparison = _compare(mixture, saved)
    rows = comparison.rows
    lanes, group_size = fitting_lanes(settings, world, workers)
    is_same = not changed and not comparison.differences and lanes == comparison.layout.lanes
    if is_same and StreamState(mixture, comparison.layout, saved.position()).fits(world):
        state = _resumed(mixture, saved, comparison)
        _check(state, world)
        return state

    data = earlier_data(mixture, saved, rows)
    epochs, earlier_layout = earlier_plan(mixture, saved, rows, data)
    position = saved_position(saved, mixture, epochs.spec, data)
    mixture = rescheduled(mixture, group_size, epochs, position)
    access = {name: earlier.sequential for name, earlier in data.items() if earlier.keeps_access}
    layout = mixture.layout(lanes, group_size, saved.order_version)
    layout = replace(layout, sequential={**layout.sequential, **access})
    old_shards = {name: earlier.shards for name, earlier in data.items() if earlier.has_grown}
    state = taken_over(epochs, earlier_layout, position, mixture, layout, old_shards, world)
    state.check_world(world, StateError)
    if state.position.next > state.position.start:  # or else the run may just have ended
        state.check_caps(world)
    return state


def _refuse_another_after(present: Mixture, saved: SavedRun) -> None:
    """Refuse a state unless its run began with the same file of used samples, or also with none."""
    used_file = present.opener.after
    if saved.era.after == (used_file and used_file.checksum):
        return
    if used_file is None:
        raise StateError(
            "the state is from a run that began with after. Set after to the same file as then"
        )
    which = "another file" if saved.era.after else "no such file"
    raise StateError(
        f"{used_file.description}: the state is from a run that began with {which}. To resume that "
        "run, set after as it was. To go on from this file, load no state"
    )


def saved_position(
    saved: SavedRun, mixture: Mixture, spec: PlanSpec, known: Collection[str]
) -> Position:
    """Return the saved position with its latest change and its tally.

    Args:
        saved: The state.
        mixture: The present mixture.
        spec: The saved run's plan.
        known: Those of its subsets that are still in the mix.
    """
    position = saved.position()
    try:
        change = restore_change(
            saved.era, spec.subsets, known, mixture, position, saved.order_version
        )
        position = replace(position, change=change)
        return replace(position, given=restore_tally(saved.era.given, spec, position))
    except (ConfigError, ValueError) as error:
        raise corrupt_state(error) from None
    except RecursionError:
        raise corrupt_state("a packed value of its era is nested too deeply") from None


def _resumed(mixture: Mixture, saved: SavedRun, comparison: _Comparison) -> StreamState:
    """Return the saved state of a mixture that does not differ from it."""
    position = saved_position(saved, mixture, mixture.spec, comparison.rows)
    return StreamState(mixture, comparison.saved_layout(), position)


def _adaptable_settings(settings: Settings, saved: SavedRun) -> set[str]:
    """Return the settings that may differ under `adapt`. Of `stop`, only its number may."""
    adaptable = {"batch_size", "lanes", "group_size", "shuffle_window"}
    saved_rule, _, _ = str(saved.keys.settings.get("stop")).partition(" ")
    if saved_rule == settings.stop.rule and saved_rule in COUNTED_RULES:
        adaptable.add("stop")
    return adaptable


def _compare(mixture: Mixture, saved: SavedRun) -> _Comparison:
    rows = saved.rows(mixture.spec.names)
    layout = mixture.layout(saved.keys.lanes, saved.keys.group, saved.order_version)
    if saved.keys.version == 1 and not rows.keys() >= set(mixture.spec.names):
        # Of two long names with the same key, version 1 saved only the later. The other subset is
        # taken to be as it is now.
        for number, (name, row) in enumerate(rows_of(mixture, layout).items()):
            if name not in rows and short(name) in saved.keyed_rows:
                rows[name] = row._replace(shares=shares_digest(mixture.spec.schedule, number))
        rows = dict(sorted(rows.items()))
    access = saved_access(mixture, layout, rows)
    layout = replace(layout, sequential={**layout.sequential, **access})
    return _Comparison(rows, layout, subset_differences(mixture, layout, rows, saved))


def _check(state: StreamState, world: int) -> None:
    """Refuse a position that this mixture cannot have, or cannot go on from on so many ranks."""
    position = state.position
    spec = state.mixture.spec
    ends_by_rule = not (spec.stop.continuous or position.change or position.generation)
    if ends_by_rule:
        start = replace(position, next=position.start)
        if position.end != state.epochs.with_end(start, 1).end:
            raise corrupt_state(f"its epoch does not end where stop: {spec.stop.name} ends it")
    cure = "" if state.mixture.settings.group_size else f". {_ADAPT}"
    state.check_world(world, StateError, cure)


def _split_as_saved(present: Mixture, saved: SavedRun) -> Mixture:
    """Make the values of each split share their reads, or stay apart, as they did in the state.

    A new run may decide otherwise: the shards may have an index now, and the order of version 2
    went by where they lay.
    """
    rows = saved.rows(present.shown_names)
    together = dict(present.overrides.together)
    for subset in present.subsets:
        name = subset.catalog.name
        if not present.settings.subsets[name].split_by:
            continue
        is_together = subset.name == name
        was_together = name in saved.named_rows
        was_apart = any(value.name in rows for value in subset.shown)
        # `reweight` gives all subsets weights, which would otherwise set the values apart.
        keeps_sharing = was_together and (saved.era.edits.weights or not is_together)
        if keeps_sharing or (is_together and was_apart):
            together[name] = was_together
    return _overridden(present, replace(present.overrides, together=together))


def _saved_mixture(present: Mixture, saved: SavedRun) -> Mixture:
    """Return the mixture with the overrides that were in force when the state was saved."""
    mixture = _with_saved_overrides(present, saved, saved.era.edits)
    # torch.distributed.checkpoint drops the overrides of version 1, so its users set them again
    # before they load.
    may_have_lost_overrides = saved.keys.version == 1 and saved.era.edits == SavedOverrides()
    if not may_have_lost_overrides or mixture is present:
        return mixture
    if _compare(mixture, saved).differences and not _compare(present, saved).differences:
        return present
    return mixture


def _with_saved_overrides(mixture: Mixture, saved: SavedRun, edits: SavedOverrides) -> Mixture:
    """Apply some saved overrides. The lists of `update_indices` are not saved, and so stay."""
    names = _names_of_listed_weights(mixture, saved, len(edits.weights)) if edits.weights else []
    weights = {name: weight for name, weight in zip(names, edits.weights) if weight is not None}
    overrides = replace(
        mixture.overrides,
        weights=weights | edits.value_weights,
        bounds=edits.bounds,
        paused=frozenset(edits.paused),
        moved_stages=edits.moved_stages,
    )
    return _overridden(mixture, overrides, f". {_ADAPT}")


def _names_of_listed_weights(mixture: Mixture, saved: SavedRun, count: int) -> list[str]:
    """Return the subsets that a saved list of so many weights belongs to."""
    names = list(saved.rows(mixture.opener.configured))
    choices = [names]
    if saved.keys.version == 1:
        # It lists the subsets of its config, and of those only the ones in use have rows.
        configured = sorted(mixture.settings.subsets)
        with_rows = saved.rows(sorted({*configured, *names}))
        in_use = {configured_name(mixture.settings, name) for name in with_rows}
        choices = [[name for name in configured if name in in_use], configured]
    for choice in choices:
        if len(choice) == count:
            return choice
    raise StateError(
        f"the state has weights for {count} subsets, and this mix has other subsets. {_ADAPT}"
    )


def _overridden(mixture: Mixture, overrides: Overrides, cure: str = "") -> Mixture:
    """Apply overrides that come from a state, so that a mistake in them is a StateError."""
    try:
        return mixture.with_overrides(overrides)
    except ConfigError as error:
        raise StateError(f"the weights in the state do not fit this mix: {error}{cure}") from None


def _subsets_to_pause(present: Mixture, saved: SavedRun) -> frozenset[str]:
    """Return the subsets of the state that the config still has, but at weight 0."""
    settings = present.settings
    if present.spec.stop.each_once:
        return frozenset()
    drawn = present.drawn_names
    # A subset that was saved whole may be split now.
    drawn |= {subset.catalog.name for subset in present.subsets if subset.name in drawn}
    saved_names = saved.rows(sorted({*settings.subsets, *present.spec.names}))
    return frozenset(name for name in saved_names.keys() - drawn if configured_name(settings, name))


def _cures(mixture: Mixture, saved: SavedRun, comparison: _Comparison) -> str:
    """Return the ways to go on from a state whose subsets differ from the mixture's."""
    rows = comparison.rows
    cures = []
    if cure := _aspect_cure(mixture, comparison):
        cures.append(cure)
    try:
        earlier_data(mixture, saved, rows)
        cures.append(_ADAPT)
    except StateError:
        by_catalog = {
            subset.catalog: rows[subset.name] for subset in mixture.subsets if subset.name in rows
        }
        changed = [side for side, row in by_catalog.items() if not has_same_shards(row, side)]
        if any(catalog.folder for catalog in changed):
            return RESTORE_FOLDER
        if changed:
            cures.append(_NAME_THE_SHARDS)
        cures.append(GO_ON_AFTER)
    return ". ".join(cures)


def _aspect_cure(mixture: Mixture, comparison: _Comparison) -> str | None:
    """Return a cure if buckets that go by each sample's first picture hold other samples now."""
    present_rows = rows_of(mixture, comparison.layout)
    for subset in mixture.subsets:
        settings = mixture.settings.subsets[subset.catalog.name]
        if settings.split_by != "aspect" or settings.aspect.size_from:
            continue
        row = comparison.rows.get(subset.name)
        if row is None or row.arrangement != present_rows[subset.name].arrangement:
            return (
                f"If the buckets of subset {printable(subset.catalog.name)!r} went by another "
                "picture than a sample's first, name it there with aspect: {size_from: FIELD}"
            )
    return None


def _another_mix(differences: list[str], cure: str) -> StateError:
    shown = differences[:_SHOWN_DIFFERENCES]
    if len(differences) > len(shown):
        shown.append(f"and {len(differences) - len(shown)} more")
    return StateError(f"the state is from another mix: {'; '.join(shown)}. {cure}")
