"""Files on this machine."""

import contextlib
import os
import uuid
import zlib
from collections.abc import Iterator

import platformdirs

from shardmix.errors import StorageError
from shardmix.storage.base import AccessDenied, NotFound, Source, Stat

_WITNESS_BYTES = 2**12


@contextlib.contextmanager
def os_errors() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise NotFound("there is no such file") from None
    except PermissionError:
        raise AccessDenied("permission denied") from None
    except (OSError, ValueError) as error:
        raise StorageError(getattr(error, "strerror", None) or str(error)) from None


def stat(path: str) -> Stat:
    with os_errors():
        return stat_of(os.stat(path))


def stat_of(found: os.stat_result) -> Stat:
    return Stat(found.st_size, str(found.st_mtime_ns))


def cache_folder(*parts: str) -> str:
    root = os.environ.get("SHARDMIX_CACHE") or platformdirs.user_cache_dir("shardmix")
    return os.path.join(os.path.abspath(os.path.expanduser(root)), *parts)


def write_atomically(path: str, data: bytes) -> None:
    """Readers see the old file or the whole new one, whenever this process dies."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    scratch = f"{path}.{uuid.uuid4().hex}.part"
    try:
        with open(scratch, "wb") as file:
            file.write(data)
        os.replace(scratch, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(scratch)


def read_range(path: str, start: int, end: int) -> bytes:
    """The bytes of a range. Fewer only where the file ends."""
    with os_errors():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.pread(descriptor, end - start, start)
        finally:
            os.close(descriptor)


class LocalVersion:
    """The version of a file that was first read. It may be touched, or replaced by a copy, but not changed.

    An inode's time of last change shows that something has happened, since a writer cannot put that back as it can the
    file's date. The first and the latest bytes that were read then tell whether it is still the same file.
    """

    __slots__ = ("_first", "_latest", "_seen")

    def __init__(self) -> None:
        self._seen: tuple[int, int, int] | None = None  # the size, the inode and its last change
        self._first = self._latest = (0, 0, 0)  # a start, a length and a checksum

    def read(self, descriptor: int, start: int, end: int) -> bytes:
        """The bytes of a range of this version. Fewer only where the file ends."""
        if self._seen is None:
            self.confirm(descriptor)
        assert self._seen is not None
        length = max(0, min(end, self._seen[0]) - start)
        data = os.pread(descriptor, length, start)
        while self.confirm(descriptor):
            data = os.pread(descriptor, length, start)
        if data:
            latest = data[-_WITNESS_BYTES:]
            self._latest = start + len(data) - len(latest), len(latest), zlib.crc32(latest)
            if not self._first[1]:
                self._first = (
                    start,
                    min(len(data), _WITNESS_BYTES),
                    zlib.crc32(data[:_WITNESS_BYTES]),
                )
        return data

    def read_at(self, path: str, start: int, end: int) -> bytes:
        """Like `read`. The file is opened for each call, so that many half-read shards hold no descriptors."""
        with os_errors():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                return self.read(descriptor, start, end)
            finally:
                os.close(descriptor)

    def watch(self, descriptor: int) -> None:
        """For a reader that reads a file by itself, and calls `confirm` afterwards. Call it when the file is opened."""
        if self._seen is None:
            self.read(descriptor, 0, 4 * _WITNESS_BYTES)
        self.confirm(descriptor)

    def confirm(self, descriptor: int) -> bool:
        """Raise unless an open file is this version, and say whether it was touched since the last look."""
        found = os.fstat(descriptor)
        before, now = self._seen, (found.st_size, found.st_ino, found.st_ctime_ns)
        if before is None or before == now:
            self._seen = now
            return False
        witnesses = (self._first, self._latest)
        has_same_bytes = all(
            zlib.crc32(os.pread(descriptor, size, start)) == crc for start, size, crc in witnesses
        )
        if before[0] != found.st_size or not has_same_bytes:
            raise NotFound("it was replaced while it was being read")
        self._seen = now
        return True


class LocalSource(Source):
    """Reads one version of a file front to back."""

    def __init__(self, path: str, version: LocalVersion | None = None) -> None:
        self._path, self._version, self._at = path, version or LocalVersion(), 0
        self._version.read_at(path, 0, 0)  # a missing file is an error at once

    def read(self, size: int) -> bytes:
        data = self._version.read_at(self._path, self._at, self._at + size)
        self._at += len(data)
        return data

    def skip(self, size: int) -> None:
        self._at += size

    def close(self) -> None:
        pass
