"""Selects and splits a subset's samples, by `where`, `split_by`, `update_indices` and its joins."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.first_fields import first_fields
from shardmix.catalog.selecting import prepared
from shardmix.catalog.selecting.sample_set import AllSamples, ListedSamples, Runs, SampleSet
from shardmix.catalog.selecting.selector import Selector, may_lose_samples
from shardmix.catalog.selecting.values import (
    KEY,
    SAMPLE_KEY,
    SampleValue,
    Values,
    value_of,
    with_key_column,
)
from shardmix.catalog.selecting.values.entry_counts import entry_count_of
from shardmix.catalog.selecting.where.key_lists import list_files
from shardmix.catalog.selecting.where.splitting import split_paths, split_values
from shardmix.config.conditions import Condition
from shardmix.config.subset import SubsetSettings
from shardmix.errors import ConfigError, errors_at, warn
from shardmix.formats.base import ShardFormat
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import Bools, Ints, starts_of
from shardmix.util.text import first_few, printable

SampleList = frozenset[str] | frozenset[int]  # keys, or numbers in stored order

LACKING = "have no usable value for"  # `shardmix plan` knows this warning by its words
_MANY_VALUES = 30  # of a `split_by`


class Blocklist(NamedTuple):
    """What came of a `not_in` or a `not_in_file` in one subset."""

    path: str
    setting: str
    refusal: str | None  # if it matches no sample there

    def identity(self, settings: SubsetSettings) -> object:
        """Return what is equal in all subsets that have this list for this value."""
        return self.path, getattr(settings.where[self.path], self.setting)


class Division(NamedTuple):
    """How `holdout` divides a selection. Its dicts go by the value of `split_by`."""

    catalog: Catalog  # whose samples are divided. They are never stretches of tokens
    undivided: Mapping[str | None, SampleSet]  # the samples of both sides
    held: Runs  # the stored numbers that are held out if they are selected
    held_counts: Mapping[str | None, int]

    def has(self, stored: Ints) -> Bools:
        """Tell for each of some stored numbers whether that sample is on either side."""
        found = np.zeros(len(stored), bool)
        for samples in self.undivided.values():
            found |= samples.count_below(stored + 1) > samples.count_below(stored)
        return found


@dataclass(frozen=True)
class Selection:
    """What a subset's settings and `update_indices` make of its catalog."""

    by_value: dict[str | None, SampleSet]  # by the value of split_by
    lacking: dict[str, int]  # samples left out for want of a value, by the value's path
    damaged: dict[int, str]  # shards whose values could be read only up to some corruption
    shared_array: NDArray[Any] | None = None  # if the values' arrays are its parts, in their order
    blocklists: tuple[Blocklist, ...] = ()
    division: Division | None = None  # if any subset of the mix has a holdout

    def all_samples(self, catalog: Catalog) -> NDArray[Any]:
        """Return the stored numbers of all values' samples, one value after the other."""
        if self.shared_array is not None:
            return self.shared_array
        return np.concatenate([selected.as_array(catalog) for selected in self.by_value.values()])

    def with_values(self, by_value: Mapping[str | None, SampleSet]) -> "Selection":
        """Return this selection with other samples. A value that has none is left out."""
        filled = {value: selected for value, selected in by_value.items() if selected.size}
        return replace(self, by_value=filled, shared_array=None)


def values_to_index(
    settings: SubsetSettings, join: str | None, shard_format: ShardFormat, more: Iterable[str]
) -> list[SampleValue]:
    """Return the values that an index should hold for a subset's own shards, or for a join's.

    Args:
        settings: Those of the subset.
        join: The join's name, or None for the subset's own shards.
        shard_format: The format of those shards.
        more: The paths of further values that the user asks for.
    """
    sources = [value_of(settings, path) for path in (*settings.where, *more)]
    if settings.expand:
        sources.append(entry_count_of(settings))
    values = [value for source, value in sources if source == join]
    split_join, of_split = split_values(settings)
    if split_join == join:
        values += of_split
    if settings.join:
        values.append(SAMPLE_KEY)
    key_column = (settings.join[join] if join else settings).key
    if not (key_column or shard_format.stores_keys):  # numbered keys are stored nowhere
        return [value for value in values if value != SAMPLE_KEY]
    return [with_key_column(value, key_column) for value in values]


def select(
    catalog: Catalog, settings: SubsetSettings, listed: SampleList | None, storage: Storage
) -> Selection:
    """Select and split a catalog's samples.

    Args:
        catalog: The subset's shards and joins.
        settings: Those of the subset.
        listed: The list from `update_indices`, if there is one. It replaces the keys that `where`
            asks for, but not those that it blocks.
        storage: Has the subset's options.
    """
    total = int(catalog.starts[-1])
    where, numbers = _apply_list(catalog, settings.where, listed)
    everything = Selection({None: AllSamples(catalog.rows["count"])}, {}, {})
    is_selective = bool(where or settings.split_by or catalog.excluded or numbers is not None)
    if not total or not (is_selective or any(map(may_lose_samples, catalog.joins))):
        return everything

    def run_selector() -> prepared.Result:
        return Selector(catalog, settings, where, numbers, storage).run()

    if listed is None:
        purpose = functools.partial(_cache_key, catalog, settings, storage)
        facts, samples = prepared.once(catalog.with_joins, storage, purpose, run_selector)
    else:
        facts, samples = run_selector()

    for message in facts["warnings"]:
        warn(message)
    if not len(samples):
        causes = [*where, *split_paths(settings)] or facts["lacking"] or ["update_indices"]
        hint = about_fields(catalog, storage) if facts["lacking"] else ""
        raise ConfigError(
            f"{catalog.description}: none of its {total:,} samples is selected by "
            f"{first_few(causes)}{hint}"
        )
    if never_found := facts["never found"]:
        raise ConfigError(
            f"{catalog.description}: none of its {total:,} samples has a usable value for "
            f"{printable(never_found[0])}{about_fields(catalog, storage)}"
        )
    for path, count in facts["lacking"].items():
        _report_lacking(catalog, settings, where.get(path), path, count, storage.config.tolerant)
    if not is_selective and len(samples) == total:
        return everything

    by_value: dict[str | None, SampleSet] = {}
    for label, part in zip(facts["labels"], np.split(samples, starts_of(facts["sizes"])[1:-1])):
        if len(part):
            by_value[label] = ListedSamples.of(part, catalog)
    _warn_of_continuous_split(catalog, settings, list(by_value), len(samples))
    blocklists = tuple(map(Blocklist._make, facts["blocklists"]))
    return Selection(by_value, facts["lacking"], dict(facts["damaged"]), samples, blocklists)


