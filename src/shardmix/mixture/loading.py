"""Loads a saved state into a mix: checks that it fits, and says what to do if it does not."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, StateError
from shardmix.mixture.changing import taken_over
from shardmix.mixture.earlier_plan import earlier_data, earlier_plan
from shardmix.mixture.fingerprints import (
    UNKNOWN,
    Row,
    content_digest,
    rows_of,
    same_shards,
    saved_access,
    settings_of,
    shares_digest,
    short,
    subset_changes,
)
from shardmix.mixture.mixture import Mixture, configured_name
from shardmix.mixture.overrides import Overrides
from shardmix.mixture.rescheduling import rescheduled
from shardmix.mixture.saving import SavedOverrides, SavedRun, damaged
from shardmix.mixture.stream_state import StreamState, fitting_lanes
from shardmix.plan.epochs import Position
from shardmix.plan.passes import Part
from shardmix.plan.plan import Layout
from shardmix.plan.spec import PlanSpec
from shardmix.util.text import printable

_ADAPT = "To go on with this mix and keep each subset's pass, pass adapt=True"
_NAME_THE_SHARDS = (
    "If the run read files that a folder or glob leaves out, such as those in _temporary, list all its shards in a "
    "text file, and set shards to that file"
)


def load(
    present: Mixture, saved: SavedRun, world: int, new_weights: bool = False
) -> tuple[StreamState, Mixture]:
    """The state that was saved, and the mixture for the next epoch.

    With `new_weights`, the weights and subsets of the `present` mixture take over, and every subset starts a new pass.
    """
    if changed := dict(_setting_changes(present.settings, saved)):
        cure = f". {_ADAPT}" if _adaptable(present.settings, saved) >= changed.keys() else ""
        raise StateError(
            f"the state is from a mix with other settings: {'; '.join(changed.values())}{cure}"
        )
    if new_weights:
        edits = saved.era.edits
        mixture = _overridden(
            present,
            replace(present.overrides, bounds=edits.bounds, moved_stages=edits.moved_stages),
        )
    else:
        mixture = _saved_mixture(_split_as_saved(present, saved), saved)
    rows, layout, changes = _compared(mixture, saved)
    position = saved.position(rows)
    started = position.next > position.start
    if not changes:
        layout = _with_saved_sizes(layout, rows)
    elif not new_weights:
        raise _another_mix(
            changes, _aspect_cure(mixture, layout, rows) + _cures(mixture, saved, rows)
        )
    elif started and mixture.spec.stop.each_once:
        raise _another_mix(
            changes, "An epoch under stop: once cannot start new passes. Try adapt=True instead"
        )
    else:
        epochs = mixture.epochs(layout.group_size)
        position = (
            epochs.restart_mid_epoch(position)
            if started
            else epochs.restart_passes(position, world)
        )
    state = StreamState(mixture, layout, position)
    _check(state, world)
    waiting = None if new_weights else saved.era.next_edits
    return state, mixture if waiting is None else _with_saved_overrides(mixture, saved, waiting)


def adapt(present: Mixture, saved: SavedRun, world: int, workers: int) -> StreamState:
    """The saved position, from which the `present` mixture and these machines go on with each subset's pass."""
    settings = present.settings
    changed, adaptable = dict(_setting_changes(settings, saved)), _adaptable(settings, saved)
    if refused := [text for key, text in changed.items() if key not in adaptable]:
        raise StateError(
            f"the state is from a mix with other settings, which cannot be adapted: {'; '.join(refused)}"
        )
    present = _split_as_saved(present, saved)
    edits, paused = saved.era.edits, _to_pause(present, saved)
    overrides = replace(
        present.overrides, bounds=edits.bounds, paused=paused, moved_stages=edits.moved_stages
    )
    mixture = _overridden(present, overrides)
    rows, layout, changes = _compared(mixture, saved)
    lanes, group_size = fitting_lanes(settings, world, workers)
    if not changed and not changes and lanes == layout.lanes:
        state = StreamState(mixture, _with_saved_sizes(layout, rows), saved.position(rows))
        if state.fits(world):
            _check(state, world)
            return state

    data = earlier_data(mixture, saved, rows)
    epochs, earlier = earlier_plan(mixture, saved, rows, data)
    position = _without_shards_of(rows.keys() - data.keys(), saved.position(rows))
    _check_passes(position, epochs.spec)
    mixture = rescheduled(mixture, group_size, epochs, position)
    access = {name: own.sequential for name, own in data.items() if own.keeps_access}
    layout = replace(mixture.layout(lanes, group_size), sequential=access)
    grown = {name: own.shards for name, own in data.items() if own.has_grown}
    state = taken_over(epochs, earlier, position, mixture, layout, grown, world)
    state.check_world(world, StateError)
    return state


