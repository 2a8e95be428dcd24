"""The format of saved states (docs/formats.md): writes version 2, and reads versions 1 and 2.

torch.distributed.checkpoint loads just the keys that a fresh state has, and fails on one that the checkpoint lacks. So
both versions have the same keys, whatever has happened to the mix, and all that may or may not be there is one text.
"""

import json
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, Field

from shardmix.config.model import Model, checked
from shardmix.config.values import Count, Size, Weight, Whole
from shardmix.errors import ConfigError, StateError
from shardmix.mixture.fingerprints import UNKNOWN, Row, rows_of, settings_of, short
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.overrides import MovedStage, Overrides
from shardmix.mixture.stream_state import StreamState
from shardmix.plan import intervals
from shardmix.plan.epochs import Position
from shardmix.plan.passes import Change, Part, Pass
from shardmix.util.text import printable

FORMAT = "shardmix-state"
VERSION = 2
_LARGEST_BATCH = 2**20  # as in the settings
_MOST_BATCHES = 2**51
_Batch = Annotated[int, Field(gt=-_MOST_BATCHES, lt=_MOST_BATCHES)]
_Number = Annotated[int, Field(ge=0, lt=2**40)]
_Positive = Annotated[int, Field(ge=1, lt=2**40)]
# All but the position is kept, with what it was made from, since a state may be asked for at every step.
_kept: "weakref.WeakKeyDictionary[Mixture, tuple[object, dict[str, str], dict[str, Any]]]" = (
    weakref.WeakKeyDictionary()
)


def _within_a_run(stage: MovedStage) -> MovedStage:
    if stage.ramp < 0 or max(abs(stage.step), stage.ramp) >= _MOST_BATCHES:
        raise ValueError("no run has a stage with this step and ramp")
    return stage


class SavedOverrides(Model):
    """`Overrides` as they are saved. The lists of `update_indices` are too long for that."""

    weights: list[
        Weight | None
    ] = []  # for the state's subsets in their order. In version 1, for the config's
    value_weights: dict[str, Weight] = {}  # all others
    bounds: tuple[Size, Size] | None = None
    paused: list[str] = []
    moved_stages: tuple[Annotated[MovedStage, AfterValidator(_within_a_run)], ...] = ()


# A `Part`: its shards, key, window, block, access, the lengths between its edges, and the three columns of `left`.
_SavedPart = tuple[
    list[tuple[_Number, _Positive]],
    Annotated[int, Field(ge=0, lt=2**64)],
    _Positive,
    _Positive,
    bool,
    list[_Number],
    tuple[list[_Number], list[_Positive], list[_Number]],
]


class _Era(Model):
    """What has happened to the stream beyond going on. Version 1 has some of these keys at its top level."""

    generation: Whole = 0
    stages: list[tuple[_Batch, Annotated[_Batch, Field(ge=0)]]] = []  # the step and ramp of each
    subsets: dict[str, str] = {}  # the rows that have no key of their own, by their whole names
    edits: SavedOverrides = SavedOverrides()
    next_edits: SavedOverrides | None = None
    changed_at: Annotated[_Batch, Field(ge=0)] | None = None
    passes: list[
        tuple[_Number, list[_SavedPart]]
    ] = []  # at that batch, in the order of the subsets' names
    clocks: dict[str, list[_Batch]] = {}  # of the passes in buckets, which have one part, by subset
    delivered: Whole = 0  # of an iteration of `get_data_loader`


class _Keys(Model):
    """The keys of a state. They stay, whatever the code calls these things."""

    format: str
    version: int
    epoch: Whole
    start: _Batch
    end: _Batch
    next: Annotated[_Batch, Field(ge=0)]
    clock: _Batch
    era: Whole | str
    after_epoch: bool
    lanes: Annotated[Count, Field(le=2**24)]
    group: Count
    settings: dict[str, bool | int | float | str | None]
    subsets: dict[str, str]


def save(
    state: StreamState, latest: Mixture, after_epoch: bool = False, delivered: int = 0
) -> dict[str, Any]:
    """A state as plain JSON data. `latest` has the overrides that wait for the next epoch."""
    mixture, layout, position = state.mixture, state.layout, state.position
    made_from = layout, position.change, latest.overrides
    if mixture not in _kept or _kept[mixture][0] != made_from:
        _kept[mixture] = made_from, *_rows_and_era(state, latest)
    _, rows, era = _kept[mixture]
    if delivered:
        era = era | {"delivered": delivered}
    return {
        "format": FORMAT,
        "version": VERSION,
        "epoch": position.epoch,
        "start": position.start,
        "end": position.end,
        "next": position.next,
        "clock": position.batches_before,
        "era": json.dumps({"generation": position.generation, **era}, separators=(",", ":"))
        if era
        else position.generation,
        "after_epoch": after_epoch,
        "lanes": layout.lanes,
        "group": layout.group_size,
        "settings": settings_of(mixture.settings),
        "subsets": dict(rows),
    }


def _rows_and_era(state: StreamState, latest: Mixture) -> tuple[dict[str, str], dict[str, Any]]:
    mixture, change = state.mixture, state.position.change
    rows = {name: row.text() for name, row in rows_of(mixture, state.layout).items()}
    owners = {short(name): name for name in rows}
    keys = dict.fromkeys(map(short, mixture.opener.configured))
    keyed = {key: rows.pop(owners[key]) if key in owners else UNKNOWN for key in keys}
    in_force, waiting = (
        _saved_overrides(own.overrides, mixture.spec.names) for own in (mixture, latest)
    )
    era: dict[str, Any] = {
        "stages": [stage[:2] for stage in mixture.spec.stages],
        "subsets": rows,
        "edits": in_force,
    }
    era = {key: value for key, value in era.items() if value}
    if waiting != in_force:
        era["next_edits"] = waiting
    if change:
        passes = (change.passes[name] for name in mixture.spec.names)
        era |= {
            "changed_at": change.batch,
            "passes": [(own.number, [*map(_saved_part, own.parts)]) for own in passes],
        }
        if clocks := {
            name: own.parts[0].clock
            for name, own in change.passes.items()
            if own.parts and own.parts[0].clock
        }:
            era["clocks"] = clocks
    return keyed, era


