"""Reads a remote file front to back, with its next pieces already on their way."""

import contextlib
import threading
from collections import deque
from concurrent.futures import Executor, Future
from dataclasses import dataclass

from shardmix.storage.remote import Ranges


@dataclass
class ReadAhead:
    """How far one stream may fetch ahead of its reader, which changes `depth` and `until` as it learns more."""

    pool: Executor
    slots: threading.Semaphore  # one for each piece that is held, shared by all streams of a reader
    depth: int = 0  # pieces that this stream may hold
    until: float = 0  # the part of the file that will be read, from 0 to 1


class RemoteSource:
    """Asks for one bounded `piece` at a time.

    A half-read shard then holds no connection that could time out while the others have their turn.
    """

    def __init__(self, file: Ranges, piece: int, ahead: ReadAhead | None = None) -> None:
        self._file, self._piece, self._ahead = file, piece, ahead
        self._at = 0
        self._coming: deque[tuple[int, Future[bytes]]] = deque()  # pieces that follow each other, with their starts

    def read(self, size: int) -> bytes:
        while self._coming and self._coming[0][0] + self._piece <= self._at:  # they were skipped
            self._pop()
        if self._coming:
            start, piece = self._pop()
            self._ask_ahead(start + self._piece)
            data = piece.result()[self._at - start :]
        else:
            end = self._at + max(size, self._piece)
            self._ask_ahead(end)
            data = self._file.read(self._at, end)
            self._ask_ahead(end)  # the first reply tells whether that is possible
        self._at += len(data)
        return data

    def _pop(self) -> tuple[int, Future[bytes]]:
        assert self._ahead is not None
        self._ahead.slots.release()
        return self._coming.popleft()

    def _ask_ahead(self, start: int) -> None:
        ahead = self._ahead
        if ahead is None:
            return
        start = self._coming[-1][0] + self._piece if self._coming else start
        while len(self._coming) < ahead.depth and start < min(ahead.until, 1) * (self._file.size or 0):
            twin = self._file.twin()
            if twin is None or not ahead.slots.acquire(blocking=False):
                return
            self._coming.append((start, ahead.pool.submit(_read_once, twin, start, start + self._piece)))
            start += self._piece

    def skip(self, size: int) -> None:
        self._at += size

    def close(self) -> None:
        while self._coming:
            self._pop()
        self._file.close()


def _read_once(file: Ranges, start: int, end: int) -> bytes:
    with contextlib.closing(file):
        return file.read(start, end)
