"""Keeps a reader to one version of a remote file, over all its requests for that file.

A reply's tag tells the version. But mirrors give one file different tags, and some servers give none. Then some bytes
that were read before, the witness, are read again and compared.
"""

import contextlib
import email.utils
import time
import zlib
from typing import NamedTuple

from shardmix.errors import DataError
from shardmix.storage.backend import AskAgain, Reply
from shardmix.storage.deadline import count
from shardmix.storage.faults import TransientError

_WITNESS_BYTES = (
    2**12
)  # a server without tags sends them again with every read, which may be one small sample
_CLOCK_SLACK = 60  # seconds by which a server's clock may be behind ours
_MOST_ASKED = 8  # requests for a witness, where one address has several machines behind it


def replaced() -> DataError:
    return DataError("it was replaced while it was being read")


class _Witness(NamedTuple):
    start: int
    length: int
    checksum: int


def _witness_of(start: int, data: bytes | memoryview) -> _Witness:
    kept = data[:_WITNESS_BYTES]
    return _Witness(start, len(kept), zlib.crc32(kept))


class RemoteVersion:
    """The version of a file that its first reply had. Any thread may use it."""

    __slots__ = ("_servers_by_tag", "_since", "_witness")

    def __init__(self) -> None:
        self._servers_by_tag: dict[
            str, str | None
        ] = {}  # the first tag, and those that proved to be the same file
        self._since = time.time()
        self._witness = _Witness(0, 0, 0)

    @property
    def first_tag(self) -> str:
        return next(iter(self._servers_by_tag.copy()), "")

    def confirm(self, reply: Reply, start: int, data: bytes | memoryview, ask: AskAgain) -> None:
        """Raise unless a reply is of this version. `data` are its first bytes, and `ask` requests a range anew."""
        if reply.is_immutable:
            return
        if not (reply.tag and reply.tag in self._servers_by_tag):
            offered = _witness_of(
                start, data
            )  # made first, so that no thread comes between the next two lines
            if not self._witness.length:
                self._witness = offered
            else:
                self._compare(reply, reply.ask_mirror or ask)
            if reply.tag:
                self._servers_by_tag[reply.tag] = reply.mirror
        self.remember(start, data)

    def remember(self, start: int, data: bytes | memoryview) -> None:
        """Take bytes of this version as the witness, if they are more than it has."""
        if self._witness.length < min(len(data), _WITNESS_BYTES):
            self._witness = _witness_of(start, data)

    def _compare(self, reply: Reply, ask: AskAgain) -> None:
        """Raise unless a reply with a new tag, or with none, comes from a copy of the same file."""
        known = self._servers_by_tag.copy()
        if reply.tag in known:  # another thread has just added it
            return
        is_same_server = reply.mirror in known.values()
        if reply.tag and is_same_server and not self._is_older(reply):
            raise replaced()
        witness = self._witness
        for _ in range(_MOST_ASKED):
            count("requests")
            with contextlib.closing(ask(witness.start, witness.start + witness.length)) as again:
                data = _bytes_of(again, witness)
            if again.tag == reply.tag or not reply.tag:
                if zlib.crc32(data) != witness.checksum:
                    raise replaced()
                return
        raise TransientError(
            "its server gives it another ETag each time, so it may have been replaced"
        )

    def _is_older(self, reply: Reply) -> bool:
        """Whether a file was written before we began to read it, as on another machine behind a load balancer."""
        written = email.utils.parsedate_tz(reply.modified)
        return written is not None and email.utils.mktime_tz(written) < self._since - _CLOCK_SLACK


def _bytes_of(reply: Reply, witness: _Witness) -> bytes:
    """What a reply has in the witness's place. A server that ignores ranges sends all that is before it too."""
    at, end, parts = reply.start, witness.start + witness.length, []
    while at < end:
        part = reply.read(min(end - at, 2**20))
        if not part:
            raise TransientError("the reply was cut short")
        count("bytes_fetched", len(part))
        parts.append(part[max(0, witness.start - at) : end - at])
        at += len(part)
    return b"".join(parts)
