"""The saved state: a run as plain JSON data, and the checks that it fits a mix (docs/formats.md)."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from shardmix.config.model import Model, checked
from shardmix.config.values import Count, Size, Weight, Whole
from shardmix.errors import ConfigError, StateError
from shardmix.mixture.cursor import Mix, Run
from shardmix.mixture.mixture import Blend, Part
from shardmix.mixture.overrides import Edits
from shardmix.plan.epochs import Position
from shardmix.plan.plan import Layout
from shardmix.util.text import first_few, printable

FORMAT = "shardmix-state"
VERSION = 1
UNKNOWN = "-"
_Batch = Annotated[int, Field(gt=-(2**51), lt=2**51)]


class _Edits(Model):
    weights: list[Weight | None] = []  # for the config's subsets, in the order of their names
    value_weights: dict[str, Weight] = {}
    bounds: tuple[Size, Size] | None = None


class _State(Model):
    format: str
    version: int
    epoch: Whole
    start: _Batch
    end: _Batch
    next: Annotated[_Batch, Field(ge=0)]
    batches_before: Annotated[_Batch, Field(ge=0)]
    generation: Whole
    after_epoch: bool
    lanes: Annotated[Count, Field(le=2**24)]
    group: Count
    settings: dict[str, Any]
    subsets: dict[str, Annotated[str, Field(pattern=r"^\d+( [0-9a-f-]+){4} [1-9]\d{0,9} [1-9]\d{0,9}$")]]
    edits: _Edits = _Edits()
    next_edits: _Edits | None = None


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


def _arrangement(blend: Blend, number: int, sequential: bool) -> str:
    return _digest([blend.parts[number].group.digest, sequential, int(blend.spec.samples_per_draw[number])])


def _saved_access(blend: Blend, then: Mapping[str, _Row]) -> dict[str, bool]:
    """The subsets that were saved under the other access, and can go on with it, and whether that is sequential.

    Their data was indexed since, or moved. An `access` in the settings is not overruled.
    """
    found = {}
    for number, part in enumerate(blend.parts):
        row, other = then.get(_short(part.name)), not part.catalog.sequential
        possible = blend.settings.subsets[part.catalog.name].access is None and (other or part.catalog.seekable)
        if row and possible and row.arrangement == _arrangement(blend, number, other):
            found[part.name] = other
    return found


def _rows(blend: Blend, layout: Layout) -> dict[str, _Row]:
    contents: dict[str, str] = {}

    def content(part: Part) -> str:
        if part.catalog.name not in contents:
            marks = part.catalog.rows["mark"]
            contents[part.catalog.name] = _digest(marks.astype("<u8").tobytes()) if marks.all() else UNKNOWN
        return contents[part.catalog.name]

    rows = {}
    for number, (part, pool) in enumerate(zip(blend.parts, blend.spec.subsets)):
        shares = [(step, f"{shares[number]:.7g}") for step, shares in blend.spec.schedule]
        arrangement = _arrangement(blend, number, layout.is_sequential(pool))
        names = part.catalog.names_digest or UNKNOWN
        sizes = map(str, layout.sizes[part.name])
        rows[_short(part.name)] = _Row(str(pool.size), arrangement, content(part), names, _digest(shares), *sizes)
    return rows


def _settings(mix: Mix) -> dict[str, Any]:
    """The settings that decide the order. Those of later versions are saved only when they are in use."""
    settings, stop = mix.settings, mix.settings.stop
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


def _saved_edits(mix: Mix, edits: Edits) -> dict[str, Any]:
    own = [edits.weights.get(name) for name in sorted(mix.settings.subsets)] if edits.weights else []
    values = {name: weight for name, weight in edits.weights.items() if name not in mix.settings.subsets}
    saved = {"weights": own, "value_weights": values, "bounds": edits.bounds and list(map(list, edits.bounds))}
    return {key: value for key, value in saved.items() if value}


def _loaded_edits(mix: Mix, saved: _Edits) -> Edits:
    """The lists of `update_indices` are too long to save, so they are the ones that the mix has now."""
    own = {name: weight for name, weight in zip(sorted(mix.settings.subsets), saved.weights) if weight is not None}
    return Edits(own | saved.value_weights, mix.edits.chosen, saved.bounds)


class Saver:
    """Makes states. The part that describes the data is kept, since a state may be asked for at every step."""

    def __init__(self, mix: Mix) -> None:
        self._mix = mix
        self._known: tuple[Edits, Layout, dict[str, str]] | None = None

    def save(self, run: Run, after_epoch: bool = False) -> dict[str, Any]:
        mix = self._mix
        if self._known is None or self._known[:2] != (run.edits, run.layout):
            rows = _rows(mix.blend(run.edits), run.layout)
            self._known = run.edits, run.layout, {name: " ".join(row) for name, row in rows.items()}
        edits, next_edits = _saved_edits(mix, run.edits), _saved_edits(mix, mix.edits)
        return {
            "format": FORMAT,
            "version": VERSION,
            **asdict(run.position),
            "after_epoch": after_epoch,
            "lanes": run.layout.lanes,
            "group": run.layout.group_size,
            "settings": _settings(mix),
            "subsets": dict(self._known[2]),
            **({"edits": edits} if edits else {}),
            **({"next_edits": next_edits} if next_edits != edits else {}),
        }


def _parse(state: Any) -> _State:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise StateError("this is not a state from shardmix.Loader.state_dict()")
    if state.get("version") != VERSION:
        raise StateError(
            f"the state has format version {printable(state.get('version'))}, which needs a newer shardmix"
        )
    try:
        saved: _State = checked(_State, state)
    except ConfigError as error:
        raise StateError(f"the state is damaged: {error}") from None
    if saved.next < saved.start:
        raise StateError("the state is damaged: its position is before the start of its epoch")
    return saved


def _setting_changes(mix: Mix, saved: _State) -> Iterator[str]:
    now = _settings(mix)
    for key in sorted(now.keys() | saved.settings.keys()):
        if now.get(key) != saved.settings.get(key):
            yield f"{printable(key)} was {printable(saved.settings.get(key))} and is now {now.get(key)}"
    settings = mix.settings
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


def load(mix: Mix, state: Any, world: int, new_weights: bool) -> tuple[Run, bool]:
    """The run that a state stands for, and whether it was saved right after an epoch. The mix takes its edits."""
    saved = _parse(state)
    if changes := list(_setting_changes(mix, saved)):
        raise StateError(f"the state is from a mix with other settings: {'; '.join(changes)}")
    edits = _loaded_edits(mix, saved.edits)
    if new_weights:
        edits = replace(mix.edits, bounds=edits.bounds)
    try:
        layout = mix.layout(edits, saved.lanes, saved.group)
    except ConfigError as error:
        raise StateError(f"the weights in the state do not fit this mix: {error}") from None
    position = Position(saved.epoch, saved.start, saved.end, saved.next, saved.batches_before, saved.generation)
    then = {name: _Row(*text.split()) for name, text in saved.subsets.items()}
    layout = replace(layout, sequential=_saved_access(mix.blend(edits), then))
    changes = list(_subset_changes(then, _rows(mix.blend(edits), layout)))
    started = position.next > position.start
    if not changes:
        sizes = {name: (int(then[_short(name)].window), int(then[_short(name)].block)) for name in layout.sizes}
        layout = replace(layout, sizes=sizes)
    elif new_weights and not (started and mix.settings.stop.rule == "once"):
        epochs = mix.epochs(edits, saved.group)
        position = epochs.restart_mid_epoch(position) if started else epochs.restart_passes(position, world)
    else:
        more = f"; and {len(changes) - 6} more" if len(changes) > 6 else ""
        cure = "An epoch under stop: once cannot change its data" if new_weights else (
            "To go on with the new weights or subsets, pass new_weights=True"
        )  # fmt: skip
        raise StateError(f"the state is from another mix: {'; '.join(changes[:6])}{more}. {cure}")
    run = Run(edits, layout, position)
    mix.check_world(run, world, StateError)
    mix.edits = edits if new_weights or saved.next_edits is None else _loaded_edits(mix, saved.next_edits)
    return run, saved.after_epoch
