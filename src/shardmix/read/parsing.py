"""The last step of reading: takes apart the samples that were read whole, and gives each row its key.

It runs as a batch is delivered. So buffers hold compact bytes, and a row that comes twice is two separate objects.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from shardmix.catalog.keys import key_texts
from shardmix.errors import DataError
from shardmix.formats.base import OffsetFormat, row_key_prefix
from shardmix.read.fields import KEY, UNPARSED
from shardmix.read.reader import NULL, RawBatch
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
            kinds.setdefault((own.format, shards.pickers[n].identity), n) for n, own in enumerate(shards.catalogs)
        ]
        self._like = np.array(first_alike)[shards.catalog_of]
        self._all_alike = len(kinds) == 1
        self._keyed = np.array([subset.catalog.key is not None for subset in shards.subsets])
        self._numbered = np.array([subset.catalog.format.has_rows for subset in shards.subsets]) & ~self._keyed
        self._has_keyed, self._has_numbered = self._keyed.any(), self._numbered.any()
        self._prefix = functools.lru_cache(2**12)(row_key_prefix)

    def finish(self, raw: RawBatch) -> None:
        if UNPARSED in raw.columns:
            self._take_apart(raw, raw.columns.pop(UNPARSED))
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
            self._parse(raw, catalog, rows, [raw.keys[row] for row in rows], [wholes[row] for row in rows])

    def _parse(self, raw: RawBatch, catalog: int, rows: Sequence[int], keys: list[Any], wholes: list[bytes]) -> None:
        shards, shard_format = self._shards, self._shards.catalogs[catalog].format
        assert isinstance(shard_format, OffsetFormat)
        samples: list[Any] = shard_format.parse(keys, wholes, shards.settings.limits)
        raw.put_keys(rows, keys)
        if DataError not in map(type, samples) and len(layouts := set(map(tuple, samples))) == 1:  # as nearly always
            self._put(raw, catalog, layouts.pop(), rows, samples)
            return
        alike: defaultdict[tuple[str, ...], dict[int, dict[str, Any]]] = defaultdict(dict)  # by their fields
        for row, sample in zip(rows, samples):
            if isinstance(sample, DataError):
                raw.failures.setdefault(row, shards.with_shard_name(int(raw.shard[row]), sample))
            else:
                alike[tuple(sample)][row] = sample
        for fields, own in alike.items():
            self._put(raw, catalog, fields, list(own), list(own.values()))

    def _put(
        self, raw: RawBatch, catalog: int, fields: tuple[str, ...], rows: Sequence[int], samples: list[Any]
    ) -> None:
        for column in self._shards.pickers[catalog].columns(fields):
            raw.put(column, rows, with_nulls(list(map(itemgetter(column.field), samples))))

    def _number(self, raw: RawBatch, rows: list[int]) -> None:
        addresses = raw.urls if len(rows) == len(raw.urls) else [raw.urls[row] for row in rows]
        indexes = (raw.index if len(rows) == len(raw.urls) else raw.index[rows]).tolist()
        raw.put_keys(rows, [f"{prefix}{index}" for prefix, index in zip(map(self._prefix, addresses), indexes)])

    def _take_keys(self, raw: RawBatch) -> None:
        keyless = set(np.flatnonzero(self._keyed[raw.subset]).tolist())
        for column in [column for column in raw.columns if column.name == KEY]:
            values = raw.columns.pop(column)
            keys = key_texts([None if own is NULL else own for own in values] if NULL in values else values)
            rows = [row for row, key in enumerate(keys) if key is not None] if None in keys else range(len(keys))
            raw.put_keys(rows, keys if len(rows) == len(keys) else [keys[row] for row in rows])
            keyless.difference_update(rows)
        self._number(raw, sorted(keyless))
        for row in keyless - raw.failures.keys():
            shard = self._shards[int(raw.shard[row])]
            problem = f"sample {printable(raw.keys[row])!r} has no key in {printable(shard.catalog.key)!r}"
            raw.failures[row] = DataError(f"{shard.description}, {problem}")


def with_nulls(values: list[Any]) -> list[Any]:
    """The stored values of some rows, as a `RawBatch` holds them."""
    return [NULL if value is None else value for value in values] if None in values else values
