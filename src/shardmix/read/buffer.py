"""Counts the bytes that readers hold, and makes them wait for room."""

import threading

from shardmix.errors import StorageError


class Buffer:
    """Room for `limit` bytes.

    Waiting only helps while something is `pending`: a chunk that is being delivered, or a request that will give back
    what it took. Otherwise the consumer is waiting for the very reader that wants room.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._held = self._pending = 0
        self._closed = False
        self._change = threading.Condition()

    def reserve(self, size: int, needed: bool = True, pending: int = 0) -> bool:
        """Take room, after waiting for it as long as that can help. What is not `needed` may be refused."""
        with self._change:
            while self._held + size > self.limit and self._pending and not self._closed:
                self._change.wait()
            if self._closed:
                raise StorageError("reading was stopped")
            if self._held + size > self.limit and not needed:
                return False
            self._held += size
            self._pending += pending
            return True

    def release(self, size: int, pending: int = 0) -> None:
        with self._change:
            self._held -= size
            self._pending -= pending
            self._change.notify_all()

    def add_pending(self) -> None:
        with self._change:
            self._pending += 1

    def close(self) -> None:
        with self._change:
            self._closed = True
            self._change.notify_all()
