"""A disk cache of remote bytes, shared by all processes of a machine.

A file's bytes are kept in pieces, one for each aligned 512 KiB. A piece holds only the ranges that
were read, each as a record with its position and a checksum. So filling the cache downloads little
more than reading without it.
"""

import contextlib
import fcntl
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from shardmix.config.storage import Cache
from shardmix.storage.base import Monitor
from shardmix.storage.local import cache_folder
from shardmix.storage.remote import RangeFile
from shardmix.storage.versions import RemoteVersion
from shardmix.util.urls import redact_url

_PIECE_BYTES = 2**19
# A range's start in the file, its length, and the CRC-32 of both with its bytes.
_RECORD_HEADER = struct.Struct("<QII")
# Fetched before a range: the tar headers between two reads, which another epoch's reads will span.
_MARGIN_BYTES = 2**11


class DiskCache:
    """The pieces on disk, of which the least recently used are evicted first.

    Records are appended under a lock. A piece with a corrupt one, as a kill or a full disk may
    leave, is dropped.
    """

    def __init__(self, settings: Cache, monitor: Monitor) -> None:
        self._folder = Path(settings.dir or cache_folder("bytes")).absolute()
        self._limit = settings.max_bytes
        self._monitor = monitor

    def get(self, name: str, start: int, end: int) -> list[tuple[int, bytes]]:
        """Return the start and the bytes of each record in a piece that overlaps a range."""
        path = self._folder / f"{name}.piece"
        records = None
        with (
            contextlib.suppress(OSError),
            _locked(path, os.O_RDONLY, fcntl.LOCK_SH) as descriptor,
            open(descriptor, "rb", closefd=False) as file,
        ):
            records = _read_records(file, start, end)
            if records:
                os.utime(descriptor)
            # If this piece is unlinked already, the path may be that of a new one.
            elif records is None and os.fstat(descriptor).st_nlink:
                path.unlink()
        return records or []

    def put(self, name: str, start: int, data: memoryview) -> None:
        """Add a record to a piece. If that fails, warn once and go on."""
        record = _RECORD_HEADER.pack(start, len(data), _checksum(start, data)) + data
        if len(record) > self._limit:
            return
        try:
            with self._reserved(len(record)):
                append(self._folder / f"{name}.piece", record)
        except OSError as error:
            folder = redact_url(str(self._folder))
            self._monitor.warn(
                f"cache {folder}",
                f"cannot write to the cache in {folder} ({error.strerror}); reading on",
            )

    @contextlib.contextmanager
    def _reserved(self, size: int) -> Iterator[None]:
        """Count the bytes that a block writes. A kill leaves the count too high until `_evict`.

        The count stays locked meanwhile, since `_evict` counts anew what is on the disk.
        """
        self._folder.mkdir(parents=True, exist_ok=True)
        with _locked(self._folder / "used", os.O_RDWR | os.O_CREAT) as counter:
            text = os.pread(counter, 32, 0).strip()
            used = int(text) if text.isdigit() else self._limit
            if used + size > self._limit:
                used = self._evict(int(0.9 * self._limit) - size)
            os.pwrite(counter, b"%32d" % (used + size), 0)
            yield

    def _evict(self, max_bytes: int) -> int:
        """Remove the least recently used pieces down to `max_bytes`, and return the bytes left."""
        pieces = []
        for path in self._folder.glob("*.piece"):
            with contextlib.suppress(FileNotFoundError):  # a reader has dropped it
                stat = path.stat()
                pieces.append((stat.st_mtime_ns, stat.st_size, path))
        used = sum(size for _, size, _ in pieces)
        for _, size, path in sorted(pieces):
            if used <= max_bytes:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used


def _checksum(start: int, data: bytes | memoryview) -> int:
    return zlib.crc32(data, zlib.crc32(struct.pack("<QQ", start, len(data))))


