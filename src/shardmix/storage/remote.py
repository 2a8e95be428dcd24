"""Range reads that survive faults: bounded retries with backoff, going on from the byte reached."""

import functools
import random
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from shardmix.config.storage import Network
from shardmix.errors import StorageError
from shardmix.storage.backend import Backend, Reply
from shardmix.storage.base import AccessDenied, Monitor, NotFound, check_size
from shardmix.storage.deadline import MONITOR
from shardmix.storage.faults import TransientError, classified, with_hint
from shardmix.storage.versions import RemoteVersion
from shardmix.util.urls import redact_url

T = TypeVar("T")
_MAX_READ_BYTES = 2**24  # a reply may claim any length, so memory is taken only as its bytes come
_MAX_BACKOFF_SECONDS = 10
_LACKS_OPTIONS = (
    "This server got none of the storage_options, since they may hold keys and are only for the "
    "servers that `shards` names. Name its shards there, in a subset or join with its own "
    "storage_options, or use a local copy of the file"
)
_jitter = random.SystemRandom()  # the global generator belongs to the user


def retrying(
    action: Callable[[], T], network: Network, monitor: Monitor, lacks_options: bool = False
) -> T:
    """Call `action` until it succeeds, fails for good, or has used up its tries.

    Args:
        action: Makes one try. It may raise any client's errors.
        network: The number of retries, and the exponential backoff between them.
        monitor: Counts the retries, and ends the waiting when its reader is closed.
        lacks_options: The server is asked without the storage options, so a refusal says that.
    """
    MONITOR.set(monitor)
    for attempt in range(network.retries + 1):
        monitor.raise_if_stopped()
        try:
            return action()
        except Exception as error:
            fault = classified(error)
        # Some servers answer 404 for what needs a login.
        if lacks_options and isinstance(fault, AccessDenied | NotFound):
            raise with_hint(fault, _LACKS_OPTIONS)
        if not isinstance(fault, TransientError):
            raise fault
        if attempt < network.retries:
            monitor.add("retries")
            monitor.stopped.wait(_seconds_to_wait(fault, attempt, network, monitor))
    raise StorageError(f"{fault}; gave up after {network.retries + 1} tries (network.retries)")


def _seconds_to_wait(
    fault: TransientError, attempt: int, network: Network, monitor: Monitor
) -> float:
    backoff = min(network.backoff * 2 ** min(attempt, 30), _MAX_BACKOFF_SECONDS)
    seconds = min(fault.wait + backoff * _jitter.uniform(0.5, 1), network.longest_wait)
    if fault.wait > _MAX_BACKOFF_SECONDS:
        monitor.warn(
            "long wait",
            f"{fault}, and it asks for {fault.wait:.0f} s before the next try. "
            f"Waiting {seconds:.0f} s (network.longest_wait)",
        )
    return seconds


class RangeFile(Protocol):
    """A remote file that is read by ranges, from one thread at a time."""

    size: int | None  # known after the first read, unless the server does not say

    def read(self, start: int, end: int) -> bytes:
        """Return the bytes of a range. They are fewer only where the file ends."""

    def read_into(self, start: int, buffer: memoryview) -> memoryview:
        """Fill `buffer` with the bytes from `start` on, and return the part that was filled."""

    def clone(self) -> "RangeFile | None":
        """Return a reader of the same version for another thread.

        Return None until the server is known to honour ranges.
        """

    def close(self) -> None:
        """Free the connection of a reply that is only partly read."""


