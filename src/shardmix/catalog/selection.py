"""Chooses and splits a subset's samples: by `where`, `split_by`, `update_indices`, and the keys that a join lacks."""

import contextlib
import functools
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog import conditions, joins, key_lists, prepared, values
from shardmix.catalog.catalog import Catalog, Join
from shardmix.catalog.conditions import LACKS, MEETS, Splitter, split_paths
from shardmix.catalog.keys import KeyTable
from shardmix.catalog.value_arrays import Values
from shardmix.config.conditions import Condition
from shardmix.config.subset import SubsetSettings
from shardmix.errors import ConfigError, DataError, errors_at, warn
from shardmix.formats.base import ShardFormat
from shardmix.plan.buckets import BucketedBatches
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import Bools, Ints, places_by_value, starts_of
from shardmix.util.text import first_few, printable

SampleList = frozenset[str] | frozenset[int]  # keys, or numbers in stored order

LACKING = "have no usable value for"  # `shardmix plan` knows this warning by its words
_MANY_VALUES = 30
_HASHED_AT_ONCE = 2**20  # samples


class PackedRows(NamedTuple):
    """The groups of documents that a subset's rows are packed from."""

    shards: Ints  # of each group
    documents: Ints  # each group's first, by its number among the subset's samples, and then their count
    rows: Ints  # the same
    pieces: int  # of all rows
    growth: float  # the mean length of a piece's whole document, which is read for it, over that of a document


class LengthTotals(NamedTuple):
    """What came of putting a subset's samples into buckets or rows."""

    samples: int  # that are in them
    lacking: int  # left out for want of a length
    dropped: int  # left out by `too_long` or `drop_last`
    length: float  # of the samples that are in them
    delivered: float  # of that length, in a pass
    fill: float
    padding: float
    details: Mapping[str, Any]  # for `plan` to show: the buckets, or the documents that were split or truncated


@dataclass(frozen=True, eq=False)
class SampleSet:
    """Samples of one catalog that are mixed as one subset."""

    counts: Ints  # per shard. Those of a selection leave out the shards that have none of its samples
    samples: NDArray[Any] | None = None  # their numbers in stored order, or None for all
    # Where the plan does not draw the samples themselves:
    batches: BucketedBatches | None = None  # then `samples` are in its order
    rows: PackedRows | None = None
    totals: LengthTotals | None = None

    @functools.cached_property
    def digest(self) -> str:
        which, hashed = self.counts if self.samples is None else self.samples, hashlib.blake2b(digest_size=3)
        for first in range(0, len(which), _HASHED_AT_ONCE):
            hashed.update(np.ascontiguousarray(which[first : first + _HASHED_AT_ONCE], "<i8").data)
        return hashed.hexdigest()

    def counts_in(self, catalog: Catalog) -> Ints:
        """The counts for all shards of its catalog."""
        if self.samples is None:
            return self.counts
        if self.batches:
            return np.bincount(catalog.locate(self.samples)[0], minlength=len(catalog.rows))
        return np.diff(self.samples.searchsorted(catalog.starts.astype(self.samples.dtype)))

    @classmethod
    def of(cls, samples: NDArray[Any], catalog: Catalog) -> "SampleSet":
        counts = cls(np.empty(0, np.int64), samples).counts_in(catalog)
        return cls(counts[counts > 0], samples)


@dataclass(frozen=True)
class Selection:
    """What a subset's settings and `update_indices` make of its catalog."""

    by_value: dict[str | None, SampleSet]  # by the value of split_by
    lacking: dict[str, int]  # samples left out for want of a value, by the value's path
    damaged: dict[int, str]  # shards whose values could be read only up to some damage
    samples: NDArray[Any] | None = None  # those of all values, one after the other
    together: dict[Any, SampleSet] = field(default_factory=dict)  # kept for `as_buckets`

    def as_buckets(self, catalog: Catalog, batch_size: int, drop_last: bool) -> SampleSet:
        """All values as the buckets of one subset."""
        assert self.samples is not None
        if (batch_size, drop_last) not in self.together:
            starts = starts_of([own.counts.sum() for own in self.by_value.values()])
            batches = BucketedBatches.of(self.samples, starts, np.full(len(self.by_value), batch_size), drop_last)
            counts = np.sum([own.counts_in(catalog) for own in self.by_value.values()], axis=0)
            self.together[batch_size, drop_last] = SampleSet(counts, self.samples, batches)
        return self.together[batch_size, drop_last]


