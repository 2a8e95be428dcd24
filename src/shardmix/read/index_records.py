"""Loads and caches the records of indexes whose layout the catalog knows.

One request brings a *stretch*: the records of the samples of a shuffle's block, and of some on
either side. Records stay as they are stored. A lookup copies out those that it wants, for all its
blocks at once, and unpacks only them. So Python's work grows with the requests, and not with the
blocks that each chunk touches.
"""

import functools
import itertools
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog.catalog import Catalog
from shardmix.errors import DataError, ShardmixError
from shardmix.formats import record_pages
from shardmix.formats.base import Extents, RecordLayout, Summary
from shardmix.formats.offsets import checked_extents
from shardmix.formats.record_pages import PAGE_RECORDS
from shardmix.read.open_indexes import OpenIndexes
from shardmix.read.shards import ShardTable, index_of, sample_ids, shard_of
from shardmix.storage.base import changed
from shardmix.util.arrays import Bools, Ints, ceil_div, runs, starts_of
from shardmix.util.threads import Job, ThreadPool

_SMALLEST_CACHE = 2**22
_LARGEST_OPEN_CACHE = 2**23
_BRIDGED_BYTES = 2**12  # of unwanted records, which cost less than a request
_STRETCH_BYTES = 200  # about what Python spends on a stretch, beside its records
# A lane that comes back to so many neighbours for another block loads them all, if that is cheap.
_NEIGHBOURHOOD = 1024

# The rows of the table of stretches. A sample's id plus SHIFT is its place in its load's records.
_START, _STOP, _LOAD, _SHIFT = range(4)
_ENDS = np.array([[-1, -1, -1, 0], [2**63 - 1, 2**63 - 1, -1, 0]]).T  # before and after all ids


class RecordGroup(NamedTuple):
    """What shards share whose records can be unpacked together."""

    layout: RecordLayout
    catalog: int  # the first that picks the same fields


class _Stretch(NamedTuple):
    """What one request has brought."""

    records: bytes
    error: ShardmixError | None  # why some or all of them are empty
    summary: Summary | None  # that of a local shard, which reading it takes


class _Load:
    """The stretches of one group that one lookup has asked for. They are cached as a whole."""

    def __init__(
        self, group: RecordGroup, shards: list[int], lengths: list[int], jobs: list[Job[_Stretch]]
    ) -> None:
        self.group = group
        self.starts = starts_of(lengths)  # of each stretch, in the records
        self.nbytes = int(self.starts[-1]) * record_pages.record_bytes(group.layout)
        self.nbytes += len(jobs) * _STRETCH_BYTES
        self.summaries: dict[int, Summary] = {}
        self._shards = shards
        self._jobs = jobs
        self._errors: dict[int, ShardmixError] = {}  # by stretch
        self._records: NDArray[np.void] | None = None
        self._lock = threading.Lock()

    def records(self) -> NDArray[np.void]:
        """Wait for all stretches, and return their records end to end."""
        if self._records is None:
            with self._lock:
                if self._records is None:
                    self._records = self._join()
                    self._jobs = []
        return self._records

    def _join(self) -> NDArray[np.void]:
        stretches = [job.result() for job in self._jobs]
        for number, (shard, stretch) in enumerate(zip(self._shards, stretches)):
            if stretch.error:
                self._errors[number] = stretch.error
            if stretch.summary:
                self.summaries[shard] = stretch.summary
        data = b"".join([stretch.records for stretch in stretches])
        return record_pages.as_records(data, self.group.layout)

    def errors(self) -> Iterator[tuple[int, ShardmixError]]:
        """Yield the shard and the error of each stretch that has one."""
        for stretch, error in self._errors.items():
            yield self._shards[stretch], error


class Unpacked(NamedTuple):
    """Some samples of a lookup, with their extents or with why they have none."""

    positions: Ints  # in the lookup's ids, rising
    group: RecordGroup
    result: Extents | ShardmixError