def _without_shards_of(removed: set[str], position: Position) -> Position:
    """The shards of subsets that have left the mix are unknown. Of their passes, only the length bears on the draws."""
    if position.change is None:
        return position
    passes = dict(position.change.passes)
    for name in removed & passes.keys():
        if left := passes[name].items_left:
            passes[name] = replace(
                passes[name], parts=(Part.unsliced(np.array([[0, 1]]), 0, 0, left),)
            )
    return replace(position, change=replace(position.change, passes=passes))


def _setting_changes(settings: Settings, saved: SavedRun) -> Iterator[tuple[str, str]]:
    """Each setting that differs, with a sentence that says how."""
    now, keys = settings_of(settings), saved.keys
    for key in sorted(now.keys() | keys.settings.keys()):
        if now.get(key) != keys.settings.get(key):
            name = "pack (its length and too_long)" if key == "pack" else printable(key)
            yield key, f"{name} was {printable(keys.settings.get(key))} and is now {now.get(key)}"
    spare = (
        keys.group if settings.ranks_share_draws else 1
    )  # sync_ranks rounds the lanes up to whole groups
    if settings.lanes and not 0 <= keys.lanes - settings.lanes < spare:
        yield "lanes", f"lanes was {keys.lanes} and is now {settings.lanes}"
    if settings.group_size not in (None, keys.group):
        yield "group_size", f"group_size was {keys.group} and is now {settings.group_size}"


def _adaptable(settings: Settings, saved: SavedRun) -> set[str]:
    """The settings that may differ under `adapt`. Of the stop rule, only a number of steps may."""
    by_steps = settings.stop.steps and str(saved.keys.settings.get("stop")).startswith("steps ")
    return {"batch_size", "lanes", "group_size", "shuffle_window", *(["stop"] if by_steps else [])}


def _compared(mixture: Mixture, saved: SavedRun) -> tuple[dict[str, Row], Layout, list[str]]:
    """The saved rows, the mixture's layout for the saved lanes, and how its subsets differ from those rows."""
    rows, layout = (
        saved.rows(mixture.spec.names),
        mixture.layout(saved.keys.lanes, saved.keys.group),
    )
    if saved.keys.version == 1 and not rows.keys() >= set(mixture.spec.names):
        # Of two long names with the same key, only the later was saved. The other is taken to be as it is now.
        for number, (name, row) in enumerate(rows_of(mixture, layout).items()):
            if name not in rows and short(name) in saved.keyed_rows:
                rows[name] = row._replace(shares=shares_digest(mixture.spec.schedule, number))
        rows = dict(sorted(rows.items()))
    layout = replace(layout, sequential=saved_access(mixture, rows))
    return rows, layout, list(subset_changes(rows, saved.era.stages, mixture, layout))


def _with_saved_sizes(layout: Layout, rows: dict[str, Row]) -> Layout:
    return replace(layout, sizes={name: (row.window, row.block) for name, row in rows.items()})


def _check(state: StreamState, world: int) -> None:
    position, spec = state.position, state.mixture.spec
    _check_passes(position, spec)
    ends_by_rule = not (spec.stop.continuous or position.change or position.generation)
    if (
        ends_by_rule
        and position.end != state.epochs.with_end(replace(position, next=position.start), 1).end
    ):
        raise damaged(f"its epoch does not end where stop: {spec.stop.name} ends it")
    state.check_world(world, StateError, "" if state.mixture.settings.group_size else f". {_ADAPT}")


def _check_passes(position: Position, spec: PlanSpec) -> None:
    if position.change is None:
        return
    for subset in spec.subsets:
        own = position.change.passes.get(subset.name)
        if own is None or not own.fits(subset):
            raise damaged(
                f"the unfinished pass of subset {printable(subset.name)!r} does not fit it"
            )