def paths_to_keep(
    settings: SubsetSettings, join: str | None, shard_format: ShardFormat, more: Iterable[str]
) -> list[str]:
    """The per-sample values that an index should have of a subset's own shards, or of those of one of its joins."""
    key = (settings.join[join] if join else settings).key
    wanted = map(settings.source_of, [*settings.where, *split_paths(settings), *more])
    paths = [path for source, path in wanted if source == join] + [values.KEY] * bool(settings.join)
    is_numbered = shard_format.has_rows and not key
    return [values.as_stored(path, key) for path in paths if not (path == values.KEY and is_numbered)]


def select(catalog: Catalog, settings: SubsetSettings, listed: SampleList | None, storage: Storage) -> Selection:
    """Choose and split a catalog's samples.

    `listed` is the list from `update_indices`. It takes the place of a condition on ``__key__``.
    """
    total, name = int(catalog.starts[-1]), printable(catalog.name)
    where = {path: condition for path, condition in settings.where.items() if listed is None or path != values.KEY}
    numbers = None
    if listed is not None and any(isinstance(item, str) for item in listed):
        where[values.KEY] = Condition.model_validate(listed)
    elif listed is not None:
        numbers = np.sort(np.fromiter(listed, np.int64))
        if len(numbers) and not 0 <= numbers[0] <= numbers[-1] < total:
            raise ConfigError(f"update_indices: subset {name!r} has the indices 0 to {total - 1} only")
    everything = Selection({None: SampleSet(catalog.rows["count"])}, {}, {})
    chooses = bool(where or settings.split_by or catalog.excluded or numbers is not None)
    if not total or not (chooses or any(map(_may_lose_samples, catalog.joins))):
        return everything

    def make() -> prepared.Result:
        return _Selector(catalog, settings, where, numbers, storage).run()

    purpose = functools.partial(_purpose, catalog, settings, storage)
    facts, samples = prepared.once(catalog.with_joins, storage, purpose, make) if listed is None else make()
    for message in facts["warnings"]:
        warn(message)
    for path, count in facts["lacking"].items():
        warn(about_lacking(catalog, path, count, total))
    if not len(samples):
        asked = first_few([*where, *split_paths(settings)] or facts["lacking"] or ["update_indices"])
        fields = about_fields(catalog, storage) if facts["lacking"] else ""
        raise ConfigError(f"subset {name!r}: none of its {total:,} samples is selected by {asked}{fields}")
    if not chooses and len(samples) == total:
        return everything
    parts = np.split(samples, starts_of(facts["sizes"])[1:-1])
    by_value = {value: SampleSet.of(own, catalog) for value, own in zip(facts["labels"], parts) if len(own)}
    _warn_of_continuous_split(name, settings, list(by_value), len(samples))
    return Selection(by_value, facts["lacking"], dict(facts["damaged"]), samples)


def about_lacking(catalog: Catalog, path: str, count: int, total: int | None = None) -> str:
    """What a build and its plan say of samples that are left out for want of a value."""
    samples = f"{count:,} samples" if total is None else f"{count:,} of {total:,} samples"
    problem = f"{samples} {LACKING} {printable(path)}, and are left out"
    return f"{catalog.description}: {problem}. Check the name, or add the value"


def about_fields(catalog: Catalog, storage: Storage) -> str:
    """A sentence to add to an error about a value that is not found: what the first sample has instead."""
    names: list[str] = []
    for source in filter(lambda own: own.starts[-1], catalog.with_joins):
        samples = source.format.glance(storage.with_options(source.storage_options), source.url(source.first_shard))
        with contextlib.suppress(DataError), contextlib.closing(samples):
            _, fields = next(samples, ("", {}))
            names += [f"{source.join}.{name}" if source.join else name for name in sorted(fields)]
    return f". The first sample has {first_few(names, 20)}" if names else ""


