"""Chooses and splits a subset's samples: by `where`, `split_by`, `update_indices`, and the keys that a join lacks."""

import functools
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.indexing.shard_start import first_sample
from shardmix.catalog.selecting import prepared, values
from shardmix.catalog.selecting.selector import Selector, list_files, may_lose_samples
from shardmix.catalog.selecting.values.arrays import Values
from shardmix.catalog.selecting.where.conditions import split_paths, split_source
from shardmix.config.conditions import Condition
from shardmix.config.subset import SubsetSettings
from shardmix.errors import ConfigError, errors_at, warn
from shardmix.formats.base import ShardFormat
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import Ints, starts_of
from shardmix.util.text import first_few, printable

SampleList = frozenset[str] | frozenset[int]  # keys, or numbers in stored order

LACKING = "have no usable value for"  # `shardmix plan` knows this warning by its words
_MANY_VALUES = 30
_HASHED_AT_ONCE = 2**20  # samples


@dataclass(frozen=True, eq=False)
class SampleSet:
    """Samples of one catalog that are mixed as one subset."""

    counts: (
        Ints  # per shard. Those of a selection leave out the shards that have none of its samples
    )
    samples: NDArray[Any] | None = None  # their numbers in stored order, or None for all

    @functools.cached_property
    def digest(self) -> str:
        which, hashed = (
            self.counts if self.samples is None else self.samples,
            hashlib.blake2b(digest_size=3),
        )
        for first in range(0, len(which), _HASHED_AT_ONCE):
            hashed.update(np.ascontiguousarray(which[first : first + _HASHED_AT_ONCE], "<i8").data)
        return hashed.hexdigest()

    def stored(self, samples: Ints) -> Ints:
        """Turn numbers among these samples into numbers in the catalog."""
        return samples if self.samples is None else self.samples[samples]

    def counts_in(self, catalog: Catalog) -> Ints:
        """The counts for all shards of its catalog."""
        if self.samples is None:
            return self.counts
        return np.diff(self.samples.searchsorted(catalog.starts.astype(self.samples.dtype)))

    @classmethod
    def of(cls, samples: NDArray[Any], catalog: Catalog) -> "SampleSet":
        counts = cls(np.empty(0, np.int64), samples).counts_in(catalog)
        return cls(counts[counts > 0], samples)


class Blocklist(NamedTuple):
    """What came of a `not_in` or a `not_in_file` in one subset."""

    path: str
    setting: str
    refusal: str | None  # if it matches no sample there

    def identity(self, settings: SubsetSettings) -> object:
        """Return what is equal in all subsets that have this list for this value."""
        return self.path, getattr(settings.where[self.path], self.setting)


@dataclass(frozen=True)
class Selection:
    """What a subset's settings and `update_indices` make of its catalog."""

    by_value: dict[str | None, SampleSet]  # by the value of split_by
    lacking: dict[str, int]  # samples left out for want of a value, by the value's path
    damaged: dict[int, str]  # shards whose values could be read only up to some damage
    samples: NDArray[Any] | None = None  # those of all values, one after the other
    blocklists: tuple[Blocklist, ...] = ()


def paths_to_keep(
    settings: SubsetSettings, join: str | None, shard_format: ShardFormat, more: Iterable[str]
) -> list[str]:
    """The per-sample values that an index should have of a subset's own shards, or of those of one of its joins."""
    key = (settings.join[join] if join else settings).key
    split_join, of_split = split_source(settings)
    wanted = [
        *map(settings.source_of, [*settings.where, *more]),
        *((split_join, path) for path in of_split),
    ]
    paths = [path for source, path in wanted if source == join] + [values.KEY] * bool(settings.join)
    is_numbered = shard_format.has_rows and not key
    return [
        values.as_stored(path, key) for path in paths if not (path == values.KEY and is_numbered)
    ]


def select(
    catalog: Catalog, settings: SubsetSettings, listed: SampleList | None, storage: Storage
) -> Selection:
    """Choose and split a catalog's samples.

    `listed` is the list from `update_indices`. It takes the place of the keys that `where` asks for, but not of those
    that it blocks.
    """
    total, name = int(catalog.starts[-1]), printable(catalog.name)
    where = dict(settings.where)
    numbers = None
    if (
        listed is not None
        and (of_keys := where.pop(values.KEY, None))
        and (of_keys.not_in or of_keys.not_in_file)
    ):
        where[values.KEY] = Condition(
            not_in=of_keys.not_in, not_in_file=of_keys.not_in_file, missing=of_keys.missing
        )
    if listed is not None and any(isinstance(item, str) for item in listed):
        blocked = where[values.KEY].model_dump(exclude_unset=True) if values.KEY in where else {}
        where[values.KEY] = Condition.model_validate({"in": listed, **blocked})
    elif listed is not None:
        numbers = np.sort(np.fromiter(listed, np.int64))
        if len(numbers) and not 0 <= numbers[0] <= numbers[-1] < total:
            raise ConfigError(
                f"update_indices: subset {name!r} has the indices 0 to {total - 1} only"
            )
    everything = Selection({None: SampleSet(catalog.rows["count"])}, {}, {})
    chooses = bool(where or settings.split_by or catalog.excluded or numbers is not None)
    if not total or not (chooses or any(map(may_lose_samples, catalog.joins))):
        return everything

    def make() -> prepared.Result:
        return Selector(catalog, settings, where, numbers, storage).run()

    purpose = functools.partial(_purpose, catalog, settings, storage)
    facts, samples = (
        prepared.once(catalog.with_joins, storage, purpose, make) if listed is None else make()
    )
    for message in facts["warnings"]:
        warn(message)
    if not len(samples):
        asked = first_few(
            [*where, *split_paths(settings)] or facts["lacking"] or ["update_indices"]
        )
        fields = about_fields(catalog, storage) if facts["lacking"] else ""
        raise ConfigError(
            f"subset {name!r}: none of its {total:,} samples is selected by {asked}{fields}"
        )
    _account_for_lacking_values(catalog, settings, where, facts, storage)
    if not chooses and len(samples) == total:
        return everything
    parts = np.split(samples, starts_of(facts["sizes"])[1:-1])
    by_value = {
        value: SampleSet.of(own, catalog) for value, own in zip(facts["labels"], parts) if len(own)
    }
    _warn_of_continuous_split(name, settings, list(by_value), len(samples))
    blocklists = tuple(map(Blocklist._make, facts["blocklists"]))
    return Selection(by_value, facts["lacking"], dict(facts["damaged"]), samples, blocklists)


