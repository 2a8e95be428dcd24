"""Reads shards whose rows are decoded by the group.

When a sample is due, its row group is decoded, and all of that group's samples that are in view are copied out, for
each chunk apart, so that memory comes back as chunks are delivered. They stay in Arrow's form until their batch is.

Small groups are decoded together with their neighbours, as one section. A group that is long beside a shuffle window
is decoded only as far as is due, and its scan is paused for the next window.
"""

import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from cachetools import LRUCache

from shardmix.errors import DataError, ShardmixError
from shardmix.formats.base import REQUESTS_OF_A_READ, ColumnFormat, ColumnShard, Rows
from shardmix.read.budget import Budget, Buffer
from shardmix.read.fields import Column
from shardmix.read.locating import put_values
from shardmix.read.merging import SELECTION_GAP
from shardmix.read.parsing import with_nulls
from shardmix.read.reader import Fetched, RawBatch, SampleRequest, sample_ids
from shardmix.read.shards import ShardTable
from shardmix.storage.base import changed
from shardmix.util.arrays import Ints, find_runs, objects, runs
from shardmix.util.threads import Job, SharedCache, ThreadPool

Section: TypeAlias = tuple[int, int]  # a shard, and the section's number in it

LONG_GROUP = 16  # a group that holds more than this part of its subset's window is paused
_LOCAL_THREADS = 2
_PIECE_BYTES = 2**22  # that are decoded at a time
_PAGE_ROWS = 1024  # a page is read whole, and writers put up to so many values into one, however large they are
_ROW_OVERHEAD = 32  # bytes of the arrays that say where a held row belongs


class _OpenShard(NamedTuple):
    """A shard, with what its footer says about the picked columns."""

    format: ColumnFormat
    file: ColumnShard
    columns: tuple[Column, ...]
    fields: list[str]  # of those columns, each once
    row_bytes: float
    sections: Ints  # that of each row group
    fault: ShardmixError | None  # the failure of the samples that it turns out not to have


class _Part(NamedTuple):
    """Decoded samples of one request."""

    format: ColumnFormat
    columns: tuple[Column, ...]
    places: Ints  # in the request
    rows: Rows


@dataclass(eq=False)
class GroupRequest:
    """A request to the `RowGroupReader`, and what has been decoded for it."""

    request: SampleRequest
    shards: dict[int, Job[_OpenShard | ShardmixError]]
    sections: list[Section] | None = None  # once it is in view
    reserved: int = 0
    jobs: list[Job[Any]] = field(default_factory=list)
    parts: list[_Part] = field(default_factory=list)  # those of the jobs, and in the end one for each schema
    failures: dict[int, ShardmixError] = field(default_factory=dict)  # by place


class _Want(NamedTuple):
    """The samples that one request wants of one section, in stored order."""

    located: GroupRequest
    places: Ints
    indexes: Ints

    def split(self, stop: int) -> tuple["_Want", "_Want"]:
        """Those before the row `stop`, and the others."""
        cut = self.indexes.searchsorted(stop)
        before = _Want(self.located, self.places[:cut], self.indexes[:cut])
        return before, _Want(self.located, self.places[cut:], self.indexes[cut:])


@dataclass
class _Scan:
    """A pass through some row groups. It has last decoded the rows from `first` up to `stop`."""

    pieces: Iterator[Rows]
    first: int
    stop: int
    rows: "Rows | None" = None


