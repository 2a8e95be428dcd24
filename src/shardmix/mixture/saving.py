"""Saved states: a `StreamState` as plain JSON data, and the checks that it fits a mix (docs/formats.md)."""

import hashlib
import json
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from shardmix.config.model import Model, checked
from shardmix.config.settings import Settings
from shardmix.config.values import Count, Size, Weight, Whole
from shardmix.errors import ConfigError, StateError
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.overrides import Overrides
from shardmix.mixture.stream_state import StreamState
from shardmix.plan.epochs import Position
from shardmix.plan.plan import Layout
from shardmix.util.text import first_few, printable

FORMAT = "shardmix-state"
VERSION = 1
UNKNOWN = "-"
_Batch = Annotated[int, Field(gt=-(2**51), lt=2**51)]
# The part of a state that describes the data is kept, since a state may be asked for at every step.
_described: "weakref.WeakKeyDictionary[Mixture, tuple[Layout, dict[str, str]]]" = weakref.WeakKeyDictionary()


class _SavedOverrides(Model):
    """`Overrides` as they are saved. The lists of `update_indices` are too long for that."""

    weights: list[Weight | None] = []  # for the config's subsets, in the order of their names
    value_weights: dict[str, Weight] = {}
    bounds: tuple[Size, Size] | None = None


class _SavedState(Model):
    """Version 1 of the format. Its keys stay, whatever the code calls these things."""

    format: str
    version: int
    epoch: Whole
    start: _Batch
    end: _Batch
    next: Annotated[_Batch, Field(ge=0)]
    clock: Annotated[_Batch, Field(ge=0)]
    era: Whole
    after_epoch: bool
    lanes: Annotated[Count, Field(le=2**24)]
    group: Count
    settings: dict[str, Any]
    subsets: dict[str, Annotated[str, Field(pattern=r"^\d+( [0-9a-f-]+){4} [1-9]\d{0,9} [1-9]\d{0,9}$")]]
    edits: _SavedOverrides = _SavedOverrides()
    next_edits: _SavedOverrides | None = None
    delivered: Whole = 0  # of an iteration of `get_data_loader`


class _Row(NamedTuple):
    """One subset. It is saved as one string, to stay under 100 bytes."""

    samples: str
    arrangement: str  # which samples, in which shards, read how
    content: str
    names: str
    shares: str
    window: str
    block: str


def _digest(value: Any) -> str:
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.blake2b(data, digest_size=3).hexdigest()


def _short(name: str) -> str:
    return name if len(json.dumps(name)) <= 24 else json.dumps(name)[1:16].replace("\\", "") + "~" + _digest(name)


def _arrangement(mixture: Mixture, number: int, sequential: bool) -> str:
    return _digest([mixture.subsets[number].selected.digest, sequential, int(mixture.spec.samples_per_draw[number])])


def _saved_access(mixture: Mixture, then: Mapping[str, _Row]) -> dict[str, bool]:
    """The subsets that were saved under the other access, and can go on with it, and whether that is sequential.

    Their data was indexed since, or moved. An `access` in the settings is not overruled.
    """
    found = {}
    for number, subset in enumerate(mixture.subsets):
        row, catalog, other = then.get(_short(subset.name)), subset.catalog, not subset.sequential
        possible = mixture.settings.subsets[catalog.name].access is None and (other or catalog.seekable)
        if row and possible and row.arrangement == _arrangement(mixture, number, other):
            found[subset.name] = other
    return found


def _rows(mixture: Mixture, layout: Layout) -> dict[str, _Row]:
    contents = {}
    for catalog in mixture.catalogs:
        marks = catalog.rows["mark"]
        contents[catalog] = _digest(marks.astype("<u8").tobytes()) if marks.all() else UNKNOWN
    rows = {}
    for number, subset in enumerate(mixture.subsets):
        window, block = layout.sizes[subset.name]
        rows[_short(subset.name)] = _Row(
            samples=str(subset.size),
            arrangement=_arrangement(mixture, number, layout.is_sequential(subset)),
            content=contents[subset.catalog],
            names=subset.catalog.names_digest or UNKNOWN,
            shares=_digest([(step, f"{shares[number]:.7g}") for step, shares in mixture.spec.schedule]),
            window=str(window),
            block=str(block),
        )
    return rows


