"""Loads and caches parts of the indexes whose layout the catalog does not know.

Those are indexes of version 1, other tools' sidecars, those that are made as their shard is
reached, and the few whose header has to be read. index_records.py has all others.

A shuffle window takes a few dozen neighbouring samples from each of hundreds of shards. So the
cache keeps what a page of an index says about such a stretch, and not whole indexes.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from shardmix.errors import DataError, ShardmixError
from shardmix.formats.base import FIELD, Extents, ReadRange, Summary
from shardmix.read.fields import Column, FieldPicker
from shardmix.read.open_indexes import ENTRY_BYTES, OpenIndexes
from shardmix.read.shards import ShardTable
from shardmix.util.arrays import Ints, Objects, ranges, starts_of
from shardmix.util.caches import SharedCache, sized_lru
from shardmix.util.threads import Job, ThreadPool

# This holds the pages of one window, which would otherwise be fetched again and again.
_SMALLEST_CACHE = 2**23
_LARGEST_FILE_CACHE = 2**25
_OBJECT_BYTES = 64  # about what Python spends on a key, beside its text


def file_cache_bytes(index_bytes: int) -> int:
    """Return the part of the index budget that is for open indexes and their undecoded pages."""
    return max(min(index_bytes // 2, _LARGEST_FILE_CACHE), _SMALLEST_CACHE)


class PagePart(NamedTuple):
    """The picked members of some samples in one page of an index.

    Attributes:
        first: The index of the first of its consecutive samples. It is None if the part has only
            the samples that one lookup wants.
        keys: Each sample's key.
        columns: What the members' FIELD refers to.
        members: Their rows. If all samples have the same fields, it has an axis for the sample.
        starts: Otherwise, where each sample's members start.
        summary: What the index says about the shard.
        error: The fate of any later sample, if the shard turns out not to have them all.
    """

    first: int | None
    keys: Objects
    columns: tuple[Column, ...]
    members: NDArray[np.integer]
    starts: Ints | None
    summary: Summary | None
    error: ShardmixError | None

    def positions_of(self, indexes: Ints) -> Ints:
        """Return the positions here of rising indexes, leaving out those past its last sample."""
        positions = np.arange(len(indexes)) if self.first is None else indexes - self.first
        return positions if self.error is None else positions[positions < len(self.keys)]

    def members_of(self, positions: Ints) -> tuple[NDArray[np.integer], Ints | int]:
        """Return the members of the samples at some positions, and how many each has."""
        if self.starts is None:
            return self.members.take(positions, 0), self.members.shape[1]
        widths = self.starts[positions + 1] - self.starts[positions]
        return self.members[ranges(self.starts[positions], widths)], widths

    def only(self, indexes: Ints) -> "PagePart":
        """Return a copy with only the samples of some rising indexes."""
        positions = self.positions_of(indexes)
        members, widths = self.members_of(positions)
        starts = None if self.starts is None else starts_of(np.asarray(widths))
        return self._replace(first=None, keys=self.keys[positions], members=members, starts=starts)


class IndexPageCache:
    """Keeps parts of pages, and the index files that they come from, within `index_bytes`.

    Call it from one thread. The loading is done in `pool`.
    """

    def __init__(self, shards: ShardTable, index_bytes: int, pool: ThreadPool) -> None:
        self._shards = shards
        self._pool = pool

        # Our own indexes are small while they are open. Those of other tools are held whole.
        origins = (origin for catalog in shards.catalogs for origin in catalog.origins)
        has_sidecars = any(origin.offsets == "sidecar" for origin in origins)
        file_bytes = file_cache_bytes(index_bytes)
        open_bytes = file_bytes * 3 // 4 if has_sidecars else file_bytes // 4
        self._indexes = OpenIndexes(shards, open_bytes, self._with_cache)
        self._undecoded: SharedCache[bytes] = SharedCache(file_bytes - open_bytes, _size_of_bytes)

        self.limit = max(index_bytes - file_bytes, _SMALLEST_CACHE // 2)
        # By shard and page, the latest two parts with their samples. They may still be loading.
        # Two are kept because two blocks of a window now and then share a page.
        self._parts: LRUCache[tuple[int, int], list[tuple[range, Job[PagePart]]]] = sized_lru(
            self.limit, lambda parts: sum(self.size_of(samples) for samples, _ in parts)
        )
        self._sample_bytes = _OBJECT_BYTES  # the most that one sample has taken in a part
        indexed = np.unique(shards.catalog_of[~shards.is_scanned]).tolist()
        self._all_samples = sum(int(shards.catalogs[number].starts[-1]) for number in indexed)

    def size_of(self, samples: range) -> int:
        return ENTRY_BYTES + len(samples) * self._sample_bytes

    def find(self, shard: int, page: range, wanted: range) -> Job[PagePart] | None:
        """Return a cached part of a page that has the `wanted` samples, if there is one."""
        for samples, part in self._parts.get((shard, page.start), ()):
            if samples.start <= wanted.start and wanted.stop <= samples.stop:
                return part
        return None

    def worth_loading(self, shard: int, page: range, wanted: range, margin: int) -> range:
        """Return the wanted samples with a `margin` for the next chunks.

        When a page is needed for the second time, it is loaded whole if all pages would fit.
        """
        all_fit = self._all_samples * self._sample_bytes <= self.limit
        if all_fit and (shard, page.start) in self._parts:
            return page
        return range(max(page.start, wanted.start - margin), min(page.stop, wanted.stop + margin))

    def load(self, shard: int, page: range, samples: range) -> Job[PagePart]:
        """Load and keep a part with some consecutive samples of a page."""
        part = self._pool.submit(self._load, shard, samples.start, samples.stop)
        earlier = [] if samples == page else self._parts.get((shard, page.start), [])[:1]
        self._parts[shard, page.start] = [(samples, part), *earlier]
        return part

    def load_only(self, shard: int, indexes: Ints) -> Job[PagePart]:
        """Load a part with just these rising indexes of a page. It is not kept."""
        first, stop = int(indexes[0]), int(indexes[-1]) + 1
        return self._pool.submit(lambda: self._load(shard, first, stop).only(indexes))

    def _load(self, shard: int, first: int, stop: int) -> PagePart:
        try:
            try:
                return self._read_part(shard, first, stop)
            except DataError:
                self._indexes.forget(shard)
                return self._read_part(shard, first, stop)
        except ShardmixError as error:
            return self._failed(shard, first, error)

    def _read_part(self, shard: int, first: int, stop: int) -> PagePart:
        opened = self._indexes.get(shard)
        if isinstance(opened, ShardmixError):
            return self._failed(shard, first, opened)
        index = opened.offsets
        stop = min(stop, index.summary.samples)
        if first >= stop:
            assert opened.fault is not None
            return self._failed(shard, first, opened.fault)
        extents = index.locate(first, stop)
        columns, members, starts = picked_members(extents, index.fields, self._shards[shard].picker)
        narrow = members.astype(np.uint32) if members.max(initial=0) < 2**32 else members
        sample_bytes = _OBJECT_BYTES + len(extents.keys[0]) + narrow.nbytes // len(extents.keys)
        self._sample_bytes = max(self._sample_bytes, sample_bytes)
        error = opened.fault and self._shards.with_shard_name(shard, opened.fault)
        return PagePart(first, extents.keys, columns, narrow, starts, index.summary, error)

    def _failed(self, shard: int, first: int, error: ShardmixError) -> PagePart:
        no_members = np.empty((0, 0, 4), np.int64)
        error = self._shards.with_shard_name(shard, error)
        return PagePart(first, np.empty(0, object), (), no_members, None, None, error)

    def _with_cache(self, read: ReadRange) -> ReadRange:
        opening = object()  # so that an index which is opened again gets no stale bytes

        def cached_read(start: int, end: int) -> bytes:
            return self._undecoded.get((opening, start, end), lambda: read(start, end))

        return cached_read

    def clear(self) -> None:
        """Free the memory now. The caches refer back to this object, so it would take a while."""
        self._parts.clear()
        self._indexes.clear()
        self._undecoded.clear()


def _size_of_bytes(data: bytes) -> int:
    return len(data) + 2 * _OBJECT_BYTES


def picked_members(
    extents: Extents, fields: Sequence[str], picker: FieldPicker
) -> tuple[tuple[Column, ...], Ints, Ints | None]:
    """Return the `columns`, `members` and `starts` of a `PagePart`."""
    samples = len(extents.keys)
    field_numbers = extents.members[:, FIELD].tolist()
    width = int(extents.widths[0])
    if field_numbers != field_numbers[:width] * samples or extents.widths.max() != width:
        return _picked_of_each_sample(extents, [fields[number] for number in field_numbers], picker)
    stored = tuple(fields[number] for number in field_numbers[:width])
    columns = picker.columns(stored)
    members = extents.members.reshape(samples, width, 4)
    if picker.choices or len(columns) != width:  # the field of a key is picked a second time
        members = members[:, [stored.index(column.field) for column in columns]]
    members[:, :, FIELD] = np.arange(len(columns))
    return columns, members, None


def _picked_of_each_sample(
    extents: Extents, member_fields: list[str], picker: FieldPicker
) -> tuple[tuple[Column, ...], Ints, Ints]:
    column_numbers: dict[Column, int] = {}
    picked: list[int] = []
    picked_as: list[int] = []
    widths = []
    for start, stop in itertools.pairwise(starts_of(extents.widths).tolist()):
        stored = tuple(member_fields[start:stop])
        columns = picker.columns(stored)
        picked += [start + stored.index(column.field) for column in columns]
        picked_as += [column_numbers.setdefault(column, len(column_numbers)) for column in columns]
        widths.append(len(columns))
    members = extents.members[np.array(picked, np.int64)]
    members[:, FIELD] = picked_as
    return tuple(column_numbers), members, starts_of(widths)
