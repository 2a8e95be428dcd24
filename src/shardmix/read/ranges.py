"""Reads remote shards by concurrent, merged range requests.

Members wait in a pool as their chunks come into view. When one is needed, its request takes along all waiting
neighbours, whenever they are due. With a whole shuffle window in view that is the window's block, fetched once.
With less in view the requests are smaller, and the order is the same.
"""

import contextlib
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from zlib import adler32

import numpy as np

from shardmix.arrays import Ints, runs
from shardmix.errors import DataError, ShardmixError
from shardmix.formats.tar import walk as tar
from shardmix.formats.tar.offsets import CHECK, FIELD, OFFSET, SIZE
from shardmix.read.chunk import Chunk, Raw, Shards
from shardmix.read.locating import Locator, Members, place

GAP = 2**14  # unwanted bytes that are cheaper to fetch than to start another request for
LONGEST = 4 * 2**20
_SHARD, _TICKET = 4, 5  # further columns of the table of waiting members


class RangeReader:
    def __init__(self, shards: Shards, index_budget: int, flight_budget: int) -> None:
        self._shards, self._locator = shards, Locator(shards, index_budget)
        self._concurrency = shards.settings.network.concurrency
        self._pool = ThreadPoolExecutor(self._concurrency, "shardmix-fetch")
        self._longest = max(2**16, min(LONGEST, flight_budget // 4))
        self._room, self._flight_budget, self._in_flight = threading.Condition(), flight_budget, 0
        self._tickets = 0  # members are numbered in the order of their delivery
        self._waiting = [np.empty((0, 6), np.int64)]
        self._requests: deque[tuple[int, Future[None]]] = deque()  # by their first ticket
        self._arrived: dict[int, bytes | ShardmixError] = {}
        self._faulty = False

    def prepare(self, chunk: Chunk, rows: Ints) -> None:
        members = chunk.notes[self] = self._locator.locate(chunk, rows, self._concurrency)
        chunk.cost += members.cost

    def admit(self, chunk: Chunk) -> None:
        members: Members = chunk.notes[self]
        first, self._tickets = self._tickets, self._tickets + len(members.table)
        self._waiting.append(np.column_stack([members.table, members.shard, np.arange(first, self._tickets)]))
        chunk.notes[self] = members.spans, members.rows, first, self._tickets

    def request(self, chunk: Chunk) -> None:
        due, table = chunk.notes[self][3], np.concatenate(self._waiting)
        self._waiting = [table]
        if not len(table) or table[:, _TICKET].min() >= due:
            return
        table = table.take(np.lexsort((table[:, OFFSET], table[:, _SHARD])), 0)
        start, shard = table[:, OFFSET], table[:, _SHARD]
        apart = np.cumsum(np.concatenate([[True], start[1:] - start[:-1] - table[:-1, SIZE] > GAP]))
        first, lengths = runs(shard, apart)
        first, lengths = runs(shard, apart, (start - np.repeat(start[first], lengths)) // self._longest)
        soonest = np.minimum.reduceat(table[:, _TICKET], first)
        needed = soonest < due
        for ticket, begin, length in sorted(zip(*(a[needed].tolist() for a in (soonest, first, lengths)))):
            self._requests.append((ticket, self._pool.submit(self._fetch, table[begin : begin + length].copy())))
        self._waiting = [table[~np.repeat(needed, lengths)]]

    def _fetch(self, table: Ints) -> None:
        start = max(0, int(table[0, OFFSET]) - tar.BLOCK)
        end = int((table[:, OFFSET] + table[:, SIZE]).max())
        dataset, number = self._shards.find(int(table[0, _SHARD]))
        with self._room:
            self._room.wait_for(lambda: not self._in_flight or self._in_flight + end - start <= self._flight_budget)
            self._in_flight += end - start
        try:
            file = dataset.storage.ranges(dataset.catalog.url(number), int(dataset.catalog.rows["size"][number]))
            with contextlib.closing(file):
                self._split(file.read(start, end), start, table)
        except ShardmixError as error:
            self._faulty = True
            self._arrived.update(dict.fromkeys(table[:, _TICKET].tolist(), error))
        finally:
            with self._room:
                self._in_flight -= end - start
                self._room.notify_all()

    def _split(self, data: bytes, start: int, table: Ints) -> None:
        """Each member gets bytes of its own, so that memory is given back as soon as it is delivered."""
        arrived, length = self._arrived, len(data)
        for column, offset, size, check, ticket in table[:, [FIELD, OFFSET, SIZE, CHECK, _TICKET]].tolist():
            offset -= start
            try:
                if offset + size > length:
                    raise DataError(f"it is cut off before byte {start + offset + size}. Copy or upload it again")
                if column and adler32(header := data[offset - 512 : offset]) != check:
                    tar.check_header(header, size, check)
                arrived[ticket] = data[offset : offset + size]
            except DataError as error:
                self._faulty = True
                arrived[ticket] = error.with_traceback(None)

    def fill(self, chunk: Chunk, batch: int, raw: Raw) -> None:
        spans, rows, first, _ = chunk.notes[self]
        for column, start, stop in spans[batch]:
            while self._requests and self._requests[0][0] < first + stop:
                self._requests.popleft()[1].result()
            values = list(map(self._arrived.pop, range(first + start, first + stop)))
            place(self._shards, raw, column, rows[start:stop], values, self._faulty)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._arrived.clear()
        self._locator.clear()
