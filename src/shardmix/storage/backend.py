"""The interface of each kind of remote storage: single requests, with no retries."""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import TypeAlias

from shardmix.storage.base import AccessDenied, Stat
from shardmix.storage.deadline import count
from shardmix.storage.faults import TransientError

_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)")

# Requests another range of the same file, given its start and end.
RequestRange: TypeAlias = Callable[[int, int], "Reply"]


class Reply:
    """The bytes from `start` to `end` of a file of `total` bytes.

    `end` and `total` are None where the server does not say.
    """

    modified = ""  # the file's date, as HTTP writes it
    is_immutable = False  # the address has only one version, so the tag need not be compared
    mirror: str | None = None  # the server that redirects have led to, if that is another one
    request_from_mirror: RequestRange | None = None

    def __init__(self, start: int, end: int | None, total: int | None, data: bytes = b"") -> None:
        self.start = start
        self.end = end
        self.total = total
        self.tag = ""  # tells this version of the file from others, as an ETag does
        self.ignored_range = False
        self._data = data

    def describe(self, content_range: str | None, length: int | None, tag: str) -> None:
        """Set the range and the tag from HTTP headers.

        Args:
            content_range: The Content-Range, or None if the body is the whole file.
            length: The Content-Length, if there is one.
            tag: The ETag, or else the date.
        """
        self.tag = tag
        if content_range is None:
            self.start = 0
            self.end = self.total = length
            self.ignored_range = True
        elif found := _CONTENT_RANGE.fullmatch(content_range.strip()):
            self.start = int(found[1])
            self.end = int(found[2]) + 1
            self.total = None if found[3] == "*" else int(found[3])
        else:
            self.close()
            raise TransientError("the server sent a malformed Content-Range")

    def read(self, size: int) -> bytes:
        """Return the next bytes, usually up to `size` of them.

        After a fault, the bytes that came before it are returned, and the next call raises.
        """
        data, self._data = self._data, b""
        return data

    def read_into(self, buffer: memoryview) -> bytes | memoryview:
        """Like `read`, but fill `buffer` and return that part of it, if this reply can do so."""
        return self.read(len(buffer))

    def discard(self, max_bytes: int) -> bytes:
        """Close the reply and return its first bytes. Reading a short one keeps its connection."""
        with contextlib.closing(self), contextlib.suppress(TransientError, OSError, EOFError):
            if not self.ignored_range:
                return self.read(max_bytes)
        return b""

    def close(self) -> None:
        """Free the reply's connection."""


class Backend:
    """One kind of remote storage. Only `get` is needed for reading, and the defaults are HTTP's."""

    lacks_options = False  # some storage options were left out, as they are for another server

    def get(self, url: str, start: int, end: int, total: int | None) -> Reply:
        """Request a range of a file, whose size is `total` if that is known."""
        raise NotImplementedError

    def stat(self, url: str) -> Stat:
        """Return a file's size and tag. One byte is requested, as a signed URL refuses HEAD."""
        reply = self.get(url, 0, 1, None)
        reply.discard(1)
        count("bytes_fetched", int(reply.end != 0))
        return Stat(-1 if reply.total is None else reply.total, reply.tag)

    def check_proxy(self, url: str) -> None:
        """Raise, without a request, if the environment's proxy for an address cannot be used."""

    def is_immutable(self, url: str) -> bool:
        """Return whether an address gives the same bytes for as long as this process reads it."""
        return False

    def commit_of(self, repository: str) -> str | None:
        """Return the commit that a repository's branch is at, or None where there are none."""
        return None

    def past_the_end(self, url: str, start: int) -> Reply:
        """Return the empty reply for a range that starts at or after the file's end."""
        if start == 0:
            return Reply(0, 0, 0)
        count("requests")
        return Reply(start, start, self.stat(url).size)

    def put(self, url: str, data: bytes) -> None:
        """Write a whole file."""
        raise AccessDenied("HTTP cannot be written to")

    def commit(self, files: Mapping[str, bytes]) -> None:
        """Write several files, as one commit where the storage has commits."""
        for url, data in files.items():
            self.put(url, data)

    def glob(self, pattern: str) -> list[str]:
        """Return the files and folders that a pattern matches. A folder ends in a slash."""
        raise AccessDenied("HTTP cannot list files")
