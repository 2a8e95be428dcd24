"""Range reads that survive faults: bounded retries with backoff, going on from the byte reached."""

import functools
import random
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from shardmix.config.storage import Network
from shardmix.errors import StorageError
from shardmix.storage.backend import Backend, Reply
from shardmix.storage.base import Monitor, changed
from shardmix.storage.deadline import MONITOR
from shardmix.storage.faults import TransientError, classified
from shardmix.storage.versions import RemoteVersion
from shardmix.util.urls import redact_url

T = TypeVar("T")
_LONGEST_READ = 2**24  # a reply may claim any length, so memory is taken only as its bytes come
_LONGEST_BACKOFF = 10  # seconds
_jitter = random.SystemRandom()  # the global generator belongs to the user


def retrying(action: Callable[[], T], network: Network, monitor: Monitor) -> T:
    """Do something until it succeeds, fails for good, or has used up its tries."""
    MONITOR.set(monitor)
    for attempt in range(network.retries + 1):
        monitor.raise_if_stopped()
        try:
            return action()
        except Exception as error:
            fault = classified(error)
        if not isinstance(fault, TransientError):
            raise fault
        if attempt < network.retries:
            monitor.add("retries")
            monitor.stopped.wait(_wait(fault, attempt, network, monitor))
    raise StorageError(f"{fault}; gave up after {network.retries + 1} tries (network.retries)")


def _wait(fault: TransientError, attempt: int, network: Network, monitor: Monitor) -> float:
    backoff = min(network.backoff * 2 ** min(attempt, 30), _LONGEST_BACKOFF) * _jitter.uniform(
        0.5, 1
    )
    seconds = min(fault.wait + backoff, network.longest_wait)
    if fault.wait > _LONGEST_BACKOFF:
        asked = f"it asks for {fault.wait:.0f} s before the next try"
        monitor.warn(
            "long wait", f"{fault}, and {asked}. Waiting {seconds:.0f} s (network.longest_wait)"
        )
    return seconds


class Ranges(Protocol):
    """A remote file that is read by ranges, from one thread at a time."""

    size: int | None  # known after the first read, unless the server does not say

    def read(self, start: int, end: int) -> bytes:
        """The bytes of a range. Fewer only where the file ends."""

    def read_into(self, start: int, room: memoryview) -> memoryview:
        """The same for the range that fills `room`. Returns the part of it that was filled."""

    def twin(self) -> "Ranges | None":
        """A reader of the same version of the file for another thread. None until ranges are known to be cheap."""

    def close(self) -> None: ...


class RemoteFile:
    """One reader of one file. `size` is what an index says, if anything, and `version` is shared with other readers."""

    def __init__(
        self,
        url: str,
        size: int,
        backend: Backend,
        network: Network,
        monitor: Monitor,
        version: RemoteVersion,
    ) -> None:
        self._url, self._backend, self._network, self._monitor = url, backend, network, monitor
        self.size = size if size >= 0 else None
        self._version = version
        self._honours_ranges = False
        self._reply: Reply | None = None
        self._rest: bytes | memoryview = (
            b""  # bytes of the reply that were received and not yet read
        )
        self._at = 0  # where they start

    def read(self, start: int, end: int) -> bytes:
        return b"".join(self._parts(start, end, None))

    def read_into(self, start: int, room: memoryview) -> memoryview:
        filled = 0
        for part in self._parts(start, start + len(room), room):
            if isinstance(part, bytes):  # the others are in their place already
                room[filled : filled + len(part)] = part
            filled += len(part)
        return room[:filled]

    def _parts(self, start: int, end: int, room: memoryview | None) -> Iterator[bytes | memoryview]:
        """The bytes of a range as they come. `room` is for the whole range."""
        while start < min(end, end if self.size is None else self.size):
            part = retrying(
                functools.partial(self._next, start, end, room), self._network, self._monitor
            )
            if not part:
                break
            yield part
            start += len(part)

    def twin(self) -> "RemoteFile | None":
        if not self._honours_ranges or self.size is None:
            return None
        return RemoteFile(
            self._url, self.size, self._backend, self._network, self._monitor, self._version
        )

    def _next(self, start: int, end: int, room: memoryview | None) -> bytes | memoryview:
        try:
            if self._reply is not None and self._at <= start:
                return self._receive(start, end, room)
            reply = self._request(start, end)
            data = self._receive(start, end, room)
            if data:
                self._version.confirm(reply, start, data, self._ask)
            return data
        except BaseException:
            self.close()
            raise

    def _ask(self, start: int, end: int) -> Reply:
        return self._backend.get(self._url, start, end, self.size)

    def _request(self, start: int, end: int) -> Reply:
        self.close()
        self._monitor.add("requests")
        reply = self._reply = self._ask(start, end)
        self._at = reply.start
        if None not in (reply.total, self.size) and reply.total != self.size:
            raise changed(f"{self.size} bytes then, {reply.total} now")
        if reply.start > start:
            raise TransientError("the server sent another range than the one asked for")
        self.size = self.size if reply.total is None else reply.total
        self._honours_ranges = not reply.ignored_range
        if reply.ignored_range and start > 0:
            server = redact_url("/".join(self._url.split("/")[:3]))
            self._monitor.warn(
                f"range {server}",
                f"{server} ignores Range requests, so every read downloads a shard from its start. The samples are "
                "right, but this costs many times the bytes. Enable ranges on the server, or set access: sequential",
            )
        return reply

    def _receive(self, start: int, end: int, room: memoryview | None) -> bytes | memoryview:
        reply = self._reply
        assert reply is not None
        while self._at + len(self._rest) <= start:
            self._at += len(self._rest)
            if room is not None and self._at == start:
                self._rest = reply.read_into(room[start - end :])
            else:
                self._rest = reply.read(min(end - self._at, _LONGEST_READ))
            self._monitor.add("bytes_fetched", len(self._rest))
            self._monitor.raise_if_stopped()
            if not self._rest:
                if reply.end is not None and (self._at < reply.end or start < (self.size or 0)):
                    raise TransientError("the reply was cut short")
                self.close()
                return b""
        stop = min(end - self._at, len(self._rest))
        data, self._rest = self._rest[start - self._at : stop], self._rest[stop:] or b""
        self._at += stop
        if self._at == reply.end:
            self.close()
        return data

    def close(self) -> None:
        if self._reply is not None:
            self._reply.close()
        self._reply, self._rest = None, b""
