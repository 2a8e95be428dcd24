"""What each kind of remote storage provides: single requests, with no retries."""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import TypeAlias

from shardmix.storage.base import AccessDenied, Stat
from shardmix.storage.deadline import count
from shardmix.storage.faults import TransientError

_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)")

AskAgain: TypeAlias = Callable[[int, int], "Reply"]  # requests another range of the same file


class Reply:
    """The bytes from `start` to `end` of a file of `total` bytes. Either is None where the server does not say."""

    modified = ""  # the file's date, as HTTP writes it
    is_immutable = (
        False  # whether the address has only one version, so that the tag need not be compared
    )
    mirror: str | None = None  # the server that redirects have led to, if that is another one
    ask_mirror: AskAgain | None = None

    def __init__(self, start: int, end: int | None, total: int | None, data: bytes = b"") -> None:
        self.start, self.end, self.total = start, end, total
        self.tag = ""  # tells this version of the file from others
        self.ignored_range = False
        self._data = data

    def describe(self, content_range: str | None, length: int | None, tag: str) -> None:
        """Take the place of the bytes from an HTTP reply's headers. With no `content_range`, it is the whole file."""
        self.tag = tag
        if content_range is None:
            self.start, self.end, self.total, self.ignored_range = 0, length, length, True
        elif found := _CONTENT_RANGE.fullmatch(content_range.strip()):
            self.start, self.end = int(found[1]), int(found[2]) + 1
            self.total = None if found[3] == "*" else int(found[3])
        else:
            self.close()
            raise TransientError("the server sent a malformed Content-Range")

    def read(self, size: int) -> bytes:
        """The next bytes, usually up to `size` of them. Those before a fault come first, then the fault."""
        data, self._data = self._data, b""
        return data

    def read_into(self, room: memoryview) -> bytes | memoryview:
        """Like `read`. A reply that can do so puts the bytes into `room`, and returns that part of it."""
        return self.read(len(room))

    def discard(self, most: int) -> bytes:
        """Close a reply, and return its first bytes. Reading a short one lets its connection be used again."""
        with contextlib.closing(self), contextlib.suppress(TransientError, OSError, EOFError):
            if not self.ignored_range:
                return self.read(most)
        return b""

    def close(self) -> None:
        pass


class Backend:
    """One kind of remote storage. Only `get` is needed for reading."""

    def get(self, url: str, start: int, end: int, total: int | None) -> Reply:
        """Ask for a range of a file, whose size is `total` if that is known."""
        raise NotImplementedError

    def stat(self, url: str) -> Stat:
        """Asks for one byte, because a signed URL is not valid for HEAD."""
        reply = self.get(url, 0, 1, None)
        reply.discard(1)
        count("bytes_fetched", int(reply.end != 0))
        return Stat(-1 if reply.total is None else reply.total, reply.tag)

    def check_route(self, url: str) -> None:
        """Raise, without a request, if the way to an address is a proxy that cannot be used."""

    def is_immutable(self, url: str) -> bool:
        """Whether an address gives the same bytes for as long as this process reads it."""
        return False

    def commit_of(self, repository: str) -> str | None:
        """The commit that a repository's branch is at now. None where there are no commits."""
        return None

    def past_the_end(self, url: str, start: int) -> Reply:
        """The reply for a range that the file does not reach."""
        count("requests", int(start > 0))
        return Reply(start, start, self.stat(url).size if start else 0)

    def put(self, url: str, data: bytes) -> None:
        raise AccessDenied("HTTP cannot be written to")

    def commit(self, files: Mapping[str, bytes]) -> None:
        for url, data in files.items():
            self.put(url, data)

    def glob(self, pattern: str) -> list[str]:
        """The files and folders that a pattern matches. A folder ends in a slash."""
        raise AccessDenied("HTTP cannot list files")
