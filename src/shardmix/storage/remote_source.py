"""Reads a remote file front to back, with its next pieces already on their way."""

import contextlib
from collections import deque
from collections.abc import Iterable

from shardmix.storage.base import Source
from shardmix.storage.remote import RangeFile
from shardmix.util.allocator import room_for
from shardmix.util.threads import Job, ThreadPool


class Prefetcher:
    """Requests pieces of the scans that one thread reads in turn, in the order it will need them.

    Args:
        pool: The threads that fetch.
        pieces: How many pieces all scans together may hold or have in flight.
    """

    def __init__(self, pool: ThreadPool, pieces: int) -> None:
        self.pool = pool
        self.free = pieces  # how many more may be requested
        self._next_scans: deque[ReadAhead] = deque()

    def expect(self, scans: Iterable["ReadAhead"]) -> None:
        """Say which scans are read next, and start to fetch for them."""
        self._next_scans = deque(scans)
        self.top_up()

    def top_up(self) -> None:
        """Request pieces for the next scans, until they need no more or none is free."""
        while self._next_scans and self.free:
            source = self._next_scans[0].source
            if source is None or not source.prefetch_piece():
                self._next_scans.popleft()


class ReadAhead:
    """How far one scan may fetch ahead of its reader, which raises `until` as it learns more."""

    def __init__(self, prefetcher: Prefetcher) -> None:
        self.prefetcher = prefetcher
        self.until = 0.0  # the fraction of the file that will be read, from 0 to 1
        self.source: RemoteSource | None = None  # while it is open


class RemoteSource(Source):
    """A remote file as a `Source`, fetched in pieces of bounded size.

    A half-read shard then holds no connection that could time out while the others have their turn.

    Args:
        file: The file to read.
        piece_bytes: The size of each request.
        ahead: How far to prefetch. With None, each piece is fetched when it is read.
    """

    def __init__(self, file: RangeFile, piece_bytes: int, ahead: ReadAhead | None = None) -> None:
        self._file = file
        self._piece_bytes = piece_bytes
        self._ahead = ahead
        self._position = 0
        self._requested_until = 0
        self._prefetched: deque[tuple[int, Job[memoryview]]] = deque()  # consecutive, with starts
        if ahead:
            ahead.source = self

    def read(self, size: int) -> bytes:
        while self._prefetched and self._prefetched[0][0] + self._piece_bytes <= self._position:
            self._pop_piece()  # it was skipped
        if self._prefetched:
            start, piece = self._pop_piece()
            self._top_up()
            data = piece.result()[self._position - start :].tobytes()
        else:
            end = self._requested_until = self._position + max(size, self._piece_bytes)
            self._top_up()
            data = self._file.read(self._position, end)
        self._position += len(data)
        return data

    def skip(self, size: int) -> None:
        self._position += size

    def close(self) -> None:
        while self._prefetched:
            self._pop_piece()
        if self._ahead:
            self._ahead.source = None
        self._file.close()

    def prefetch_piece(self) -> bool:
        """Request one more piece if it will be read and one is free. Return whether it did."""
        assert self._ahead is not None
        prefetcher = self._ahead.prefetcher
        start = self._requested_until
        file_size = self._file.size or 0
        if not prefetcher.free or start >= min(self._ahead.until, 1) * file_size:
            return False
        clone = self._file.clone()
        if clone is None:
            return False
        prefetcher.free -= 1
        buffer = room_for(min(self._piece_bytes, file_size - start))
        job = prefetcher.pool.submit(_read_and_close, clone, start, buffer)
        self._prefetched.append((start, job))
        self._requested_until += self._piece_bytes
        return True

    def _pop_piece(self) -> tuple[int, Job[memoryview]]:
        assert self._ahead is not None
        self._ahead.prefetcher.free += 1
        return self._prefetched.popleft()

    def _top_up(self) -> None:
        """Prefetch for this scan first, and then for the ones that are read after it."""
        if self._ahead and self._ahead.until:
            while self.prefetch_piece():
                pass
            self._ahead.prefetcher.top_up()


def _read_and_close(file: RangeFile, start: int, buffer: memoryview) -> memoryview:
    with contextlib.closing(file):
        return file.read_into(start, buffer)
