"""Reads shards that cannot be entered in the middle.

A cursor moves forward through its shard to the samples that are due, and keeps those it passes that are already in
view. A sample that it passed too early, because memory was short, is reached by another cursor from the start.

One thread moves all cursors, so that the samples come from one arena of the allocator. Others fetch the bytes ahead.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardmix.errors import DataError, ShardmixError
from shardmix.formats.base import Sample
from shardmix.read.budget import Budget, Buffer
from shardmix.read.fields import Column
from shardmix.read.open_files import descriptor_allowance
from shardmix.read.reader import OVERHEAD, Raw, Request
from shardmix.read.shards import Shards, groups
from shardmix.storage.remote_source import Prefetcher, ReadAhead
from shardmix.storage.store import PIECE_BYTES
from shardmix.util import urls
from shardmix.util.progress import Progress
from shardmix.util.threads import ThreadPool, in_order

# Tens of thousands of samples are held. As tuples of plain values they give the garbage collector nothing to walk.
_Held: TypeAlias = tuple[Any, ...]  # the key, the bytes that it takes, the number of its columns, and its values
_OPENED_AT_ONCE = 16  # shards
_SPARE_PIECES = 8
_LOOKS_UP_EVERY = 16  # samples, to show progress and to see whether reading was stopped
_RESERVATIONS = 512  # room is taken from the buffer in steps of this part of it


def piece_bytes(budget: Budget, streams: int) -> int:
    """The size of a request. Each open shard holds one piece, and as many again should fit on their way."""
    return max(2**16, min(PIECE_BYTES, budget.pieces // (2 * streams + _SPARE_PIECES)))


class _Cursor:
    """A place in a shard. `samples` goes on from there."""

    def __init__(self, scan: Generator[Sample, None, None], ahead: ReadAhead) -> None:
        self._scan, self.ahead = scan, ahead
        self.samples: Iterator[Sample] = scan
        self.at = 0  # the index of the next sample

    def open(self) -> None:
        """Wait for the first sample, which is then still to come from `samples`."""
        self.samples = itertools.chain(list(itertools.islice(self._scan, 1)), self._scan)

    def close(self) -> None:
        with contextlib.suppress(ValueError):  # a thread that hangs in storage is still running it
            self._scan.close()


def _nearest(cursors: list[_Cursor], index: int) -> _Cursor | None:
    """The one with the shortest way forward to a sample."""
    return max((cursor for cursor in cursors if cursor.at <= index), key=lambda cursor: cursor.at, default=None)


class _Job(NamedTuple):
    """What one shard has to give now."""

    shard: int
    needed: list[int]  # the indexes, in rising order
    due: int  # tickets below this are needed, and later ones are taken along


@dataclass
class LocatedStreams:
    """A request to the `SequentialReader`. Its samples get their tickets when it first comes into view."""

    request: Request
    cost: int  # an estimate
    first_ticket: int | None = None
    by_shard: dict[int, list[int]] = field(default_factory=dict)  # its samples' indexes


class SequentialReader:
    """A `Reader` for shards that are read from their start. `streams` is how many subsets times lanes it serves."""

    def __init__(self, shards: Shards, budget: Budget, buffer: Buffer, streams: int) -> None:
        self._shards, self._buffer = shards, buffer
        self._piece = piece_bytes(budget, streams)
        self._pool = ThreadPool(shards.settings.network.concurrency, "shardmix-fetch")
        self._prefetcher = Prefetcher(self._pool, max(0, budget.pieces // self._piece - streams - 2))
        piped = any(urls.is_pipe(dataset.catalog.url(0)) for dataset in shards.datasets)
        self._most_idle, self._most = streams + 2, descriptor_allowance() // 3 if piped else 4096
        self._sample_bytes = np.zeros(len(shards.datasets), np.int64)  # the most that has been expected or seen
        self._tickets = 0
        self._wanted: defaultdict[int, dict[int, tuple[int, ...]]] = defaultdict(dict)  # tickets by shard and index
        self._cursors: dict[int, list[_Cursor]] = {}  # the least recently used shard first
        self._first_keys: dict[int, str] = {}  # to tell that a further cursor finds the same shard
        self._broken: dict[int, tuple[int, ShardmixError]] = {}
        self._arrived: dict[int, _Held | ShardmixError] = {}
        self._columns: list[tuple[Column, ...]] = []
        self._column_numbers: dict[tuple[Column, ...], int] = {}

    def locate(self, request: Request) -> LocatedStreams:
        datasets = self._shards.dataset_of[request.part]
        new, first = np.unique(datasets, return_index=True)
        if (unknown := self._sample_bytes[new] == 0).any():
            shards = request.shard[first[unknown]].tolist()
            self._sample_bytes[new[unknown]] = list(in_order(self._expected, shards, _OPENED_AT_ONCE))
        return LocatedStreams(request, int(self._sample_bytes[datasets].sum()))

    def _expected(self, shard: int) -> int:
        """A sample's bytes. Where the catalog had to guess, a shard's first samples tell better."""
        (catalog, storage, _), number = self._shards.find(shard)
        url, seen = catalog.url(number), [0]
        if (catalog.rows["mark"][number] == 0 and not urls.unsigned(url).endswith(".tar")) or urls.is_pipe(url):
            samples = catalog.format.scan(storage, url, piece=2**16)
            with contextlib.suppress(ShardmixError), contextlib.closing(samples):
                seen = [sum(map(len, fields.values())) for _, fields in itertools.islice(samples, 4)] or seen
        return max(catalog.sample_bytes, sum(seen) // len(seen))

    def prefetch(self, view: Sequence[LocatedStreams]) -> None:
        for located in view:
            if located.first_ticket is None:
                self._bring_into_view(located)
        head, jobs = view[0], []
        due = (head.first_ticket or 0) + len(head.request.shard)
        for shard, indexes in head.by_shard.items():
            wanted = self._wanted[shard]
            if needed := sorted({index for index in indexes if index in wanted and wanted[index][0] < due}):
                self._cursors[shard] = self._cursors.pop(shard, [])
                jobs.append(_Job(shard, needed, due))
        title = None if head.first_ticket else "Reading the shards of the first shuffle window"
        with Progress(title, len(jobs)) as progress:
            for start in range(0, len(jobs), self._most):
                self._prepare(jobs[start : start + self._most], title)
                for job in jobs[start : start + self._most]:
                    self._serve(job, progress)
                    progress.advance(1)
                self._close_idle_cursors()
        for shard in head.by_shard:
            if not self._wanted[shard]:
                del self._wanted[shard]

    def _bring_into_view(self, located: LocatedStreams) -> None:
        request, first = located.request, self._tickets
        located.first_ticket, self._tickets = first, first + len(request.shard)
        for shard, own in groups(request.shard):
            indexes = located.by_shard[shard] = request.index[own].tolist()
            wanted = self._wanted[shard]
            for index, ticket in zip(indexes, (own + first).tolist()):
                wanted[index] = (*wanted[index], ticket) if index in wanted else (ticket,)

    def _close_idle_cursors(self) -> None:
        self._cursors = {shard: cursors for shard, cursors in self._cursors.items() if cursors}
        idle = [shard for shard in self._cursors if not self._wanted.get(shard)]
        for shard in {*idle[: -self._most_idle], *list(self._cursors)[: -self._most]}:
            for cursor in self._cursors.pop(shard):
                cursor.close()

    def _prepare(self, jobs: list[_Job], title: str | None) -> None:
        """Open remote shards side by side and ask for their next bytes, so that serving them in turn seldom waits."""
        remote = [job for job in jobs if self._shards.find(job.shard)[0].catalog.remote]
        unopened = [job.shard for job in remote if not self._cursors.get(job.shard) and job.shard not in self._broken]
        list(in_order(self._open, unopened, _OPENED_AT_ONCE, title))
        streams = []
        for job in remote:
            (catalog, *_), number = self._shards.find(job.shard)
            if cursor := _nearest(self._cursors.get(job.shard, []), job.needed[-1]):
                cursor.ahead.until = (job.needed[-1] + 1) / int(catalog.rows["count"][number])
                streams.append(cursor.ahead)
        self._prefetcher.expect(streams)

    def _open(self, shard: int) -> None:
        cursors = self._cursors[shard] = [self._new_cursor(shard)]
        try:
            cursors[0].open()
        except ShardmixError as fault:
            cursors.pop().close()
            self._broken[shard] = 0, self._shards.placed(shard, fault)

    def _serve(self, job: _Job, progress: Progress) -> None:
        cursors, wanted = self._cursors.setdefault(job.shard, []), self._wanted[job.shard]
        for target in job.needed:
            while target in wanted:
                since, error = self._broken.get(job.shard, (target + 1, None))
                if error and target >= since:
                    self._arrived.update(dict.fromkeys(wanted.pop(target), error))
                    continue
                cursor = _nearest(cursors, target)
                if cursor is None:
                    cursor = self._new_cursor(job.shard)
                else:
                    cursors.remove(cursor)
                try:
                    # Go on to the last sample that is due, unless another cursor is nearer to it.
                    stop = min((own.at for own in cursors if own.at > target), default=job.needed[-1] + 1)
                    if self._advance(job, cursor, max(index for index in job.needed if index < stop), progress):
                        cursors.append(cursor)
                    else:
                        cursor.close()
                except ShardmixError as fault:
                    cursor.close()
                    self._broken[job.shard] = cursor.at, self._shards.placed(job.shard, fault)
        for cursor in cursors[: -self._most_idle]:
            cursors.remove(cursor)
            cursor.close()

    def _new_cursor(self, shard: int) -> _Cursor:
        (catalog, storage, _), number = self._shards.find(shard)
        ahead, size = ReadAhead(self._prefetcher), int(catalog.rows["size"][number])
        scan = catalog.format.scan(storage, catalog.url(number), size=size, piece=self._piece, ahead=ahead)
        return _Cursor(scan, ahead)

    def _advance(self, job: _Job, cursor: _Cursor, target: int, progress: Progress) -> bool:
        """Read up to and including `target`. False if that was the end of the shard."""
        (catalog, _, picker), number = self._shards.find(job.shard)
        wanted, arrived, monitor = self._wanted[job.shard], self._arrived, self._shards.monitor
        count = int(catalog.rows["count"][number])
        cursor.ahead.until = (target + 1) / count
        stored, columns, picked = tuple[str, ...](), 0, list[str]()
        room = taken = kept = 0  # `room` is reserved in the buffer and not yet used
        try:
            for key, fields in cursor.samples:
                if cursor.at == 0 and self._first_keys.setdefault(job.shard, key) != key:
                    raise DataError("it was replaced while it was being read")
                if cursor.at == count - 1:
                    self._check_end(job.shard, cursor)
                if tickets := wanted.get(cursor.at):
                    if tuple(fields) != stored:
                        stored = tuple(fields)
                        columns, picked = self._numbered(picker.columns(stored))
                    values = [fields[name] for name in picked]
                    size = OVERHEAD * (1 + len(values)) + sum(map(len, values))
                    need = size * len(tickets)
                    if need > room:
                        step = max(need, self._buffer.limit // _RESERVATIONS)
                        room += step if self._buffer.reserve(step, needed=tickets[0] < job.due) else 0
                    if need <= room:
                        for ticket in wanted.pop(cursor.at):
                            arrived[ticket] = key, size, columns, *values
                        room, taken, kept = room - need, taken + size, kept + 1
                cursor.at += 1
                if cursor.at > target:
                    return cursor.at < count
                if cursor.at % _LOOKS_UP_EVERY == 0:
                    monitor.raise_if_stopped()
                    progress.advance(0)
            raise catalog.wrong_count(number, cursor.at)
        finally:
            self._buffer.release(room)
            own = self._shards.number_of(job.shard)
            self._sample_bytes[own] = max(self._sample_bytes[own], taken // max(kept, 8))

    def _numbered(self, columns: tuple[Column, ...]) -> tuple[int, list[str]]:
        """The number that held samples know their columns by, and the fields that fill those."""
        number = self._column_numbers.setdefault(columns, len(self._columns))
        if number == len(self._columns):
            self._columns.append(columns)
        return number, [column.field for column in columns]

    def _check_end(self, shard: int, cursor: _Cursor) -> None:
        """Read past the last sample, which shows further samples, a bad checksum or a command's failure."""
        (catalog, *_), number = self._shards.find(shard)
        try:
            if extra := sum(1 for _ in cursor.samples):
                raise catalog.wrong_count(number, cursor.at + 1 + extra)
        except DataError as fault:
            if not self._shards.tolerant:
                raise
            if number not in catalog.damaged:
                self._shards.monitor.damaged(catalog.place(number), self._shards.placed(shard, fault))

    def take(self, located: LocatedStreams, batch: int, raw: Raw) -> None:
        first, (start, stop) = located.first_ticket or 0, located.request.bounds[batch : batch + 2].tolist()
        rows, by_columns = located.request.row[start:stop].tolist(), defaultdict[int, dict[int, _Held]](dict)
        for row, held in zip(rows, map(self._arrived.pop, range(first + start, first + stop))):
            if isinstance(held, tuple):
                raw.keys[row] = held[0]
                by_columns[held[2]][row] = held
            else:
                raw.failures[row] = held
        for number, samples in by_columns.items():
            _, sizes, _, *columns = zip(*samples.values())
            for column, values in zip(self._columns[number], columns):
                raw.put(column, list(samples), list(values))
            self._buffer.release(sum(sizes))

    def close(self) -> None:
        for cursors in list(self._cursors.values()):
            for cursor in cursors:
                cursor.close()
        self._pool.shutdown()
        self._cursors.clear()
        self._arrived.clear()
