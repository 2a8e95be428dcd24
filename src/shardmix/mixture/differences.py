"""Says how a mix differs from the one that saved a state.

Each difference is named by its one cause, as far as the state's fingerprints can tell. What only
follows from that cause is left out.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from shardmix.mixture.arrangements import Arrangement
from shardmix.mixture.fingerprints import (
    UNKNOWN,
    Row,
    arrangements_of,
    content_digest,
    has_same_shards,
    settings_of,
    shares_digest,
    shares_of_subsets,
)
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.saving import SavedRun
from shardmix.plan.plan import Layout
from shardmix.plan.spec import PlanSpec
from shardmix.util.arrays import Floats
from shardmix.util.text import first_few, printable

_SHARE_TOLERANCE = 1e-7  # relative. A state has 9 digits of each share


def setting_differences(mixture: Mixture, saved: SavedRun) -> dict[str, str]:
    """Return each setting that differs from the state's, with a sentence that says how."""
    settings = mixture.settings
    old = saved.keys.settings
    new = settings_of(mixture)
    keys = {key for key in old.keys() | new.keys() if old.get(key) != new.get(key)}
    if "batching" in keys:  # which decides the defaults of these two
        if settings.given_stop is None:
            keys.discard("stop")
        if "sync_ranks" not in settings.model_fields_set:
            keys.discard("sync_ranks")
    found = {key: _describe_setting(key, old.get(key), new.get(key)) for key in sorted(keys)}

    lanes = saved.keys.lanes
    group_size = saved.keys.group
    # Where the ranks share their draws, the lanes were rounded up to whole groups.
    rounding = group_size if settings.ranks_share_draws else 1
    if settings.lanes and not 0 <= lanes - settings.lanes < rounding:
        found["lanes"] = _was_and_is("lanes", lanes, settings.lanes)
    if settings.group_size not in (None, group_size):
        found["group_size"] = _was_and_is("group_size", group_size, settings.group_size)
    return found


def _describe_setting(key: str, old: object, new: object) -> str:
    """Say how a setting has changed, given its two values in the form of `settings_of`."""
    if key == "scales":  # a hash
        if old is None:
            return "scales is now set, and was not"
        if new is None:
            return "scales was set, and now is not"
        return "scales differs from the checkpoint's"
    old_word, _, old_rest = str(old).partition(" ")
    new_word, _, new_rest = str(new).partition(" ")
    if key == "stop":  # up_down is followed by a hash of its settings
        if old_word == new_word == "up_down":
            return "the settings of stop: up_down differ from the checkpoint's"
        old = old_word if old_word == "up_down" else old
        new = new_word if new_word == "up_down" else new
    if key == "pack":  # its length, and then its other keys
        if old_word == new_word:
            return _describe_pack(old_rest, new_rest)
        return _was_and_is("pack.length", old and old_word, new and new_word)
    return _was_and_is(key, old, new)


def _describe_pack(old: str, new: str) -> str:
    """Name what differs between two packs, each given as too_long and words like ``multiple=8``."""

    def keys_in(text: str) -> dict[str, str]:
        too_long, *words = text.split(" ")
        pairs = (word.partition("=") for word in words)
        return {"too_long": too_long} | {f"pack.{key}": value for key, _, value in pairs}

    was, now = keys_in(old), keys_in(new)
    changed = [key for key in was | now if was.get(key) != now.get(key)]
    return ", and ".join(_was_and_is(key, was.get(key), now.get(key)) for key in changed)


def _was_and_is(name: str, old: object, new: object) -> str:
    old_text = "not set" if old is None else printable(old)
    new_text = "not set" if new is None else printable(new)
    return f"{printable(name)} was {old_text} and is now {new_text}"


def subset_differences(
    mixture: Mixture, layout: Layout, rows: Mapping[str, Row], saved: SavedRun
) -> list[str]:
    """Return a sentence for each way in which a mixture's subsets differ from the saved ones.

    Args:
        mixture: The present mixture.
        layout: Its layout for the saved lanes.
        rows: The saved subsets.
        saved: The state.
    """
    names = set(mixture.spec.names)
    found = []
    if removed := rows.keys() - names:
        found.append(f"the state has subsets that the mix lacks: {first_few(sorted(removed))}")
    if added := names - rows.keys():
        found.append(f"the mix has subsets that the state lacks: {first_few(sorted(added))}")
    same_shards: dict[tuple[object, ...], bool] = {}  # a catalog is hashed once for all its values
    for arrangement in arrangements_of(mixture, layout):
        subset = arrangement.subset
        if row := rows.get(subset.name):
            key = subset.catalog, row.content, row.names
            if key not in same_shards:
                same_shards[key] = has_same_shards(row, subset.catalog)
            if difference := _data_difference(row, arrangement, same_shards[key]):
                found.append(f"subset {printable(subset.name)!r} {difference}")
            if row.max_passes != subset.max_passes:
                setting = f"max_passes of subset {subset.name!r}"
                found.append(_was_and_is(setting, row.max_passes, subset.max_passes))
    if found:  # other subsets or other sizes change the shares too
        return found
    difference = _share_difference(mixture.spec, [rows[name] for name in mixture.spec.names], saved)
    return [difference] if difference else []


