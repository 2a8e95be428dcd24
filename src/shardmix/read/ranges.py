"""Reads remote shards by concurrent, merged range requests."""

import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

import numpy as np

from shardmix.errors import ShardmixError
from shardmix.formats.base import SIZE, OffsetFormat
from shardmix.read.budget import Budget, Buffer
from shardmix.read.fields import Column
from shardmix.read.locating import Locator, Lookup, put_values
from shardmix.read.merging import (
    FIELD_GAP,
    SELECTION_GAP,
    TICKET,
    Range,
    RangeMerger,
    longest_request,
)
from shardmix.read.reader import OVERHEAD, Fetched, RawBatch, SampleRequest, sample_ids
from shardmix.read.shards import ShardTable
from shardmix.util.allocator import room_for
from shardmix.util.arrays import Ints, Objects, ceil_div, objects
from shardmix.util.threads import Job, ThreadPool


class RangeReader:
    """A `Reader` for remote shards that have offsets.

    Many threads fetch ranges, and one cuts them into members. Each member gets bytes of its own, so that memory is
    given back as soon as it is delivered, and all of them come from one arena of the allocator (see `room_for`).
    """

    def __init__(
        self, shards: ShardTable, budget: Budget, offsets_bytes: int, buffer: Buffer
    ) -> None:
        self._shards, self._buffer = shards, buffer
        concurrency = shards.settings.network.concurrency
        turns = threading.Semaphore(concurrency)
        self._pool = ThreadPool(concurrency, "shardmix-fetch", turns)
        # A window's pages are asked for in one burst, long before they are needed. They leave turns for its ranges.
        self._index_pool = ThreadPool(ceil_div(concurrency, 2), "shardmix-index", turns)
        self._unpacker = ThreadPool(1, "shardmix-unpack")
        self._in_flight = Buffer(budget.in_flight)
        self._locator = Locator(shards, offsets_bytes, self._index_pool)
        self._merger = RangeMerger(longest_request(budget))
        formats = (catalog.format for catalog in shards.catalogs)
        self._lead_bytes = max(own.lead_bytes for own in formats if isinstance(own, OffsetFormat))
        self._picks = np.array([bool(picker.choices) for picker in shards.pickers])[
            shards.catalog_of
        ]
        self._fetches: deque[tuple[int, Job[Job[None]]]] = deque()  # by their first ticket
        self._arrived: dict[int, bytes | ShardmixError] = {}  # by ticket
        self._faulty = False

    def locate(self, request: SampleRequest) -> Lookup:
        return self._locator.start(request)

    def held_bytes(self, located: Lookup) -> int:
        return located.members.costs[-1]

    def prefetch(self, view: Sequence[Lookup]) -> None:
        for located in view:
            if located.first_ticket is None:
                located.first_ticket = self._merger.tickets
                members, request = located.members, located.request
                self._merger.add(members.table, request.shard[members.sample], self._gaps(located))
        due = (view[0].first_ticket or 0) + len(view[0].members.table)
        for wanted in self._merger.take(due):
            if self._buffer.interrupted:
                return
            start = max(0, wanted.start - self._lead_bytes)
            self._buffer.reserve(wanted.size + OVERHEAD * len(wanted.members))
            self._in_flight.reserve(wanted.end - start, pending=1)
            job = self._pool.submit(self._fetch, wanted, start, room_for(wanted.end - start))
            self._fetches.append((wanted.ticket, job))

    def _gaps(self, lookup: Lookup) -> Ints:
        """A selection reads through the samples that it leaves out, unless `fields` leaves out much of each sample."""
        shards, members, subset = self._shards, lookup.members, lookup.request.subset
        subsets = len(shards.subsets)
        picked = np.bincount(subset[members.sample], members.table[:, SIZE], subsets)
        unpicked = shards.sample_bytes - picked / np.maximum(
            1, np.bincount(subset, minlength=subsets)
        )
        reads_through = shards.has_gaps & ~(self._picks & (unpicked > FIELD_GAP))
        return np.where(reads_through, SELECTION_GAP, FIELD_GAP)[subset[members.sample]]

    def _fetch(self, wanted: Range, start: int, room: memoryview) -> Job[None]:
        shard = self._shards[wanted.shard]
        data: memoryview | ShardmixError
        try:
            data = shard.storage.read_into(shard.url, start, room, shard.size)
        except ShardmixError as error:
            data = error.with_traceback(None)
        except BaseException:
            self._in_flight.release(len(room), pending=1)
            raise
        return self._unpacker.submit(self._unpack, shard.offset_format, wanted, start, data)

    def _unpack(
        self,
        shard_format: OffsetFormat,
        wanted: Range,
        start: int,
        data: memoryview | ShardmixError,
    ) -> None:
        tickets = wanted.members[:, TICKET].tolist()
        values: Sequence[bytes | ShardmixError]
        try:
            if isinstance(data, ShardmixError):
                values = [data] * len(tickets)
            else:
                values = shard_format.unpack(data, start, wanted.members)
        finally:
            self._in_flight.release(wanted.end - start, pending=1)
        if set(map(type, values)) != {bytes}:
            self._faulty = True
        self._arrived.update(zip(tickets, values))

    def take(self, located: Lookup, batch: int, raw: RawBatch) -> None:
        members, first = located.members, located.first_ticket or 0
        while self._fetches and self._fetches[0][0] < first + members.bounds[batch + 1]:
            self._fetches.popleft()[1].result().result()
        located.put_keys(batch, raw)
        for column, start, stop in members.spans[batch]:
            values = list(map(self._arrived.pop, range(first + start, first + stop)))
            put_values(self._shards, raw, column, members.rows[start:stop], values, self._faulty)
        self._buffer.release(members.costs[batch + 1] - members.costs[batch])

    def give_up(self, undelivered: Sequence[Lookup]) -> Iterator[Fetched]:
        while self._fetches:
            self._fetches.popleft()[1].result().result()
        self._merger.clear()
        self._locator.forget_lookups()
        for located in undelivered:
            if located.first_ticket is not None:
                yield self._whole_samples(located, located.first_ticket)
        self._arrived.clear()

    def _whole_samples(self, located: Lookup, first_ticket: int) -> Fetched:
        members, request = located.members, located.request
        values = list(
            map(self._arrived.get, range(first_ticket, first_ticket + len(members.table)))
        )
        samples, arrived = (
            len(request.shard),
            np.array([type(value) is bytes for value in values], bool),
        )
        columns: defaultdict[Column, Objects] = defaultdict(lambda: np.empty(samples, object))
        for column, start, stop in itertools.chain.from_iterable(
            members.spans if arrived.any() else ()
        ):
            columns[column][members.sample[start:stop]] = objects(values[start:stop])
        sizes = np.bincount(members.sample, members.table[:, SIZE] + OVERHEAD, samples).astype(
            np.int64
        )
        whole = (sizes > 0) & (np.bincount(members.sample[~arrived], minlength=samples) == 0)
        return Fetched(
            sample_ids(request.shard, request.index), sizes, objects(members.keys), columns
        ).only(whole)

    def close(self) -> None:
        self._in_flight.close()
        for pool in (self._pool, self._index_pool, self._unpacker):
            pool.shutdown()
        self._arrived.clear()
        self._locator.close()
