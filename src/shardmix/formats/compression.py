"""Recognises compressed shards by their first bytes, and unpacks them as they are read."""

import bz2
import io
import lzma
import sys
import zlib
from collections.abc import Callable
from typing import Any

from shardmix.errors import DataError, ShardmixError
from shardmix.formats.tar.walk import is_header
from shardmix.storage.base import Source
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
_FORMATS: dict[str, tuple[bytes | tuple[bytes, ...], Callable[..., Any]]] = {
    "gzip": (b"\x1f\x8b\x08", gzip.open),
    "zstd": ((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"), zstd.open),
    "xz": (b"\xfd7zXZ\x00", lzma.open),
    "bzip2": (b"BZh", bz2.open),
}


def compression_of(head: bytes) -> str | None:
    """The compression that a file's first bytes announce. A plain tar's first name may begin with such bytes too."""
    found = next((name for name, (magic, _) in _FORMATS.items() if head.startswith(magic)), None)
    return None if found is None or is_header(head[:HEAD_BYTES]) else found


class Peeked(Source):
    """A source whose first bytes have been looked at."""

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


class _AsFile(io.RawIOBase):
    """A source as the file that a decompressor reads, which takes no more bytes than it asks for."""

    def __init__(self, source: Source) -> None:
        self._source, self._rest = source, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(self._source.read(2**18))
        size = min(len(rest), len(buffer))
        buffer[:size] = rest[:size]
        self._rest = rest[size:] or memoryview(b"")
        return size


class Unpacked(Source):
    """A compressed source, read as the bytes inside it."""

    def __init__(self, source: Source, compression: str) -> None:
        self._compression = compression
        self._file = _FORMATS[compression][1](_AsFile(source), "rb")

    def read(self, size: int) -> bytes:
        try:
            # Small steps, so that a damaged stream still gives the samples before the damage.
            return self._file.read1(min(size, 2**18))
        except ShardmixError:
            raise
        except EOFError:
            raise DataError(f"its {self._compression} data is cut off. Copy or download the shard again") from None
        except (OSError, ValueError, MemoryError, zlib.error, fast_zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise DataError(
                f"its {self._compression} data is damaged ({describe_error(error)}). Copy it again"
            ) from None

    def close(self) -> None:
        self._file.close()


def gunzip(data: bytes, limit: int) -> bytes:
    """Unpack a ``.gz`` field."""
    parts, size = [], 0
    with gzip.open(io.BytesIO(data)) as file:
        while part := file.read(min(limit + 1, 2**20)):
            parts.append(part)
            size += len(part)
            if size > limit:
                raise DataError(f"it unpacks to more than {limit} bytes (limits.decompressed_bytes)")
    return b"".join(parts)
