"""Chooses and splits a subset's samples by their values: `where`, `split_by` and `update_indices`."""

import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog import values
from shardmix.catalog.buckets import Buckets
from shardmix.catalog.catalog import Catalog
from shardmix.config.subset import Condition, SubsetSettings
from shardmix.config.values import label, number
from shardmix.errors import ConfigError, warn
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Ints, runs, stable_order
from shardmix.util.text import first_few, printable

SampleList = frozenset[str] | frozenset[int]  # keys, or numbers in stored order


@dataclass(frozen=True, eq=False)
class SampleSet:
    """Samples of one catalog that are mixed as one subset."""

    counts: Ints  # per shard
    samples: NDArray[Any] | None = None  # their numbers in stored order, or None for all

    @functools.cached_property
    def digest(self) -> str:
        which = self.counts if self.samples is None else self.samples
        return hashlib.blake2b(np.ascontiguousarray(which, "<i8").data, digest_size=3).hexdigest()


@dataclass(frozen=True)
class Selection:
    """What `where`, `split_by` and `update_indices` make of one catalog."""

    by_value: dict[str | None, SampleSet]  # by the value of split_by
    lacking: dict[str, int]  # samples left out for want of a value, by the value's path
    damaged: dict[int, str]  # shards whose values could be read only up to some damage


def _split_paths(settings: SubsetSettings) -> tuple[str, ...]:
    if settings.split_by == "aspect":
        return settings.aspect.size_from or (values.IMAGE_SIZE,)
    return (settings.split_by,) if settings.split_by else ()


def paths_of(settings: SubsetSettings) -> list[str]:
    """The per-sample values that a subset's settings go by."""
    return list(dict.fromkeys([*settings.where, *_split_paths(settings)]))


def _as_number(value: Any) -> float:
    try:
        return float(number(value))
    except (ValueError, OverflowError):
        return np.nan


def _matches(condition: Condition, column: list[Any]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which samples have a usable value, and which of those meet the condition."""
    has = np.array([value is not None for value in column], bool)
    keep = np.ones(len(column), bool)
    for labels, wanted in ((condition.among, True), (condition.not_in, False)):
        if labels is not None:
            keep &= np.array([label(value) in labels for value in column], bool) == wanted
    bounds = [
        (compare, bound)
        for compare, bound in (
            (np.greater_equal, condition.min),
            (np.less_equal, condition.max),
            (np.greater, condition.above),
            (np.less, condition.below),
        )
        if bound is not None
    ]
    if bounds:
        numbers = np.array([value if type(value) is float else _as_number(value) for value in column], float)
        has &= ~np.isnan(numbers)
        for compare, bound in bounds:
            keep &= compare(numbers, bound)
    return has, has & keep


def _labeller(settings: SubsetSettings) -> Callable[..., str | None]:
    """From the values of a sample's split paths to the label of its subset, or None if it lacks them."""
    if settings.split_by != "aspect":
        return functools.lru_cache(2**16, typed=True)(lambda value: None if value is None else label(value))
    nearest_bucket = functools.lru_cache(2**16)(Buckets(settings.aspect).nearest)

    def bucket(*size: Any) -> str | None:
        sides = [_as_number(side) for side in (size if len(size) == 2 else size[0] or (0, 0))]
        return nearest_bucket(*sides) if all(0 < side < np.inf for side in sides) else None

    return bucket


def select(catalog: Catalog, settings: SubsetSettings, listed: SampleList | None, storage: Storage) -> Selection:
    """Choose and split a catalog's samples.

    `listed` is the list from `update_indices`. It takes the place of a condition on ``__key__``.
    """
    counts, name = catalog.rows["count"], printable(catalog.name)
    where = {path: condition for path, condition in settings.where.items() if listed is None or path != values.KEY}
    by_number = listed is not None and not any(isinstance(item, str) for item in listed)
    if listed is not None and not by_number:
        where[values.KEY] = Condition.model_validate(listed)
    if not (where or settings.split_by or catalog.excluded or by_number):
        return Selection({None: SampleSet(counts)}, {}, {})

    codes = np.zeros(catalog.starts[-1], np.int32)  # each sample's value of split_by, or -1 if it is left out
    if by_number:
        numbers = np.fromiter(listed or (), np.int64)
        if len(numbers) and not 0 <= numbers.min() <= numbers.max() < len(codes):
            raise ConfigError(f"update_indices: subset {name!r} has the indices 0 to {len(codes) - 1} only")
        codes[:] = -1
        codes[numbers] = 0
    barred = list(catalog.excluded)
    for shard, found in zip(barred, values.of_shards(catalog, barred, storage, [values.KEY])):
        keep = np.array([key not in catalog.excluded[shard] for key in found.columns[values.KEY]], bool)
        codes[catalog.starts[shard] : catalog.starts[shard + 1]][~keep] = -1

    labels, lacking, damaged = _apply(catalog, settings, where, codes, storage)
    for path, count in lacking.items():
        warn(f"subset {name!r}: {count:,} of {len(codes):,} samples have no usable value for {path}, and are left out")
    kept = np.flatnonzero(codes >= 0)
    if not len(kept) and len(codes):
        asked = first_few([*where, *_split_paths(settings)] or ["update_indices"])
        raise ConfigError(f"subset {name!r}: none of its {len(codes):,} samples is selected by {asked}")
    kept = kept[stable_order(codes[kept])].astype(np.min_scalar_type(len(codes)))
    by_value = {}
    for first, length in zip(*runs(codes[kept])):
        samples = kept[first : first + length]
        by_value[labels[codes[samples[0]]]] = SampleSet(runs(catalog.locate(samples)[0])[1], samples)
    return Selection(by_value, lacking, damaged)


def _apply(
    catalog: Catalog,
    settings: SubsetSettings,
    where: Mapping[str, Condition],
    codes: NDArray[np.int32],
    storage: Storage,
) -> tuple[list[str | None], dict[str, int], dict[int, str]]:
    """Update `codes` shard by shard. Returns the label of each code, and the `lacking` and `damaged` of a selection."""
    split = _split_paths(settings)
    paths = list(dict.fromkeys([*where, *split]))
    shards = np.flatnonzero(catalog.rows["count"]).tolist() if paths else []
    labeller, known = _labeller(settings), dict[str | None, int]()
    lacking: Counter[str] = Counter()
    unseen = set(where[values.KEY].among or ()) if values.KEY in where else set()
    damaged = {}
    loaded = values.of_shards(catalog, shards, storage, paths)
    for shard, (found, missing) in zip(shards, loaded, strict=True):
        if missing:
            damaged[shard] = f"its last {missing:,} samples cannot be read"
        own = codes[catalog.starts[shard] : catalog.starts[shard + 1]]
        keep = own >= 0
        unseen.difference_update(found.get(values.KEY, ()))
        for path, condition in where.items():
            has, meets = _matches(condition, found[path])
            lacking[path] += int((keep & ~has).sum())
            keep &= meets
        if split:
            labels = map(labeller, *(found[path] for path in split))
            own[:] = [-1 if text is None else known.setdefault(text, len(known)) for text in labels]
            lacking[" and ".join(split)] += int((keep & (own < 0)).sum())
        own[~keep] = -1
    if unseen:
        warn(
            f"subset {printable(catalog.name)!r} lacks {len(unseen):,} of the listed keys: {first_few(sorted(unseen))}"
        )
    return list(known) or [None], dict(+lacking), damaged
