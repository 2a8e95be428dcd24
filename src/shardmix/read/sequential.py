"""Reads shards that cannot be entered in the middle.

A scan moves forward through its shard to the samples that are due, and keeps those it passes that are already in
view. A sample that it passed too early, because memory was short, is reached by another scan from the start.

One thread moves all scans, so that the samples come from one arena of the allocator. Others fetch the bytes ahead.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from shardmix.catalog.catalog import SHARDS_AT_ONCE
from shardmix.errors import DataError, ShardmixError
from shardmix.formats.base import Sample
from shardmix.read.budget import Budget, Buffer
from shardmix.read.fields import Column
from shardmix.read.open_files import descriptor_allowance
from shardmix.read.reader import OVERHEAD, Fetched, RawBatch, SampleRequest, sample_ids
from shardmix.read.shards import ShardTable
from shardmix.storage.remote_source import Prefetcher, ReadAhead
from shardmix.storage.storage import PIECE_BYTES
from shardmix.util.arrays import objects, places_by_value
from shardmix.util.progress import Progress
from shardmix.util.threads import ThreadPool, in_order

# Tens of thousands of samples are held. As tuples of plain values they give the garbage collector nothing to walk.
_Held: TypeAlias = tuple[
    Any, ...
]  # the key, the bytes that it takes, the number of its columns, and its values
_SPARE_PIECES = 8
_LOOKS_UP_EVERY = 16  # samples, to show progress and to see whether reading was stopped
_RESERVATIONS = 512  # room is taken from the buffer in steps of this part of it


def piece_bytes(budget: Budget, scans: int) -> int:
    """The size of a request. Each open shard holds one piece, and as many again should fit on their way."""
    return max(2**16, min(PIECE_BYTES, budget.pieces // (2 * scans + _SPARE_PIECES)))


class _Scan:
    """One pass through a shard from its start, which has reached the sample `at`."""

    def __init__(self, generator: Generator[Sample, None, None], ahead: ReadAhead) -> None:
        self._generator, self.ahead = generator, ahead
        self.samples: Iterator[Sample] = generator
        self.at = 0  # the index of the next sample

    def open(self) -> None:
        """Wait for the first sample, which is then still to come from `samples`."""
        self.samples = itertools.chain(list(itertools.islice(self._generator, 1)), self._generator)

    def close(self) -> None:
        with contextlib.suppress(ValueError):  # a thread that hangs in storage is still running it
            self._generator.close()


def _nearest(scans: list[_Scan], index: int) -> _Scan | None:
    """The one with the shortest way forward to a sample."""
    return max((scan for scan in scans if scan.at <= index), key=lambda scan: scan.at, default=None)


@dataclass
class ScanRequest:
    """A request to the `SequentialReader`. Its samples get their tickets when it first comes into view."""

    request: SampleRequest
    held_bytes: int  # an estimate
    first_ticket: int | None = None
    by_shard: dict[int, list[int]] = field(default_factory=dict)  # its samples' indexes


class SequentialReader:
    """A `Reader` for shards that are read from their start. `scans` is the subsets times lanes that it serves."""

    def __init__(self, shards: ShardTable, budget: Budget, buffer: Buffer, scans: int) -> None:
        self._shards, self._buffer = shards, buffer
        self._piece = piece_bytes(budget, scans)
        self._pool = ThreadPool(shards.settings.network.concurrency, "shardmix-fetch")
        self._prefetcher = Prefetcher(self._pool, max(0, budget.pieces // self._piece - scans - 2))
        piped = any(catalog.piped for catalog in shards.catalogs)
        self._most_idle, self._most = scans + 2, descriptor_allowance() // 3 if piped else 4096
        self._sample_bytes = np.zeros(
            len(shards.catalogs), np.int64
        )  # the most that has been expected or seen
        self._tickets = 0
        self._due = 0  # tickets below this are needed now, and later ones are taken along
        self._needed: dict[
            int, list[int]
        ] = {}  # the indexes with such tickets, by shard and in rising order
        self._wanted: defaultdict[int, dict[int, Sequence[int]]] = defaultdict(
            dict
        )  # tickets by shard and index
        self._scans: dict[int, list[_Scan]] = {}  # the least recently used shard first
        self._turn = 0  # counts the calls of `prefetch`
        self._kept_until: dict[
            int, int
        ] = {}  # by shard: the turn up to which its scans stay open although idle
        self._first_keys: dict[int, str] = {}  # to tell that a further scan finds the same shard
        self._broken: dict[int, tuple[int, ShardmixError]] = {}
        self._arrived: dict[int, _Held | ShardmixError] = {}
        self._columns: list[tuple[Column, ...]] = []
        self._column_numbers: dict[tuple[Column, ...], int] = {}

    def locate(self, request: SampleRequest) -> ScanRequest:
        catalogs = self._shards.catalog_of[request.subset]
        new, first = np.unique(catalogs, return_index=True)
        if (unknown := self._sample_bytes[new] == 0).any():
            shards = request.shard[first[unknown]].tolist()
            self._sample_bytes[new[unknown]] = list(
                in_order(self._expected, shards, SHARDS_AT_ONCE)
            )
        return ScanRequest(request, int(self._sample_bytes[catalogs].sum()))

    def held_bytes(self, located: ScanRequest) -> int:
        return located.held_bytes

    def _expected(self, shard: int) -> int:
        """A sample's bytes. Where the catalog had to guess, a shard's first samples tell better."""
        own, seen = self._shards[shard], [0]
        catalog = own.catalog
        if catalog.rows["mark"][own.number] == 0 and not catalog.seekable:
            samples = own.offset_format.scan(own.storage, own.url, piece=2**16)
            with contextlib.suppress(ShardmixError), contextlib.closing(samples):
                seen = [
                    sum(map(len, fields.values())) for _, fields in itertools.islice(samples, 4)
                ] or seen
        return max(catalog.sample_bytes, sum(seen) // len(seen))

    def prefetch(self, view: Sequence[ScanRequest]) -> None:
        for located in view:
            if located.first_ticket is None:
                self._bring_into_view(located)
        head, self._turn = view[0], self._turn + 1
        self._due = (head.first_ticket or 0) + len(head.request.shard)
        self._needed.clear()
        for shard, indexes in head.by_shard.items():
            wanted = self._wanted[shard]
            if needed := sorted(
                {index for index in indexes if index in wanted and wanted[index][0] < self._due}
            ):
                self._scans[shard] = self._scans.pop(shard, [])
                self._needed[shard] = needed
        shards = list(self._needed)
        title = None if head.first_ticket else "Reading the shards of the first shuffle window"
        with Progress(title, len(shards)) as progress:
            for start in range(0, len(shards), self._most):
                self._prepare(shards[start : start + self._most], title)
                for shard in shards[start : start + self._most]:
                    self._serve(shard, progress)
                    progress.advance(1)
                if self._buffer.interrupted:
                    return
                self._close_idle_scans()
        for shard in head.by_shard:
            if not self._wanted[shard]:
                del self._wanted[shard]

    def _bring_into_view(self, located: ScanRequest) -> None:
        request, first = located.request, self._tickets
        located.first_ticket, self._tickets = first, first + len(request.shard)
        for shard, own in places_by_value(request.shard):
            indexes = located.by_shard[shard] = request.index[own].tolist()
            wanted = self._wanted[shard]
            for index, ticket in zip(indexes, (own + first).tolist()):
                if index not in wanted:
                    wanted[index] = (ticket,)
                elif isinstance(
                    tickets := wanted[index], list
                ):  # a small subset may be in view thousands of times
                    tickets.append(ticket)
                else:
                    wanted[index] = [*tickets, ticket]

    def _close_idle_scans(self) -> None:
        self._scans = {shard: scans for shard, scans in self._scans.items() if scans}
        self._kept_until = {
            shard: turn for shard, turn in self._kept_until.items() if turn >= self._turn
        }
        idle = [
            shard
            for shard in self._scans
            if not self._wanted.get(shard) and shard not in self._kept_until
        ]
        for shard in {*idle[: -self._most_idle], *list(self._scans)[: -self._most]}:
            for scan in self._scans.pop(shard):
                scan.close()

    def _prepare(self, shards: list[int], title: str | None) -> None:
        """Open remote shards side by side and ask for their next bytes, so that serving them in turn seldom waits."""
        remote = [shard for shard in shards if self._shards[shard].catalog.remote]
        unopened = [
            shard for shard in remote if not self._scans.get(shard) and shard not in self._broken
        ]
        list(in_order(self._open, unopened, SHARDS_AT_ONCE, title))
        ahead = []
        for shard in remote:
            last = self._needed[shard][-1]
            if scan := _nearest(self._scans.get(shard, []), last):
                scan.ahead.until = (last + 1) / self._shards[shard].samples
                ahead.append(scan.ahead)
        self._prefetcher.expect(ahead)

    def _open(self, shard: int) -> None:
        scans = self._scans[shard] = [self._new_scan(shard)]
        try:
            scans[0].open()
        except ShardmixError as fault:
            scans.pop().close()
            self._broken[shard] = 0, self._shards.with_shard_name(shard, fault)

    def _serve(self, shard: int, progress: Progress) -> None:
        scans, wanted, needed = (
            self._scans.setdefault(shard, []),
            self._wanted[shard],
            self._needed[shard],
        )
        for target in needed:
            while target in wanted and not self._buffer.interrupted:
                since, error = self._broken.get(shard, (target + 1, None))
                if error and target >= since:
                    self._arrived.update(dict.fromkeys(wanted.pop(target), error))
                    continue
                scan = _nearest(scans, target)
                if scan is None:
                    scan = self._new_scan(shard)
                else:
                    scans.remove(scan)
                try:
                    # Go on to the last sample that is due, unless another scan is nearer to it.
                    stop = min((own.at for own in scans if own.at > target), default=needed[-1] + 1)
                    if self._advance(
                        shard, scan, max(index for index in needed if index < stop), progress
                    ):
                        scans.append(scan)
                    else:
                        scan.close()
                except ShardmixError as fault:
                    scan.close()
                    self._broken[shard] = scan.at, self._shards.with_shard_name(shard, fault)
        for scan in scans[: -self._most_idle]:
            scans.remove(scan)
            scan.close()

    def _new_scan(self, shard: int) -> _Scan:
        own, ahead = self._shards[shard], ReadAhead(self._prefetcher)
        generator = own.offset_format.scan(
            own.storage, own.url, size=own.size, piece=self._piece, ahead=ahead
        )
        return _Scan(generator, ahead)

    def _advance(self, number: int, scan: _Scan, target: int, progress: Progress) -> bool:
        """Read up to and including `target`. False if that was the end of the shard."""
        shard = self._shards[number]
        wanted, arrived, monitor = self._wanted[number], self._arrived, self._shards.monitor
        count = shard.samples
        scan.ahead.until = (target + 1) / count
        stored, columns, picked = tuple[str, ...](), 0, list[str]()
        room = taken = kept = 0  # `room` is reserved in the buffer and not yet used
        try:
            for key, fields in scan.samples:
                if scan.at == 0 and self._first_keys.setdefault(number, key) != key:
                    raise DataError("it was replaced while it was being read")
                if scan.at == count - 1:
                    self._check_end(number, scan)
                if tickets := wanted.get(scan.at):
                    if tuple(fields) != stored:
                        stored = tuple(fields)
                        if shard.catalog.merge_check:
                            shard.catalog.merge_check.check_sample(shard.storage, shard.url, stored)
                        columns, picked = self._numbered(shard.picker.columns(stored))
                    values = [fields[name] for name in picked]
                    size = OVERHEAD * (1 + len(values)) + sum(map(len, values))
                    need = size * len(tickets)
                    if need > room:
                        step = max(need, self._buffer.limit // _RESERVATIONS)
                        room += (
                            step if self._buffer.reserve(step, needed=tickets[0] < self._due) else 0
                        )
                    if need <= room:
                        for ticket in wanted.pop(scan.at):
                            arrived[ticket] = key, size, columns, *values
                        room, taken, kept = room - need, taken + size, kept + 1
                scan.at += 1
                if scan.at > target or self._buffer.interrupted:
                    return scan.at < count
                if scan.at % _LOOKS_UP_EVERY == 0:
                    monitor.raise_if_stopped()
                    progress.advance(0)
            raise shard.catalog.wrong_count(shard.number, scan.at)
        finally:
            self._buffer.release(room)
            own = self._shards.catalog_number(number)
            self._sample_bytes[own] = max(self._sample_bytes[own], taken // max(kept, 8))

    def _numbered(self, columns: tuple[Column, ...]) -> tuple[int, list[str]]:
        """The number that held samples know their columns by, and the fields that fill those."""
        number = self._column_numbers.setdefault(columns, len(self._columns))
        if number == len(self._columns):
            self._columns.append(columns)
        return number, [column.field for column in columns]

    def _check_end(self, shard: int, scan: _Scan) -> None:
        """Read past the last sample, which shows further samples, a bad checksum or a command's failure."""
        own = self._shards[shard]
        try:
            if extra := sum(1 for _ in scan.samples):
                raise own.catalog.wrong_count(own.number, scan.at + 1 + extra)
        except DataError as fault:
            self._shards.tolerate_whole(shard, fault)

    def take(self, located: ScanRequest, batch: int, raw: RawBatch) -> None:
        first, (start, stop) = (
            located.first_ticket or 0,
            located.request.bounds[batch : batch + 2].tolist(),
        )
        rows, by_columns = (
            located.request.row[start:stop].tolist(),
            defaultdict[int, dict[int, _Held]](dict),
        )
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

    def give_up(self, undelivered: Sequence[ScanRequest]) -> Iterator[Fetched]:
        """The scans stay open where they are. They will be idle until the samples that they have read are used up."""
        in_use = (shard for shard in self._scans if self._wanted.get(shard))
        self._kept_until |= dict.fromkeys(in_use, self._turn + 2 * len(undelivered))
        for located in undelivered:
            if located.first_ticket is not None:
                yield from self._kept_samples(located.request, located.first_ticket)
        self._arrived.clear()
        self._wanted.clear()

    def _kept_samples(self, request: SampleRequest, first_ticket: int) -> Iterator[Fetched]:
        ids, by_columns = (
            sample_ids(request.shard, request.index),
            defaultdict[int, dict[int, _Held]](dict),
        )
        for place, held in enumerate(
            map(self._arrived.get, range(first_ticket, first_ticket + len(ids)))
        ):
            if isinstance(held, tuple):
                by_columns[held[2]][place] = held
        for number, samples in by_columns.items():
            keys, sizes, _, *values = zip(*samples.values())
            columns = dict(zip(self._columns[number], map(objects, values)))
            yield Fetched(ids[list(samples)], np.array(sizes), objects(keys), columns)

    def close(self) -> None:
        for scans in list(self._scans.values()):
            for scan in scans:
                scan.close()
        self._pool.shutdown()
        self._scans.clear()
        self._arrived.clear()