def _saved_overrides(overrides: Overrides, names: list[str]) -> dict[str, Any]:
    others = dict(sorted(overrides.weights.items()))
    listed = [others.pop(name, None) for name in names]
    saved = {
        "weights": listed if len(others) < len(overrides.weights) else [],
        "value_weights": others,
        "bounds": overrides.bounds,
        "paused": sorted(overrides.paused),
        "moved_stages": overrides.moved_stages,
    }
    return {key: value for key, value in saved.items() if value}


def _saved_part(part: Part) -> _SavedPart:
    lengths = np.diff(part.edges, prepend=0).tolist()
    return (
        part.shards.tolist(),
        part.key,
        part.window,
        part.block,
        part.sequential,
        lengths,
        part.left.T.tolist(),
    )


def _part(saved: _SavedPart, clock: list[int]) -> Part:
    shards, key, window, block, sequential, lengths, columns = saved
    if (
        len(set(map(len, columns))) > 1
        or not columns[0]
        or (clock and (clock[0] < 1 or len(clock) <= max(1, len(lengths))))
    ):
        raise damaged("the intervals of a pass are incomplete")
    left = intervals.table(*map(np.array, columns))
    return Part(
        np.array(shards, np.int64),
        key,
        window,
        block,
        sequential,
        np.cumsum(lengths, dtype=np.int64),
        left,
        tuple(clock),
    )


class _IteratorState(Model):
    """What torchdata's StatefulDataLoader keeps of one process."""

    run: Any
    stride: Count  # ranks times workers
    done: _Number  # batches


def parts_of_iterator_state(saved: Any) -> tuple["SavedRun", int, int]:
    """Return the run, the stride and the count of delivered batches in the state of a Mixer's iterator."""
    try:
        parts: _IteratorState = checked(_IteratorState, saved)
    except ConfigError as error:
        raise damaged(error) from None
    return SavedRun.parse(parts.run), parts.stride, parts.done


def damaged(reason: object) -> StateError:
    return StateError(f"the state is damaged: {reason}")


@dataclass(frozen=True)
class SavedRun:
    """A saved state of any version, checked for its form but not yet against a mix."""

    keys: _Keys
    era: _Era
    keyed_rows: dict[str, Row]  # by their keys, which are shortened names
    named_rows: dict[str, Row]  # by their whole names

    @classmethod
    def parse(cls, state: Any) -> "SavedRun":
        if not isinstance(state, Mapping) or state.get("format") != FORMAT:
            raise StateError("this is not a state from shardmix.Loader.state_dict()")
        if not isinstance(version := state.get("version"), int):
            raise damaged("it has no format version")
        if version not in (1, VERSION):
            raise StateError(
                f"the state has format version {printable(version)}, which needs a newer shardmix"
            )
        optional = {
            key: state[key]
            for key in ("edits", "next_edits", "delivered")
            if key in state and version == 1
        }
        try:
            keys: _Keys = checked(
                _Keys, {key: value for key, value in state.items() if key not in optional}
            )
            given = (
                json.loads(keys.era)
                if isinstance(keys.era, str)
                else {"generation": keys.era, **optional}
            )
            era: _Era = checked(_Era, given)
            keyed = {
                key: Row.parse(text, keys.version)
                for key, text in keys.subsets.items()
                if text != UNKNOWN
            }
            named = {name: Row.parse(text, keys.version) for name, text in era.subsets.items()}
        except (ConfigError, ValueError) as error:
            raise damaged(error) from None
        except RecursionError:
            raise damaged("its era is nested too deeply") from None
        if not (
            isinstance(size := keys.settings.get("batch_size"), int) and 0 < size <= _LARGEST_BATCH
        ):
            raise damaged("it has no batch_size that a mix can have")
        if keys.next > keys.end:
            raise damaged("its position is past the end of its epoch")
        if keys.clock + (era.changed_at or 0) < 0:
            raise damaged("its clock is before the start of the run")
        if keys.next < max(keys.start, era.changed_at or 0):
            raise damaged("its position is before the start of its epoch")
        if version > 1 and any(
            len(row.shares) != len(era.stages) + 1 for row in (keyed | named).values()
        ):
            raise damaged("its shares do not fit its stages")
        return cls(keys, era, keyed, named)

    def rows(self, names: Iterable[str]) -> dict[str, Row]:
        """The subsets in the order of the saved plan, under their whole names if those are among `names`."""
        owners = {short(name): name for name in names if name not in self.named_rows}
        rows = {owners.get(key, key): row for key, row in self.keyed_rows.items()} | self.named_rows
        order = sorted(name for name, row in rows.items() if row.number is None)
        for number, name in sorted(
            (row.number, name) for name, row in rows.items() if row.number is not None
        ):
            order.insert(number, name)
        return {name: rows[name] for name in order}

    def position(self, names: Iterable[str]) -> Position:
        """`names` are those of `rows`, in their order."""
        keys, era, change = self.keys, self.era, None
        if era.changed_at is not None:
            passes = {
                name: Pass(number, tuple(_part(part, era.clocks.get(name, [])) for part in parts))
                for name, (number, parts) in zip(names, era.passes)
            }
            change = Change(era.changed_at, passes)
        return Position(
            keys.epoch, keys.start, keys.end, keys.next, keys.clock, era.generation, change
        )