def _warn_of_continuous_split(name: str, settings: SubsetSettings, labels: list[Any], samples: int) -> None:
    if len(labels) < _MANY_VALUES or np.isnan(numbers := Values(labels).numbers()).any():
        return
    if (numbers % 1).any() or 2 * len(labels) > samples:
        warn(
            f"subset {name!r}: split_by makes {len(labels):,} subsets of {samples:,} samples, one for each value of "
            f"{settings.split_by}. If that is a length, set batching: by_length with it as length instead"
        )


def _may_lose_samples(join: Join) -> bool:
    return join.missing != "keep" and join.partners is not None and join.partners.min(initial=0) < 0


def _for_list(settings: SubsetSettings, url: str, storage: Storage) -> Storage:
    return storage.with_options(settings.options_for([url]))


def _purpose(catalog: Catalog, settings: SubsetSettings, storage: Storage) -> object:
    """All that a selection depends on besides its shards, in a form that is the same in every process."""
    where = []
    for path, condition in settings.where.items():
        parts = [sorted(part) if isinstance(part, frozenset) else part for _, part in condition]
        with errors_at(f"{catalog.description}: where.{printable(path)}.in_file"):
            where.append(
                (
                    path,
                    parts,
                    condition.in_file
                    and _for_list(settings, condition.in_file, storage).stat(urls.normal(condition.in_file)),
                )
            )
    excluded = {shard: sorted(keys) for shard, keys in catalog.excluded.items()}
    missing = [(join.name, join.missing) for join in catalog.joins]
    return catalog.name, where, settings.split_by, settings.aspect, excluded, missing


class _Criterion(NamedTuple):
    """A condition of `where`, or the `split_by`."""

    name: str  # in messages
    measure: values.Measure
    splits: bool


class _ShardChoice(NamedTuple):
    """What is selected in one shard."""

    samples: NDArray[Any]  # by their numbers in the catalog
    codes: NDArray[Any] | None  # the number of each one's value of split_by
    lacking: Counter[str]
    unreached: int  # samples behind damage


