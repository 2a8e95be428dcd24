"""Keeps the indexes of the shards that are being read open."""

import functools
from collections.abc import Callable

from shardmix.catalog.indexing.indexes import OpenIndex, open_index
from shardmix.errors import ShardmixError
from shardmix.formats.base import ReadRange
from shardmix.read.shards import ShardTable
from shardmix.storage.base import Monitor
from shardmix.storage.storage import Storage
from shardmix.util.caches import SharedCache

ENTRY_BYTES = 2000  # about what Python spends on an entry of a cache


class _IndexTraffic(Monitor):
    """Passes counts and warnings on to another monitor, and counts the bytes apart as well."""

    def __init__(self, whole: Monitor) -> None:
        super().__init__(whole.warn, whole.stopped)
        self._whole = whole

    def add(self, name: str, amount: float = 1) -> None:
        self._whole.add(name, amount)
        if name == "bytes_fetched":
            self._whole.add("index_bytes_fetched", amount)


class OpenIndexes:
    """Opens indexes on demand and from any thread, and keeps the latest within `limit` bytes.

    Args:
        cached: Wraps the reads of a remote index whose header has to be read.
    """

    def __init__(
        self, shards: ShardTable, limit: int, cached: Callable[[ReadRange], ReadRange]
    ) -> None:
        self._shards = shards
        self._cached = cached
        self._monitor = _IndexTraffic(shards.monitor)
        self._storages: dict[int, Storage] = {}  # by catalog
        self._indexes: SharedCache[OpenIndex | ShardmixError] = SharedCache(limit, _size_of)

    def get(self, shard: int) -> OpenIndex | ShardmixError:
        """Return a shard's index, or why it cannot be opened."""
        return self._indexes.get(shard, functools.partial(self._open, shard))

    def forget(self, shard: int) -> None:
        """Open an index anew next time, since it may have been rewritten or the cache emptied."""
        self._indexes.forget(shard)

    def clear(self) -> None:
        self._indexes.clear()

    def _open(self, number: int) -> OpenIndex | ShardmixError:
        shard = self._shards[number]
        try:
            opened = open_index(shard.catalog, shard.number, self._storage(number), self._cached)
            if opened.fault is not None:
                self._shards.tolerate_whole(number, opened.fault)
        except ShardmixError as error:
            return error.with_traceback(None)
        return opened

    def _storage(self, shard: int) -> Storage:
        catalog = self._shards.catalog_number(shard)
        if catalog not in self._storages:
            options = self._shards.catalogs[catalog].storage_options
            storage = Storage(options, self._shards.settings, self._monitor)
            self._storages.setdefault(catalog, storage)
        return self._storages[catalog]


def _size_of(index: OpenIndex | ShardmixError) -> int:
    return ENTRY_BYTES + (index.held_bytes if isinstance(index, OpenIndex) else 0)
