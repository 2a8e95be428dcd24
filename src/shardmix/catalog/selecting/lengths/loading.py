"""Loads the lengths of a shard's samples, from their own fields or from their partners'."""

import enum
import functools
import itertools
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting import joins
from shardmix.catalog.selecting.lengths.source import LengthSource
from shardmix.catalog.selecting.sample_set import SampleSet
from shardmix.catalog.selecting.values import (
    Measure,
    Unusable,
    Values,
    keys_of,
    measure_shard,
    values_of,
)
from shardmix.catalog.selecting.values.engine import corrupt_value_error
from shardmix.errors import DataError, errors_at
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Floats, Ints, places_by_value, starts_of
from shardmix.util.caches import SharedCache
from shardmix.util.text import printable

_CACHED_BYTES = 2**27
_LISTED_AT_ONCE = 2**18  # lengths
_LONGEST = 2**40  # a number from here on is not a length


class _Field(enum.IntEnum):
    """The state of the field that is to give a sample its length."""

    ABSENT = 0
    PRESENT = 1
    CORRUPT = 2


# What one side, the subset or a join, has for each sample. The length is NaN if there is none.
_CANDIDATE = np.dtype([("length", np.float64), ("field", np.int8)])
_Candidates: TypeAlias = NDArray[np.void]


class _EntryLengths(NamedTuple):
    """The lengths of all entries of a shard's samples."""

    starts: Ints  # where those of each sample begin, followed by their number
    is_shared: NDArray[np.bool_]  # whether a sample has one length for all its entries
    lengths: Floats  # followed by NaN

    @classmethod
    def of(cls, values: list[Any]) -> "_EntryLengths":
        """Take each sample's length, or its list of them."""
        is_shared = np.array([not isinstance(value, list) for value in values], bool)
        lists = [value if isinstance(value, list) else [value] for value in values]
        starts = starts_of(np.array(list(map(len, lists)), np.int64))
        return cls(starts, is_shared, np.array([*itertools.chain(*lists), None], float))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)

    def at(self, indexes: Ints, entries: Ints) -> Floats:
        positions = self.starts[indexes] + np.where(self.is_shared[indexes], 0, entries)
        return self.lengths[np.where(positions < self.starts[indexes + 1], positions, -1)]