class _Selector:
    """Goes through a catalog shard by shard, so that only the selected samples' numbers add up."""

    def __init__(
        self,
        catalog: Catalog,
        settings: SubsetSettings,
        where: Mapping[str, Condition],
        numbers: Ints | None,
        storage: Storage,
    ) -> None:
        self._catalog, self._numbers, self._storage = catalog, numbers, storage
        self._settings, self._splitter = settings, Splitter(settings)
        self._unseen = set(where[values.KEY].among or ()) if values.KEY in where else set()
        self._criteria: dict[str | None, list[_Criterion]] = {None: []}  # by the join that has their values
        for path, condition in where.items():
            join, own = settings.source_of(path)
            compute = functools.partial(conditions.verdicts, condition, self._listed(path, condition))
            self._criteria.setdefault(join, []).append(_Criterion(path, values.Measure((own,), compute), False))
        if split := split_paths(settings):
            sources, paths = zip(*map(settings.source_of, split))
            criterion = _Criterion(" and ".join(split), values.Measure(paths, self._splitter.codes), True)
            self._criteria.setdefault(sources[0], []).append(criterion)
        # A join that is only read comes last, so it need not have the samples that the others leave out.
        self._joins = [join for join in catalog.joins if join.name in self._criteria]
        self._joins += [join for join in catalog.joins if join not in self._joins and _may_lose_samples(join)]
        self._of_joins = {join: self._measure_join(join) for join in self._joins}

    def _listed(self, path: str, condition: Condition) -> KeyTable | None:
        if condition.in_file is None:
            return None
        columns = [path, path.rpartition(".")[2], *([self._catalog.key or "key"] if path == values.KEY else [])]
        with errors_at(f"{self._catalog.description}: where.{printable(path)}.in_file"):
            return key_lists.load(
                _for_list(self._settings, condition.in_file, self._storage),
                condition.in_file,
                list(dict.fromkeys(columns)),
            )

    def _measure_join(self, join: Join) -> list[NDArray[Any]]:
        """The results of its criteria for all its samples, and then LACKS for a sample that has no partner."""
        other, measures = join.catalog, [criterion.measure for criterion in self._criteria.get(join.name, ())]
        storage = self._storage.with_options(other.storage_options)

        def measure(shard: int) -> list[NDArray[Any]]:
            return values.measured(other, shard, storage, measures)[0] if other.rows["count"][shard] else []

        found = (
            filter(None, joins.each_shard(other, measure, f"Selecting from {other.description}")) if measures else []
        )
        last = [np.array([LACKS], np.int8)] * len(measures)
        return [np.concatenate(parts) for parts in zip(*found, last)]

    def run(self) -> prepared.Result:
        """The selected samples, those of each value together, and the facts that `select` needs."""
        catalog = self._catalog
        by_code: defaultdict[int, list[NDArray[Any]]] = defaultdict(list)
        lacking, damaged = Counter[str](), []
        choices = joins.each_shard(catalog, self._choose, f"Selecting from {catalog.description}")
        for shard, (samples, codes, own, unreached) in enumerate(choices):
            lacking += own
            damaged += [(shard, f"its last {unreached:,} samples cannot be read")] if unreached else []
            for code, places in [(0, slice(None))] if codes is None else places_by_value(codes):
                by_code[code].append(samples[places])
        labels = sorted(self._splitter.labels)  # their codes depend on which thread came first
        each = [by_code[self._splitter.labels[label]] for label in labels] or [by_code[0]]
        unseen = (
            f"{catalog.description} lacks {len(self._unseen):,} of the listed keys: {first_few(sorted(self._unseen))}"
        )
        facts = {
            "labels": labels if labels else [None],
            "sizes": [sum(map(len, parts)) for parts in each],
            "lacking": dict(lacking),
            "damaged": damaged,
            "warnings": [unseen] if self._unseen else [],
        }
        return facts, np.concatenate([samples[:0], *(part for parts in each for part in parts)])

    def _choose(self, shard: int) -> _ShardChoice:
        catalog, (start, stop) = self._catalog, self._catalog.starts[shard : shard + 2].tolist()
        keep, codes, lacking, unreached = np.full(stop - start, self._numbers is None), None, Counter[str](), 0
        if self._numbers is not None:
            keep[self._numbers[slice(*self._numbers.searchsorted([start, stop]))] - start] = True
        if stop > start and (shard in catalog.excluded or self._unseen):
            keys = values.keys_of(catalog, shard, self._storage)
            keep &= np.array([key not in catalog.excluded.get(shard, ()) for key in keys], bool)
            self._unseen.difference_update(keys)

        for join in [None, *self._joins] if stop > start else ():
            criteria = self._criteria.get(join.name if join else None, [])
            if join:
                partners = joins.partners_in(catalog, join, shard, self._storage)
                results = [result[partners] for result in self._of_joins[join]]
                lacking[f"the join {join.name}"] += self._drop_unmatched(join, shard, keep, partners < 0)
            elif criteria:
                results, unreached = values.measured(catalog, shard, self._storage, [own.measure for own in criteria])
            for criterion, result in zip(criteria, results if criteria else ()):
                lacking[criterion.name] += int((keep & (result == LACKS)).sum())
                keep &= result != LACKS if criterion.splits else result == MEETS
                codes = result if criterion.splits else codes
        samples = (np.flatnonzero(keep) + start).astype(np.min_scalar_type(catalog.starts[-1]))
        return _ShardChoice(samples, None if codes is None else codes[keep], lacking, unreached)

    def _drop_unmatched(self, join: Join, shard: int, keep: Bools, unmatched: Bools) -> int:
        """Do what `missing` says with the samples that have no partner. Returns how many it has left out."""
        lost = np.flatnonzero(keep & unmatched)
        if join.missing == "drop":
            keep[lost] = False
            return len(lost)
        if len(lost) and join.missing == "error" and not self._storage.config.tolerant:  # which substitutes them
            key = values.keys_of(self._catalog, shard, self._storage)[lost[0]]
            more = f" and {len(lost) - 1:,} more there" if len(lost) > 1 else ""
            place = f"{self._catalog.describe_shard(shard)}, sample {printable(key)!r}{more}"
            raise DataError(f"{place}: {joins.no_partner(join, self._storage)}")
        return 0
