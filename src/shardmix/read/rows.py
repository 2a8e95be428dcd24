"""Reads shards whose rows are decoded many at a time: Parquet, and JSON Lines that is read from its start.

When a sample is due, its section of the shard is decoded, and all of that section's samples that are in view are copied
out. Each chunk gets its own copy, so that memory comes back as chunks are delivered.

A section that is long beside a shuffle window is decoded only as far as is due, and its scan is paused for the next
window. A sample that every scan has passed, because it was not in view then, is reached by a new one.
"""

import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from cachetools import LRUCache

from shardmix.catalog.catalog import Catalog
from shardmix.errors import DataError, ShardmixError
from shardmix.formats.base import REQUESTS_OF_A_READ
from shardmix.plan.shuffle import STRANDS
from shardmix.read.budget import Budget, Buffer
from shardmix.read.locating import put_values
from shardmix.read.parsing import with_nulls
from shardmix.read.reader import Fetched, RawBatch, SampleRequest, sample_ids
from shardmix.read.row_scans import Decoded, OpenShard, Part, RowScan, Want
from shardmix.read.shards import ShardTable
from shardmix.util.arrays import Ints, find_runs, objects, runs
from shardmix.util.caches import SharedCache
from shardmix.util.threads import Job, ThreadPool

Section: TypeAlias = tuple[int, int]  # a shard, and the section's number in it

_LONG_SECTION = 16  # one that holds more than this part of its subset's window is paused
_LOCAL_THREADS, _REMOTE_SCANS = 2, 4
_SMALLEST_PIECE, _LARGEST_PIECE = 2**18, 2**22  # bytes that are decoded at a time
_FRAGMENTATION = 1.15  # of the memory that Arrow holds
_ROW_OVERHEAD = 32  # bytes of the arrays that say where a held row belongs


@dataclass(eq=False)
class RowRequest(Decoded):
    """A request to the `RowReader`."""

    request: SampleRequest = field(kw_only=True)
    shards: dict[int, Job[OpenShard | ShardmixError]] = field(kw_only=True)
    sections: list[Section] | None = None  # once it is in view
    reserved: int = 0
    jobs: list[Job[Any]] = field(default_factory=list)
    batches: list[tuple[list[int], list[int]]] = field(
        default_factory=list
    )  # by part: their bounds, and the rows


class _Place(NamedTuple):
    """Where a scan is paused."""

    section: Section
    row: int  # it can serve those from here on


