"""Decides which cached lengths of a subset can be trusted, by measuring its first samples again.

Two kinds are in doubt. An index may have only raw lengths, which are right for most data and costly
to gather again. And a tokenizing function may have changed in a way that its fingerprint misses.
"""

import contextlib
import functools
import itertools
from typing import Any

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting.lengths.loading import Lengths
from shardmix.catalog.selecting.lengths.measures import MeasuredLength
from shardmix.catalog.selecting.values import Measure, SampleValue, Values, measure_shard
from shardmix.catalog.selecting.values.lookup import in_shared_index
from shardmix.catalog.shard_start import read_start
from shardmix.errors import DataError, errors_at
from shardmix.storage.storage import Storage, digest

_MEASURED_AGAIN = 16  # samples


def trusted_lengths(catalog: Catalog, lengths: Lengths, storage: Storage) -> Lengths:
    """Return the lengths to plan with. Only the data and shared index decide, so ranks agree."""
    source = lengths.source
    if source.is_listed_by(catalog.format):
        return lengths
    join, value = next(iter(lengths.values.items()))
    side = next(side for side in catalog.with_joins if side.join == join)
    if source.edition or not isinstance(value, MeasuredLength) or side.piped or not side.starts[-1]:
        return lengths
    if value.fields(tuple(side.file_folders), side.format):
        return lengths  # no index has raw lengths of named files
    first = _FirstShard(side, value, storage.with_options(side.storage_options))
    raw = _indexed_raw_lengths(first, lengths)
    if raw and first.agrees_with(raw.values[join]):
        return raw
    if source.tokenizer and source.tokenizer.is_function and not first.agrees_with(value):
        return lengths.with_source(source.in_edition(digest(first.fresh_lengths())))
    return lengths


def _indexed_raw_lengths(first: "_FirstShard", lengths: Lengths) -> Lengths | None:
    """Return the raw lengths if the index has only those, and they may stand in for the exact ones.

    They may if they differ only for documents that hold padding or start or end tokens already.
    """
    if not first.is_indexed or first.index_has(first.value):
        return None
    raw_source = lengths.source.as_raw()
    if raw_source is None:
        return None
    raw = lengths.with_source(raw_source)
    raw_value = next(iter(raw.values.values()))
    if raw_value == first.value or not first.index_has(raw_value):
        return None
    tokenizer = lengths.source.tokenizer
    if tokenizer and raw_source.tokenizer and not tokenizer.encodes_like(raw_source.tokenizer):
        return None
    return raw


class _FirstShard:
    """The first shard with samples. `value` gives their lengths under the present settings."""

    def __init__(self, catalog: Catalog, value: SampleValue, storage: Storage) -> None:
        self.value = value
        self._catalog = catalog
        self._shard = catalog.first_shard
        self._storage = storage
        self.is_indexed = catalog.origin(self._shard).offsets == "index"
        self._fresh_lengths: list[int | float | None] | None = None

    def index_has(self, value: SampleValue) -> bool:
        return in_shared_index(self._catalog, self._shard, self._storage, value) is not None

    def agrees_with(self, value: SampleValue) -> bool:
        """Tell whether the cached results of a value equal the `fresh_lengths`."""
        fresh = np.array(self.fresh_lengths(), float)
        measure = Measure((value,), Values.numbers)
        [cached] = measure_shard(self._catalog, self._shard, self._storage, [measure]).results
        count = min(len(fresh), len(cached))
        return np.array_equal(fresh[:count], cached[:count], equal_nan=True)

    def fresh_lengths(self) -> list[int | float | None]:
        """Measure the first samples without any cache. One that has no length gives None."""
        if self._fresh_lengths is None:
            with errors_at(self._catalog.describe_shard(self._shard)):
                self._fresh_lengths = list(map(self._length_of, self._first_samples()))
        return self._fresh_lengths

    def _length_of(self, sample: dict[str, Any]) -> int | float | None:
        length = self.value.of_sample(sample, self._catalog.format, self._storage.limits)
        return length if isinstance(length, int | float) else None

    def _first_samples(self) -> list[dict[str, Any]]:
        shard_format = self._catalog.format
        pick = functools.partial(self.value.fields, shard_format=shard_format)
        samples = read_start(shard_format, self._storage, self._catalog.url(self._shard), pick)
        # Gathering or reading reports corruption.
        with contextlib.suppress(DataError), contextlib.closing(samples):
            return [fields for _, (_, fields) in itertools.islice(samples, _MEASURED_AGAIN)]
        return []
