"""Reads a text file line by line, however it is compressed and whichever line ends it has."""

import codecs
import io
import itertools
from collections.abc import Iterator

from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.formats.compression import Decompressed, Peeked, compression_of
from shardmix.storage.base import Source
from shardmix.util.arrays import Ints
from shardmix.util.text import encoding_of

_READ_BYTES = 2**18


class Lines:
    """The lines of a `source` as UTF-8. The caller closes the source.

    Attributes:
        head: The first bytes, after any decompression.
        packing: The compression or encoding that keeps the file from being entered in the middle.
        start: The offset of the first line, which follows any byte-order mark.
    """

    def __init__(self, source: Source, limits: Limits) -> None:
        self._source = Peeked(source)
        self._limits = limits
        self.packing = compression_of(self._source.head)
        if self.packing:
            self._source = Peeked(Decompressed(self._source, self.packing))
        self.head = self._source.head
        encoding = encoding_of(self.head, may_be_binary=True)
        self._decoder = None
        if not encoding.startswith("utf-8"):
            self._decoder = codecs.getincrementaldecoder(encoding)()
            self.packing = self.packing or encoding
        self.start = len(codecs.BOM_UTF8) if encoding == "utf-8-sig" else 0
        self._source.skip(self.start)

    @staticmethod
    def places(numbers: Ints) -> Ints:
        """Return what messages call the lines with these numbers, which count from 1."""
        return numbers

    def blocks(self) -> Iterator[list[bytes]]:
        """Yield some lines at a time, each with its line end."""
        line_limit = self._limits.line_bytes
        unfinished: list[bytes] = []  # the parts of a line whose end has not come yet
        unfinished_bytes = 0
        for data in self.pieces():
            lines = _split_lines(data)
            rest = None if lines[-1].endswith((b"\n", b"\r")) else lines.pop()
            if lines:
                lines[0] = b"".join([*unfinished, lines[0]])
                unfinished = []
                unfinished_bytes = 0
                if max(map(len, lines)) > line_limit:
                    yield list(itertools.takewhile(lambda line: len(line) <= line_limit, lines))
                    raise self._line_too_long()
                yield lines
            if rest:
                unfinished.append(rest)
                unfinished_bytes += len(rest)
                if unfinished_bytes > line_limit:
                    raise self._line_too_long()
        if unfinished:
            yield [b"".join(unfinished)]

    def pieces(self) -> Iterator[bytes]:
        """Yield the text in pieces of any length, and refuse a decompression bomb."""
        limit = self._limits.shard_bytes
        total = 0
        for data in self._unlimited_pieces():
            total += len(data)
            if self.packing and total > limit:
                raise DataError(f"it unpacks to more than {limit} bytes (limits.shard_bytes)")
            yield data

    def _unlimited_pieces(self) -> Iterator[bytes]:
        """Yield the text in pieces that are not empty, and that never end inside a CRLF."""
        held_back = b""
        while data := self._source.read(_READ_BYTES):
            data = held_back + self._as_utf8(data)
            held_back = b"\r" if data.endswith(b"\r") else b""
            if data := data.removesuffix(held_back):
                yield data
        if rest := held_back + self._as_utf8(b""):
            yield rest

    def _as_utf8(self, data: bytes) -> bytes:
        """Transcode the next bytes. Empty `data` stands for the end of the file."""
        if self._decoder is None:
            return data
        try:
            return self._decoder.decode(data, final=not data).encode()
        except UnicodeError:
            raise DataError(
                "its UTF-16 text is corrupt or cut off. Save it again, as UTF-8"
            ) from None

    def _line_too_long(self) -> DataError:
        limit = self._limits.line_bytes
        return DataError(f"a line has more than {limit} bytes (limits.line_bytes)")


def _split_lines(data: bytes) -> list[bytes]:
    if b"\r" in data:
        return data.splitlines(keepends=True)
    return io.BytesIO(data).readlines()  # several times faster, but knows only \n
