"""Keeps a reader to one version of a file, over all its reads of that file.

A reply's tag tells the version of a remote file. But mirrors give one file different tags, and some
servers give none. Then a range that was read before is read again, and compared by its checksum.
Local files are compared in the same way (`local.LocalVersion`).
"""

import contextlib
import email.utils
import time
import zlib
from typing import NamedTuple

from shardmix.errors import DataError
from shardmix.storage.backend import Reply, RequestRange
from shardmix.storage.deadline import count
from shardmix.storage.faults import TransientError

# Small, because a server without tags sends these bytes again for every read of a small sample.
COMPARED_BYTES = 2**12
REPLACED = "it was replaced while it was being read"
_CLOCK_SLACK = 60  # seconds by which a server's clock may be behind ours
_MAX_COMPARISONS = 8  # tries to reach the same machine again, where one address has several


class RangeChecksum(NamedTuple):
    """The CRC-32 of a range that was read, by which its version can be recognised."""

    start: int
    length: int
    crc: int


NOTHING_READ = RangeChecksum(0, 0, 0)


def range_checksum(start: int, data: bytes | memoryview) -> RangeChecksum:
    """Return the checksum of the first `COMPARED_BYTES` of `data`, which was read at `start`."""
    head = data[:COMPARED_BYTES]
    return RangeChecksum(start, len(head), zlib.crc32(head))


class RemoteVersion:
    """The version of a file that its first reply had. Any thread may use it."""

    __slots__ = ("_checksum", "_first_read_time", "_servers_by_tag")

    def __init__(self) -> None:
        # The first tag, and those that proved to be the same file.
        self._servers_by_tag: dict[str, str | None] = {}
        self._first_read_time = time.time()
        self._checksum = NOTHING_READ

    @property
    def first_tag(self) -> str:
        """The tag of the first reply that had one, or else an empty string."""
        return next(iter(self._servers_by_tag.copy()), "")

    def confirm(
        self, reply: Reply, start: int, data: bytes | memoryview, request: RequestRange
    ) -> None:
        """Raise `DataError` unless a reply is of this version.

        Args:
            reply: A reply that has just begun.
            start: The position of `data` in the file.
            data: The first bytes that were read from the reply.
            request: Requests another range of the file, in case bytes must be compared.
        """
        if reply.is_immutable:
            return
        if reply.tag not in self._servers_by_tag:
            # Computed first, so that no other thread runs between the test and the assignment.
            checksum = range_checksum(start, data)
            if not self._checksum.length:
                self._checksum = checksum
            else:
                self._compare(reply, reply.request_from_mirror or request)
            if reply.tag:
                self._servers_by_tag[reply.tag] = reply.mirror
        self.remember(start, data)

    def remember(self, start: int, data: bytes | memoryview) -> None:
        """Use these bytes of this version for later comparisons, if they are the longest so far."""
        if self._checksum.length < min(len(data), COMPARED_BYTES):
            self._checksum = range_checksum(start, data)

    def _compare(self, reply: Reply, request: RequestRange) -> None:
        """Raise unless a reply with a new tag, or with none, comes from a copy of the same file."""
        known = self._servers_by_tag.copy()
        if reply.tag in known:  # another thread has just added it
            return
        is_same_server = reply.mirror in known.values()
        if reply.tag and is_same_server and not self._predates_reading(reply):
            raise DataError(REPLACED)
        start, length, crc = self._checksum
        for _ in range(_MAX_COMPARISONS):
            count("requests")
            with contextlib.closing(request(start, start + length)) as second_reply:
                data = _read_range(second_reply, start, start + length)
            if second_reply.tag == reply.tag or not reply.tag:
                if zlib.crc32(data) != crc:
                    raise DataError(REPLACED)
                return
        raise TransientError(
            "its server gives it another ETag each time, so it may have been replaced"
        )

    def _predates_reading(self, reply: Reply) -> bool:
        """Return whether the file is older than our first read, like a load balancer's copies."""
        written = email.utils.parsedate_tz(reply.modified)
        if written is None:
            return False
        return email.utils.mktime_tz(written) < self._first_read_time - _CLOCK_SLACK


def _read_range(reply: Reply, start: int, end: int) -> bytes:
    """Read a range from a reply. A server that ignores ranges also sends all that is before it."""
    position = reply.start
    parts = []
    while position < end:
        part = reply.read(min(end - position, 2**20))
        if not part:
            raise TransientError("the reply was cut short")
        count("bytes_fetched", len(part))
        parts.append(part[max(0, start - position) : end - position])
        position += len(part)
    return b"".join(parts)
