"""The file in a shared index that lists the partners of one shard's samples."""

import json
from typing import Any, NamedTuple

import numpy as np

from shardmix.catalog import shared_index
from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting.values import value_files
from shardmix.formats.base import row_key_prefix
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import Ints, ranges, runs


class PartnerFile(NamedTuple):
    """A value file with each partner's index in the paired shard, run-length encoded.

    Attributes:
        url: Where the file is.
        cache_key: Covers the settings and the folders that the keys depend on.
        fingerprints: Of the shard and of its counterpart.
        dated_shards: Those of the two that are local and can be reordered without a new
            fingerprint. The file records their dates.
    """

    url: str
    cache_key: str
    fingerprints: list[int]
    dated_shards: list[str]

    @classmethod
    def of(
        cls, catalog: Catalog, shard: int, other: Catalog, their_shard: int
    ) -> "PartnerFile | None":
        """Return the file for a pair of shards, or None if no index can hold one."""
        origin = catalog.origin(shard)
        row = catalog.rows[shard]
        their_fingerprint = int(other.rows["mark"][their_shard])
        if origin.offsets != "index" or not their_fingerprint:
            return None
        terms = [other.join, urls.name_of(other.url(their_shard)), catalog.key, other.key]
        dated_shards = []
        for side, number in ((catalog, shard), (other, their_shard)):
            terms += _key_parts_from_folders(side, number)
            if side.is_local(number) and not side.format.fingerprint_covers_order:
                dated_shards.append(side.url(number))
        cache_key = f"__partners__={json.dumps(terms)}"
        url = shared_index.part_file(origin.place, int(row["part"]), value_files.suffix(cache_key))
        return cls(url, cache_key, [int(row["mark"]), their_fingerprint], dated_shards)

    def encode(self, indexes: Ints, storage: Storage) -> bytes:
        """Return the file's content. A negative index stands for no partner."""
        indexes = np.maximum(indexes, -1)
        run_starts, run_lengths = runs(indexes - np.arange(len(indexes)), indexes < 0)
        columns = [indexes[run_starts].tolist(), run_lengths.tolist()]
        return value_files.encode(columns, self.cache_key, self.fingerprints, self._dates(storage))

    def load(self, storage: Storage) -> Ints | None:
        """Return the indexes that were encoded, or None if the file is absent or out of date."""
        data = storage.find(self.url)
        dates = self._dates(storage)
        columns = value_files.decode(data, self.cache_key, self.fingerprints, stamps=dates)
        if not columns:
            return None
        first_indexes, run_lengths = columns
        return ranges(np.array(first_indexes, np.int64), np.array(run_lengths, np.int64))

    def _dates(self, storage: Storage) -> list[str]:
        return [storage.stat(url).stamp for url in self.dated_shards]


def _key_parts_from_folders(catalog: Catalog, shard: int) -> list[Any]:
    """Return what a shard's keys take from its folders. Its fingerprint does not cover that."""
    if catalog.has_numbered_keys:
        prefix = catalog.key_prefix(shard)
        if prefix != row_key_prefix(catalog.url(shard)):
            return [prefix]
    partition = catalog.partitions.of_shard(shard)
    return [partition[catalog.key]] if catalog.key in partition else []
