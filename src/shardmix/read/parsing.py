"""The last step of reading: takes apart the samples that were read whole, and gives each row its key.

It runs as a batch is delivered. So buffers hold compact bytes, and a row that comes twice is two separate objects.
"""

import functools
from collections import defaultdict
from typing import Any

import numpy as np

from shardmix.catalog.keys import key_texts
from shardmix.errors import DataError, ShardmixError
from shardmix.formats.base import OffsetFormat, row_key_prefix
from shardmix.read.fields import KEY, UNPARSED
from shardmix.read.reader import NULL, RawBatch
from shardmix.read.shards import ShardTable
from shardmix.util.text import printable


class Parser:
    """Finishes the raw batches of one `ShardTable`."""

    def __init__(self, shards: ShardTable) -> None:
        self._shards = shards
        formats = [catalog.format for catalog in shards.catalogs]
        self._parse = {number: own.parse for number, own in enumerate(formats) if isinstance(own, OffsetFormat)}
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
        shards, keys, parse, limits = self._shards, raw.keys, self._parse, self._shards.settings.limits
        alike: defaultdict[tuple[Any, ...], dict[int, dict[str, Any]]] = defaultdict(dict)  # by catalog and fields
        for row, (catalog, data) in enumerate(zip(shards.catalog_of[raw.subset].tolist(), wholes)):
            if type(data) is bytes:
                try:
                    keys[row], fields = parse[catalog](keys[row], data, limits)
                    alike[catalog, *fields][row] = fields
                except ShardmixError as error:
                    raw.failures.setdefault(row, shards.with_shard_name(int(raw.shard[row]), error))
        for (catalog, *stored), samples in alike.items():
            rows = list(samples)
            for column in shards.pickers[catalog].columns(tuple(stored)):
                field = column.field
                values = [fields[field] for fields in samples.values()]
                raw.put(column, rows, with_nulls(values))

    def _number(self, raw: RawBatch, rows: list[int]) -> None:
        keys, prefix, addresses, indexes = raw.keys, self._prefix, raw.urls, raw.index.tolist()
        for row in rows:
            keys[row] = f"{prefix(addresses[row])}{indexes[row]}"

    def _take_keys(self, raw: RawBatch) -> None:
        keyless = set(np.flatnonzero(self._keyed[raw.subset]).tolist())
        for column in [column for column in raw.columns if column.name == KEY]:
            for row, key in enumerate(key_texts([None if own is NULL else own for own in raw.columns.pop(column)])):
                if key is not None:
                    raw.keys[row] = key
                    keyless.remove(row)
        self._number(raw, list(keyless))
        for row in keyless - raw.failures.keys():
            shard = self._shards[int(raw.shard[row])]
            problem = f"sample {printable(raw.keys[row])!r} has no key in {printable(shard.catalog.key)!r}"
            raw.failures[row] = DataError(f"{shard.description}, {problem}")


def with_nulls(values: list[Any]) -> list[Any]:
    """The stored values of some rows, as a `RawBatch` holds them."""
    return [NULL if value is None else value for value in values] if None in values else values
