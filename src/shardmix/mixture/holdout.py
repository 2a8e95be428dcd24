"""Makes the settings of the held-out mix, and checks that no subset trains on another's hold-out.

catalog/selecting/holdout.py chooses the samples.
"""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.finding.file_folders.row_files import paths_in
from shardmix.catalog.selecting.holdout import shard_name
from shardmix.catalog.selecting.selection import Division
from shardmix.config.folder_address import FILE_FIELD
from shardmix.config.model import checked
from shardmix.config.settings import Settings
from shardmix.config.subset import SubsetSettings
from shardmix.errors import ConfigError
from shardmix.mixture.items.building import OpenedSubset
from shardmix.mixture.overrides import Overrides
from shardmix.mixture.shares import stage_weights
from shardmix.plan.weights import is_zero
from shardmix.util import urls
from shardmix.util.arrays import Ints, ranges
from shardmix.util.text import printable

_INDEX_BITS = 32  # of a sample's id, below the number of its file

# These describe a training run. The held-out mix has their defaults, unless they are passed anew.
_SETTINGS_OF_TRAINING = (
    "temperature",
    "schedule",
    "after",
    "drop_last",
    "repeats",
    "truncate_repeats",
    "lanes",
    "group_size",
)


class HeldOutSettings(Settings):
    """The settings of a mix whose subsets have only their held-out samples."""

    is_held_out: ClassVar[bool] = True


def held_out_settings(settings: Settings, overrides: Mapping[str, Any] | None = None) -> Settings:
    """Return the settings of the mix that gives each held-out sample of another once.

    Args:
        settings: Those of the other mix.
        overrides: Top-level settings that replace its own.
    """
    overrides = overrides or {}
    if settings.is_held_out:
        raise ConfigError("this mix has only held-out samples already")
    for key in ("subsets", "holdout"):
        if key in overrides:
            raise ConfigError(f"holdout() cannot replace {key}, which decides what was held out")

    stages = stage_weights(settings, Overrides())
    never_drawn = {name for name in stages[0] if all(is_zero(weights[name]) for weights in stages)}
    left_out = never_drawn | {name for name in settings.subsets if not settings.holdout_of(name)}
    if left_out >= settings.subsets.keys():
        raise ConfigError(
            "no subset with a weight has a holdout. Set one on the mix or on a subset, such as "
            "holdout: 0.001"
        )

    given = {
        key: value for key, value in settings.keys_set.items() if key not in _SETTINGS_OF_TRAINING
    }
    subsets = {
        name: _evaluated(name, subset, left_out) for name, subset in settings.subsets.items()
    }
    if overrides.get("stop", "once") == "once":
        # Else each lane would read a row group of every subset, for a few of its samples.
        given["draws"] = "by_rank"
    return checked(HeldOutSettings, {**given, "stop": "once", "subsets": subsets, **overrides})


def _evaluated(name: str, subset: SubsetSettings, left_out: set[str]) -> SubsetSettings:
    """Return a subset without a cap, and with no weights but 0, as shares may no longer add up."""
    left_out_values = [value for value in subset.split_weights if f"{name}/{value}" in left_out]
    changes = {
        "weight": 0.0 if name in left_out else None,
        "split_weights": dict.fromkeys(left_out_values, 0.0),
        "max_passes": None,
    }
    return subset.model_copy(update=changes)


def refuse_other_sides(
    training: Mapping[Catalog, Division], held_out: Mapping[Catalog, Division]
) -> None:
    """Refuse a held-out mix that divides the same shards otherwise than its training mix did."""
    by_name = {catalog.name: _Side(catalog, division) for catalog, division in training.items()}
    for catalog, division in held_out.items():
        earlier = by_name.get(catalog.name)
        if earlier is None or not np.array_equal(earlier.catalog.url_bytes, catalog.url_bytes):
            continue
        if _result_of(earlier) != _result_of(_Side(catalog, division)):
            raise ConfigError(
                f"{catalog.description}: other samples would be held out than in the training mix. "
                "Either its shards have changed since, or holdout.by names a function whose "
                "results vary"
            )


class _Side(NamedTuple):
    """One subset's part in the search for a leak."""

    catalog: Catalog
    division: Division


def refuse_leaks(
    settings: Settings, training: Sequence[OpenedSubset], known: Sequence[OpenedSubset]
) -> None:
    """Refuse a subset that trains on a sample which another holds out of the same shard.

    Args:
        settings: The mix's settings.
        training: The subsets that are drawn from.
        known: All that have been opened, whose hold-outs count even while their weight is 0.
    """
    _refuse_leaks_of_folders(settings, training, known)
    rules = {side.catalog: _rule_of(settings, side) for side in _sides(known)}
    if len(set(rules.values())) < 2:
        return
    disputed = _disputed_shards(rules)
    holders = [side for side in _sides(known) if side.catalog in disputed]
    if not holders:
        return
    ids_by_holder = [_held_ids(side, *disputed[side.catalog]) for side in holders]
    held_ids = np.unique(np.concatenate(ids_by_holder))
    for side in _sides(training):
        if side.catalog not in disputed:
            continue
        shards, files = disputed[side.catalog]
        stored, ids = _trained_among(side, shards, files, held_ids)
        if not len(ids):
            continue
        holder = next(other for other, held in zip(holders, ids_by_holder) if ids[0] in held)
        shard = int(side.catalog.locate(stored[:1])[0][0])
        raise ConfigError(
            f"{side.catalog.describe_shard(shard)}: it would train on samples that "
            f"{holder.catalog.description} holds out of the same shard. Give both the same "
            "holdout, or keep their samples apart by where"
        )