def _read_records(file: BinaryIO, start: int, end: int) -> list[tuple[int, bytes]] | None:
    """Return a piece's records that overlap a range, or None if the piece is corrupt."""
    file_size = os.fstat(file.fileno()).st_size
    records = []
    while file.tell() < file_size:
        header = file.read(_RECORD_HEADER.size).ljust(_RECORD_HEADER.size)
        record_start, length, checksum = _RECORD_HEADER.unpack(header)
        if not 0 < length <= min(_PIECE_BYTES, file_size - file.tell()):
            return None
        if record_start < end and start < record_start + length:
            data = file.read(length)
            if _checksum(record_start, data) != checksum:
                return None
            records.append((record_start, data))
        else:
            file.seek(length, os.SEEK_CUR)
    return records


@contextlib.contextmanager
def _locked(path: Path, flags: int, lock: int = fcntl.LOCK_EX) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        fcntl.flock(descriptor, lock)
        yield descriptor
    finally:
        # Closing alone would not unlock it if another thread has forked meanwhile.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def append(path: Path, record: bytes) -> None:
    """Add a whole record to a piece, or else remove the piece."""
    with _locked(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT) as descriptor:
        try:
            while record:
                record = record[os.write(descriptor, record) :]
        except OSError:
            path.unlink(missing_ok=True)
            raise


class CachedFile:
    """A `RangeFile` that fetches only what the disk cache lacks.

    Args:
        file: The remote file.
        size: Its size.
        name: The name of this version of the file in the cache.
        version: That version. Cached bytes are made known to it, to be compared with new replies.
        cache: The cache.
        monitor: Counts the bytes that come from the cache.
    """

    def __init__(
        self,
        file: RangeFile,
        size: int,
        name: str,
        version: RemoteVersion,
        cache: DiskCache,
        monitor: Monitor,
    ) -> None:
        self.size: int | None = size
        self._file = file
        self._name = name
        self._version = version
        self._cache = cache
        self._monitor = monitor

    def read(self, start: int, end: int) -> bytes:
        return b"".join(self._parts(start, end))

    def read_into(self, start: int, buffer: memoryview) -> memoryview:
        filled = 0
        for part in self._parts(start, start + len(buffer)):
            buffer[filled : filled + len(part)] = part
            filled += len(part)
        return buffer[:filled]

    def clone(self) -> "CachedFile | None":
        file = self._file.clone()
        if file is None:
            return None
        size = self.size or 0
        return CachedFile(file, size, self._name, self._version, self._cache, self._monitor)

    def close(self) -> None:
        self._file.close()

    def _parts(self, start: int, end: int) -> list[memoryview]:
        """Return a range's bytes in order, from cached records and by fetching the gaps."""
        end = min(end, self.size or 0)
        if start >= end:
            return []
        covered = max(0, start - _MARGIN_BYTES)  # no byte before this is still to be fetched
        records = sorted(
            record
            for number in _piece_numbers(covered, end)
            for record in self._cache.get(f"{self._name}-{number}", covered, end)
        )
        if records:
            self._version.remember(*records[0])
        parts = []
        for record_start, data in [*records, (end, b"")]:  # the empty one closes the last gap
            if max(covered, start) < record_start:
                fetched = self._fetch(covered, record_start)
                parts.append(memoryview(fetched)[max(0, start - covered) :])
                if len(fetched) < record_start - covered:
                    break
            first_needed = max(covered, start, record_start)
            parts.append(memoryview(data)[first_needed - record_start : end - record_start])
            self._monitor.add("bytes_from_cache", len(parts[-1]))
            covered = max(covered, record_start + len(data))
        return parts

    def _fetch(self, start: int, end: int) -> bytes:
        """Read a range from the remote file, and store it in its pieces."""
        data = self._file.read(start, end)
        for number in _piece_numbers(start, start + len(data)):
            record_start = max(start, number * _PIECE_BYTES)
            piece_end = (number + 1) * _PIECE_BYTES
            record = memoryview(data)[record_start - start : piece_end - start]
            self._cache.put(f"{self._name}-{number}", record_start, record)
        return data


def _piece_numbers(start: int, end: int) -> range:
    return range(start // _PIECE_BYTES, (end - 1) // _PIECE_BYTES + 1)
