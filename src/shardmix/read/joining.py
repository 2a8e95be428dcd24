"""Finds the partners of samples in the shards of a join, and adds their fields to the samples'."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardmix.catalog.catalog import SHARDS_AT_ONCE, Join
from shardmix.catalog.selecting import joins
from shardmix.errors import ConfigError, DataError, ShardmixError
from shardmix.read.chunks import SampleList
from shardmix.read.raw_batch import RawBatch, RawSamples
from shardmix.read.shards import ShardTable
from shardmix.util.arrays import Ints, places_by_value, runs
from shardmix.util.caches import SharedCache
from shardmix.util.text import printable
from shardmix.util.threads import ThreadPool, in_order

_MATCHED_BYTES = 2**25  # of the partners that were looked up, which are kept for whole shards
_ENTRY_BYTES = 2000  # about what Python spends on those of one shard
_NO_PARTNER = -1


class _Partners(NamedTuple):
    """The partners of a shard's samples, as runs of neighbours. Most shards are one run."""

    starts: Ints  # the index of each run's first sample
    shifts: Ints  # how far the numbers of its partners are from its samples' indexes

    @classmethod
    def of(cls, partners: Ints) -> "_Partners":
        shifts = partners - np.arange(len(partners))
        starts = runs(shifts)[0]
        return cls(starts, shifts[starts])

    def at(self, indexes: Ints) -> Ints:
        return indexes + self.shifts[self.starts.searchsorted(indexes, "right") - 1]


