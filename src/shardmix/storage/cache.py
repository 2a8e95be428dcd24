"""A disk cache of remote bytes, in aligned pieces, shared by all processes of a machine."""

import contextlib
import os
import zlib
from pathlib import Path

from filelock import FileLock

from shardmix.config.access import Cache
from shardmix.errors import shown
from shardmix.storage.base import Monitor
from shardmix.storage.local import cache_folder, write_atomically
from shardmix.storage.remote import Ranges

PIECE = 2**19


class DiskCache:
    """Pieces are renamed into place and carry a checksum, so neither a kill nor a full disk leaves a bad one."""

    def __init__(self, settings: Cache, monitor: Monitor) -> None:
        self._folder = Path(settings.dir or cache_folder("bytes")).absolute()
        self._limit, self._monitor = settings.max_bytes, monitor

    def get(self, name: str) -> bytes | None:
        path = self._folder / f"{name}.piece"
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        data = stored[4:]
        if not data or stored[:4] != _checksum(data):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        self._monitor.add("bytes_from_cache", len(data))
        return data

    def put(self, name: str, data: bytes) -> None:
        stored = _checksum(data) + data
        if len(stored) > self._limit:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / "lock"):
                self._reserve(len(stored))
                write_atomically(str(self._folder / f"{name}.piece"), stored, str(self._folder / "scratch"))
        except OSError as error:
            where = shown(str(self._folder))
            self._monitor.warn(f"cache {where}", f"cannot write to the cache in {where} ({error.strerror}); reading on")

    def _reserve(self, size: int) -> None:
        """Count bytes before they are written. After a kill the count is too high, which the next sweep mends."""
        ledger = self._folder / "used"
        try:
            used = int(ledger.read_text())
        except (OSError, ValueError):
            used = self._limit
        if used + size > self._limit:
            pieces = sorted((found.st_mtime_ns, found.st_size, path)
                            for path in self._folder.glob("*.piece") if (found := path.stat()))  # fmt: skip
            used = sum(piece[1] for piece in pieces)
            for _, length, path in pieces:
                if used + size <= 0.9 * self._limit:
                    break
                path.unlink()
                used -= length
        ledger.write_text(str(used + size))


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


class CachedFile:
    """`name` stands for one version of one file."""

    def __init__(self, file: Ranges, size: int, name: str, cache: DiskCache) -> None:
        self._file, self._size, self._name, self._cache = file, size, name, cache

    def read(self, start: int, end: int) -> bytes:
        end = min(end, self._size)
        if start >= end:
            return b""
        first = start // PIECE
        pieces = [self._cache.get(f"{self._name}-{number}") for number in range(first, (end - 1) // PIECE + 1)]
        while None in pieces:
            low = pieces.index(None)
            high = next((i for i in range(low, len(pieces)) if pieces[i] is not None), len(pieces))
            data = self._file.read((first + low) * PIECE, (first + high) * PIECE)
            for i in range(low, high):
                piece = pieces[i] = data[(i - low) * PIECE : (i - low + 1) * PIECE]
                if len(piece) == min(PIECE, self._size - (first + i) * PIECE):
                    self._cache.put(f"{self._name}-{first + i}", piece)
        return b"".join(piece or b"" for piece in pieces)[start - first * PIECE : end - first * PIECE]

    def close(self) -> None:
        self._file.close()