def _account_for_lacking_values(
    catalog: Catalog,
    settings: SubsetSettings,
    where: Mapping[str, Condition],
    facts: dict[str, Any],
    storage: Storage,
) -> None:
    """Refuse to leave out samples that have no value, unless a setting says so or the damage is tolerated."""
    total, split = int(catalog.starts[-1]), split_paths(settings)
    for path in facts["never found"]:
        problem = f"none of its {total:,} samples has a usable value for {printable(path)}"
        raise ConfigError(f"{catalog.description}: {problem}{about_fields(catalog, storage)}")
    for path, count in facts["lacking"].items():
        problem = (
            f"{catalog.description}: {count:,} of {total:,} samples {LACKING} {printable(path)}"
        )
        condition = where.get(path)
        if condition and condition.missing == "drop":
            continue
        if condition and condition.only_excludes and not storage.config.tolerant:
            raise ConfigError(
                f"{problem}, so it is unclear whether they are to be blocked. Add missing: keep or missing: drop to "
                f"where.{printable(path)}"
            )
        if path == " and ".join(split) and (not condition or condition.missing == "keep"):
            if settings.split_by == "aspect" and settings.aspect.missing == "drop":
                continue
            if not storage.config.tolerant:
                cure = "aspect: {missing: drop}"
                if settings.split_by != "aspect":
                    cure = f"where: {{{printable(path)}: {{missing: drop}}}}"
                raise ConfigError(
                    f"{problem}, so split_by has no subset for them. To leave them out, set {cure}"
                )
        warn(about_lacking(catalog, path, count, total))


def about_lacking(catalog: Catalog, path: str, count: int, total: int | None = None) -> str:
    """What a build and its plan say of samples that are left out for want of a value."""
    samples = f"{count:,} samples" if total is None else f"{count:,} of {total:,} samples"
    problem = f"{samples} {LACKING} {printable(path)}, and are left out"
    return f"{catalog.description}: {problem}. Check the name, or add the value"


def about_fields(catalog: Catalog, storage: Storage) -> str:
    """A sentence to add to an error about a value that is not found: what the first sample has instead."""
    names: list[str] = []
    for source in filter(lambda own: own.starts[-1], catalog.with_joins):
        source_storage = storage.with_options(source.storage_options)
        if sample := first_sample(source.format, source_storage, source.url(source.first_shard)):
            fields = source.partitions.of_shard(source.first_shard) | sample[1]
            names += [f"{source.join}.{name}" if source.join else name for name in sorted(fields)]
    return f". The first sample has {first_few(names, 20)}" if names else ""


def _warn_of_continuous_split(
    name: str, settings: SubsetSettings, labels: list[Any], samples: int
) -> None:
    if len(labels) < _MANY_VALUES or np.isnan(numbers := Values(labels).numbers()).any():
        return
    if (numbers % 1).any() or 2 * len(labels) > samples:
        warn(
            f"subset {name!r}: split_by makes {len(labels):,} subsets of {samples:,} samples, one for each value of "
            f"{settings.split_by}. If that is a length, set batching: by_length with it as length instead"
        )


def _purpose(catalog: Catalog, settings: SubsetSettings, storage: Storage) -> object:
    """All that a selection depends on besides its shards, in a form that is the same in every process."""
    where = []
    for path, condition in settings.where.items():
        parts = [sorted(part) if isinstance(part, frozenset) else part for _, part in condition]
        for setting, place in list_files(condition).items():
            with errors_at(f"{catalog.description}: where.{printable(path)}.{setting}"):
                parts.append(storage.stat(urls.normal(place)))
        where.append((path, parts))
    excluded = {shard: sorted(keys) for shard, keys in catalog.excluded.items()}
    missing = [(join.name, join.missing) for join in catalog.joins]
    return catalog.name, where, settings.split_by, settings.aspect, excluded, missing
