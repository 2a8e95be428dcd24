"""Reads a remote file front to back, with its next pieces already on their way."""

import contextlib
from collections import deque
from collections.abc import Iterable

from shardmix.storage.base import Source
from shardmix.storage.remote import Ranges
from shardmix.util.allocator import room_for
from shardmix.util.threads import Job, ThreadPool


class Prefetcher:
    """Asks for pieces of the scans that one thread reads in turn, in the order in which it will need them."""

    def __init__(self, pool: ThreadPool, pieces: int) -> None:
        self.pool = pool
        self.free = pieces  # how many more may be held
        self._turns: deque[ReadAhead] = deque()

    def expect(self, scans: Iterable["ReadAhead"]) -> None:
        """Say which scans are read next."""
        self._turns = deque(scans)
        self.top_up()

    def top_up(self) -> None:
        while self._turns and self.free:
            source = self._turns[0].source
            if source is None or not source.ask_ahead():
                self._turns.popleft()


class ReadAhead:
    """How far one scan may fetch ahead of its reader, which raises `until` as it learns more."""

    def __init__(self, prefetcher: Prefetcher) -> None:
        self.prefetcher = prefetcher
        self.until = 0.0  # the part of the file that will be read, from 0 to 1
        self.source: RemoteSource | None = None  # while it is open


class RemoteSource(Source):
    """Asks for one bounded `piece` at a time.

    A half-read shard then holds no connection that could time out while the others have their turn.
    """

    def __init__(self, file: Ranges, piece: int, ahead: ReadAhead | None = None) -> None:
        self._file, self._piece, self._ahead = file, piece, ahead
        self._at = self._asked = (
            0  # the next byte to be read, and the first that no request has asked for
        )
        self._coming: deque[tuple[int, Job[memoryview]]] = (
            deque()
        )  # pieces that follow each other, with their starts
        if ahead:
            ahead.source = self

    def read(self, size: int) -> bytes:
        while self._coming and self._coming[0][0] + self._piece <= self._at:  # they were skipped
            self._pop()
        if self._coming:
            start, piece = self._pop()
            self._top_up()
            data = piece.result()[self._at - start :].tobytes()
        else:
            end = self._asked = self._at + max(size, self._piece)
            self._top_up()
            data = self._file.read(self._at, end)
        self._at += len(data)
        return data

    def _pop(self) -> tuple[int, Job[memoryview]]:
        assert self._ahead is not None
        self._ahead.prefetcher.free += 1
        return self._coming.popleft()

    def _top_up(self) -> None:
        if self._ahead and self._ahead.until:
            while self.ask_ahead():
                pass
            self._ahead.prefetcher.top_up()

    def ask_ahead(self) -> bool:
        """Ask for one more piece, if it will be read and there is room for it."""
        assert self._ahead is not None
        prefetcher, start, size = self._ahead.prefetcher, self._asked, self._file.size or 0
        if (
            not prefetcher.free
            or start >= min(self._ahead.until, 1) * size
            or not (twin := self._file.twin())
        ):
            return False
        prefetcher.free -= 1
        room = room_for(min(self._piece, size - start))
        self._coming.append((start, prefetcher.pool.submit(_read_once, twin, start, room)))
        self._asked += self._piece
        return True

    def skip(self, size: int) -> None:
        self._at += size

    def close(self) -> None:
        while self._coming:
            self._pop()
        if self._ahead:
            self._ahead.source = None
        self._file.close()


def _read_once(file: Ranges, start: int, room: memoryview) -> memoryview:
    with contextlib.closing(file):
        return file.read_into(start, room)