def _settings(settings: Settings) -> dict[str, Any]:
    """The settings that decide the order. Those of later versions are saved only when they are in use."""
    stop = settings.stop
    simple = "seed batch_size batching draws drop_last shuffle shuffle_window sync_ranks repeats truncate_repeats"
    saved = {key: getattr(settings, key) for key in simple.split()}
    rule = stop.up_down
    detail = [rule.points, rule.margin, rule.required_ratio, rule.min_induced_ratio]
    saved["stop"] = (
        f"steps {stop.steps}" if stop.steps else f"up_down {_digest(detail)}" if stop.rule == "up_down" else stop.rule
    )
    if scales := settings.scales:
        saved["scales"] = _digest(
            [scales.base, scales.min, scales.max, scales.count, [(u.epoch, u.min, u.max) for u in scales.updates]]
        )
    return saved


def _saved_overrides(mixture: Mixture) -> dict[str, Any]:
    overrides, configured = mixture.overrides, mixture.settings.subsets
    saved = {
        "weights": [overrides.weights.get(name) for name in sorted(configured)] if overrides.weights else [],
        "value_weights": {name: weight for name, weight in overrides.weights.items() if name not in configured},
        "bounds": overrides.bounds and list(map(list, overrides.bounds)),
    }
    return {key: value for key, value in saved.items() if value}


def _with_saved_overrides(mixture: Mixture, saved: _SavedOverrides) -> Mixture:
    """The lists of `update_indices` are not saved, so they are the ones that the mixture has now."""
    names = sorted(mixture.settings.subsets)
    weights = {name: weight for name, weight in zip(names, saved.weights) if weight is not None}
    return _overridden(mixture, Overrides(weights | saved.value_weights, mixture.overrides.samples, saved.bounds))


def _overridden(mixture: Mixture, overrides: Overrides) -> Mixture:
    try:
        return mixture.with_overrides(overrides)
    except ConfigError as error:
        raise StateError(f"the weights in the state do not fit this mix: {error}") from None


def save(state: StreamState, latest: Mixture, after_epoch: bool = False) -> dict[str, Any]:
    """A state as plain JSON data. `latest` has the overrides that wait for the next epoch."""
    mixture, layout, position = state.mixture, state.layout, state.position
    if mixture not in _described or _described[mixture][0] != layout:
        _described[mixture] = layout, {name: " ".join(row) for name, row in _rows(mixture, layout).items()}
    saved = {
        "format": FORMAT,
        "version": VERSION,
        "epoch": position.epoch,
        "start": position.start,
        "end": position.end,
        "next": position.next,
        "clock": position.batches_before,
        "era": position.generation,
        "after_epoch": after_epoch,
        "lanes": layout.lanes,
        "group": layout.group_size,
        "settings": _settings(mixture.settings),
        "subsets": dict(_described[mixture][1]),
    }
    in_force, waiting = _saved_overrides(mixture), _saved_overrides(latest)
    if in_force:
        saved["edits"] = in_force
    if waiting != in_force:
        saved["next_edits"] = waiting
    return saved


def _parse(state: Any) -> _SavedState:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise StateError("this is not a state from shardmix.Loader.state_dict()")
    if state.get("version") != VERSION:
        raise StateError(
            f"the state has format version {printable(state.get('version'))}, which needs a newer shardmix"
        )
    try:
        saved: _SavedState = checked(_SavedState, state)
    except ConfigError as error:
        raise StateError(f"the state is damaged: {error}") from None
    if saved.next < saved.start:
        raise StateError("the state is damaged: its position is before the start of its epoch")
    return saved