class RecordLookup:
    """Some samples whose records are being loaded. It holds on to them until it is dropped."""

    def __init__(
        self, shards: ShardTable, ids: Ints, parts: list[tuple[_Load, Ints, Ints]]
    ) -> None:
        self._shards = shards
        self._ids = ids
        self._parts = parts  # each load, with its samples' positions in `ids` and in its records

    def summaries(self) -> dict[int, Summary]:
        """Return what the indexes say about the local shards. Call `unpack` first."""
        summaries: dict[int, Summary] = {}
        for load, _, _ in self._parts:
            summaries |= load.summaries
        return summaries

    def unpack(self) -> Iterator[Unpacked]:
        """Wait for the records, and unpack those of each group together."""
        by_group = defaultdict(list)
        for load, positions, rows in self._parts:
            by_group[load.group].append((positions, load.records().take(rows)))
        for group, parts in by_group.items():
            positions, records = map(np.concatenate, zip(*parts))
            order = np.argsort(positions, kind="stable")
            yield from self._unpack(group, positions[order], records.take(order))

    def _unpack(
        self, group: RecordGroup, positions: Ints, records: NDArray[np.void]
    ) -> Iterator[Unpacked]:
        """Unpack some records, and find any that are bad by halving."""
        decode = functools.partial(record_pages.decode_records, records, group.layout)
        try:
            extents = checked_extents(
                decode, len(group.layout.fields), self._shards.settings.limits
            )
        except DataError as error:
            fault = error.with_traceback(None)
        else:
            yield Unpacked(positions, group, extents)
            return
        if len(positions) == 1:
            is_empty = not any(records.tobytes())
            yield Unpacked(positions, group, self._error_of(int(positions[0]), fault, is_empty))
            return
        half = len(positions) // 2
        yield from self._unpack(group, positions[:half], records[:half])
        yield from self._unpack(group, positions[half:], records[half:])

    def _error_of(self, position: int, fault: ShardmixError, is_empty: bool) -> ShardmixError:
        """Return why a sample's record is of no use. Loading knows why one is empty."""
        shard = shard_of(int(self._ids[position]))
        if is_empty:
            fault = self._load_errors.get(shard, fault)
        return self._shards.with_shard_name(shard, fault)

    @functools.cached_property
    def _load_errors(self) -> dict[int, ShardmixError]:
        return dict(itertools.chain.from_iterable(load.errors() for load, _, _ in self._parts))


