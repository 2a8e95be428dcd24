"""Recognises compressed shards by their first bytes, and decompresses them as they are read."""

import bz2
import io
import lzma
import sys
import zlib
from collections.abc import Callable
from typing import Any

from shardmix.errors import DataError, ShardmixError
from shardmix.formats.signatures import is_tar_header
from shardmix.storage.base import BytesSource, Source
from shardmix.util.text import describe_error

try:
    from isal import igzip as gzip
    from isal import isal_zlib

    fast_zlib: Any = isal_zlib
except ImportError:  # no wheel for this processor
    import gzip  # type: ignore[no-redef]

    fast_zlib = zlib

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD_BYTES = 512  # enough to tell whether a file is compressed
SUFFIXES = (".gz", ".tgz", ".zst", ".zstd", ".tzst", ".xz", ".txz", ".bz2", ".tbz", ".tbz2")
_MAGIC: dict[str, bytes | tuple[bytes, ...]] = {
    "gzip": b"\x1f\x8b\x08",
    "zstd": (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"),
    "xz": b"\xfd7zXZ\x00",
    "bzip2": b"BZh",
}
_LONG_WINDOWS: Any = {zstd.DecompressionParameter.window_log_max: 31}  # for zstd --long=31
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zstd": lambda: zstd.ZstdDecompressor(options=_LONG_WINDOWS),
    "xz": lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ),
    "bzip2": bz2.BZ2Decompressor,
}
_CORRUPTION_ERRORS = (
    OSError,
    ValueError,
    MemoryError,
    zlib.error,
    fast_zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
)
_STEP = 2**18  # bytes. With small steps, a corrupt stream still gives the samples before the fault


def compression_of(head: bytes) -> str | None:
    """Return the compression that a file's first bytes announce, if any.

    The name of a plain tar's first file may begin with such bytes too, so a tar header wins.
    """
    found = next((name for name, magic in _MAGIC.items() if head.startswith(magic)), None)
    return None if found is None or is_tar_header(head[:HEAD_BYTES]) else found


class Peeked(Source):
    """A source whose first bytes can be looked at, as `head`, before they are read."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._rest = b""
        while len(self._rest) < HEAD_BYTES and (more := source.read(2**14)):
            self._rest += more
        self.head = self._rest[:HEAD_BYTES]

    def read(self, size: int) -> bytes:
        rest, self._rest = self._rest, b""
        return rest or self._source.read(size)

    def skip(self, size: int) -> None:
        if size > len(self._rest):
            self._source.skip(size - len(self._rest))
        self._rest = self._rest[size:]

    def close(self) -> None:
        self._source.close()


class AsFile(io.RawIOBase):
    """A source as a file for another library, which takes no more bytes than it asks for."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(self._source.read(2**18))
        size = min(len(rest), len(buffer))
        buffer[:size] = rest[:size]
        self._rest = rest[size:] or memoryview(b"")
        return size


class _Streams:
    """Decompresses streams that follow each other, with any zeros between and after them.

    The file classes of `lzma` and `bz2` will not do: they silently stop at whatever they cannot
    read after a stream.
    """

    def __init__(self, source: Source, compression: str) -> None:
        self._source = source
        self._new_stream = _DECOMPRESSORS[compression]
        self._stream = self._new_stream()

    def read1(self, size: int) -> bytes:
        while True:
            data = b""
            if self._stream.eof:
                data = self._stream.unused_data.lstrip(b"\0")
                while not data and (more := self._source.read(_STEP)):
                    data = more.lstrip(b"\0")
                if not data:
                    return b""
                self._stream = self._new_stream()
            elif self._stream.needs_input and not (data := self._source.read(_STEP)):
                raise EOFError
            if output := self._stream.decompress(data, size):
                return output

    def close(self) -> None:
        pass


class Decompressed(Source):
    """A compressed source, read as the bytes inside it."""

    def __init__(self, source: Source, compression: str) -> None:
        self._compression = compression
        self._file: Any
        if compression == "gzip":
            self._file = gzip.GzipFile(fileobj=AsFile(source), mode="rb")
        else:
            self._file = _Streams(source, compression)

    def read(self, size: int) -> bytes:
        try:
            return self._file.read1(min(size, _STEP))
        except ShardmixError:
            raise
        except EOFError:
            raise DataError(
                f"its {self._compression} data is cut off. Copy or download it again"
            ) from None
        except _CORRUPTION_ERRORS as error:
            raise DataError(
                f"its {self._compression} data is corrupt ({describe_error(error)}). Copy it again"
            ) from None

    def close(self) -> None:
        self._file.close()


def unpack_whole(data: bytes, compression: str, limit: int) -> bytes:
    """Decompress a field or a small file, and refuse it if that exceeds `limit` bytes."""
    source = Decompressed(BytesSource(data), compression)
    parts = []
    size = 0
    while part := source.read(limit + 1):
        parts.append(part)
        size += len(part)
        if size > limit:
            raise DataError(f"it unpacks to more than {limit} bytes (limits.decompressed_bytes)")
    return b"".join(parts)


def without_encoding(data: bytes, limit: int) -> bytes:
    """Undo the Content-Encoding that a text file may be stored with. Only some clients do that."""
    compression = compression_of(data[:HEAD_BYTES])
    return unpack_whole(data, compression, limit) if compression in ("gzip", "zstd") else data