class Joiner:
    """Serves the join of this `number` of every subset that has so many.

    The partners are read as any other samples are. This only says which, and merges the results.
    """

    def __init__(self, shards: ShardTable, number: int) -> None:
        self._shards = shards
        self._number = number
        self._source_of_subset = shards.join_sources[number]
        subsets = np.flatnonzero(self._source_of_subset >= 0)
        self.sources = self._source_of_subset[subsets]
        is_remote = shards.remote[subsets].any() or shards.remote[self.sources].any()
        self._pool = ThreadPool(SHARDS_AT_ONCE if is_remote else 0, "shardmix-index")
        self._sources_with_keys = set()  # the others are joined by the samples' numbers
        for subset, source in zip(subsets.tolist(), self.sources.tolist()):
            joined = shards.catalogs[shards.catalog_of[source]]
            if not joins.goes_by_number(shards.subsets[subset].catalog, joined):
                self._sources_with_keys.add(source)
        self._matched: SharedCache[_Partners | ShardmixError]
        self._matched = SharedCache(_MATCHED_BYTES, _size_of)
        self._latest_shards: set[int] = set()
        self._alike = shards.alike[shards.catalog_of]  # by source
        self._distinct_alike: list[int] = np.unique(self._alike[self.sources]).tolist()

    def partners_of(self, samples: SampleList, batch_numbers: Ints) -> SampleList:
        """Return the partners of some samples. It waits for the keys of shards that are new."""
        source = self._source_of_subset[samples.source]
        joined = np.flatnonzero(source >= 0)
        by_shard = dict(places_by_value(samples.shard[joined]))

        def match(shard: int) -> Ints | ShardmixError:
            return self._partners_at(shard, samples.index[joined[by_shard[shard]]])

        # Only the shards that the last call did not have are likely to wait for storage.
        new_shards = list(by_shard.keys() - self._latest_shards)
        self._latest_shards = set(by_shard)
        found = dict(zip(new_shards, in_order(match, new_shards, SHARDS_AT_ONCE, pool=self._pool)))

        partner = np.full(len(source), _NO_PARTNER)
        errors: dict[int, ShardmixError] = {}
        for number, in_joined in by_shard.items():
            result = found[number] if number in found else match(number)
            if isinstance(result, ShardmixError):
                errors[number] = result
            else:
                partner[joined[in_joined]] = result

        unmatched: dict[int, dict[int, ShardmixError | None]] = {}
        for position in joined[partner[joined] < 0].tolist():
            batch = int(batch_numbers[samples.bounds.searchsorted(position, "right") - 1])
            error = errors.get(int(samples.shard[position]))
            unmatched.setdefault(batch, {})[int(samples.owner_row[position])] = error

        matched = np.flatnonzero(partner >= 0)
        shard, index = self._shards.locate_stored(source[matched], partner[matched])
        bounds = matched.searchsorted(samples.bounds)
        owner_row = samples.owner_row[matched]
        return SampleList(bounds, source[matched], shard, index, owner_row, unmatched)

    def _join_of(self, shard: int) -> Join:
        return self._shards[shard].catalog.read_joins[self._number]

    def _partners_at(self, number: int, indexes: Ints) -> Ints | ShardmixError:
        """Return the partners of some samples of a shard, by their numbers in the join."""
        shard = self._shards[number]
        join = self._join_of(number)
        if join.partners is not None:
            return join.partners[shard.catalog.starts[shard.number] + indexes].astype(np.int64)

        def match_shard() -> _Partners | ShardmixError:
            try:
                partners = joins.partners_in(shard.catalog, join, shard.number, shard.storage)
            except ShardmixError as error:
                return error.with_traceback(None)
            return _Partners.of(partners)

        found = self._matched.get(number, match_shard)
        return found if isinstance(found, ShardmixError) else found.at(indexes)

    def merge(self, raw: RawBatch, partners: RawSamples, listed: SampleList, batch: int) -> None:
        """Add to a batch the partners that were read for it, those of this `batch` of a list."""
        rows = listed.owner_row[listed.bounds[batch] : listed.bounds[batch + 1]].tolist()
        for position, error in partners.failures.items():
            raw.failures.setdefault(rows[position], error)
        keys = raw.keys if len(rows) == len(raw.keys) else [raw.keys[row] for row in rows]
        if self._sources_with_keys and keys != partners.keys:
            self._fail_wrong_partners(raw, rows, partners)
        for row, fault in listed.unmatched.get(raw.number, {}).items():
            self._fail_unmatched(raw, row, fault)
        if len(self._distinct_alike) == 1:
            self._add_columns(raw, rows, partners, self._distinct_alike[0], range(len(rows)))
            return
        for catalog, positions in places_by_value(self._alike[partners.source]):
            self._add_columns(raw, rows, partners, catalog, positions.tolist())

    def _add_columns(
        self,
        raw: RawBatch,
        rows: list[int],
        partners: RawSamples,
        catalog: int,
        chosen: Sequence[int],
    ) -> None:
        picker = self._shards.pickers[catalog]
        are_all_chosen = len(chosen) == len(rows)
        chosen_rows = rows if are_all_chosen else [rows[position] for position in chosen]
        for column, values in partners.columns.items():
            if not are_all_chosen:
                values = [values[position] for position in chosen]
            if any(value is not None for value in values):
                joined = column._replace(field=picker.prefix + column.field)
                raw.put_best(joined, chosen_rows, values, picker.choices.get(column.name, []))

    def _fail_wrong_partners(self, raw: RawBatch, rows: list[int], partners: RawSamples) -> None:
        """Fail rows whose partners have other keys. That is a wrong index, not corrupt data."""
        for row, key, source in zip(rows, partners.keys, partners.source.tolist()):
            if key != raw.keys[row] and source in self._sources_with_keys:
                self._fail(raw, row, joins.wrong_partner(key), ConfigError)

    def _fail_unmatched(self, raw: RawBatch, row: int, fault: ShardmixError | None) -> None:
        join = self._join_of(int(raw.shard[row]))
        if fault:
            raw.failures.setdefault(row, fault)
        elif join.missing != "keep":
            self._fail(raw, row, joins.no_partner(join), DataError)

    def _fail(self, raw: RawBatch, row: int, problem: str, kind: type[ShardmixError]) -> None:
        shard = self._shards[int(raw.shard[row])]
        message = f"{shard.description}, sample {printable(raw.keys[row])!r}: {problem}"
        raw.failures.setdefault(row, kind(message))

    def close(self) -> None:
        self._pool.shutdown()
        self._matched.clear()


def _size_of(match: _Partners | ShardmixError) -> int:
    return _ENTRY_BYTES + (0 if isinstance(match, ShardmixError) else 2 * match.starts.nbytes)