def _setting_changes(settings: Settings, saved: _SavedState) -> Iterator[str]:
    now = _settings(settings)
    for key in sorted(now.keys() | saved.settings.keys()):
        if now.get(key) != saved.settings.get(key):
            yield f"{printable(key)} was {printable(saved.settings.get(key))} and is now {now.get(key)}"
    spare = saved.group if settings.sync_ranks else 1  # sync_ranks rounds the lanes up to whole groups
    if settings.lanes and not 0 <= saved.lanes - settings.lanes < spare:
        yield f"lanes was {saved.lanes} and is now {settings.lanes}"
    if settings.group_size not in (None, saved.group):
        yield f"group_size was {saved.group} and is now {settings.group_size}"


def _subset_changes(then: Mapping[str, _Row], now: Mapping[str, _Row]) -> Iterator[str]:
    if gone := then.keys() - now.keys():
        yield f"the state has subsets that the mix lacks: {first_few(sorted(gone))}"
    if new := now.keys() - then.keys():
        yield f"the mix has subsets that the state lacks: {first_few(sorted(new))}"
    for name in sorted(then.keys() & now.keys()):
        old, row, subset = then[name], now[name], f"subset {printable(name)!r}"
        by_content = UNKNOWN not in (old.content, row.content)
        if old.samples != row.samples:
            yield f"{subset} had {old.samples} samples and now has {row.samples}"
        elif old.arrangement != row.arrangement:
            yield f"{subset} has other shard counts, or another selection, access or batch_size"
        elif (
            old.content != row.content
            if by_content
            else UNKNOWN not in (old.names, row.names) and old.names != row.names
        ):
            yield f"{subset} has other shards"
        elif old.shares != row.shares:
            yield f"{subset} has another weight or schedule"


def load(present: Mixture, state: Any, world: int, new_weights: bool) -> tuple[StreamState, Mixture, bool]:
    """What `save` was given: the state, the mixture for the next epoch, and whether an epoch had just ended.

    With `new_weights`, the weights and subsets of the `present` mixture take over from the saved position.
    """
    saved = _parse(state)
    if changes := list(_setting_changes(present.settings, saved)):
        raise StateError(f"the state is from a mix with other settings: {'; '.join(changes)}")
    if new_weights:
        mixture = _overridden(present, replace(present.overrides, bounds=saved.edits.bounds))
    else:
        mixture = _with_saved_overrides(present, saved.edits)
    position = Position(saved.epoch, saved.start, saved.end, saved.next, saved.clock, saved.era)
    then = {name: _Row(*text.split()) for name, text in saved.subsets.items()}
    layout = replace(mixture.layout(saved.lanes, saved.group), sequential=_saved_access(mixture, then))
    changes = list(_subset_changes(then, _rows(mixture, layout)))
    started = position.next > position.start
    if not changes:
        sizes = {name: (int(then[_short(name)].window), int(then[_short(name)].block)) for name in layout.sizes}
        layout = replace(layout, sizes=sizes)
    elif not new_weights:
        raise _another_mix(changes, "To go on with the new weights or subsets, pass new_weights=True")
    elif started and mixture.spec.stop.each_once:
        raise _another_mix(changes, "An epoch under stop: once cannot change its data")
    else:
        epochs = mixture.epochs(saved.group)
        position = epochs.restart_mid_epoch(position) if started else epochs.restart_passes(position, world)
    loaded = StreamState(mixture, layout, position)
    loaded.check_world(world, StateError)
    latest = mixture if new_weights or saved.next_edits is None else _with_saved_overrides(mixture, saved.next_edits)
    return loaded, latest, saved.after_epoch


def _another_mix(changes: list[str], cure: str) -> StateError:
    more = f"; and {len(changes) - 6} more" if len(changes) > 6 else ""
    return StateError(f"the state is from another mix: {'; '.join(changes[:6])}{more}. {cure}")
