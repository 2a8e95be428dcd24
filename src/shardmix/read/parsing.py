"""The last step of reading: parses samples that were read whole, and adds partitions and keys.

It runs as a batch is delivered. So the buffer holds compact bytes, and a sample that comes twice is
two separate objects.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from shardmix.catalog.selecting.keys import key_texts
from shardmix.catalog.selecting.values.stored import KeyColumn
from shardmix.errors import DataError, errors_at
from shardmix.read.fields import KEY, UNPARSED, Column
from shardmix.read.named_files import FileLinker
from shardmix.read.raw_batch import NULL, RawSamples, has_marker, with_nulls
from shardmix.read.shards import ShardTable
from shardmix.util.arrays import Ints, places_by_value
from shardmix.util.text import printable


class Parser:
    """Finishes raw samples that come from some `sources` of a `ShardTable`."""

    def __init__(self, shards: ShardTable, sources: Ints) -> None:
        self._shards = shards
        catalogs = [shards.catalogs[number] for number in shards.catalog_of.tolist()]
        # Catalogs that are read alike are parsed together, since a batch may have few rows of each.
        self._alike = shards.alike[shards.catalog_of]
        self._are_all_alike = len(set(self._alike[sources].tolist())) == 1
        self._has_key_column = np.array([catalog.key is not None for catalog in catalogs])
        self._has_numbered_keys = np.array([catalog.has_numbered_keys for catalog in catalogs])
        self._any_key_column = self._has_key_column[sources].any()
        self._any_numbered_keys = self._has_numbered_keys[sources].any()
        self._all_numbered_keys = self._has_numbered_keys[sources].all()
        self._key_prefix = functools.lru_cache(2**14)(shards.key_prefix)
        self._file_linker = FileLinker(shards) if shards.names_files[sources].any() else None
        self._partition_columns = {}  # those that are picked, by catalog
        for number in np.unique(shards.catalog_of[sources]).tolist():
            names = tuple(shards.catalogs[number].partitions.columns)
            if columns := shards.pickers[number].columns(names):
                self._partition_columns[number] = columns

    def finish(self, raw: RawSamples) -> None:
        if UNPARSED in raw.columns:
            self._parse_all(raw, raw.columns.pop(UNPARSED))
        if self._partition_columns:
            self._add_partitions(raw)
        if self._all_numbered_keys:
            self._number_keys(raw, range(len(raw.keys)))
        elif self._any_numbered_keys:
            self._number_keys(raw, np.flatnonzero(self._has_numbered_keys[raw.source]).tolist())
        if self._any_key_column:
            self._take_keys_from_column(raw)
        if self._file_linker:
            self._file_linker.link(raw)

    def _parse_all(self, raw: RawSamples, unparsed: list[Any]) -> None:
        if self._are_all_alike and not raw.failures and None not in unparsed:
            self._parse(raw, self._alike[raw.source[0]], range(len(unparsed)), raw.keys, unparsed)
            return
        present = np.flatnonzero([type(data) is bytes for data in unparsed])
        for catalog, positions in places_by_value(self._alike[raw.source[present]]):
            rows = present[positions].tolist()
            keys = [raw.keys[row] for row in rows]
            self._parse(raw, catalog, rows, keys, [unparsed[row] for row in rows])

    def _parse(
        self, raw: RawSamples, catalog: int, rows: Sequence[int], keys: list[Any], data: list[bytes]
    ) -> None:
        shards = self._shards
        shard_format = shards[shards.first_shard_of(catalog)].offset_format
        samples: list[Any] = shard_format.parse(keys, data, shards.settings.limits)
        raw.put_keys(rows, keys)
        if DataError not in map(type, samples):
            layouts = set(map(tuple, samples))
            if len(layouts) == 1:  # as nearly always
                self._put(raw, catalog, layouts.pop(), rows, samples)
                return
        by_fields: defaultdict[tuple[str, ...], dict[int, dict[str, Any]]] = defaultdict(dict)
        for row, sample in zip(rows, samples):
            if isinstance(sample, DataError):
                raw.failures.setdefault(row, shards.with_shard_name(int(raw.shard[row]), sample))
            else:
                by_fields[tuple(sample)][row] = sample
        for fields, by_row in by_fields.items():
            self._put(raw, catalog, fields, list(by_row), list(by_row.values()))

    def _put(
        self,
        raw: RawSamples,
        catalog: int,
        fields: tuple[str, ...],
        rows: Sequence[int],
        samples: list[Any],
    ) -> None:
        shard = self._shards[int(raw.shard[rows[0]])]
        if shard.catalog.merge_check:  # the index knew only whole samples, and not their fields
            with errors_at(shard.description):
                shard.catalog.merge_check.check_sample(shard.storage, shard.url, fields)
        for column in self._shards.pickers[catalog].columns(fields):
            raw.put(column, rows, with_nulls(list(map(itemgetter(column.field), samples))))

    def _add_partitions(self, raw: RawSamples) -> None:
        """Add the columns that the shards' folders give. A stored value of the same name wins."""
        shards = self._shards
        for catalog, positions in places_by_value(shards.catalog_of[raw.source]):
            if catalog not in self._partition_columns:
                continue
            partitions = shards.catalogs[catalog].partitions
            rows = positions.tolist()
            folder = partitions.folder_of_shard[raw.shard[rows] - shards.first_shard_of(catalog)]
            for column in self._partition_columns[catalog]:
                values = with_nulls(partitions.columns[column.field][folder].tolist())
                if stored := raw.columns.get(column):
                    values = [_stored_or(stored[row], value) for row, value in zip(rows, values)]
                choices = shards.pickers[catalog].choices_here(column.name)
                raw.put_best(column, rows, values, choices)

    def _number_keys(self, raw: RawSamples, rows: Sequence[int]) -> None:
        """Give some rows the keys that are made of their file's name and their index in it."""
        chosen = slice(None) if len(rows) == len(raw.keys) else rows
        prefixes = map(self._key_prefix, raw.shard[chosen].tolist())
        indexes = raw.index[chosen].tolist()
        raw.put_keys(rows, [f"{prefix}{index}" for prefix, index in zip(prefixes, indexes)])

    def _take_keys_from_column(self, raw: RawSamples) -> None:
        keyed: set[int] = set()
        for column in [column for column in raw.columns if column.name == KEY]:
            values = raw.columns.pop(column)
            if not column.of_row:
                values = self._keys_in_files(raw, column, values)
            if has_marker(values, NULL):
                values = [None if value is NULL else value for value in values]
            keys = key_texts(values)
            rows: Sequence[int] = range(len(keys))
            if None in keys:
                rows = [row for row in rows if keys[row] is not None]
                keys = [keys[row] for row in rows]
            raw.put_keys(rows, keys)
            keyed.update(rows)
        if len(keyed) < len(raw.keys):
            self._fail_keyless(raw, keyed)

    def _keys_in_files(self, raw: RawSamples, column: Column, files: list[Any]) -> list[Any]:
        """Return what `key` names in one file of each of a tar's samples, as selections do."""
        keys: list[Any] = [None] * len(files)
        present = np.flatnonzero([type(data) is bytes for data in files])
        for number, positions in places_by_value(self._alike[raw.source[present]]):
            catalog = self._shards.catalogs[number]
            assert catalog.key is not None
            rows = present[positions].tolist()
            samples = [{column.field: files[row]} for row in rows]
            limits = self._shards.settings.limits
            for row, key in zip(
                rows, KeyColumn(catalog.key).of_samples(samples, catalog.format, limits)
            ):
                keys[row] = key if isinstance(key, str) else None
        return keys

    def _fail_keyless(self, raw: RawSamples, keyed: set[int]) -> None:
        """Fail the rows that should have got a key from a column, and are not among the `keyed`."""
        keyless = set(np.flatnonzero(self._has_key_column[raw.source]).tolist()) - keyed
        shards = self._shards
        unnamed = [
            row for row in keyless if not shards[int(raw.shard[row])].catalog.format.stores_keys
        ]
        self._number_keys(raw, sorted(unnamed))
        for row in keyless - raw.failures.keys():
            shard = shards[int(raw.shard[row])]
            sample, key_column = printable(raw.keys[row]), printable(shard.catalog.key)
            message = f"{shard.description}, sample {sample!r} has no key in {key_column!r}"
            raw.failures[row] = DataError(message)


def _stored_or(stored: Any, partition: Any) -> Any:
    return partition if stored is None or stored is NULL else stored
