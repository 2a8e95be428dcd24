"""Looks up in the shards' indexes where samples lie."""

import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardmix.errors import ShardmixError
from shardmix.formats.base import FIELD, SIZE, Summary
from shardmix.formats.packed_pages import PAGE
from shardmix.formats.tables import BytesTable
from shardmix.read.fields import UNPARSED, Column
from shardmix.read.index_pages import IndexPageCache, PagePart, picked_members
from shardmix.read.index_records import (
    RecordCache,
    RecordLookup,
    Unpacked,
    block_spans,
    shards_with_records,
)
from shardmix.read.shards import ShardTable, index_of, shard_of
from shardmix.util.arrays import Bools, Ints, Objects, ranges, runs, starts_of
from shardmix.util.progress import Progress
from shardmix.util.threads import Job, ThreadPool, wait_with_progress

Failures: TypeAlias = list[tuple[Ints, ShardmixError]]  # positions of samples, and their error


class Located(NamedTuple):
    """Some samples with their picked members. A member is the bytes of one field of one sample."""

    ids: Ints
    keys: Objects
    widths: Ints  # each sample's number of members
    members: Ints  # a row for each member, sample by sample. Its FIELD is a number in `columns`
    columns: list[Column]  # the first is `UNPARSED`

    def sizes(self) -> Ints:
        """Return the stored bytes of each sample's members."""
        return np.diff(starts_of(self.members[:, SIZE])[starts_of(self.widths)])

    def nbytes(self) -> Ints:
        """Return what each sample takes in memory once it is read."""
        return self.sizes() + BytesTable.overhead(self.widths)

    def take(self, positions: Ints) -> "Located":
        widths = self.widths[positions]
        members = self.members.take(ranges(starts_of(self.widths)[positions], widths), 0)
        return Located(self.ids[positions], self.keys[positions], widths, members, self.columns)

    @classmethod
    def concatenate(cls, parts: Sequence["Located"]) -> "Located":
        members = np.concatenate([part.members for part in parts])
        numberings = [tuple(part.columns) for part in parts]
        columns = _renumber_columns(members, numberings, [len(part.members) for part in parts])
        ids = np.concatenate([part.ids for part in parts])
        keys = np.concatenate([part.keys for part in parts])
        return cls(ids, keys, np.concatenate([part.widths for part in parts]), members, columns)


def _renumber_columns(
    members: Ints, numberings: list[tuple[Column, ...]], lengths: list[int]
) -> list[Column]:
    """Give one numbering of columns to consecutive stretches of members, and return it."""
    numbers = {UNPARSED: 0}
    new_numbers: list[int] = []
    starts: dict[tuple[Column, ...], int] = {}  # of each numbering in `new_numbers`
    for columns in dict.fromkeys(numberings):
        starts[columns] = len(new_numbers)
        new_numbers += [numbers.setdefault(column, len(numbers)) for column in columns]
    if len(members):
        start = np.repeat([starts[columns] for columns in numberings], lengths)
        members[:, FIELD] = np.array(new_numbers)[start + members[:, FIELD]]
    return list(numbers)