def _refuse_leaks_of_folders(
    settings: Settings, training: Sequence[OpenedSubset], known: Sequence[OpenedSubset]
) -> None:
    """Compare the files of folders that overlap, since those have no shards in common."""
    holders = [side for side in _sides(known) if side.catalog.folder]
    trainers = [side for side in _sides(training) if side.catalog.folder]
    divisions = dict([*holders, *trainers])
    holdouts = {catalog: settings.holdout_of(catalog.name) for catalog in divisions}
    tops = {catalog: _file_at(catalog.folder or "") + "/" for catalog in divisions}

    def may_leak(holder: Catalog, trainer: Catalog) -> bool:
        holdout = holdouts[holder]
        if holdout is None or holder is trainer:
            return False
        if tops[holder] == tops[trainer]:
            return holdout.by != FILE_FIELD or holdout != holdouts[trainer]
        return tops[holder].startswith(tops[trainer]) or tops[trainer].startswith(tops[holder])

    @functools.cache
    def files_of(catalog: Catalog, is_held: bool) -> set[str]:
        division = divisions[catalog]
        stored = np.arange(catalog.starts[-1])
        is_wanted = division.has(stored) & (division.held.contains(stored) == is_held)
        paths = itertools.chain.from_iterable(map(paths_in, catalog.addresses()))
        return {tops[catalog] + path for path in itertools.compress(paths, is_wanted.tolist())}

    for (holder, _), (trainer, _) in itertools.product(holders, trainers):
        if not may_leak(holder, trainer):
            continue
        if leaked := files_of(holder, True) & files_of(trainer, False):
            example = printable(min(leaked).removeprefix(tops[trainer]))
            raise ConfigError(
                f"{trainer.description}: it would train on files that {holder.description} holds "
                f"out, such as {example}. Give both the same folder and the same holdout, and "
                "choose their files by where"
            )


def _sides(subsets: Iterable[OpenedSubset]) -> Iterator[_Side]:
    for subset in subsets:
        if subset.selection.division:
            yield _Side(subset.selection.division.catalog, subset.selection.division)


def _rule_of(settings: Settings, side: _Side) -> Hashable:
    """Return what two subsets have in common only if they divide a shard alike."""
    holdout = settings.holdout_of(side.catalog.name)
    if holdout is None or holdout.by is None:
        return holdout
    return _result_of(side)  # since one name may stand for other values in each subset


def _result_of(side: _Side) -> Hashable:
    """Hash a subset's shards, and the samples that its hold-out takes of them."""
    held = side.division.held
    parts = side.catalog.url_bytes, side.catalog.starts, held.firsts, held.starts
    return tuple(xxh3_128_hexdigest(np.ascontiguousarray(part).data) for part in parts)


def _disputed_shards(rules: Mapping[Catalog, Hashable]) -> dict[Catalog, Ints]:
    """Number the files that catalogs with different rules read.

    Return two rows for each of those catalogs: its shards among them, and their files' numbers.
    """
    namesakes = defaultdict(list)
    for catalog in rules:
        counts = catalog.rows["count"].tolist()
        for shard, url in enumerate(catalog.addresses()):
            namesakes[shard_name(url), counts[shard]].append((catalog, shard, url))

    readers_of_file = defaultdict(list)
    for readers in namesakes.values():
        if len({rules[catalog] for catalog, _, _ in readers}) < 2:
            continue  # which spares following their links
        files = {url: _file_at(url) for url in {url for _, _, url in readers}}
        for catalog, shard, url in readers:
            readers_of_file[files[url]].append((catalog, shard))

    disputed = defaultdict(list)
    for number, of_file in enumerate(readers_of_file.values()):
        if len({rules[catalog] for catalog, _ in of_file}) > 1:
            for catalog, shard in of_file:
                disputed[catalog].append((shard, number))
    return {catalog: np.array(pairs, np.int64).T for catalog, pairs in disputed.items()}


def _file_at(url: str) -> str:
    return os.path.realpath(url) if urls.is_local(url) else urls.stable(url)


def _held_ids(side: _Side, shards: Ints, files: Ints) -> Ints:
    """Return the ids of the samples that a subset holds out of some shards."""
    held = side.division.held
    starts = side.catalog.starts
    first = held.count_below(starts[shards])
    counts = held.count_below(starts[shards + 1]) - first
    stored = held.at(ranges(first, counts))
    ids = stored + ((files << _INDEX_BITS) - starts[shards]).repeat(counts)
    return ids[side.division.has(stored)]


def _trained_among(side: _Side, shards: Ints, files: Ints, ids: Ints) -> tuple[Ints, Ints]:
    """Find those of some rising ids that a subset trains on. Return their stored numbers too."""
    first = ids.searchsorted(files << _INDEX_BITS)
    counts = ids.searchsorted((files + 1) << _INDEX_BITS) - first
    ids = ids[ranges(first, counts)]
    stored = ids + (side.catalog.starts[shards] - (files << _INDEX_BITS)).repeat(counts)
    is_trained = side.division.has(stored) & ~side.division.held.contains(stored)
    return stored[is_trained], ids[is_trained]