class RowReader:
    """A `Reader` for shards of a `RowFormat`, local or remote, in a process that reads `lanes`."""

    def __init__(self, shards: ShardTable, budget: Budget, buffer: Buffer, lanes: int) -> None:
        self._shards, self._buffer = shards, buffer
        threads = max(1, shards.settings.network.concurrency // REQUESTS_OF_A_READ)
        remote_groups = (shards.grouped & shards.remote).any()
        if not remote_groups:
            threads = (
                min(threads, _REMOTE_SCANS)
                if (shards.by_rows & shards.remote).any()
                else _LOCAL_THREADS
            )
        # Memory that a thread has freed serves only that thread. So what many threads fetch, few decode.
        self._decoders = ThreadPool(_LOCAL_THREADS if remote_groups else 0, "shardmix-decode")
        self._pool, self._footer_pool = (
            ThreadPool(threads, "shardmix-fetch"),
            ThreadPool(threads, "shardmix-index"),
        )
        # A thread that is inside pyarrow when the interpreter ends takes the process down.
        self._stop_decoding = weakref.finalize(
            self, _stop, shards, self._pool, self._footer_pool, self._decoders
        )
        self._open_shards: SharedCache[OpenShard | ShardmixError] = SharedCache(
            max(2**23, budget.decoding // 8), _size_of
        )
        self._in_flight = Buffer(budget.decoding * 3 // 4)
        # Each place that a lane reads from may pause a scan, whatever the budget, since starting anew costs far more.
        places = np.bincount(
            shards.catalog_of, shards.by_rows * np.where(shards.sequential, STRANDS, 1) * lanes
        )
        self._paused = [
            LRUCache[_Place, tuple[RowScan, Job[None]]](2 * int(count) + 2) for count in places
        ]  # by catalog
        self._piece_bytes = int(
            np.clip(budget.decoding // 4 // places.sum(), _SMALLEST_PIECE, _LARGEST_PIECE)
        )
        self._page_bytes: dict[Catalog, int] = {}  # the longest that a scan has met
        pack = (
            shards.settings.token_pack
        )  # its ids need not become Python's lists, unless the user's code sees them
        self._token_fields = set(
            pack.token_fields if pack and not shards.mixture.changes_samples else ()
        )
        self._waiting: dict[Section, list[Want]] = {}
        # By catalog: the bytes that rows took once they were decoded, and those that were expected of them.
        self._decoded = np.array([[catalog.sample_bytes] * 2 for catalog in shards.catalogs], float)

    def locate(self, request: SampleRequest) -> RowRequest:
        opening = {
            shard: self._footer_pool.submit(self._opened, shard)
            for shard in np.unique(request.shard).tolist()
        }
        return RowRequest(request=request, shards=opening)

    def _opened(self, number: int) -> OpenShard | ShardmixError:
        def open_shard() -> OpenShard | ShardmixError:
            try:
                return OpenShard(self._shards, number)
            except ShardmixError as error:
                return self._shards.with_shard_name(number, error)

        return self._open_shards.get(number, open_shard)

    def _row_bytes(self, shard: OpenShard) -> int:
        found, expected = self._decoded[self._shards.catalog_number(shard.number)]
        return int(shard.row_bytes * found / expected) + _ROW_OVERHEAD

    def held_bytes(self, located: RowRequest) -> int:
        counts = np.unique(located.request.shard, return_counts=True)[1].tolist()
        opened = zip(counts, (job.result() for job in located.shards.values()))
        return sum(
            count * self._row_bytes(shard)
            for count, shard in opened
            if isinstance(shard, OpenShard)
        )

    def prefetch(self, view: Sequence[RowRequest]) -> None:
        for located in view:
            if located.sections is None:
                self._bring_into_view(located)
        head = view[0]
        begun = {
            place.section for paused in self._paused for place in paused
        }  # first, since they may end
        for section in sorted(head.sections or (), key=lambda own: own not in begun):
            while due := [want for want in self._waiting.get(section, ()) if want.decoded is head]:
                if self._buffer.interrupted:
                    return
                self._start(section, head, due[0])
        head.shards = {}  # footers may be large, and many chunks may wait for their delivery
        head.jobs = [self._pool.submit(self._arrange, head, head.jobs)]

    def _bring_into_view(self, located: RowRequest) -> None:
        request, soonest = located.request, {}
        order = np.argsort(sample_ids(request.shard, request.index))
        for first, length in zip(*runs(request.shard[order])):
            places = order[first : first + length]
            shard = located.shards[int(request.shard[places[0]])].result()
            if isinstance(shard, ShardmixError):
                located.fail(places, shard)
                continue
            want, samples = Want(located, places, request.index[places]), shard.file.summary.samples
            if want.indexes[-1] >= samples:
                fault = self._shards.with_shard_name(shard.number, shard.wrong_count(samples))
                located.fail(want.outside(0, samples).places, fault)
                want = want.between(0, samples)
            sections = shard.sections[find_runs(shard.file.group_starts, want.indexes)[0]]
            for start, count in (
                zip(*(part.tolist() for part in runs(sections))) if shard.fields else ()
            ):
                section, own = (shard.number, int(sections[start])), slice(start, start + count)
                self._waiting.setdefault(section, []).append(
                    Want(located, want.places[own], want.indexes[own])
                )
                soonest[section] = want.places[own].min()
        located.sections = sorted(soonest, key=soonest.__getitem__)

    def _start(self, section: Section, head: RowRequest, due: Want) -> None:
        """Send the nearest scan to the last sample that is `due`. It takes along all that it passes."""
        shard = head.shards[section[0]].result()
        assert isinstance(shard, OpenShard)
        starts, row_bytes = shard.file.group_starts, self._row_bytes(shard)
        groups = range(
            *(int(shard.sections.searchsorted(section[1], side)) for side in ("left", "right"))
        )
        start, end = starts[[groups.start, groups.stop]].tolist()
        subset, piece_rows = (
            head.request.subset[due.places[0]],
            max(1, self._piece_bytes // row_bytes),
        )
        window = self._shards.window[subset] * self._shards.spread[subset]
        is_long = self._shards.sequential[subset] or end - start > max(
            piece_rows, window / _LONG_SECTION
        )

        stop, paused = int(due.indexes[-1]) + 1, self._paused[self._shards.catalog_of[subset]]
        nearest = max(
            (place for place in paused if place.section == section and place.row < stop),
            default=None,
        )
        if not is_long or self._is_in_view(section, stop, end, self._shards.spread[subset]):
            stop = end
        wants = self._take_waiting(section, nearest.row if nearest else start, stop)
        first, last = (
            min(want.indexes[0] for want in wants),
            max(want.indexes[-1] for want in wants),
        )
        first_group, last_group = find_runs(starts, np.array([first, last]))[0].tolist()
        groups = range(first_group, groups.stop if is_long else last_group + 1)

        scan, earlier = (
            paused.pop(nearest) if nearest else (RowScan(shard, groups, piece_rows), None)
        )
        # One scan in huge pages takes more than the part of the budget that is for all, so it has to make room.
        working = shard.working_bytes(groups, piece_rows, self._page_bytes.get(shard.catalog))
        excess = max(0, working - self._in_flight.limit)
        row_bytes = int(row_bytes * _FRAGMENTATION) if self._shards.grouped[subset] else row_bytes
        self._buffer.reserve(sum(len(want.places) for want in wants) * row_bytes)
        self._in_flight.reserve(working, pending=1)
        self._buffer.reserve(excess)
        job = self._pool.submit(self._decode, scan, earlier, wants, is_long, working, excess)
        if stop < end:
            if excess:
                paused.clear()
            paused[_Place(section, stop)] = scan, job
        for want in wants:
            assert isinstance(want.decoded, RowRequest)
            want.decoded.reserved += len(want.places) * row_bytes
            want.decoded.jobs.append(job)

    def _is_in_view(self, section: Section, first: int, stop: int, spread: float) -> bool:
        """Whether about all the samples among some rows are waiting. Of a selection, only the average is known."""
        waiting = sum(len(want.between(first, stop).places) for want in self._waiting[section])
        return waiting >= (stop - first if spread == 1 else 3 / 4 * (stop - first) / spread - 4)

    def _take_waiting(self, section: Section, first: int, stop: int) -> list[Want]:
        waiting = self._waiting.pop(section)
        if left := [own for want in waiting if len((own := want.outside(first, stop)).places)]:
            self._waiting[section] = left
        return [own for want in waiting if len((own := want.between(first, stop)).places)]

    def _decode(
        self,
        scan: RowScan,
        earlier: Job[None] | None,
        wants: list[Want],
        is_long: bool,
        working: int,
        excess: int,
    ) -> None:
        """Move a scan on, once its `earlier` job is done."""
        try:
            if earlier:
                earlier.result()
            scan.open()
            if is_long:  # it goes on fetching
                scan.serve(wants)
            else:
                self._decoders.submit(scan.serve, wants).result()
            shard = scan.shard
            self._decoded[self._shards.catalog_number(shard.number)] += (
                0 if earlier else scan.decoded
            )
            self._page_bytes[shard.catalog] = max(
                shard.file.page_bytes, self._page_bytes.get(shard.catalog, 0)
            )
        finally:
            self._in_flight.release(working, pending=1)
            self._buffer.release(excess)

    def _arrange(self, located: RowRequest, jobs: list[Job[Any]]) -> None:
        for job in jobs:
            job.result()
        self._decoders.submit(located.arrange).result()
        bounds, row = located.request.bounds, located.request.row
        located.batches = [
            (part.places.searchsorted(bounds).tolist(), row[part.places].tolist())
            for part in located.parts
        ]

    def take(self, located: RowRequest, batch: int, raw: RawBatch) -> None:
        if batch == 0:
            located.jobs.pop().result()
        start, stop = located.request.bounds[batch : batch + 2].tolist()
        for part, (bounds, all_rows) in zip(located.parts, located.batches):
            own = slice(bounds[batch], bounds[batch + 1])
            if rows := all_rows[own]:
                raw.put_keys(rows, part.rows.keys(own) or [])
                for column in part.columns:
                    values = part.rows.values(
                        column.field, own, compact=column.name in self._token_fields
                    )
                    faulty = column.of_row and DataError in map(type, values)
                    put_values(
                        self._shards,
                        raw,
                        column,
                        rows,
                        with_nulls(values) if column.of_row else values,
                        faulty,
                    )
        for place in range(start, stop) if located.failures else ():
            if place in located.failures:
                raw.failures[int(located.request.row[place])] = located.failures[place]
        if batch == len(located.request.bounds) - 2:
            located.parts = []
            self._buffer.release(located.reserved)

    def give_up(self, undelivered: Sequence[RowRequest]) -> Iterator[Fetched]:
        self._waiting.clear()
        for located in undelivered:
            self._arrange(located, located.jobs)
            ids, parts, located.parts = (
                sample_ids(located.request.shard, located.request.index),
                located.parts,
                [],
            )
            for part in parts:
                if len(
                    _as_samples(part, ids, slice(1)).ids
                ):  # or else its rows have lists, which are not kept
                    yield _as_samples(part, ids, slice(None))

    def close(self) -> None:
        self._in_flight.close()
        self._stop_decoding()
        for paused in self._paused:
            paused.clear()
        self._waiting.clear()
        self._open_shards.clear()


def _stop(shards: ShardTable, *pools: ThreadPool) -> None:
    shards.monitor.stopped.set()
    for pool in pools:
        pool.shutdown()


def _size_of(shard: OpenShard | ShardmixError) -> int:
    return shard.file.held_bytes if isinstance(shard, OpenShard) else 1


def _as_samples(part: Part, ids: Ints, own: slice) -> Fetched:
    """Those of some of its samples that can be kept for another plan."""
    columns = {
        column: objects(with_nulls(part.rows.values(column.field, own))) for column in part.columns
    }
    sizes = np.sum([list(map(sys.getsizeof, values)) for values in columns.values()], axis=0)
    whole = np.all(
        [[type(value) is not DataError for value in values] for values in columns.values()], axis=0
    )
    keys = objects(part.rows.keys(own) or [None] * len(sizes))
    return Fetched(ids[part.places[own]], sizes, keys, columns).only(whole).unchangeable()