class RowGroupReader:
    """A `Reader` for shards of a `ColumnFormat`, local or remote. `scans` is the subsets times lanes that it serves."""

    def __init__(self, shards: ShardTable, budget: Budget, offsets_bytes: int, buffer: Buffer, scans: int) -> None:
        self._shards, self._buffer = shards, buffer
        threads = max(1, shards.settings.network.concurrency // REQUESTS_OF_A_READ)
        threads = threads if (shards.grouped & shards.remote).any() else _LOCAL_THREADS
        self._pool, self._footer_pool = ThreadPool(threads, "shardmix-decode"), ThreadPool(threads, "shardmix-index")
        # A thread that is inside pyarrow when the interpreter ends takes the process down.
        self._stop_decoding = weakref.finalize(self, _stop, shards, self._pool, self._footer_pool)
        self._open_shards: SharedCache[_OpenShard | ShardmixError] = SharedCache(offsets_bytes, _size_of)
        self._in_flight = Buffer(budget.decoding)
        # Each stream may pause a scan, whatever the budget, since starting anew would cost it far more.
        self._paused: LRUCache[Section, Job[_Scan | None]] = LRUCache(2 * scans)
        self._waiting: dict[Section, list[_Want]] = {}
        # By catalog: the bytes that rows took once decoded, and those that their footers promised.
        self._decoded = np.array([[catalog.sample_bytes] * 2 for catalog in shards.catalogs], float)

    def locate(self, request: SampleRequest) -> GroupRequest:
        opening = {shard: self._footer_pool.submit(self._opened, shard) for shard in np.unique(request.shard).tolist()}
        return GroupRequest(request, opening)

    def _opened(self, number: int) -> _OpenShard | ShardmixError:
        def open_shard() -> _OpenShard | ShardmixError:
            try:
                return self._open(number)
            except ShardmixError as error:
                return self._shards.with_shard_name(number, error)

        return self._open_shards.get(number, open_shard)

    def _open(self, number: int) -> _OpenShard:
        shard, fault = self._shards[number], None
        catalog = shard.catalog
        assert isinstance(catalog.format, ColumnFormat) and catalog.groups
        file = catalog.format.open(shard.storage, shard.url, shard.size)
        if catalog.rows["mark"][shard.number] not in (0, int(file.summary.mark, 16)):
            raise changed("another footer")
        if file.summary.samples != shard.samples:
            self._shards.tolerate_whole(number, wrong := catalog.wrong_count(shard.number, file.summary.samples))
            fault = self._shards.with_shard_name(number, wrong)
        columns = shard.picker.columns(file.fields)
        fields = list(dict.fromkeys(column.field for column in columns))
        sections = file.group_starts[:-1] // catalog.groups.least_samples
        return _OpenShard(catalog.format, file, columns, fields, file.row_bytes(fields)[1], sections, fault)

    def _row_bytes(self, shard: int, opened: _OpenShard) -> int:
        found, promised = self._decoded[self._shards.catalog_number(shard)]
        return int(opened.row_bytes * found / promised) + _ROW_OVERHEAD

    def held_bytes(self, located: GroupRequest) -> int:
        counts = np.unique(located.request.shard, return_counts=True)[1].tolist()
        opened = ((shard, job.result()) for shard, job in located.shards.items())
        return sum(
            count * self._row_bytes(shard, own) for count, (shard, own) in zip(counts, opened) if isinstance(own, tuple)
        )

    def prefetch(self, view: Sequence[GroupRequest]) -> None:
        for located in view:
            if located.sections is None:
                self._bring_into_view(located)
        head = view[0]
        for section in head.sections or ():
            if self._buffer.interrupted:
                return
            if due := [want for want in self._waiting.get(section, ()) if want.located is head]:
                self._start(section, due[0])
        head.jobs = [self._pool.submit(_arrange, head, head.jobs)]

    def _bring_into_view(self, located: GroupRequest) -> None:
        request, soonest = located.request, {}
        order = np.argsort(sample_ids(request.shard, request.index))
        for first, length in zip(*runs(request.shard[order])):
            places = order[first : first + length]
            shard = int(request.shard[places[0]])
            opened = located.shards[shard].result()
            if isinstance(opened, ShardmixError):
                located.failures |= dict.fromkeys(places.tolist(), opened)
                continue
            want, beyond = _Want(located, places, request.index[places]).split(opened.file.summary.samples)
            located.failures |= dict.fromkeys(beyond.places.tolist(), opened.fault) if opened.fault else {}
            sections = opened.sections[find_runs(opened.file.group_starts, want.indexes)[0]]
            for start, count in zip(*(part.tolist() for part in runs(sections))) if opened.fields else ():
                section, own = (shard, int(sections[start])), slice(start, start + count)
                self._waiting.setdefault(section, []).append(_Want(located, want.places[own], want.indexes[own]))
                soonest[section] = want.places[own].min()
        located.sections = sorted(soonest, key=soonest.__getitem__)

    def _start(self, section: Section, due: _Want) -> None:
        """Have a section decoded for the samples that are `due`, and for the others that it passes."""
        shard, opened = section[0], due.located.shards[section[0]].result()
        assert isinstance(opened, _OpenShard)
        starts, row_bytes = opened.file.group_starts, self._row_bytes(shard, opened)
        end_group = int(opened.sections.searchsorted(section[1], "right"))
        start, end = int(starts[opened.sections.searchsorted(section[1])]), int(starts[end_group])
        piece_rows = max(1, _PIECE_BYTES // row_bytes)
        window = self._shards.window * self._shards.spread
        is_long = end - start > max(piece_rows, window[due.located.request.subset[due.places[0]]] / LONG_GROUP)

        stop = int(due.indexes[-1]) + 1 if is_long else end
        wants, later = zip(*(want.split(stop) for want in self._waiting.pop(section)))
        if any(len(want.places) for want in later):
            self._waiting[section] = [want for want in later if len(want.places)]
        taken = [want for want in wants if len(want.places)]
        first, last = min(want.indexes[0] for want in taken), max(want.indexes[-1] for want in taken)
        first_group, last_group = find_runs(starts, np.array([first, last]))[0].tolist()
        groups = range(first_group, end_group if is_long else last_group + 1)
        pause = is_long and last + 1 < end

        self._buffer.reserve(sum(len(want.places) for want in taken) * row_bytes)
        working = row_bytes * 2 * min(int(starts[groups.stop] - starts[groups.start]), max(_PAGE_ROWS, piece_rows))
        self._in_flight.reserve(working, pending=1)
        earlier = self._paused.pop(section, None)
        job = self._pool.submit(self._decode, shard, opened, groups, piece_rows, taken, earlier, pause, working)
        if pause:
            if working > self._in_flight.limit:  # two scans in such pages would take more than all other buffers
                self._paused.clear()
            self._paused[section] = job
        for want in taken:
            want.located.reserved += len(want.places) * row_bytes
            want.located.jobs.append(job)

    def _decode(
        self,
        shard: int,
        opened: _OpenShard,
        groups: range,
        piece_rows: int,
        wants: list[_Want],
        earlier: Job[_Scan | None] | None,
        pause: bool,
        working: int,
    ) -> _Scan | None:
        """Copy out the wanted rows, going on with an `earlier` job's scan if that has not passed them."""
        try:
            scan = earlier.result() if earlier else None
            if scan is None or scan.first > min(want.indexes[0] for want in wants):
                # A join's columns are small beside the samples that they go with, and requests are not.
                gap = SELECTION_GAP if self._shards[shard].catalog.join else 0
                first = int(opened.file.group_starts[groups.start])
                scan = _Scan(opened.file.read(groups, opened.fields, piece_rows, gap), first, first)
            while wants := self._copy_out(opened, scan, wants):
                self._shards.monitor.raise_if_stopped()
                scan.rows = None  # which is freed before the next piece is decoded
                scan.rows = next(scan.pieces)
                scan.first, scan.stop = scan.stop, scan.stop + len(scan.rows)
                sizes = scan.rows.get_total_buffer_size(), opened.row_bytes * len(scan.rows)
                self._decoded[self._shards.catalog_number(shard)] += sizes
            return scan if pause else None
        except ShardmixError as error:
            named = self._shards.with_shard_name(shard, error)
            for want in wants:
                want.located.failures.update(dict.fromkeys(want.places.tolist(), named))
            return None
        finally:
            self._in_flight.release(working, pending=1)

    @staticmethod
    def _copy_out(opened: _OpenShard, scan: _Scan, wants: list[_Want]) -> list[_Want]:
        """Give each request its rows of the scan's present piece. Returns what is still wanted."""
        left = []
        for here, later in (want.split(scan.stop) for want in wants):
            if len(here.places):
                rows = opened.format.taken([scan.rows], here.indexes - scan.first)
                here.located.parts.append(_Part(opened.format, opened.columns, here.places, rows))
            left += [later] if len(later.places) else []
        return left

    def take(self, located: GroupRequest, batch: int, raw: RawBatch) -> None:
        if batch == 0:
            located.jobs.pop().result()
        start, stop = bounds = located.request.bounds[batch : batch + 2].tolist()
        for part in located.parts:
            first, last = part.places.searchsorted(bounds).tolist()
            if first < last:
                rows, own = located.request.row[part.places[first:last]].tolist(), part.rows.slice(first, last - first)
                for column in part.columns:
                    values = part.format.values(own, column.field)
                    faulty = DataError in map(type, values)
                    put_values(self._shards, raw, column, rows, with_nulls(values), faulty)
        for place in range(start, stop) if located.failures else ():
            if place in located.failures:
                raw.failures[int(located.request.row[place])] = located.failures[place]
        if batch == len(located.request.bounds) - 2:
            located.parts = []
            self._buffer.release(located.reserved)

    def give_up(self, undelivered: Sequence[GroupRequest]) -> Iterator[Fetched]:
        self._waiting.clear()
        for located in undelivered:
            for job in located.jobs:
                job.result()
            _arrange(located, [])
            ids, parts, located.parts = sample_ids(located.request.shard, located.request.index), located.parts, []
            for part in parts:
                if len(_as_samples(part._replace(places=part.places[:1], rows=part.rows.slice(0, 1)), ids).ids):
                    yield _as_samples(part, ids)

    def close(self) -> None:
        self._in_flight.close()
        self._stop_decoding()
        self._paused.clear()
        self._waiting.clear()
        self._open_shards.clear()


def _stop(shards: ShardTable, *pools: ThreadPool) -> None:
    shards.monitor.stopped.set()
    for pool in pools:
        pool.shutdown()


def _size_of(opened: _OpenShard | ShardmixError) -> int:
    return opened.file.held_bytes if isinstance(opened, _OpenShard) else 1


def _arrange(located: GroupRequest, jobs: list[Job[Any]]) -> None:
    """Join a request's parts of each schema into one, in the order of delivery, once its `jobs` are done."""
    for job in jobs:
        job.result()
    alike: defaultdict[Any, list[_Part]] = defaultdict(list)
    while located.parts:
        part = located.parts.pop()
        alike[part.columns, *part.rows.schema.types].append(part)
    for key in list(alike):
        parts = alike.pop(key)
        places = np.concatenate([part.places for part in parts])
        order = np.argsort(places)
        rows = parts[0].format.taken([part.rows for part in parts], order)
        located.parts.append(parts[0]._replace(places=places[order], rows=rows))


def _as_samples(part: _Part, ids: Ints) -> Fetched:
    """Those of its samples that can be kept for another plan."""
    columns = {column: objects(with_nulls(part.format.values(part.rows, column.field))) for column in part.columns}
    sizes = sum(np.fromiter(map(sys.getsizeof, values), np.int64, len(values)) for values in columns.values())
    whole = np.logical_and.reduce([[type(value) is not DataError for value in values] for values in columns.values()])
    return (
        Fetched(ids[part.places], np.asarray(sizes), np.empty(len(part.places), object), columns)
        .only(whole)
        .unchangeable()
    )
