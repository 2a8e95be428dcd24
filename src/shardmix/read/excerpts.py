"""Loads the parts of shards' indexes that are needed, and keeps them for as long as they are.

A shuffle window takes a few dozen neighbouring samples from each of hundreds of shards. An excerpt is what the index
says about such a stretch, in a form that is quick to look samples up in.
"""

import itertools
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from shardmix.catalog.indexing.indexes import OpenIndex, open_index
from shardmix.errors import DataError, ShardmixError
from shardmix.formats.base import FIELD, ReadRange, Summary
from shardmix.formats.offsets import Extents
from shardmix.read.fields import Column, FieldPicker
from shardmix.read.shards import ShardTable
from shardmix.storage.base import Monitor
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Ints, ranges, starts_of
from shardmix.util.caches import SharedCache, sized_lru
from shardmix.util.threads import Job, ThreadPool

_SMALLEST_CACHE = (
    2**23
)  # enough for the pages of one window, which would otherwise be fetched again and again
_LARGEST_FILE_CACHE = 2**25
_ENTRY_BYTES, _OBJECT_BYTES = (
    2000,
    64,
)  # about what Python spends on an entry of a cache, and on a key besides its text


def file_cache_bytes(budget: int) -> int:
    """The part of a budget that is for open indexes and what was fetched of them. The rest is for excerpts."""
    return max(min(budget // 2, _LARGEST_FILE_CACHE), _SMALLEST_CACHE)


class Excerpt(NamedTuple):
    """The picked members of a shard's samples from `first` on. Their FIELD is a number in `columns`."""

    first: int | None  # None if it has only the samples that one request wants
    keys: NDArray[np.object_]
    columns: tuple[Column, ...]
    members: NDArray[np.integer]  # by sample and member, if all samples have the same fields
    starts: Ints | None  # otherwise, where each sample's members start
    summary: Summary | None
    beyond: (
        ShardmixError | None
    )  # the failure of any later sample, if the shard turns out not to have them all

    def only(self, indexes: Ints) -> "Excerpt":
        """Some of its samples, by their rising indexes in the shard."""
        own = indexes - (self.first or 0)
        own = own[own < len(self.keys)]
        members, widths = self.members_of(own)
        if self.starts is None:
            return self._replace(first=None, keys=self.keys[own], members=members)
        return self._replace(
            first=None, keys=self.keys[own], members=members, starts=starts_of(np.asarray(widths))
        )

    def members_of(self, own: Ints) -> tuple[NDArray[np.integer], Ints | int]:
        """The members of the samples at some places in the excerpt, and how many each has."""
        if self.starts is None:
            return self.members.take(own, 0), self.members.shape[1]
        widths = self.starts[own + 1] - self.starts[own]
        return self.members[ranges(self.starts[own], widths)], widths


class _IndexTraffic(Monitor):
    """Passes counts and warnings on to `whole`, and also counts the bytes apart."""

    def __init__(self, whole: Monitor) -> None:
        super().__init__(whole.warn, whole.stopped)
        self._whole = whole

    def add(self, name: str, amount: float = 1) -> None:
        self._whole.add(name, amount)
        if name == "bytes_fetched":
            self._whole.add("index_bytes_fetched", amount)


class Excerpts:
    """The excerpts of one reader, and the index files that they come from, within `budget` bytes.

    Call it from one thread. The loading is done in `pool`.
    """

    def __init__(self, shards: ShardTable, budget: int, pool: ThreadPool) -> None:
        self._shards, self._pool = shards, pool
        monitor = _IndexTraffic(shards.monitor)
        self._storages = [
            Storage(catalog.storage_options, shards.settings, monitor)
            for catalog in shards.catalogs
        ]
        files = file_cache_bytes(budget)
        # Our own indexes are small while open, and come by the page. Those of other tools are held whole.
        foreign = any(
            origin.offsets == "sidecar" for catalog in shards.catalogs for origin in catalog.origins
        )
        indexes = files * 3 // 4 if foreign else files // 4
        self._indexes: SharedCache[OpenIndex | ShardmixError] = SharedCache(indexes, _size_of_index)
        self._pages: SharedCache[bytes] = SharedCache(
            files - indexes, lambda data: len(data) + 2 * _OBJECT_BYTES
        )
        self.limit = limit = max(
            budget - files, _SMALLEST_CACHE // 2
        )  # on the bytes of excerpts that are kept
        # By shard and page: the samples that an excerpt has, and the excerpt, which may still be loading. The latest
        # two are kept, since two blocks of a window now and then share a page.
        self._entries: LRUCache[tuple[int, int], list[tuple[range, Job[Excerpt]]]] = sized_lru(
            limit, lambda entry: sum(self.size_of(samples) for samples, _ in entry)
        )
        self._sample_bytes = _OBJECT_BYTES  # the most that one sample has taken in an excerpt
        entered = np.unique(shards.catalog_of[~(shards.sequential | shards.grouped)]).tolist()
        self._samples = sum(int(shards.catalogs[number].starts[-1]) for number in entered)

    def size_of(self, samples: range) -> int:
        return _ENTRY_BYTES + len(samples) * self._sample_bytes

    def find(self, shard: int, page: range, wanted: range) -> Job[Excerpt] | None:
        """The excerpt of a page that is kept, if it has the `wanted` samples."""
        for samples, excerpt in self._entries.get((shard, page.start), ()):
            if samples.start <= wanted.start and wanted.stop <= samples.stop:
                return excerpt
        return None

    def worth_loading(self, shard: int, page: range, wanted: range, margin: int) -> range:
        """The wanted samples and a `margin` for the next chunks. At a second visit, all, if all pages can be kept."""
        if (
            shard,
            page.start,
        ) in self._entries and self._samples * self._sample_bytes <= self.limit:
            return page
        return range(max(page.start, wanted.start - margin), min(page.stop, wanted.stop + margin))

    def load(self, shard: int, page: range, samples: range) -> Job[Excerpt]:
        """Load and keep an excerpt with some neighbouring samples of a page."""
        excerpt = self._pool.submit(self._load, shard, samples.start, samples.stop)
        earlier = [] if samples == page else self._entries.get((shard, page.start), [])[:1]
        self._entries[shard, page.start] = [(samples, excerpt), *earlier]
        return excerpt

    def load_only(self, shard: int, indexes: Ints) -> Job[Excerpt]:
        """Load an excerpt with just these samples of a page, in rising order. It is not kept."""
        return self._pool.submit(
            lambda: self._load(shard, int(indexes[0]), int(indexes[-1]) + 1).only(indexes)
        )

    def _load(self, shard: int, first: int, stop: int) -> Excerpt:
        try:
            try:
                return self._excerpt(shard, first, stop)
            except DataError:  # the index may have been written anew, or the user's cache emptied, since it was opened
                self._indexes.forget(shard)
                return self._excerpt(shard, first, stop)
        except ShardmixError as error:
            return self._failed(shard, first, error)

    def _excerpt(self, shard: int, first: int, stop: int) -> Excerpt:
        opened = self._indexes.get(shard, lambda: self._open(shard))
        if isinstance(opened, ShardmixError):
            return self._failed(shard, first, opened)
        index, stop = opened.offsets, min(stop, opened.offsets.summary.samples)
        if first >= stop:
            assert opened.fault is not None
            return self._failed(shard, first, opened.fault)
        extents = index.locate(first, stop)
        columns, members, starts = chosen_members(extents, index.fields, self._shards[shard].picker)
        narrow = members.astype(np.uint32) if members.max(initial=0) < 2**32 else members
        sample_bytes = _OBJECT_BYTES + len(extents.keys[0]) + narrow.nbytes // len(extents.keys)
        self._sample_bytes = max(self._sample_bytes, sample_bytes)
        beyond = opened.fault and self._shards.with_shard_name(shard, opened.fault)
        return Excerpt(first, extents.keys, columns, narrow, starts, index.summary, beyond)

    def _failed(self, shard: int, first: int, error: ShardmixError) -> Excerpt:
        nothing = np.empty((0, 0, 4), np.int64)
        return Excerpt(
            first,
            np.empty(0, object),
            (),
            nothing,
            None,
            None,
            self._shards.with_shard_name(shard, error),
        )

    def _open(self, shard: int) -> OpenIndex | ShardmixError:
        own, storage = self._shards[shard], self._storages[self._shards.catalog_number(shard)]
        try:
            opened = open_index(own.catalog, own.number, storage, self._cached)
            if opened.fault is not None:
                self._shards.tolerate_whole(shard, opened.fault)
        except ShardmixError as error:
            return error.with_traceback(None)
        return opened

    def _cached(self, read: ReadRange) -> ReadRange:
        version = object()
        return lambda start, end: self._pages.get((version, start, end), lambda: read(start, end))

    def clear(self) -> None:
        """Give the memory back now. The caches refer back to their owner, and the collector is in no hurry."""
        self._entries.clear()
        self._indexes.clear()
        self._pages.clear()


def _size_of_index(index: OpenIndex | ShardmixError) -> int:
    return _ENTRY_BYTES + (index.held_bytes if isinstance(index, OpenIndex) else 0)


def chosen_members(
    extents: Extents, fields: list[str], picker: FieldPicker
) -> tuple[tuple[Column, ...], Ints, Ints | None]:
    """The `columns`, `members` and `starts` of an excerpt."""
    samples, members = len(extents.keys), extents.members
    numbers = members[:, FIELD].tolist()
    width = int(extents.widths[0])
    if numbers == numbers[:width] * samples and extents.widths.max() == width:
        stored = tuple(fields[number] for number in numbers[:width])
        columns = picker.columns(stored)
        members = members.reshape(samples, width, 4)
        if picker.choices:
            members = members[:, [stored.index(column.field) for column in columns]]
        members[:, :, FIELD] = np.arange(len(columns))
        return columns, members, None

    known: dict[Column, int] = {}
    taken, taken_as, widths = [], [], []
    for start, end in itertools.pairwise(starts_of(extents.widths).tolist()):
        stored = tuple(fields[number] for number in numbers[start:end])
        columns = picker.columns(stored)
        taken += [start + stored.index(column.field) for column in columns]
        taken_as += [known.setdefault(column, len(known)) for column in columns]
        widths.append(len(columns))
    members = members[np.array(taken, np.int64)]
    members[:, FIELD] = taken_as
    return tuple(known), members, starts_of(widths)