class RecordCache:
    """Keeps stretches of records within `index_bytes`. No two of them overlap.

    Call it from one thread. The loading is done in `pool`.

    Attributes:
        requests: How many it has started.
        requested_bytes: What they ask for.
    """

    def __init__(self, shards: ShardTable, index_bytes: int, pool: ThreadPool) -> None:
        self.requests = 0
        self.requested_bytes = 0
        self._shards = shards
        self._block_span = block_spans(shards)
        self._pool = pool
        open_bytes = max(min(index_bytes // 8, _LARGEST_OPEN_CACHE), _SMALLEST_CACHE // 2)
        self._indexes = OpenIndexes(shards, open_bytes, lambda read: read)
        self._limit = max(index_bytes - open_bytes, _SMALLEST_CACHE)
        self._record_bytes = np.array(list(map(_usual_record_bytes, shards.catalogs)))
        samples = [catalog.starts[-1] for catalog in shards.catalogs]
        all_fit = int(self._record_bytes @ samples) <= self._limit
        # For each catalog, whether records that may never be wanted cost neither traffic nor room.
        self._is_cheap = np.array([all_fit and not catalog.remote for catalog in shards.catalogs])
        self._table = _ENDS  # a column for each stretch, in stored order
        self._loads: OrderedDict[int, _Load] = OrderedDict()  # the least recently used first
        self._load_numbers = itertools.count()
        self._nbytes = 0

    def look_up(self, ids: Ints) -> RecordLookup:
        """Start loading the records of some samples, which are given in stored order."""
        stretch = self._stretch_before(ids)
        is_missing = ids >= self._table[_STOP, stretch]
        if is_missing.any():
            self._load(ids[is_missing])
            stretch = self._stretch_before(ids)

        load_numbers = self._table[_LOAD, stretch]
        order = np.argsort(load_numbers, kind="stable")
        rows = (ids + self._table[_SHIFT, stretch])[order]
        first, lengths = runs(load_numbers[order])
        bounds = itertools.pairwise(starts_of(lengths).tolist())
        parts = []
        for number, (start, stop) in zip(load_numbers[order[first]].tolist(), bounds):
            self._loads.move_to_end(number)
            parts.append((self._loads[number], order[start:stop], rows[start:stop]))
        self._evict(in_use=len(parts))
        return RecordLookup(self._shards, ids, parts)

    def _stretch_before(self, ids: Ints) -> Ints:
        """Return for each id the last stretch that does not start after it."""
        return self._table[_START].searchsorted(ids, "right") - 1

    def _load(self, missing: Ints) -> None:
        """Start a request for each new stretch around the `missing` samples."""
        starts, stops, catalogs = self._new_stretches(missing)
        while (stops - starts) @ self._record_bytes[catalogs] > self._limit // 2:
            if not self._shorten_stretches():
                break
            starts, stops, catalogs = self._new_stretches(missing)

        by_group = defaultdict(list)
        alike = self._shards.alike[catalogs]
        columns = [shard_of(starts), index_of(starts), stops - starts, catalogs, alike]
        for shard, first, length, number, first_alike in np.column_stack(columns).tolist():
            catalog = self._shards.catalogs[number]
            row = catalog.rows[shard - self._shards.first_shard_of(number)]
            layout = catalog.origins[row["origin"]].layouts[row["layout"]]
            stop = min(first + length, int(row["count"]))
            pages = range(first // PAGE_RECORDS, ceil_div(stop, PAGE_RECORDS))
            job = self._pool.submit(self._read, shard, pages, layout, catalog.local)
            self.requests += 1
            self.requested_bytes += len(pages) * record_pages.page_bytes(layout)
            by_group[RecordGroup(layout, first_alike)].append(
                (shard, first, len(pages) * PAGE_RECORDS, job)
            )

        # A cached stretch that lies inside a new one gives way to it.
        cached_starts = self._table[_START]
        around = starts.searchsorted(cached_starts, "right") - 1
        is_covered = (around >= 0) & (cached_starts < stops[around])
        tables = [self._table.compress(~is_covered, axis=1)]
        for group, stretches in by_group.items():
            shards, firsts, lengths, jobs = map(list, zip(*stretches))
            number = next(self._load_numbers)
            load = self._loads[number] = _Load(group, shards, lengths, jobs)
            self._nbytes += load.nbytes
            starts = sample_ids(np.array(shards), np.array(firsts))
            numbers = np.full(len(starts), number)
            tables.append(np.stack([starts, starts + lengths, numbers, load.starts[:-1] - starts]))
        table = np.concatenate(tables, axis=1)
        self._table = table.take(np.argsort(table[_START], kind="stable"), axis=1)

    def _new_stretches(self, missing: Ints) -> tuple[Ints, Ints, Ints]:
        """Return the first id, the end and the catalog of each stretch that is worth loading.

        Both ends are at the edges of pages. The end may lie beyond that of the shard.
        """
        catalogs = self._shards.catalog_numbers(shard_of(missing))
        span = self._block_span[catalogs]
        page = _round_down(missing, PAGE_RECORDS)
        # One stretch has the samples of a block, and those that are not worth another request.
        reach = np.maximum(span, _BRIDGED_BYTES // np.maximum(self._record_bytes[catalogs], 16))
        is_far = np.diff(page, prepend=page[0]) > reach + PAGE_RECORDS
        first, lengths = runs(shard_of(missing), np.cumsum(is_far))
        last = first + lengths - 1
        lowest = missing[first]
        past_highest = missing[last] + 1
        span = span[first]

        # Later chunks want the rest of the block, which may lie on either side of these samples.
        margin = np.maximum(span - (past_highest - lowest), span // 8)
        starts = _round_down(lowest - margin, PAGE_RECORDS)
        stops = _round_up(past_highest + margin, PAGE_RECORDS)
        gap_starts = self._table[_STOP, self._stretch_before(lowest)]
        gap_stops = self._table[_START, self._stretch_before(missing[last]) + 1]
        if self._is_cheap.any():
            wide_starts = _round_down(lowest, _NEIGHBOURHOOD)
            wide_stops = _round_up(past_highest, _NEIGHBOURHOOD)
            is_revisited = (gap_starts > wide_starts) | (gap_stops < wide_stops)
            is_revisited &= self._is_cheap[catalogs[first]]
            starts = np.where(is_revisited, np.minimum(starts, wide_starts), starts)
            stops = np.where(is_revisited, np.maximum(stops, wide_stops), stops)

        # Each keeps within its shard, and clear of its neighbours, both cached and new.
        shard_starts = sample_ids(shard_of(lowest), 0)
        stops = np.minimum(stops, gap_stops)
        stops[:-1] = np.minimum(stops[:-1], page[first[1:]])
        starts = np.maximum.reduce([starts, shard_starts, gap_starts])
        starts[1:] = np.maximum(starts[1:], stops[:-1])
        return starts, stops, catalogs[first]

    def _shorten_stretches(self) -> bool:
        """Load fewer neighbours from now on, since they do not fit. Tell whether any were left."""
        had_neighbours = bool(self._block_span.any() or self._is_cheap.any())
        self._block_span = self._block_span // 2
        self._is_cheap[:] = False
        return had_neighbours

    def _evict(self, in_use: int) -> None:
        """Drop the oldest loads until the others fit. The last `in_use` serve the latest lookup."""
        dropped = []
        while self._nbytes > self._limit:
            number, load = self._loads.popitem(last=False)
            self._nbytes -= load.nbytes
            dropped.append(number)
        if dropped:
            self._table = self._table.compress(~np.isin(self._table[_LOAD], dropped), axis=1)
        if len(self._loads) < in_use:
            self._shorten_stretches()

    def _read(self, shard: int, pages: range, layout: RecordLayout, may_be_local: bool) -> _Stretch:
        stretch = self._read_once(shard, pages, layout)
        if isinstance(stretch.error, DataError):
            self._indexes.forget(shard)
            stretch = self._read_once(shard, pages, layout)
        return stretch if may_be_local else stretch._replace(summary=None)

    def _read_once(self, shard: int, pages: range, layout: RecordLayout) -> _Stretch:
        opened = self._indexes.get(shard)
        if isinstance(opened, ShardmixError):
            return _failed(pages, layout, opened)
        index = opened.offsets
        if index.summary.layout != layout:
            return _failed(pages, layout, changed("other files"))
        try:
            return _Stretch(*index.records(pages), index.summary)
        except ShardmixError as error:
            return _failed(pages, layout, error.with_traceback(None))

    def clear(self) -> None:
        """Free the memory now."""
        self._table = _ENDS
        self._loads.clear()
        self._nbytes = 0
        self._indexes.clear()


def shards_with_records(shards: ShardTable) -> Bools:
    """Tell for each shard whether a `RecordCache` can look up its samples."""
    return np.concatenate([catalog.rows["layout"] >= 0 for catalog in shards.catalogs])


def block_spans(shards: ShardTable) -> Ints:
    """Return for each catalog over how many stored samples a block of the shuffle is spread."""
    if not shards.settings.shuffle:
        return np.full(len(shards.catalogs), _NEIGHBOURHOOD)
    spans: Ints = shards.most_by_catalog(np.ceil(shards.block * shards.spread).astype(np.int64))
    return spans


def _usual_record_bytes(catalog: Catalog) -> int:
    """Return the size of a record of a catalog's first shard, or 0 if that is not known."""
    row = catalog.rows[catalog.first_shard]
    if row["layout"] < 0:
        return 0
    return record_pages.record_bytes(catalog.origins[row["origin"]].layouts[row["layout"]])


def _failed(pages: range, layout: RecordLayout, error: ShardmixError) -> _Stretch:
    empty_records = bytes(len(pages) * PAGE_RECORDS * record_pages.record_bytes(layout))
    return _Stretch(empty_records, error, None)


def _round_down(ids: Ints, step: int) -> Ints:
    """Round to a multiple of `step`, which is a power of two."""
    return ids & -step


def _round_up(ids: Ints, step: int) -> Ints:
    return _round_down(ids + step - 1, step)
