"""Decides which of the lengths that are kept for a subset can be trusted, by measuring its first samples again.

Two kinds are in doubt. An index may have only raw lengths, which are right for most data and costly to gather again.
And a function may have changed in a way that its fingerprint does not show.
"""

import contextlib
import itertools
from typing import Any

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.indexing import shared_index
from shardmix.catalog.indexing.shard_start import read_start
from shardmix.catalog.selecting import values
from shardmix.catalog.selecting.lengths import Lengths
from shardmix.catalog.selecting.values import value_files
from shardmix.catalog.selecting.values.paths import split_path
from shardmix.errors import DataError, errors_at
from shardmix.storage.storage import Storage, digest

_MEASURED_AGAIN = 16  # samples


def trusted_lengths(catalog: Catalog, lengths: Lengths, storage: Storage) -> Lengths:
    """Return the lengths to plan with. Only the data and its shared index bear on their values, so all ranks agree."""
    source = lengths.source
    join, path = next(iter(lengths.paths.items()))
    shards = next(side for side in catalog.with_joins if side.join == join)
    if (
        source.edition
        or not isinstance(path, values.Derived)
        or shards.piped
        or not shards.starts[-1]
    ):
        return lengths
    first = _FirstShard(shards, path, storage.with_options(shards.storage_options))
    if (raw := _indexed_raw_lengths(first, lengths)) and first.agrees_with(raw.paths[join]):
        return raw
    if source.tokenizer and source.tokenizer.is_function and not first.agrees_with(path):
        return lengths.with_source(source.in_edition(digest(first.measured_again())))
    return lengths


def _indexed_raw_lengths(first: "_FirstShard", lengths: Lengths) -> Lengths | None:
    """Return the raw lengths if the index has only those, and they differ at most by what a document already holds."""
    source = lengths.source
    if (
        not first.is_indexed
        or first.index_has(first.path)
        or (raw_source := source.as_raw()) is None
    ):
        return None
    raw = lengths.with_source(raw_source)
    raw_path = next(iter(raw.paths.values()))
    if raw_path == first.path or not first.index_has(raw_path):
        return None
    if (
        source.tokenizer
        and raw_source.tokenizer
        and not source.tokenizer.encodes_like(raw_source.tokenizer)
    ):
        return None
    return raw


class _FirstShard:
    """The first shard with samples. `path` is the value that gives their lengths under the present settings."""

    def __init__(self, catalog: Catalog, path: values.Derived, storage: Storage) -> None:
        self._catalog, self._shard, self._storage, self.path = (
            catalog,
            catalog.first_shard,
            storage,
            path,
        )
        self.is_indexed = catalog.origin(self._shard).offsets == "index"
        self._measured_again: list[int | float | None] | None = None

    def index_has(self, path: str) -> bool:
        row, folder = self._catalog.rows[self._shard], self._catalog.origin(self._shard).place
        data = self._storage.find(
            shared_index.part_file(folder, int(row["part"]), value_files.suffix(path))
        )
        return value_files.decode(data, path, int(row["mark"]), self._catalog.format) is not None

    def agrees_with(self, path: str) -> bool:
        """Whether the values that are kept under a path are the lengths of the first samples."""
        fresh = np.array(self.measured_again(), float)
        measure = values.Measure((path,), lambda kept: kept.numbers().astype(float))
        [kept], _ = values.measured(self._catalog, self._shard, self._storage, [measure])
        count = min(len(fresh), len(kept))
        return np.array_equal(fresh[:count], kept[:count], equal_nan=True)

    def measured_again(self) -> list[int | float | None]:
        """Return the lengths of the first samples, with None for one that has none."""
        if self._measured_again is None:
            with errors_at(self._catalog.describe_shard(self._shard)):
                found = [
                    None
                    if source is None or isinstance(source, DataError)
                    else self.path.compute([source])[0]
                    for source in self._first_sources()
                ]
            self._measured_again = [
                length if isinstance(length, int | float) else None for length in found
            ]
        return self._measured_again

    def _first_sources(self) -> list[Any]:
        shard_format, url = self._catalog.format, self._catalog.url(self._shard)
        samples = read_start(shard_format, self._storage, url, self._needed_columns)
        with (
            contextlib.suppress(DataError),
            contextlib.closing(samples),
        ):  # gathering or reading reports it
            first = itertools.islice(samples, _MEASURED_AGAIN)
            return [self.path.source_in(fields, shard_format.has_rows) for _, (_, fields) in first]
        return []

    def _needed_columns(self, stored: tuple[str, ...]) -> list[str]:
        named = {name for choice in self.path.reads for name in split_path(choice, stored)[:1]}
        return [column for column in stored if column in named]