class RemoteFile:
    """A `RangeFile` that reads from a backend, with retries.

    Args:
        url: The file's address.
        size: The size that the file must have, or -1 if that is not known.
        backend: What sends the requests.
        network: The settings for retries.
        monitor: Counts the traffic.
        version: The version to keep to, which other readers of the file may share.

    Attributes:
        on_size: If it is set, it gets the size that a reply states, before any of its bytes are
            read. It may raise to give up.
    """

    def __init__(
        self,
        url: str,
        size: int,
        backend: Backend,
        network: Network,
        monitor: Monitor,
        version: RemoteVersion,
    ) -> None:
        self.size = size if size >= 0 else None
        self.on_size: Callable[[int], None] | None = None
        self._url = url
        self._backend = backend
        self._network = network
        self._monitor = monitor
        self._version = version
        self._honours_ranges = False
        self._reply: Reply | None = None
        self._unread: bytes | memoryview = b""  # received from the reply, but not yet returned
        self._position = 0  # of those bytes in the file

    def read(self, start: int, end: int) -> bytes:
        return b"".join(self._parts(start, end, None))

    def read_into(self, start: int, buffer: memoryview) -> memoryview:
        filled = 0
        for part in self._parts(start, start + len(buffer), buffer):
            if isinstance(part, bytes):  # a memoryview is in the buffer already
                buffer[filled : filled + len(part)] = part
            filled += len(part)
        return buffer[:filled]

    def clone(self) -> "RemoteFile | None":
        if not self._honours_ranges or self.size is None:
            return None
        return RemoteFile(
            self._url, self.size, self._backend, self._network, self._monitor, self._version
        )

    def close(self) -> None:
        if self._reply is not None:
            self._reply.close()
        self._reply = None
        self._unread = b""

    def _parts(
        self, start: int, end: int, buffer: memoryview | None
    ) -> Iterator[bytes | memoryview]:
        """Yield a range's bytes as they come, with new retries for each part.

        Any `buffer` is for the whole range.
        """
        while start < end and (self.size is None or start < self.size):
            read_part = functools.partial(self._read_part, start, end, buffer)
            part = retrying(read_part, self._network, self._monitor, self._backend.lacks_options)
            if not part:
                break
            yield part
            start += len(part)

    def _read_part(self, start: int, end: int, buffer: memoryview | None) -> bytes | memoryview:
        """Return the first bytes of a range, from the open reply or else from a new one."""
        try:
            if self._reply is not None and self._position <= start:
                return self._receive(start, end, buffer)
            reply = self._open_reply(start, end)
            data = self._receive(start, end, buffer)
            if data:
                self._version.confirm(reply, start, data, self._request)
            return data
        except BaseException:
            self.close()
            raise

    def _request(self, start: int, end: int) -> Reply:
        return self._backend.get(self._url, start, end, self.size)

    def _open_reply(self, start: int, end: int) -> Reply:
        self.close()
        self._monitor.add("requests")
        reply = self._reply = self._request(start, end)
        self._position = reply.start
        check_size(self.size, reply.total)
        if reply.start > start:
            raise TransientError("the server sent another range than the one asked for")
        if reply.total is not None:
            self.size = reply.total
            if self.on_size:
                self.on_size(reply.total)
        self._honours_ranges = not reply.ignored_range
        if reply.ignored_range and start > 0:
            server = redact_url("/".join(self._url.split("/")[:3]))
            self._monitor.warn(
                f"range {server}",
                f"{server} ignores Range requests, so every read downloads a shard from its start. "
                "The samples are right, but this costs many times the bytes. Enable ranges on the "
                "server, or set access: sequential",
            )
        return reply

    def _receive(self, start: int, end: int, buffer: memoryview | None) -> bytes | memoryview:
        """Read the open reply up to `start`, and return some bytes from there, or none at EOF."""
        reply = self._reply
        assert reply is not None
        while self._position + len(self._unread) <= start:
            self._position += len(self._unread)
            if buffer is not None and self._position == start:
                self._unread = reply.read_into(buffer[start - end :])  # its unfilled end
            else:
                self._unread = reply.read(min(end - self._position, _MAX_READ_BYTES))
            self._monitor.add("bytes_fetched", len(self._unread))
            self._monitor.raise_if_stopped()
            if not self._unread:
                file_goes_on = start < (self.size or 0)
                if reply.end is not None and (self._position < reply.end or file_goes_on):
                    raise TransientError("the reply was cut short")
                self.close()
                return b""
        stop = min(end - self._position, len(self._unread))
        data = self._unread[start - self._position : stop]
        self._unread = self._unread[stop:] or b""  # an empty view would keep its buffer alive
        self._position += stop
        if self._position == reply.end:
            self.close()
        return data
