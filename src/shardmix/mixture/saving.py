"""The format of saved states (docs/formats.md): writes version 3, and reads all versions.

torch.distributed.checkpoint loads just the keys that a fresh state has, and fails on one that the
checkpoint lacks. So all versions have the same keys, whatever has happened to the mix. All that
may or may not be there is one JSON string, under the key `era`.
"""

import json
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, Field

from shardmix.config.model import Model, checked
from shardmix.config.rules import StageUnit
from shardmix.config.values import Count, Size, Weight, Whole
from shardmix.errors import ConfigError, StateError
from shardmix.mixture.fingerprints import UNKNOWN, Row, rows_of, settings_of, short
from shardmix.mixture.mark import Mark
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.overrides import MovedStage, Overrides
from shardmix.mixture.saved_changes import (
    LARGEST_BATCH,
    MOST_BATCHES,
    MOST_LANES,
    Batch,
    Number,
    SavedChange,
    save_change,
)
from shardmix.mixture.saved_tally import save_tally
from shardmix.mixture.stream_state import StreamState
from shardmix.plan.epochs import Position
from shardmix.plan.shuffle import ORDER_VERSION
from shardmix.util.text import printable

FORMAT = "shardmix-state"
VERSION = 3
_ERA_KEYS_OF_VERSION_1 = ("edits", "next_edits", "delivered")  # which it has at its top level


class _Description(NamedTuple):
    """The parts of a state that stay the same from step to step."""

    made_from: object  # the layout, the change, the tally and the waiting overrides
    rows: dict[str, str]
    era: str  # as members of a JSON object, each after a comma


# A cache, since a state may be asked for at every step.
_descriptions: "weakref.WeakKeyDictionary[Mixture, _Description]" = weakref.WeakKeyDictionary()


def _within_a_run(stage: MovedStage) -> MovedStage:
    if stage.ramp < 0 or max(abs(stage.step), stage.ramp) >= MOST_BATCHES:
        raise ValueError("no run has a stage with this step and ramp")
    return stage


class SavedOverrides(Model):
    """`Overrides` as they are saved. The lists of `update_indices` are too long for that."""

    # Those of the state's subsets, in their order. In version 1, those of the config's subsets.
    weights: list[Weight | None] = []
    value_weights: dict[str, Weight] = {}  # all others
    bounds: tuple[Size, Size] | None = None
    paused: list[str] = []
    moved_stages: tuple[Annotated[MovedStage, AfterValidator(_within_a_run)], ...] = ()


class _Era(SavedChange):
    """All that has happened to the stream, apart from its moving on.

    Version 1 has some of these keys at its top level.
    """

    generation: Whole = 0
    order: Literal[2] | None = None  # the version of the order, if it is older than the state's
    stages: list[tuple[Batch, Annotated[Batch, Field(ge=0)]]] = []  # the start and ramp of each
    stage_unit: StageUnit = "step"
    subsets: dict[str, str] = {}  # the rows that have no key of their own, by their whole names
    edits: SavedOverrides = SavedOverrides()
    next_edits: SavedOverrides | None = None
    given: str | None = None  # see saved_tally.py
    after: str | None = None  # the checksum of the file that the run began with
    delivered: Whole = 0  # of an iteration of `get_data_loader`
    mark: Mark | None = None  # of a Loader with a history


class StateKeys(Model):
    """The top-level keys of a state. They are part of its format, and so are never renamed."""

    format: str
    version: int
    epoch: Whole
    start: Batch
    end: Batch
    next: Annotated[Batch, Field(ge=0)]
    clock: Batch
    era: Whole | str
    after_epoch: bool
    lanes: Annotated[Count, Field(le=MOST_LANES)]
    group: Count
    settings: dict[str, bool | int | float | str | None]
    subsets: dict[str, str]


