"""Goes through a catalog's shards, and applies `where`, `split_by`, a list of indices and joins."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog.catalog import Catalog, Join
from shardmix.catalog.selecting import joins, prepared
from shardmix.catalog.selecting.measuring import measure_join, unreadable_problem
from shardmix.catalog.selecting.shard_loop import each_shard
from shardmix.catalog.selecting.values import KEY, Measure, keys_of, measure_shard, value_of
from shardmix.catalog.selecting.where import key_lists
from shardmix.catalog.selecting.where.conditions import LACKS, MEETS, Matcher
from shardmix.catalog.selecting.where.splitting import Splitter, split_paths, split_values
from shardmix.catalog.selecting.where.value_lists import ValueList
from shardmix.config.conditions import Condition
from shardmix.config.subset import SubsetSettings
from shardmix.errors import ConfigError, DataError, errors_at
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Bools, Ints, places_by_value
from shardmix.util.text import first_few, printable


def may_lose_samples(join: Join) -> bool:
    """Tell whether some samples have no partner in a join that needs one."""
    if join.missing == "keep" or join.partners is None:
        return False
    return bool(join.partners.min(initial=0) < 0)


class _Criterion(NamedTuple):
    """A condition of `where`, whose measure gives verdicts, or `split_by`, whose gives codes."""

    name: str  # in messages
    measure: Measure
    splits: bool = False
    keeps_lacking: bool = False  # whether a sample without a value stays


class _ShardSelection:
    """The samples of one shard that the criteria so far have kept."""

    def __init__(self, keep: Bools) -> None:
        self.keep = keep
        self.codes: NDArray[Any] | None = None  # of each sample's value of `split_by`
        self.lacking = Counter[str]()  # the samples left out for want of a value, by criterion
        self.with_values: set[str] = set()  # the criteria for which any sample has a value
        self.unreadable = 0  # samples behind corruption

    def apply(self, criterion: _Criterion, results: NDArray[Any]) -> None:
        lacks = results == LACKS
        if not lacks.all():
            self.with_values.add(criterion.name)
        if criterion.keeps_lacking:
            self.keep &= lacks | (results == MEETS)
            return
        self.lacking[criterion.name] += int((self.keep & lacks).sum())
        if criterion.splits:
            self.keep &= ~lacks
            self.codes = results
        else:
            self.keep &= results == MEETS


class Selector:
    """Selects shard by shard, so that only the numbers of the selected samples add up in memory.

    Args:
        catalog: The subset's shards and joins.
        settings: Gives `split_by`, and the join that a path refers to.
        where: The conditions, which `update_indices` may have changed.
        numbers: If given, only the samples with these sorted numbers can be selected.
        storage: Has the subset's options.
    """

    def __init__(
        self,
        catalog: Catalog,
        settings: SubsetSettings,
        where: Mapping[str, Condition],
        numbers: Ints | None,
        storage: Storage,
    ) -> None:
        self._catalog = catalog
        self._numbers = numbers
        self._storage = storage
        self._splitter = Splitter(settings)
        self._matchers = {path: self._matcher(path, condition) for path, condition in where.items()}
        self._criteria = self._criteria_by_join(settings, where)
        # A join that is only read comes last, so it need not have the samples that are left out.
        selecting = [join for join in catalog.joins if join.name in self._criteria]
        only_read = [join for join in catalog.joins if join.name not in self._criteria]
        self._joins = selecting + list(filter(may_lose_samples, only_read))
        self._join_results = {join: self._measure_join(join) for join in self._joins}

    def _criteria_by_join(
        self, settings: SubsetSettings, where: Mapping[str, Condition]
    ) -> dict[str | None, list[_Criterion]]:
        """Group the criteria by the join that has their values, with None for the subset itself."""
        criteria: dict[str | None, list[_Criterion]] = {}
        for path, condition in where.items():
            join, value = value_of(settings, path)
            measure = Measure((value,), self._matchers[path].verdicts)
            criterion = _Criterion(path, measure, keeps_lacking=condition.missing == "keep")
            criteria.setdefault(join, []).append(criterion)
        if settings.split_by:
            join, values = split_values(settings)
            name = " and ".join(split_paths(settings))
            criterion = _Criterion(name, Measure(values, self._splitter.codes), splits=True)
            criteria.setdefault(join, []).append(criterion)
        return criteria

    def _matcher(self, path: str, condition: Condition) -> Matcher:
        lists = []
        for setting, labels in (("in", condition.among), ("not_in", condition.not_in)):
            if labels is not None:
                lists.append(ValueList(setting, labels))
        columns = [path, path.rpartition(".")[2]]  # to look for, if a list is a Parquet file
        if path == KEY:
            columns.append(self._catalog.key or "key")
        for setting, file in key_lists.list_files(condition).items():
            with errors_at(self._describe_setting(path, setting)):
                lists.append(ValueList(setting, key_lists.load(self._storage, file, columns)))
        return Matcher(path, condition, lists, is_key=path in (KEY, self._catalog.key))

    def _describe_setting(self, path: str, setting: str) -> str:
        return f"{self._catalog.description}: where.{printable(path)}.{setting}"

    def _measure_join(self, join: Join) -> list[NDArray[Any]]:
        measures = [criterion.measure for criterion in self._criteria.get(join.name, [])]
        return measure_join(join, measures, self._storage)

    def run(self) -> prepared.Result:
        """Return the facts that `select` needs, and the selected samples grouped by their value."""
        catalog = self._catalog
        dtype = np.min_scalar_type(catalog.starts[-1])
        by_code: defaultdict[int, list[NDArray[Any]]] = defaultdict(list)
        lacking = Counter[str]()
        with_values: set[str] = set()
        corrupt_shards = []
        title = f"Selecting from {catalog.description}"
        for shard, selection in enumerate(each_shard(catalog, self._select_in, title)):
            lacking += selection.lacking
            with_values |= selection.with_values
            if selection.unreadable:
                corrupt_shards.append((shard, unreadable_problem(selection.unreadable)))
            samples = (np.flatnonzero(selection.keep) + catalog.starts[shard]).astype(dtype)
            if selection.codes is None:
                by_code[0].append(samples)
                continue
            for code, positions in places_by_value(selection.codes[selection.keep]):
                by_code[code].append(samples[positions])
        self._refuse_lists_that_cannot_work()

        # The codes depend on which thread came first, so the subsets are ordered by their labels.
        codes: dict[Any, int] = dict(sorted(self._splitter.code_of_label.items())) or {None: 0}
        subsets = [by_code[code] for code in codes.values()]
        facts = {
            "labels": list(codes),
            "sizes": [sum(map(len, parts)) for parts in subsets],
            "lacking": dict(lacking),
            "damaged": corrupt_shards,
            "never found": [path for path in self._matchers if path not in with_values],
            "warnings": self._absent_key_warnings(),
            "blocklists": [
                (path, setting, refusal)
                for path, matcher in self._matchers.items()
                for setting, refusal in matcher.blocklists()
            ],
        }
        all_parts = [part for parts in subsets for part in parts]
        return facts, np.concatenate([np.empty(0, dtype), *all_parts])

    def _refuse_lists_that_cannot_work(self) -> None:
        for path, matcher in self._matchers.items():
            for setting, problem in matcher.problems():
                raise ConfigError(f"{self._describe_setting(path, setting)}: {problem}")

    def _absent_key_warnings(self) -> list[str]:
        """Say which keys were asked for by name, and are not in the shards."""
        if KEY not in self._matchers:
            return []
        asked = [listed for listed in self._matchers[KEY].lists if listed.setting == "in"]
        absent = [key for listed in asked for key in listed.unmatched]
        if not absent:
            return []
        subset = self._catalog.description
        return [f"{subset} lacks {len(absent):,} of the listed keys: {first_few(absent)}"]

    def _select_in(self, shard: int) -> _ShardSelection:
        catalog = self._catalog
        selection = _ShardSelection(self._eligible(shard))
        if not len(selection.keep):
            return selection
        if criteria := self._criteria.get(None):
            measures = [criterion.measure for criterion in criteria]
            measured = measure_shard(catalog, shard, self._storage, measures)
            selection.unreadable = measured.unreadable
            for criterion, results in zip(criteria, measured.results):
                selection.apply(criterion, results)
        for join in self._joins:
            partners = joins.partners_in(catalog, join, shard, self._storage)
            self._handle_unmatched(join, shard, selection, partners < 0)
            criteria = self._criteria.get(join.name, [])
            for criterion, results in zip(criteria, self._join_results[join]):
                selection.apply(criterion, results[partners])
        return selection

    def _eligible(self, shard: int) -> Bools:
        """Return which of a shard's samples the list of indices and the manifest allow."""
        start, stop = self._catalog.starts[shard : shard + 2].tolist()
        eligible = np.full(stop - start, self._numbers is None)
        if self._numbers is not None:
            first, last = self._numbers.searchsorted([start, stop])
            eligible[self._numbers[first:last] - start] = True
        if stop > start and shard in self._catalog.excluded:
            excluded = self._catalog.excluded[shard]
            # A manifest names a tar's samples by their files, whatever the setting `key` says.
            has_files = self._catalog.format.stores_keys
            catalog = replace(self._catalog, key=None) if has_files else self._catalog
            keys = keys_of(catalog, shard, self._storage)
            eligible &= np.array([key not in excluded for key in keys], bool)
        return eligible

    def _handle_unmatched(
        self, join: Join, shard: int, selection: _ShardSelection, is_unmatched: Bools
    ) -> None:
        """Do what the join's setting `missing` says with the samples that have no partner."""
        unmatched = np.flatnonzero(selection.keep & is_unmatched)
        if join.missing == "drop":
            selection.keep[unmatched] = False
            selection.lacking[f"the join {join.name}"] += len(unmatched)
            return
        are_substituted = self._storage.config.tolerant
        if len(unmatched) and join.missing == "error" and not are_substituted:
            key = keys_of(self._catalog, shard, self._storage)[unmatched[0]]
            samples = f"sample {printable(key)!r}"
            if len(unmatched) > 1:
                samples += f" and {len(unmatched) - 1:,} more there"
            problem = joins.no_partner(join, self._storage)
            raise DataError(f"{self._catalog.describe_shard(shard)}, {samples}: {problem}")