class _PagedLookup:
    """Samples whose parts of pages are being loaded (see index_pages.py).

    Attributes:
        ids: The samples, in stored order.
        nbytes: The memory of the pages that were loaded for it, until `result` lets go of them.
        summaries: What the indexes say about their shards. `result` fills it.
    """

    def __init__(
        self, ids: Ints, bounds: Ints, pages: list[Job[PagePart]], nbytes: int, is_slow: bool
    ) -> None:
        self.ids = ids
        self.nbytes = nbytes
        self.summaries: dict[int, Summary] = {}
        self._bounds = bounds  # page i has the samples from bounds[i] up to bounds[i + 1]
        self._pages = pages
        self._title = "Indexing shards that have only counts" if is_slow else None

    def result(self) -> tuple[Located, Failures]:
        """Wait for the pages. Return the samples, and the positions of those that have failed."""
        with Progress(self._title, len(self._pages)) as progress:
            pages = [wait_with_progress(page, progress) for page in self._pages]
        self._pages = []
        self.nbytes = 0

        # A window has hundreds of pages, so this loop does as little as it can for each.
        lengths = np.diff(self._bounds)
        first_of_page = np.array([page.first or 0 for page in pages], np.int64)
        in_page = index_of(self.ids) - np.repeat(first_of_page, lengths)
        widths = np.zeros(len(in_page), np.int64)
        keys = np.empty(len(in_page), object)
        members: list[NDArray[np.integer]] = []
        errors = []
        for page, (start, stop) in zip(pages, itertools.pairwise(self._bounds.tolist())):
            positions = in_page[start:stop]
            if page.first is None or page.error is not None:
                positions = page.positions_of(index_of(self.ids[start:stop]))
                if page.error is not None and len(positions) < stop - start:
                    errors.append((np.arange(start + len(positions), stop), page.error))
                stop = start + len(positions)
            keys[start:stop] = page.keys.take(positions)
            page_members, widths[start:stop] = page.members_of(positions)
            members.append(page_members.reshape(-1, 4))

        table = np.concatenate([np.empty((0, 4), np.int64), *members], dtype=np.int64)
        numberings = [page.columns for page in pages]
        columns = _renumber_columns(table, numberings, list(map(len, members)))
        shards = shard_of(self.ids[self._bounds[:-1]]).tolist()
        self.summaries = {shard: page.summary for shard, page in zip(shards, pages) if page.summary}
        return Located(self.ids, keys, widths, table, columns), errors


class PageLookup(NamedTuple):
    """The samples of one lookup that share a page of an index."""

    shard: int
    page_start: int
    first: int  # the lowest of their indexes in the shard
    stop: int  # past the highest
    margin: int  # the neighbours on either side that later chunks may want


