"""Goes through a catalog's shards and applies `where`, `split_by`, a list of indices, and what its joins lack."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog.catalog import Catalog, Join
from shardmix.catalog.selecting import joins, prepared, values
from shardmix.catalog.selecting.where import key_lists
from shardmix.catalog.selecting.where.conditions import (
    LACKS,
    MEETS,
    Matcher,
    Splitter,
    split_paths,
    split_source,
)
from shardmix.catalog.selecting.where.value_lists import ValueList
from shardmix.config.conditions import Condition
from shardmix.config.subset import SubsetSettings
from shardmix.errors import ConfigError, DataError, errors_at
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Bools, Ints, places_by_value
from shardmix.util.text import first_few, printable


def may_lose_samples(join: Join) -> bool:
    """Whether some samples have no partner in a join that needs one."""
    return join.missing != "keep" and join.partners is not None and join.partners.min(initial=0) < 0


def list_files(condition: Condition) -> dict[str, str]:
    """Return the files that a condition names, by their settings."""
    files = {"in_file": condition.in_file, "not_in_file": condition.not_in_file}
    return {setting: place for setting, place in files.items() if place}


class _Criterion(NamedTuple):
    """A condition of `where`, or the `split_by`."""

    name: str  # in messages
    measure: values.Measure
    splits: bool
    keeps_lacking: bool = False  # whether a sample without a value stays


class _ShardChoice(NamedTuple):
    """What is selected in one shard."""

    samples: NDArray[Any]  # by their numbers in the catalog
    codes: NDArray[Any] | None  # the number of each one's value of split_by
    lacking: Counter[str]  # the samples that are left out for want of a value, by criterion
    found: set[str]  # the criteria for which any sample has a value
    unreached: int  # samples behind damage


class Selector:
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
        self._splitter = Splitter(settings)
        self._matchers = {path: self._matcher(path, condition) for path, condition in where.items()}
        self._criteria: dict[str | None, list[_Criterion]] = {
            None: []
        }  # by the join that has their values
        for path, condition in where.items():
            join, path_there = settings.source_of(path)
            measure = values.Measure((path_there,), self._matchers[path].verdicts)
            self._criteria.setdefault(join, []).append(
                _Criterion(path, measure, False, condition.missing == "keep")
            )
        if settings.split_by:
            join, paths = split_source(settings)
            measure = values.Measure(paths, self._splitter.codes)
            self._criteria.setdefault(join, []).append(
                _Criterion(" and ".join(split_paths(settings)), measure, True)
            )
        # A join that is only read comes last, so it need not have the samples that the others leave out.
        self._joins = [join for join in catalog.joins if join.name in self._criteria]
        self._joins += [
            join for join in catalog.joins if join not in self._joins and may_lose_samples(join)
        ]
        self._of_joins = {join: self._measure_join(join) for join in self._joins}

    def _matcher(self, path: str, condition: Condition) -> Matcher:
        given = {"in": condition.among, "not_in": condition.not_in}
        lists = [
            ValueList(setting, labels) for setting, labels in given.items() if labels is not None
        ]
        columns = [path, path.rpartition(".")[2]]  # that the list may have, if it is a Parquet file
        if path == values.KEY:
            columns.append(self._catalog.key or "key")
        for setting, place in list_files(condition).items():
            with errors_at(f"{self._catalog.description}: where.{printable(path)}.{setting}"):
                lists.append(
                    ValueList(
                        setting, key_lists.load(self._storage, place, list(dict.fromkeys(columns)))
                    )
                )
        return Matcher(path, condition, lists, is_key=path in (values.KEY, self._catalog.key))

    def _measure_join(self, join: Join) -> list[NDArray[Any]]:
        """The results of its criteria for all its samples, and then LACKS for a sample that has no partner."""
        other, measures = (
            join.catalog,
            [criterion.measure for criterion in self._criteria.get(join.name, ())],
        )
        storage = self._storage.with_options(other.storage_options)

        def measure(shard: int) -> list[NDArray[Any]]:
            return (
                values.measured(other, shard, storage, measures)[0]
                if other.rows["count"][shard]
                else []
            )

        found = (
            filter(None, joins.each_shard(other, measure, f"Selecting from {other.description}"))
            if measures
            else []
        )
        last = [np.array([LACKS], np.int8)] * len(measures)
        return [np.concatenate(parts) for parts in zip(*found, last)]

    def run(self) -> prepared.Result:
        """The selected samples, those of each value together, and the facts that `select` needs."""
        catalog = self._catalog
        by_code: defaultdict[int, list[NDArray[Any]]] = defaultdict(list)
        lacking, found, damaged = Counter[str](), set[str](), []
        choices = joins.each_shard(catalog, self._choose, f"Selecting from {catalog.description}")
        for shard, (samples, codes, lacking_here, found_here, unreached) in enumerate(choices):
            lacking += lacking_here
            found |= found_here
            damaged += (
                [(shard, f"its last {unreached:,} samples cannot be read")] if unreached else []
            )
            for code, places in [(0, slice(None))] if codes is None else places_by_value(codes):
                by_code[code].append(samples[places])
        labels = sorted(self._splitter.labels)  # their codes depend on which thread came first
        each = [by_code[self._splitter.labels[label]] for label in labels] or [by_code[0]]
        self._refuse_lists_that_cannot_work()
        facts = {
            "labels": labels if labels else [None],
            "sizes": [sum(map(len, parts)) for parts in each],
            "lacking": dict(lacking),
            "damaged": damaged,
            "never found": [path for path in self._matchers if path not in found],
            "warnings": self._about_absent_keys(),
            "blocklists": [
                (path, setting, refusal)
                for path, matcher in self._matchers.items()
                for setting, refusal in matcher.blocklists()
            ],
        }
        return facts, np.concatenate([samples[:0], *(part for parts in each for part in parts)])

    def _refuse_lists_that_cannot_work(self) -> None:
        for path, matcher in self._matchers.items():
            for setting, problem in matcher.problems():
                raise ConfigError(
                    f"{self._catalog.description}: where.{printable(path)}.{setting}: {problem}"
                )

    def _about_absent_keys(self) -> list[str]:
        """Say which keys were asked for by name, and are not in the shards."""
        lists = self._matchers[values.KEY].lists if values.KEY in self._matchers else []
        absent = [key for listed in lists if listed.setting == "in" for key in listed.unmatched]
        if not absent:
            return []
        return [
            f"{self._catalog.description} lacks {len(absent):,} of the listed keys: {first_few(absent)}"
        ]

    def _choose(self, shard: int) -> _ShardChoice:
        catalog, (start, stop) = self._catalog, self._catalog.starts[shard : shard + 2].tolist()
        keep, codes, lacking, unreached = (
            np.full(stop - start, self._numbers is None),
            None,
            Counter[str](),
            0,
        )
        if self._numbers is not None:
            keep[self._numbers[slice(*self._numbers.searchsorted([start, stop]))] - start] = True
        if stop > start and shard in catalog.excluded:
            keys = values.keys_of(catalog, shard, self._storage)
            keep &= np.array([key not in catalog.excluded[shard] for key in keys], bool)
        found = set()

        for join in [None, *self._joins] if stop > start else ():
            criteria = self._criteria.get(join.name if join else None, [])
            if join:
                partners = joins.partners_in(catalog, join, shard, self._storage)
                results = [result[partners] for result in self._of_joins[join]]
                lacking[f"the join {join.name}"] += self._drop_unmatched(
                    join, shard, keep, partners < 0
                )
            elif criteria:
                results, unreached = values.measured(
                    catalog, shard, self._storage, [own.measure for own in criteria]
                )
            for criterion, result in zip(criteria, results if criteria else ()):
                lacks = result == LACKS
                if not lacks.all():
                    found.add(criterion.name)
                if criterion.keeps_lacking:
                    keep &= lacks | (result == MEETS)
                    continue
                lacking[criterion.name] += int((keep & lacks).sum())
                keep &= ~lacks if criterion.splits else result == MEETS
                codes = result if criterion.splits else codes
        samples = (np.flatnonzero(keep) + start).astype(np.min_scalar_type(catalog.starts[-1]))
        return _ShardChoice(
            samples, None if codes is None else codes[keep], lacking, found, unreached
        )

    def _drop_unmatched(self, join: Join, shard: int, keep: Bools, unmatched: Bools) -> int:
        """Do what `missing` says with the samples that have no partner. Returns how many it has left out."""
        lost = np.flatnonzero(keep & unmatched)
        if join.missing == "drop":
            keep[lost] = False
            return len(lost)
        if (
            len(lost) and join.missing == "error" and not self._storage.config.tolerant
        ):  # which substitutes them
            key = values.keys_of(self._catalog, shard, self._storage)[lost[0]]
            more = f" and {len(lost) - 1:,} more there" if len(lost) > 1 else ""
            place = f"{self._catalog.describe_shard(shard)}, sample {printable(key)!r}{more}"
            raise DataError(f"{place}: {joins.no_partner(join, self._storage)}")
        return 0
