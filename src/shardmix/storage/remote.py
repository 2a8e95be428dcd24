"""Range reads that survive faults: bounded retries with backoff, going on from the byte reached."""

import random
from collections.abc import Callable
from typing import Protocol, TypeVar

from shardmix.config.access import Network
from shardmix.errors import DataError, StorageError, shown
from shardmix.storage.base import Monitor, changed
from shardmix.storage.faults import Passing, classified
from shardmix.storage.generic import Backend, Reply
from shardmix.storage.streaming import STOPPED

T = TypeVar("T")
_jitter = random.SystemRandom()  # the global generator belongs to the user


def retrying(action: Callable[[], T], network: Network, monitor: Monitor) -> T:
    STOPPED.set(monitor.stopped)
    for attempt in range(network.retries + 1):
        if attempt:
            monitor.add("retries")
            monitor.stopped.wait(min(network.backoff * 2 ** min(attempt - 1, 30), 10) * _jitter.uniform(0.5, 1))
        if monitor.stopped.is_set():
            raise StorageError("reading was stopped")
        try:
            return action()
        except Exception as error:
            fault = classified(error)
        if not isinstance(fault, Passing):
            raise fault
    raise StorageError(f"{fault}; gave up after {network.retries + 1} tries (network.retries)")


class Ranges(Protocol):
    def read(self, start: int, end: int) -> bytes:
        """The bytes of a range. Fewer only where the file ends."""

    def close(self) -> None: ...


class RemoteFile:
    """One reader of one file. `size` is what an index says, if anything."""

    def __init__(
        self, url: str, size: int, backend: Backend, network: Network, monitor: Monitor, tag: str = ""
    ) -> None:
        self._url, self._backend, self._network, self._monitor = url, backend, network, monitor
        self._total = size if size >= 0 else None
        self._tag = tag
        self._reply: Reply | None = None
        self._at, self._rest = 0, b""  # the unread bytes of the reply, and where they start

    def read(self, start: int, end: int) -> bytes:
        parts = []
        while start < min(end, end if self._total is None else self._total):
            part = retrying(lambda at=start: self._next(at, end), self._network, self._monitor)  # type: ignore[misc]
            if not part:
                break
            parts.append(part)
            start += len(part)
        return b"".join(parts)

    def _next(self, start: int, end: int) -> bytes:
        try:
            if self._reply is None or self._at > start:
                self._request(start, end)
            return self._receive(start, end)
        except BaseException:
            self.close()
            raise

    def _request(self, start: int, end: int) -> None:
        self.close()
        self._monitor.add("requests")
        reply = self._reply = self._backend.get(self._url, start, end, self._total)
        self._at = reply.start
        if None not in (reply.total, self._total) and reply.total != self._total:
            raise changed(f"{self._total} bytes then, {reply.total} now")
        if reply.tag and self._tag and reply.tag != self._tag:
            raise DataError("it was replaced while it was being read")
        if reply.start > start:
            raise Passing("the server sent another range than the one asked for")
        self._total = self._total if reply.total is None else reply.total
        self._tag = reply.tag or self._tag
        if reply.ignored_range and start > 0:
            server = shown("/".join(self._url.split("/")[:3]))
            self._monitor.warn(
                f"range {server}",
                f"{server} ignores Range requests, so every read downloads a shard from its start. The samples are "
                "right, but this costs many times the bytes. Enable ranges on the server, or set access: sequential",
            )

    def _receive(self, start: int, end: int) -> bytes:
        reply = self._reply
        assert reply is not None
        while self._at + len(self._rest) <= start:
            self._at += len(self._rest)
            self._rest = reply.read()
            self._monitor.add("bytes_fetched", len(self._rest))
            if self._monitor.stopped.is_set():
                raise StorageError("reading was stopped")
            if not self._rest:
                if reply.end is not None and (self._at < reply.end or start < (self._total or 0)):
                    raise Passing("the reply was cut short")
                self.close()
                return b""
        stop = min(end - self._at, len(self._rest))
        data, self._rest = self._rest[start - self._at : stop], self._rest[stop:]
        self._at += stop
        if self._at == reply.end:
            self.close()
        return data

    def close(self) -> None:
        if self._reply is not None:
            self._reply.close()
        self._reply, self._rest = None, b""


class RangeSource:
    """Reads a remote file front to back, one bounded request at a time.

    A half-read shard then holds no connection that could time out while the others have their turn.
    """

    def __init__(self, file: Ranges, ahead: int) -> None:
        self._file, self._at = file, 0
        self.ahead = ahead  # the least that one request asks for

    def read(self, size: int) -> bytes:
        data = self._file.read(self._at, self._at + max(size, self.ahead))
        self._at += len(data)
        return data

    def skip(self, size: int) -> None:
        self._at += size

    def close(self) -> None:
        self._file.close()
