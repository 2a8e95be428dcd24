"""Reads a text file line by line, however it is compressed and whichever line ends it has."""

import codecs
import io
import itertools
from collections.abc import Iterator

from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.formats.compression import Peeked, Unpacked, compression_of
from shardmix.storage.base import Source
from shardmix.util.text import encoding_of

_READ_BYTES = 2**18


class Lines:
    """The lines of a `source` as UTF-8. The caller closes the source."""

    def __init__(self, source: Source, limits: Limits) -> None:
        self._source, self._limits = Peeked(source), limits
        self.packing = compression_of(
            self._source.head
        )  # what keeps the file from being entered in the middle
        if self.packing:
            self._source = Peeked(Unpacked(self._source, self.packing))
        self.head = self._source.head
        encoding = encoding_of(self.head, may_be_binary=True)
        self._decoder = None
        if not encoding.startswith("utf-8"):
            self._decoder = codecs.getincrementaldecoder(encoding)()
            self.packing = self.packing or encoding
        self.start = len(codecs.BOM_UTF8) if encoding == "utf-8-sig" else 0  # of the first line
        self._source.skip(self.start)

    def blocks(self) -> Iterator[list[bytes]]:
        """Some lines at a time, each with its line end."""
        begun: list[bytes] = []  # the parts of a line whose end has not come yet
        begun_bytes = total = 0
        for data in self._pieces():
            total += len(data)
            if self.packing and total > self._limits.shard_bytes:
                raise DataError(
                    f"it unpacks to more than {self._limits.shard_bytes} bytes (limits.shard_bytes)"
                )
            # The second is several times faster, and knows only \n.
            lines = (
                data.splitlines(keepends=True) if b"\r" in data else io.BytesIO(data).readlines()
            )
            rest = None if lines[-1].endswith((b"\n", b"\r")) else lines.pop()
            if lines:
                lines[0], begun, begun_bytes = b"".join([*begun, lines[0]]), [], 0
                if max(map(len, lines)) > self._limits.line_bytes:
                    yield list(
                        itertools.takewhile(
                            lambda line: len(line) <= self._limits.line_bytes, lines
                        )
                    )
                    self._check(max(map(len, lines)))
                yield lines
            if rest:
                begun.append(rest)
                begun_bytes += len(rest)
                self._check(begun_bytes)
        if begun:
            yield [b"".join(begun)]

    def _pieces(self) -> Iterator[bytes]:
        """The text in pieces that are not empty, and never end between the two bytes of a line end."""
        held = b""
        while data := self._source.read(_READ_BYTES):
            data = held + self._as_utf8(data)
            data, held = (data[:-1], b"\r") if data.endswith(b"\r") else (data, b"")
            if data:
                yield data
        if rest := held + self._as_utf8(b""):
            yield rest

    def _as_utf8(self, data: bytes) -> bytes:
        try:
            return self._decoder.decode(data, final=not data).encode() if self._decoder else data
        except UnicodeError:
            raise DataError(
                "its UTF-16 text is damaged or cut off. Save it again, as UTF-8"
            ) from None

    def _check(self, size: int) -> None:
        if size > self._limits.line_bytes:
            raise DataError(
                f"a line has more than {self._limits.line_bytes} bytes (limits.line_bytes)"
            )