def _apply_list(
    catalog: Catalog, where: Mapping[str, Condition], listed: SampleList | None
) -> tuple[dict[str, Condition], Ints | None]:
    """Return the conditions as `update_indices` leaves them, and its numbers if it lists those."""
    conditions = dict(where)
    if listed is None:
        return conditions, None
    on_keys = conditions.pop(KEY, None)
    blocking = {}
    if on_keys and (on_keys.not_in or on_keys.not_in_file):
        conditions[KEY] = Condition(
            not_in=on_keys.not_in, not_in_file=on_keys.not_in_file, missing=on_keys.missing
        )
        blocking = conditions[KEY].model_dump(exclude_unset=True)
    if any(isinstance(item, str) for item in listed):
        conditions[KEY] = Condition.model_validate({"in": listed, **blocking})
        return conditions, None
    numbers = np.sort(np.fromiter(listed, np.int64))
    last = int(catalog.starts[-1]) - 1
    if len(numbers) and (numbers[0] < 0 or numbers[-1] > last):
        raise ConfigError(f"update_indices: {catalog.description} has the indices 0 to {last} only")
    return conditions, numbers


def _report_lacking(
    catalog: Catalog,
    settings: SubsetSettings,
    condition: Condition | None,
    path: str,
    count: int,
    tolerant: bool,
) -> None:
    """Refuse or warn of samples that are left out for want of a value, unless a setting asks it.

    Under `on_error: substitute` a lacking value may be a corrupt one, so nothing is refused.
    """
    if condition and condition.missing == "drop":
        return
    total = int(catalog.starts[-1])
    problem = f"{catalog.description}: {count:,} of {total:,} samples {LACKING} {printable(path)}"
    if condition and condition.only_excludes and not tolerant:
        raise ConfigError(
            f"{problem}, so it is unclear whether to block them. Add missing: keep or missing: "
            f"drop to where.{printable(path)}"
        )
    passes_where = not condition or condition.missing == "keep"
    if passes_where and path == " and ".join(split_paths(settings)):
        cure = f"where: {{{printable(path)}: {{missing: drop}}}}"
        if settings.split_by == "aspect":
            if settings.aspect.missing == "drop":
                return
            cure = "aspect: {missing: drop}"
        if not tolerant:
            raise ConfigError(
                f"{problem}, so split_by has no subset for them. To leave them out, set {cure}"
            )
    warn(about_lacking(catalog, path, count, total))


def about_lacking(catalog: Catalog, path: str, count: int, total: int | None = None) -> str:
    """Return the warning about samples that are left out for want of a value."""
    samples = f"{count:,} samples" if total is None else f"{count:,} of {total:,} samples"
    problem = f"{samples} {LACKING} {printable(path)}, and are left out"
    return f"{catalog.description}: {problem}. Check the name, or add the value"


def about_fields(catalog: Catalog, storage: Storage) -> str:
    """Return a sentence that lists the first sample's fields, for an error about a lacking one."""
    names: list[str] = []
    for side in catalog.with_joins:
        if not side.starts[-1]:
            continue
        side_storage = storage.with_options(side.storage_options)
        stored = first_fields(side, side_storage)
        if stored is not None:
            fields = sorted(side.partitions.of_shard(side.first_shard) | stored)
            names += [f"{side.join}.{field}" if side.join else field for field in fields]
    return f". The first sample has {first_few(names, 20)}" if names else ""


def _warn_of_continuous_split(
    catalog: Catalog, settings: SubsetSettings, labels: list[Any], samples: int
) -> None:
    """Warn if `split_by` seems to go by a measurement, and not by a class."""
    if len(labels) < _MANY_VALUES:
        return
    numbers = Values(labels).numbers()
    if np.isnan(numbers).any():
        return
    if (numbers % 1).any() or 2 * len(labels) > samples:
        warn(
            f"{catalog.description}: split_by makes {len(labels):,} subsets of {samples:,} "
            f"samples, one for each value of {settings.split_by}. If that is a length, set "
            "batching: by_length with it as length instead"
        )


def _cache_key(catalog: Catalog, settings: SubsetSettings, storage: Storage) -> object:
    """Return all that a selection depends on besides its shards, alike in every process."""
    where = []
    for path, condition in settings.where.items():
        parts = [sorted(part) if isinstance(part, frozenset) else part for _, part in condition]
        for setting, file in list_files(condition).items():
            with errors_at(f"{catalog.description}: where.{printable(path)}.{setting}"):
                parts.append(storage.stat(urls.normal(file)))
        where.append((path, parts))
    excluded = {shard: sorted(keys) for shard, keys in catalog.excluded.items()}
    missing = [(join.name, join.missing) for join in catalog.joins]
    return catalog.name, where, settings.split_by, settings.aspect, excluded, missing