def _split_as_saved(present: Mixture, saved: SavedRun) -> Mixture:
    """The values of a split go on sharing their reads, or staying apart, wherever their shards are now."""
    rows, together = saved.rows(present.shown_names), dict(present.overrides.together)
    for subset in present.subsets:
        name = subset.catalog.name
        was_together, was_apart = (
            name in saved.named_rows,
            any(value.name in rows for value in subset.shown),
        )
        if present.settings.subsets[name].split_by and (
            was_apart if subset.name == name else was_together
        ):
            together[name] = was_together
    return _overridden(present, replace(present.overrides, together=together))


def _saved_mixture(present: Mixture, saved: SavedRun) -> Mixture:
    """The mixture with the overrides that were in force."""
    mixture = _with_saved_overrides(present, saved, saved.era.edits)
    # torch.distributed.checkpoint drops the overrides of version 1, so its users set them again before they load.
    set_again = (
        saved.keys.version == 1 and saved.era.edits == SavedOverrides() and mixture is not present
    )
    return (
        present
        if set_again and _compared(mixture, saved)[2] and not _compared(present, saved)[2]
        else mixture
    )


def _with_saved_overrides(mixture: Mixture, saved: SavedRun, edits: SavedOverrides) -> Mixture:
    """The lists of `update_indices` are not saved, so they are the ones that the mixture has now."""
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
    settings, configured = mixture.settings, sorted(mixture.settings.subsets)
    choices = [list(saved.rows(mixture.opener.configured))]
    if (
        saved.keys.version == 1
    ):  # it lists the subsets of its config, and of those only the ones in use have rows
        in_use = {
            configured_name(settings, name)
            for name in saved.rows(sorted({*configured, *choices[0]}))
        }
        choices = [[name for name in configured if name in in_use], configured]
    for names in choices:
        if len(names) == count:
            return names
    raise StateError(
        f"the state has weights for {count} subsets, and this mix has other subsets. {_ADAPT}"
    )


def _overridden(mixture: Mixture, overrides: Overrides, cure: str = "") -> Mixture:
    try:
        return mixture.with_overrides(overrides)
    except ConfigError as error:
        raise StateError(f"the weights in the state do not fit this mix: {error}{cure}") from None


def _to_pause(present: Mixture, saved: SavedRun) -> frozenset[str]:
    """The subsets of the state that the config still has, but at weight 0."""
    settings, spec = present.settings, present.spec
    if spec.stop.each_once:
        return frozenset()
    drawn = {name for name, share in zip(spec.names, spec.largest_shares) if share}
    names = saved.rows(sorted({*settings.subsets, *spec.names}))
    drawn |= {
        subset.catalog.name for subset in present.subsets if subset.name in drawn
    }  # it may be split since
    return frozenset(
        name for name in names if name not in drawn and configured_name(settings, name)
    )


def _cures(mixture: Mixture, saved: SavedRun, rows: dict[str, Row]) -> str:
    restart = "To go on with the new weights or subsets and start new passes, pass new_weights=True"
    try:
        earlier_data(mixture, saved, rows)
    except StateError:
        return f"{_NAME_THE_SHARDS}. {restart}" if _has_other_shards(mixture, rows) else restart
    return f"{_ADAPT}. {restart}"


def _aspect_cure(mixture: Mixture, layout: Layout, rows: dict[str, Row]) -> str:
    """Return a sentence for a refusal, if buckets that go by each sample's first picture hold other samples now."""
    now = rows_of(mixture, layout)
    for subset in mixture.subsets:
        settings, row = mixture.settings.subsets[subset.catalog.name], rows.get(subset.name)
        if settings.split_by != "aspect" or settings.aspect.size_from:
            continue
        if row is None or row.arrangement != now[subset.name].arrangement:
            return (
                f"If the buckets of subset {printable(subset.catalog.name)!r} went by another picture than a sample's "
                "first, name it there with aspect: {size_from: FIELD}. "
            )
    return ""


def _has_other_shards(mixture: Mixture, rows: dict[str, Row]) -> bool:
    saved = {subset.catalog: rows[subset.name] for subset in mixture.subsets if subset.name in rows}
    return not all(
        same_shards(row, content_digest(catalog), catalog.names_digest or UNKNOWN)
        for catalog, row in saved.items()
    )


def _another_mix(changes: list[str], cure: str) -> StateError:
    more = f"; and {len(changes) - 6} more" if len(changes) > 6 else ""
    return StateError(f"the state is from another mix: {'; '.join(changes[:6])}{more}. {cure}")