class Lengths:
    """Loads the lengths of one catalog's shards, and caches the latest. It is thread-safe.

    Attributes:
        values: The value that gives the lengths, by join or None for the subset, and best first.
    """

    def __init__(self, catalog: Catalog, source: LengthSource, storage: Storage) -> None:
        self.source = source
        self._catalog = catalog
        self._storage = storage
        self._joins = {join.name: join for join in catalog.joins}
        formats = {side.join: side.format for side in catalog.with_joins}
        self.values = {join: source.value(join, formats[join]) for join in source.choices}
        self._cache: SharedCache[Any] = SharedCache(_CACHED_BYTES, lambda cached: cached.nbytes)

    def with_source(self, source: LengthSource) -> "Lengths":
        """Return the lengths of the same shards from another edition of the source."""
        if source.edition == self.source.edition:
            return self
        return Lengths(self._catalog, source, self._storage)

    def of_selected(self, selected: SampleSet, samples: Ints, shard: int) -> Floats:
        """Return the lengths of some rising samples of a set, which all lie in one shard."""
        stored = selected.stored(samples)
        entries = samples - selected.count_below(stored) if self.source.is_by_entry else None
        return self.of_samples(shard, stored - self._catalog.starts[shard], entries)

    def of_samples(self, shard: int, indexes: Ints, entries: Ints | None = None) -> Floats:
        """Return the lengths of some of a shard's samples, with NaN for one that has none.

        As in reading, the first side that has the field decides, even if that gives no length.

        Args:
            shard: The shard's number.
            indexes: The samples' indexes in it, which never fall.
            entries: Which entry of its sample each is. Only the lengths of clips need them.
        """
        if self.source.is_by_entry:
            of_entries = self._cache.get((None, shard), lambda: self._load_entries(shard))
            return of_entries.at(indexes, entries)
        if not self.source.is_listed_by(self._catalog.format):
            return self._cache.get((None, shard), lambda: self._load(shard))[indexes]
        with errors_at(self._catalog.describe_shard(shard)):
            return self._listed(shard, indexes)

    def _listed(self, shard: int, indexes: Ints) -> Floats:
        """Read lengths from a shard's own list of them, a bounded range at a time."""
        catalog = self._catalog
        opened = self._cache.get(
            shard,
            lambda: catalog.format.open(self._storage, catalog.url(shard), catalog.summary(shard)),
        )
        lengths = np.empty(len(indexes))
        done = 0
        while done < len(indexes):
            start = int(indexes[done])
            wanted = indexes[done : indexes.searchsorted(start + _LISTED_AT_ONCE)]
            listed = opened.lengths(start, int(wanted[-1]) + 1)
            lengths[done : done + len(wanted)] = listed[wanted - start]
            done += len(wanted)
        return lengths

    def _load(self, shard: int) -> Floats:
        lengths = np.full(self._catalog.rows["count"][shard], np.nan)
        undecided = np.ones(len(lengths), bool)
        for join in self.values:
            if not undecided.any():
                break
            if join is None:
                candidates = self._candidates(self._catalog, shard)
            else:
                candidates = self._candidates_of_partners(join, shard)
            corrupt = np.flatnonzero(undecided & (candidates["field"] == _Field.CORRUPT))
            if len(corrupt) and not self._storage.config.tolerant:
                raise self._corruption_error(join, shard, int(corrupt[0]))
            np.copyto(lengths, candidates["length"], where=undecided)
            undecided &= candidates["field"] == _Field.ABSENT
        return lengths

    def _load_entries(self, shard: int) -> _EntryLengths:
        [(name, value)] = self.values.items()
        if name is None:
            return _EntryLengths.of(values_of(self._catalog, shard, self._storage, value))
        join = self._joins[name]
        storage = self._storage.with_options(join.catalog.storage_options)
        partners = joins.partners_in(self._catalog, join, shard, self._storage)
        matched = np.flatnonzero(partners >= 0)
        their_shards, their_indexes = join.catalog.locate(partners[matched])
        values = [None] * len(partners)
        for their_shard, positions in places_by_value(their_shards):
            theirs = values_of(join.catalog, their_shard, storage, value)
            for index, their_index in zip(matched[positions], their_indexes[positions]):
                values[index] = theirs[their_index]
        return _EntryLengths.of(values)

    def _candidates(self, side: Catalog, shard: int) -> _Candidates:
        storage = self._storage.with_options(side.storage_options)
        measure = Measure((self.values[side.join],), _as_candidates)
        return measure_shard(side, shard, storage, [measure]).results[0]

    def _candidates_of_partners(self, name: str, shard: int) -> _Candidates:
        join = self._joins[name]
        partners = joins.partners_in(self._catalog, join, shard, self._storage)
        candidates = _as_candidates(Values.missing(len(partners)))
        matched = np.flatnonzero(partners >= 0)
        their_shards, their_indexes = join.catalog.locate(partners[matched])
        for their_shard, positions in places_by_value(their_shards):
            load = functools.partial(self._candidates, join.catalog, their_shard)
            theirs = self._cache.get((name, their_shard), load)
            candidates[matched[positions]] = theirs[their_indexes[positions]]
        return candidates

    def _corruption_error(self, name: str | None, shard: int, index: int) -> DataError:
        """Return the error for a sample whose field is corrupt, in the subset or in a join."""
        side = self._catalog
        key = keys_of(side, shard, self._storage)[index]
        if name is not None:
            join = self._joins[name]
            partners = joins.partners_in(side, join, shard, self._storage)
            side = join.catalog
            shard, index = map(int, side.locate(partners[index]))
        value = self.values[name]
        storage = self._storage.with_options(side.storage_options)
        unusable = values_of(side, shard, storage, value)[index]
        error = corrupt_value_error(key, value, printable(unusable.error))
        return DataError(f"{side.describe_shard(shard)}, {error}")


def _as_candidates(values: Values) -> _Candidates:
    numbers = values.numbers()
    candidates = np.empty(len(values), _CANDIDATE)
    candidates["length"] = np.where((numbers >= 0) & (numbers < _LONGEST), numbers, np.nan)
    if isinstance(values.entries, np.ndarray):
        candidates["field"] = np.where(np.isnan(numbers), _Field.ABSENT, _Field.PRESENT)
    else:
        candidates["field"] = values.map_distinct(_field_states)
    return candidates


def _field_states(entries: list[Any]) -> NDArray[np.int8]:
    states = np.full(len(entries), _Field.PRESENT, np.int8)
    for position, entry in enumerate(entries):
        if entry is None:
            states[position] = _Field.ABSENT
        elif type(entry) is Unusable and entry.error is not None:
            states[position] = _Field.CORRUPT
    return states
