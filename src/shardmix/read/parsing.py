"""The last step of reading: takes apart the samples that were read whole, and gives rows their partitions and keys.

It runs as a batch is delivered. So buffers hold compact bytes, and a row that comes twice is two separate objects.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from shardmix.catalog.selecting.keys import key_texts
from shardmix.errors import DataError, errors_at
from shardmix.formats.base import OffsetFormat
from shardmix.read.fields import KEY, UNPARSED
from shardmix.read.reader import NULL, RawBatch, has_marker
from shardmix.read.shards import ShardTable
from shardmix.util.arrays import places_by_value
from shardmix.util.text import printable


class Parser:
    """Finishes the raw batches of one `ShardTable`."""

    def __init__(self, shards: ShardTable) -> None:
        self._shards = shards
        # Catalogs that are read alike are parsed together, since a batch may have only a few rows of each.
        kinds: dict[Any, int] = {}
        first_alike = [
            kinds.setdefault((own.format, shards.pickers[n].identity), n)
            for n, own in enumerate(shards.catalogs)
        ]
        self._like = np.array(first_alike)[shards.catalog_of]
        self._all_alike = len(kinds) == 1
        self._keyed = np.array([subset.catalog.key is not None for subset in shards.subsets])
        self._numbered = np.array([subset.catalog.has_numbered_keys for subset in shards.subsets])
        self._has_keyed, self._has_numbered = self._keyed.any(), self._numbered.any()
        self._prefix = functools.lru_cache(2**14)(shards.key_prefix)
        self._partition_columns = [  # those that are picked, by catalog
            picker.columns(tuple(catalog.partitions.columns))
            for catalog, picker in zip(shards.catalogs, shards.pickers)
        ]
        self._has_partitions = any(self._partition_columns)

    def finish(self, raw: RawBatch) -> None:
        if UNPARSED in raw.columns:
            self._take_apart(raw, raw.columns.pop(UNPARSED))
        if self._has_partitions:
            self._add_partitions(raw)
        if self._has_numbered:
            self._number(raw, np.flatnonzero(self._numbered[raw.subset]).tolist())
        if self._has_keyed:
            self._take_keys(raw)

    def _take_apart(self, raw: RawBatch, wholes: list[Any]) -> None:
        if self._all_alike and not raw.failures and None not in wholes:
            self._parse(raw, 0, range(len(wholes)), raw.keys, wholes)
            return
        present = np.flatnonzero([type(data) is bytes for data in wholes])
        for catalog, places in places_by_value(self._like[raw.subset[present]]):
            rows = present[places].tolist()
            self._parse(
                raw, catalog, rows, [raw.keys[row] for row in rows], [wholes[row] for row in rows]
            )

    def _parse(
        self, raw: RawBatch, catalog: int, rows: Sequence[int], keys: list[Any], wholes: list[bytes]
    ) -> None:
        shards, shard_format = self._shards, self._shards.catalogs[catalog].format
        assert isinstance(shard_format, OffsetFormat)
        samples: list[Any] = shard_format.parse(keys, wholes, shards.settings.limits)
        raw.put_keys(rows, keys)
        if (
            DataError not in map(type, samples) and len(layouts := set(map(tuple, samples))) == 1
        ):  # as nearly always
            self._put(raw, catalog, layouts.pop(), rows, samples)
            return
        alike: defaultdict[tuple[str, ...], dict[int, dict[str, Any]]] = defaultdict(
            dict
        )  # by their fields
        for row, sample in zip(rows, samples):
            if isinstance(sample, DataError):
                raw.failures.setdefault(row, shards.with_shard_name(int(raw.shard[row]), sample))
            else:
                alike[tuple(sample)][row] = sample
        for fields, own in alike.items():
            self._put(raw, catalog, fields, list(own), list(own.values()))

    def _put(
        self,
        raw: RawBatch,
        catalog: int,
        fields: tuple[str, ...],
        rows: Sequence[int],
        samples: list[Any],
    ) -> None:
        if not self._shards.catalogs[
            catalog
        ].format.has_rows:  # a tar whose index knows only whole samples
            shard = self._shards[int(raw.shard[rows[0]])]
            if shard.catalog.merge_check:
                with errors_at(shard.description):
                    shard.catalog.merge_check.check_sample(shard.storage, shard.url, fields)
        for column in self._shards.pickers[catalog].columns(fields):
            raw.put(column, rows, with_nulls(list(map(itemgetter(column.field), samples))))

    def _add_partitions(self, raw: RawBatch) -> None:
        """Add the columns that the rows' folders give. A stored value of the same name wins."""
        shards = self._shards
        for catalog, places in places_by_value(shards.catalog_of[raw.subset]):
            if not self._partition_columns[catalog]:
                continue
            partitions, picker, rows = (
                shards.catalogs[catalog].partitions,
                shards.pickers[catalog],
                places.tolist(),
            )
            folders = partitions.folder_of_shard[raw.shard[places] - shards.first_shard_of(catalog)]
            for column in self._partition_columns[catalog]:
                values = with_nulls(partitions.columns[column.field][folders].tolist())
                if stored := raw.columns.get(column):
                    values = [
                        value if stored[row] is None or stored[row] is NULL else stored[row]
                        for row, value in zip(rows, values)
                    ]
                raw.put_best(column, rows, values, picker.choices_here(column.name))

    def _number(self, raw: RawBatch, rows: list[int]) -> None:
        shards, indexes = (
            (raw.shard, raw.index)
            if len(rows) == len(raw.keys)
            else (raw.shard[rows], raw.index[rows])
        )
        prefixes = map(self._prefix, shards.tolist())
        raw.put_keys(
            rows, [f"{prefix}{index}" for prefix, index in zip(prefixes, indexes.tolist())]
        )

    def _take_keys(self, raw: RawBatch) -> None:
        keyless = set(np.flatnonzero(self._keyed[raw.subset]).tolist())
        for column in [column for column in raw.columns if column.name == KEY]:
            values = raw.columns.pop(column)
            keys = key_texts(
                [None if own is NULL else own for own in values]
                if has_marker(values, NULL)
                else values
            )
            rows = (
                [row for row, key in enumerate(keys) if key is not None]
                if None in keys
                else range(len(keys))
            )
            raw.put_keys(rows, keys if len(rows) == len(keys) else [keys[row] for row in rows])
            keyless.difference_update(rows)
        self._number(raw, sorted(keyless))
        for row in keyless - raw.failures.keys():
            shard = self._shards[int(raw.shard[row])]
            problem = f"sample {printable(raw.keys[row])!r} has no key in {printable(shard.catalog.key)!r}"
            raw.failures[row] = DataError(f"{shard.description}, {problem}")


def with_nulls(values: list[Any]) -> list[Any]:
    """The stored values of some rows, as a `RawBatch` holds them."""
    return (
        [NULL if value is None else value for value in values]
        if has_marker(values, None)
        else values
    )