def _data_difference(row: Row, arrangement: Arrangement, same_shards: bool) -> str | None:
    """Say how a subset's samples, or the way they are read, differ from a saved row."""
    if row.samples == arrangement.subset.size:
        if arrangement.matches(row.arrangement):
            return None if same_shards else "has other shards"
        rules = arrangement.mixture.spec.rules
        batch_size = (row.batch_size or rules.batch_size) if rules.per_subset else 1
        if difference := arrangement.change_of_reading(row.arrangement, batch_size):
            return difference
    return sample_difference(row, arrangement)


def sample_difference(row: Row, arrangement: Arrangement) -> str:
    """Finish the sentence "subset X ...", for a subset whose items are not those of a saved row."""
    subset = arrangement.subset
    same_shards = has_same_shards(row, subset.catalog)
    if subset.items.are_samples and row.samples != subset.size:
        sizes = f"had {row.samples} samples and now has {subset.size}"
        if not same_shards:
            return f"{sizes}, since its shards differ from the checkpoint's"
        if UNKNOWN not in (row.content, content_digest(subset.catalog)):
            return f"{sizes}, since its selection differs from the checkpoint's"
        return sizes  # only the shards' names are known to be the same
    is_whole = subset.items.are_samples and subset.selected.is_whole
    if not same_shards and not is_whole:
        return "has other shards"
    return arrangement.change_of_samples(row.arrangement)


def _share_difference(spec: PlanSpec, rows: list[Row], saved: SavedRun) -> str | None:
    """Say how the weights or the schedule differ. `rows` are in the order of the subsets."""
    if any(isinstance(row.shares, str) for row in rows):  # version 1 has only hashes
        digests = [shares_digest(spec.schedule, number) for number in range(len(rows))]
        if [row.shares for row in rows] == digests:
            return None
        what = "the weights at some step" if spec.stages else "the weights"
        return f"{what} differ from the checkpoint's"
    if spec.stop.each_once:  # which has no use for shares
        return None

    old = np.array([row.shares for row in rows]).T  # by stage, with the start first
    new = shares_of_subsets(spec).T
    if not _same_shares(old[0], new[0]):
        return _describe_weights(spec.names, old[0], new[0])
    stages = saved.era.stages
    new_stages = [stage[:2] for stage in spec.stages]
    if len(stages) != len(new_stages):
        return _was_and_is("the number of stages in the schedule", len(stages), len(new_stages))
    if saved.era.stage_unit != spec.stage_unit:
        return _was_and_is("the unit of the schedule", saved.era.stage_unit, spec.stage_unit)
    start = "step" if spec.stage_unit == "step" else f"number of {spec.stage_unit}"
    for number, ((old_step, old_ramp), (step, ramp)) in enumerate(zip(stages, new_stages), 1):
        stage = f"stage {number} of the schedule"
        if old_step != step:
            return _was_and_is(f"the {start} of {stage}", old_step, step)
        if old_ramp != ramp:
            return _was_and_is(f"the ramp of {stage}", old_ramp, ramp)
        if not _same_shares(old[number], new[number]):
            return f"in {stage}, {_describe_weights(spec.names, old[number], new[number])}"
    return None


def _same_shares(old: Floats, new: Floats) -> bool:
    return np.allclose(old, new, rtol=_SHARE_TOLERANCE, atol=0)


def _describe_weights(names: Sequence[str], old: Floats, new: Floats) -> str:
    """Name the subset whose weight has changed, or else the one whose share has changed most.

    One other weight scales the shares of all other subsets by one factor. That shows which it was,
    if there are at least three subsets.
    """

    def describe_share(number: int) -> str:
        return f"had {100 * old[number]:.6g}% of the draws and now has {100 * new[number]:.6g}%"

    in_both = (old > 0) & (new > 0)
    factor = np.median(new[in_both] / old[in_both]) if in_both.any() else 1
    outliers = np.flatnonzero(~np.isclose(new, factor * old, rtol=1e-5, atol=0)).tolist()
    if len(outliers) == 1:
        [number] = outliers
        name = printable(names[number])
        return f"subset {name!r} has another weight: it {describe_share(number)}"
    relative_change = np.abs(new - old) / np.maximum(new + old, np.finfo(float).tiny)
    number = int(relative_change.argmax())
    name = printable(names[number])
    return f"the weights differ from the checkpoint's: subset {name!r} {describe_share(number)}"
