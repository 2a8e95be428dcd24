"""A disk cache of remote bytes, shared by all processes of a machine.

A file's bytes are filed in pieces, one for each aligned 512 KiB. A piece holds only the stretches that were asked for,
each as a record with its place and a checksum, so filling the cache downloads little more than reading without it.
"""

import contextlib
import fcntl
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

from shardmix.config.storage import Cache
from shardmix.storage.base import Monitor
from shardmix.storage.local import cache_folder
from shardmix.storage.remote import Ranges
from shardmix.storage.versions import RemoteVersion
from shardmix.util.urls import redact_url

PIECE = 2**19
_RECORD = struct.Struct(
    "<QII"
)  # the stretch's start in the file, its length, and the CRC-32 of both with its bytes
_MARGIN = (
    2**11
)  # fetched before a stretch: the headers between two reads, which another epoch's reads will span


def _checksum(start: int, data: bytes | memoryview) -> int:
    return zlib.crc32(data, zlib.crc32(struct.pack("<QQ", start, len(data))))


class DiskCache:
    """Records are appended under a lock. A piece with a bad one, as a kill or a full disk may leave, is dropped."""

    def __init__(self, settings: Cache, monitor: Monitor) -> None:
        self._folder = Path(settings.dir or cache_folder("bytes")).absolute()
        self._limit, self._monitor = settings.max_bytes, monitor

    def get(self, name: str, start: int, end: int) -> list[tuple[int, bytes]]:
        """The stretches of a piece that reach into a range, each with its start."""
        path, found = self._folder / f"{name}.piece", []
        with (
            contextlib.suppress(OSError),
            _locked(path, os.O_RDONLY, fcntl.LOCK_SH) as descriptor,
            open(descriptor, "rb", closefd=False) as file,
        ):
            size = os.fstat(descriptor).st_size
            while file.tell() < size:
                first, length, checksum = _RECORD.unpack(
                    file.read(_RECORD.size).ljust(_RECORD.size)
                )
                whole = 0 < length <= min(PIECE, size - file.tell())
                if whole and first < end and start < first + length:
                    found.append((first, file.read(length)))
                    whole = _checksum(*found[-1]) == checksum
                else:
                    file.seek(length, os.SEEK_CUR)
                if not whole:
                    found.clear()
                    if os.fstat(
                        descriptor
                    ).st_nlink:  # otherwise the path may already be that of a new piece
                        path.unlink()
                    break
            if found:
                os.utime(descriptor)
        return found

    def put(self, name: str, start: int, data: memoryview) -> None:
        record = _RECORD.pack(start, len(data), _checksum(start, data)) + data
        if len(record) > self._limit:
            return
        try:
            self._reserve(len(record))
            append(self._folder / f"{name}.piece", record)
        except OSError as error:
            where = redact_url(str(self._folder))
            self._monitor.warn(
                f"cache {where}",
                f"cannot write to the cache in {where} ({error.strerror}); reading on",
            )

    def _reserve(self, size: int) -> None:
        """Count bytes before they are written. After a kill the count is too high, which the next sweep mends."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with _locked(self._folder / "used", os.O_RDWR | os.O_CREAT) as ledger:
            text = os.pread(ledger, 32, 0).strip()
            used = int(text) if text.isdigit() else self._limit
            if used + size > self._limit:
                used = self._sweep(int(0.9 * self._limit) - size)
            os.pwrite(ledger, b"%32d" % (used + size), 0)

    def _sweep(self, most: int) -> int:
        """Remove the least recently used pieces until `most` bytes are left, and say how many are."""
        pieces = []
        for path in self._folder.glob("*.piece"):
            with contextlib.suppress(FileNotFoundError):  # a reader has dropped it
                found = path.stat()
                pieces.append((found.st_mtime_ns, found.st_size, path))
        used = sum(length for _, length, _ in pieces)
        for _, length, path in sorted(pieces):
            if used <= most:
                break
            path.unlink(missing_ok=True)
            used -= length
        return used


@contextlib.contextmanager
def _locked(path: Path, flags: int, lock: int = fcntl.LOCK_EX) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        fcntl.flock(descriptor, lock)
        yield descriptor
    finally:
        fcntl.flock(
            descriptor, fcntl.LOCK_UN
        )  # closing is not enough if another thread has forked meanwhile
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
    """A remote file that fetches only what the cache lacks. `name` stands for its `version` in the cache."""

    def __init__(
        self,
        file: Ranges,
        size: int,
        name: str,
        version: RemoteVersion,
        cache: DiskCache,
        monitor: Monitor,
    ) -> None:
        self._file, self._name, self._version, self._cache, self._monitor = (
            file,
            name,
            version,
            cache,
            monitor,
        )
        self.size: int | None = size

    def read(self, start: int, end: int) -> bytes:
        end = min(end, self.size or 0)
        return b"".join(self._parts(start, end))

    def read_into(self, start: int, room: memoryview) -> memoryview:
        filled = 0
        for part in self._parts(start, min(start + len(room), self.size or 0)):
            room[filled : filled + len(part)] = part
            filled += len(part)
        return room[:filled]

    def _parts(self, start: int, end: int) -> list[memoryview]:
        if start >= end:
            return []
        covered = max(0, start - _MARGIN)  # no byte before this is still to be fetched
        held = sorted(
            stretch
            for number in range(covered // PIECE, (end - 1) // PIECE + 1)
            for stretch in self._cache.get(f"{self._name}-{number}", covered, end)
        )
        if held:
            self._version.remember(*held[0])
        parts = []
        for first, data in [*held, (end, b"")]:
            if max(covered, start) < first:
                fetched = self._fetch(covered, first)
                parts.append(memoryview(fetched)[max(0, start - covered) :])
                if len(fetched) < first - covered:
                    break
            parts.append(memoryview(data)[max(covered, start, first) - first : end - first])
            self._monitor.add("bytes_from_cache", len(parts[-1]))
            covered = max(covered, first + len(data))
        return parts

    def _fetch(self, start: int, end: int) -> bytes:
        data = self._file.read(start, end)
        for number in range(start // PIECE, (start + len(data) - 1) // PIECE + 1):
            first = max(start, number * PIECE)
            self._cache.put(
                f"{self._name}-{number}",
                first,
                memoryview(data)[first - start : (number + 1) * PIECE - start],
            )
        return data

    def twin(self) -> "CachedFile | None":
        file = self._file.twin()
        return (
            CachedFile(file, self.size or 0, self._name, self._version, self._cache, self._monitor)
            if file
            else None
        )

    def close(self) -> None:
        self._file.close()