def save(
    state: StreamState,
    latest: Mixture,
    after_epoch: bool = False,
    delivered: int = 0,
    mark: Mark | None = None,
) -> dict[str, Any]:
    """Return a state as plain JSON data.

    Args:
        state: The position of the next batch.
        latest: The mixture with the overrides that wait for the next epoch.
        after_epoch: Whether the last batch delivered was the last of its epoch.
        delivered: The batches so far of an iteration of `get_data_loader`.
        mark: The run's place in its history, if it keeps one.
    """
    layout = state.layout
    position = state.position
    description = _description(state, latest)
    era: int | str = position.generation
    members = description.era + f',"delivered":{delivered}' if delivered else description.era
    if mark:
        members += f',"mark":{json.dumps(mark, separators=(",", ":"))}'
    if members:
        era = f'{{"generation":{position.generation}{members}}}'
    return {
        "format": FORMAT,
        "version": VERSION,
        "epoch": position.epoch,
        "start": position.start,
        "end": position.end,
        "next": position.next,
        "clock": position.batches_before,
        "era": era,
        "after_epoch": after_epoch,
        "lanes": layout.lanes,
        "group": layout.group_size,
        "settings": settings_of(state.mixture),
        "subsets": dict(description.rows),
    }


def _description(state: StreamState, latest: Mixture) -> _Description:
    """Return the description of a state, from the cache if that is up to date."""
    mixture = state.mixture
    made_from = state.layout, state.position.change, state.position.given, latest.overrides
    if mixture not in _descriptions or _descriptions[mixture].made_from != made_from:
        keyed_rows, named_rows = _saved_rows(state)
        era = _saved_era(state, latest, named_rows)
        members = "," + json.dumps(era, separators=(",", ":"))[1:-1] if era else ""
        _descriptions[mixture] = _Description(made_from, keyed_rows, members)
    return _descriptions[mixture]


def _saved_rows(state: StreamState) -> tuple[dict[str, str], dict[str, str]]:
    """Return the rows under the keys that a fresh state has, and then all others by whole name."""
    named = {name: row.text() for name, row in rows_of(state.mixture, state.layout).items()}
    names_by_key = {short(name): name for name in named}
    keyed = {}
    for key in dict.fromkeys(map(short, state.mixture.opener.configured)):
        keyed[key] = named.pop(names_by_key[key]) if key in names_by_key else UNKNOWN
    return keyed, named


def _saved_era(state: StreamState, latest: Mixture, named_rows: dict[str, str]) -> dict[str, Any]:
    """Return those keys of `_Era` that are in use, apart from those that `save` adds."""
    spec = state.mixture.spec
    in_force = _saved_overrides(state.mixture.overrides, spec.names)
    waiting = _saved_overrides(latest.overrides, spec.names)
    era: dict[str, Any] = {
        "stages": [stage[:2] for stage in spec.stages],
        "subsets": named_rows,
        "edits": in_force,
    }
    era = {key: value for key, value in era.items() if value}
    if spec.stage_unit != "step":
        era["stage_unit"] = spec.stage_unit
    if state.layout.version != ORDER_VERSION:
        era["order"] = state.layout.version
    if used_file := state.mixture.opener.after:
        era["after"] = used_file.checksum
    if waiting != in_force:
        era["next_edits"] = waiting
    if change := state.position.change:
        era |= save_change(change)
    if given := save_tally(spec, state.position):
        era["given"] = given
    return era


def _saved_overrides(overrides: Overrides, names: list[str]) -> dict[str, Any]:
    """Return those keys of `SavedOverrides` that are in use. `names` are the state's subsets."""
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


class _IteratorState(Model):
    """What torchdata's StatefulDataLoader keeps of one process."""

    run: Any
    stride: Count  # ranks times workers
    done: Number  # batches


def parts_of_iterator_state(saved: Any) -> tuple["SavedRun", int, int]:
    """Return the run, the stride and the delivered batches in the state of a Mixer's iterator."""
    try:
        parts: _IteratorState = checked(_IteratorState, saved)
    except ConfigError as error:
        raise corrupt_state(error) from None
    return SavedRun.parse(parts.run), parts.stride, parts.done


def corrupt_state(reason: object) -> StateError:
    """Return the error for a state that no run can have saved."""
    return StateError(f"the state is corrupt: {reason}")