class _PageLocator:
    """Starts lookups in the indexes whose layout the catalog does not know."""

    def __init__(self, shards: ShardTable, index_bytes: int, pool: ThreadPool) -> None:
        self._shards = shards
        self._block_span = block_spans(shards)
        self._pages = IndexPageCache(shards, index_bytes, pool)
        self._lookups: weakref.WeakSet[_PagedLookup] = weakref.WeakSet()
        self._is_unindexed = np.array([catalog.unindexed_bytes > 0 for catalog in shards.catalogs])

    def start(self, ids: Ints) -> _PagedLookup:
        shard = shard_of(ids)
        index = index_of(ids)
        page_start = index - index % PAGE
        first, lengths = runs(shard, page_start)
        catalog = self._shards.catalog_numbers(shard[first])
        lowest = index[first]
        past_highest = index[first + lengths - 1] + 1
        # Later chunks want the rest of the block, which may lie on either side of these samples.
        block_span = self._block_span[catalog]
        margin = np.maximum(block_span - (past_highest - lowest), block_span // 8)
        columns = [shard[first], page_start[first], lowest, past_highest, margin]
        page_lookups = map(PageLookup._make, np.column_stack(columns).tolist())

        bounds = starts_of(lengths)
        pages, nbytes = self._load(list(page_lookups), index, bounds.tolist())
        lookup = _PagedLookup(ids, bounds, pages, nbytes, bool(self._is_unindexed[catalog].any()))
        self._lookups.add(lookup)
        return lookup

    def _load(
        self, page_lookups: list[PageLookup], index: Ints, bounds: list[int]
    ) -> tuple[list[Job[PagePart]], int]:
        """Return the part of a page for each lookup, and the memory of those that are new."""
        cache = self._pages
        # Unfinished lookups hold on to their pages, even to those that the cache has dropped.
        room = min(cache.limit, 2 * cache.limit - sum(lookup.nbytes for lookup in self._lookups))
        pages = []
        nbytes = 0
        for (shard, page_start, first, stop, margin), start, end in zip(
            page_lookups, bounds, bounds[1:]
        ):
            page = range(page_start, page_start + PAGE)
            part = cache.find(shard, page, range(first, stop))
            if part is None:
                samples = cache.worth_loading(shard, page, range(first, stop), margin)
                if nbytes + cache.size_of(samples) <= room:
                    nbytes += cache.size_of(samples)
                    part = cache.load(shard, page, samples)
                else:
                    part = cache.load_only(shard, index[start:end])
            pages.append(part)
        return pages, nbytes

    def close(self) -> None:
        self._pages.clear()


class IndexLookup:
    """Samples whose places are being looked up.

    Attributes:
        ids: The samples, in stored order.
        summaries: What the indexes say about their local shards. `result` fills it.
    """

    def __init__(
        self,
        shards: ShardTable,
        ids: Ints,
        has_records: Bools,
        in_records: RecordLookup | None,
        in_pages: _PagedLookup | None,
    ) -> None:
        self.ids = ids
        self.summaries: dict[int, Summary] = {}
        self._shards = shards
        self._has_records = has_records
        self._in_records = in_records
        self._in_pages = in_pages

    def result(self) -> tuple[Located, Failures]:
        """Wait for the indexes. Return the samples, and the positions of those that have failed."""
        parts: list[tuple[Ints, Located]] = []
        failures: Failures = []
        if self._in_pages:
            positions = np.flatnonzero(~self._has_records)
            located, errors = self._in_pages.result()
            parts.append((positions, located))
            failures += [(positions[failed], error) for failed, error in errors]
            self.summaries |= self._in_pages.summaries
        if self._in_records:
            with_records = np.flatnonzero(self._has_records)
            for unpacked in self._in_records.unpack():
                positions = with_records[unpacked.positions]
                parts.append((positions, self._picked(self.ids[positions], unpacked)))
                if isinstance(unpacked.result, ShardmixError):
                    failures.append((positions, unpacked.result))
            self.summaries |= self._in_records.summaries()
        self._in_records = self._in_pages = None

        if not parts:
            return _without_members(self.ids), failures
        if len(parts) == 1:
            return parts[0][1], failures
        order = np.argsort(np.concatenate([positions for positions, _ in parts]))
        return Located.concatenate([located for _, located in parts]).take(order), failures

    def _picked(self, ids: Ints, unpacked: Unpacked) -> Located:
        extents = unpacked.result
        if isinstance(extents, ShardmixError):
            return _without_members(ids)
        layout, catalog = unpacked.group
        picker = self._shards.pickers[catalog]
        picked_columns, members, starts = picked_members(extents, layout.fields, picker)
        widths = np.full(len(ids), members.shape[1]) if starts is None else np.diff(starts)
        members = members.reshape(-1, 4)
        columns = _renumber_columns(members, [picked_columns], [len(members)])
        return Located(ids, extents.keys, widths, members, columns)


def _without_members(ids: Ints) -> Located:
    widths = np.zeros(len(ids), np.int64)
    return Located(ids, np.empty(len(ids), object), widths, np.empty((0, 4), np.int64), [UNPARSED])


class Locator:
    """Starts lookups. It reads indexes in `pool`, and keeps them within `index_bytes`."""

    def __init__(self, shards: ShardTable, index_bytes: int, pool: ThreadPool) -> None:
        self._shards = shards
        self._has_records = shards_with_records(shards)
        indexed = np.unique(shards.catalog_of[~shards.is_scanned]).tolist()
        rows = (shards.catalogs[number].rows for number in indexed)
        needs_pages = any(((each["layout"] < 0) & (each["count"] > 0)).any() for each in rows)
        if needs_pages and self._has_records.any():
            index_bytes //= 2
        self._records = RecordCache(shards, index_bytes, pool)
        self._pages = _PageLocator(shards, index_bytes, pool)

    def start(self, ids: Ints) -> IndexLookup:
        """Start looking up some samples, which are given in stored order."""
        has_records = self._has_records[shard_of(ids)]
        in_records = self._records.look_up(ids[has_records]) if has_records.any() else None
        in_pages = None if has_records.all() else self._pages.start(ids[~has_records])
        return IndexLookup(self._shards, ids, has_records, in_records, in_pages)

    def close(self) -> None:
        self._records.clear()
        self._pages.close()
