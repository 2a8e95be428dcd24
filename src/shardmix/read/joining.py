"""Finds the partners of samples in the shards of a join, and adds their fields to the samples'."""

import numpy as np

from shardmix.catalog.catalog import SHARDS_AT_ONCE, Join
from shardmix.catalog.selecting import joins
from shardmix.errors import ConfigError, DataError, ShardmixError
from shardmix.read.chunks import SampleList
from shardmix.read.raw_batch import RawBatch, RawSamples
from shardmix.read.shards import ShardTable
from shardmix.util.arrays import Ints, places_by_value
from shardmix.util.caches import SharedCache
from shardmix.util.text import printable
from shardmix.util.threads import in_order

_MATCHED_BYTES = 2**25  # of the partners that were looked up, which are kept for whole shards
_NO_PARTNER = -1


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
        self._is_remote = bool(shards.remote[subsets].any() or shards.remote[self.sources].any())
        self._sources_with_keys = set()  # the others are joined by the samples' numbers
        for subset, source in zip(subsets.tolist(), self.sources.tolist()):
            joined = shards.catalogs[shards.catalog_of[source]]
            if not joins.goes_by_number(shards.subsets[subset].catalog, joined):
                self._sources_with_keys.add(source)
        self._matched: SharedCache[Ints | ShardmixError] = SharedCache(_MATCHED_BYTES, _size_of)

    def partners_of(self, samples: SampleList, batch_numbers: Ints) -> SampleList:
        """Return the partners of some samples. It waits for the keys of shards that are new."""
        source = self._source_of_subset[samples.source]
        joined = np.flatnonzero(source >= 0)
        by_shard = dict(places_by_value(samples.shard[joined]))
        if self._is_remote:
            matches = in_order(self._partners_in, list(by_shard), SHARDS_AT_ONCE)
        else:
            matches = map(self._partners_in, by_shard)

        partner = np.full(len(source), _NO_PARTNER)
        unmatched: dict[int, dict[int, ShardmixError | None]] = {}
        for in_joined, match in zip(by_shard.values(), matches, strict=True):
            positions = joined[in_joined]
            error = match if isinstance(match, ShardmixError) else None
            if not isinstance(match, ShardmixError):
                partner[positions] = match[samples.index[positions]]
            for position in positions[partner[positions] < 0].tolist():
                batch = int(batch_numbers[samples.bounds.searchsorted(position, "right") - 1])
                unmatched.setdefault(batch, {})[int(samples.owner_row[position])] = error

        matched = np.flatnonzero(partner >= 0)
        shard, index = self._shards.locate_stored(source[matched], partner[matched])
        bounds = matched.searchsorted(samples.bounds)
        owner_row = samples.owner_row[matched]
        return SampleList(bounds, source[matched], shard, index, owner_row, unmatched)

    def _join_of(self, shard: int) -> Join:
        return self._shards[shard].catalog.read_joins[self._number]

    def _partners_in(self, number: int) -> Ints | ShardmixError:
        """Return the partner of each sample of a shard, by its number in the join's catalog."""
        shard = self._shards[number]
        join = self._join_of(number)

        def match() -> Ints | ShardmixError:
            try:
                return joins.partners_in(shard.catalog, join, shard.number, shard.storage)
            except ShardmixError as error:
                return error.with_traceback(None)

        return self._matched.get(number, match) if join.partners is None else match()

    def merge(self, raw: RawBatch, partners: RawSamples, listed: SampleList, batch: int) -> None:
        """Add to a batch the partners that were read for it, those of this `batch` of a list."""
        rows = listed.owner_row[listed.bounds[batch] : listed.bounds[batch + 1]].tolist()
        for position, error in partners.failures.items():
            raw.failures.setdefault(rows[position], error)
        if self._sources_with_keys and [raw.keys[row] for row in rows] != partners.keys:
            self._fail_wrong_partners(raw, rows, partners)
        for row, fault in listed.unmatched.get(raw.number, {}).items():
            self._fail_unmatched(raw, row, fault)
        for catalog, positions in places_by_value(self._shards.catalog_of[partners.source]):
            self._add_columns(raw, rows, partners, catalog, positions.tolist())

    def _add_columns(
        self, raw: RawBatch, rows: list[int], partners: RawSamples, catalog: int, chosen: list[int]
    ) -> None:
        picker = self._shards.pickers[catalog]
        chosen_rows = [rows[position] for position in chosen]
        for column, values in partners.columns.items():
            if len(chosen) < len(rows):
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
        self._matched.clear()


def _size_of(match: Ints | ShardmixError) -> int:
    return 1 if isinstance(match, ShardmixError) else match.nbytes