@dataclass(frozen=True)
class SavedRun:
    """A saved state of any version, checked for its form but not yet against a mix."""

    keys: StateKeys
    era: _Era
    keyed_rows: dict[str, Row]  # by their keys, which are shortened names
    named_rows: dict[str, Row]  # by their whole names

    @classmethod
    def parse(cls, state: Any) -> "SavedRun":
        """Check the form of a state that the user has passed, or raise a StateError."""
        version = _version_of(state)
        top_level = dict(state)
        era_keys = {}
        if version == 1:
            era_keys = {key: top_level.pop(key) for key in _ERA_KEYS_OF_VERSION_1 if key in state}
        try:
            keys: StateKeys = checked(StateKeys, top_level)
            if isinstance(keys.era, str):
                era: _Era = checked(_Era, json.loads(keys.era))
            else:
                era = checked(_Era, {"generation": keys.era, **era_keys})
            keyed = {
                key: Row.parse(text, keys.version)
                for key, text in keys.subsets.items()
                if text != UNKNOWN
            }
            named = {name: Row.parse(text, keys.version) for name, text in era.subsets.items()}
        except (ConfigError, ValueError) as error:
            raise corrupt_state(error) from None
        except RecursionError:
            raise corrupt_state("its era is nested too deeply") from None
        _check_consistent(keys, era, keyed | named)
        return cls(keys, era, keyed, named)

    @property
    def order_version(self) -> int:
        """The version of the run's order. States of version 1 have the order of version 2."""
        return self.era.order or max(2, self.keys.version)

    @property
    def batch_size(self) -> int:
        """The `batch_size` of the saved mix."""
        size = self.keys.settings["batch_size"]
        assert isinstance(size, int)
        return size

    def rows(self, names: Iterable[str]) -> dict[str, Row]:
        """Return the subsets' rows in the order of the saved plan.

        Each is under its whole name if that is saved or among `names`, and else under its key.
        """
        names_by_key = {short(name): name for name in names if name not in self.named_rows}
        rows = {names_by_key.get(key, key): row for key, row in self.keyed_rows.items()}
        rows |= self.named_rows
        order = sorted(name for name, row in rows.items() if row.number is None)
        numbered = [(row.number, name) for name, row in rows.items() if row.number is not None]
        for number, name in sorted(numbered):
            order.insert(number, name)
        return {name: rows[name] for name in order}

    def position(self) -> Position:
        """Return the saved position, without its latest change and its tally."""
        keys = self.keys
        return Position(
            keys.epoch, keys.start, keys.end, keys.next, keys.clock, self.era.generation
        )


def _version_of(state: Any) -> int:
    """Return the format version of a state, or refuse one that cannot be read."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise StateError("this is not a state from shardmix.Loader.state_dict()")
    version = state.get("version")
    if not isinstance(version, int):
        raise corrupt_state("it has no format version")
    if not 1 <= version <= VERSION:
        raise StateError(
            f"the state has format version {printable(version)}, which needs a newer shardmix"
        )
    return version


def _check_consistent(keys: StateKeys, era: _Era, rows: Mapping[str, Row]) -> None:
    """Refuse a state whose values no run can have had together."""
    batch_size = keys.settings.get("batch_size")
    if type(batch_size) is not int or not 0 < batch_size <= LARGEST_BATCH:
        raise corrupt_state("it has no batch_size that a mix can have")
    if era.stage_unit == "tokens" and "pack" not in keys.settings:
        raise corrupt_state("its stages count tokens, and it has no packed rows")
    changed_at = era.changed_at or 0
    if keys.next > keys.end:
        raise corrupt_state("its position is past the end of its epoch")
    if keys.clock + changed_at < 0:
        raise corrupt_state("its clock is before the start of the run")
    if keys.next < max(keys.start, changed_at):
        raise corrupt_state("its position is before the start of its epoch")
    if keys.version > 1 and any(len(row.shares) != len(era.stages) + 1 for row in rows.values()):
        raise corrupt_state("its shares do not fit its stages")
