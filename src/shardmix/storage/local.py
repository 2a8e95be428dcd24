"""Files on this machine."""

import contextlib
import os
import uuid
import zlib
from collections.abc import Iterator

import platformdirs

from shardmix.errors import StorageError
from shardmix.storage.base import AccessDenied, NotFound, Source, Stat
from shardmix.storage.versions import COMPARED_BYTES, NOTHING_READ, REPLACED, range_checksum


@contextlib.contextmanager
def os_errors() -> Iterator[None]:
    """Turn the operating system's errors into `NotFound`, `AccessDenied` or `StorageError`."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise NotFound("there is no such file") from None
    except PermissionError:
        raise AccessDenied("permission denied") from None
    except (OSError, ValueError) as error:
        raise StorageError(getattr(error, "strerror", None) or str(error)) from None


def stat(path: str) -> Stat:
    """Return a file's size, and its modification time as the stamp."""
    with os_errors():
        return stat_of(os.stat(path))


def stat_of(result: os.stat_result) -> Stat:
    """Like `stat`, from what the operating system has already returned."""
    return Stat(result.st_size, str(result.st_mtime_ns))


def cache_folder(*parts: str) -> str:
    """Return a path in `SHARDMIX_CACHE`, or else in the per-user cache folder."""
    root = os.environ.get("SHARDMIX_CACHE") or platformdirs.user_cache_dir("shardmix")
    return os.path.join(os.path.abspath(os.path.expanduser(root)), *parts)


def write_atomically(path: str, data: bytes | list[bytes | memoryview]) -> None:
    """Write a file so that readers see the old one or the whole new one, even after a kill."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    scratch = f"{path}.{uuid.uuid4().hex}.part"
    try:
        with open(scratch, "wb") as file:
            file.writelines(data if isinstance(data, list) else [data])
        os.replace(scratch, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(scratch)


def read_range(path: str, start: int, end: int) -> bytes:
    """Return the bytes of a range. They are fewer only where the file ends."""
    with os_errors():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.pread(descriptor, end - start, start)
        finally:
            os.close(descriptor)


class LocalVersion:
    """The version of a file that was first read. It may be touched or replaced by an equal copy.

    The inode's ctime shows that something has happened, since a writer cannot put that back as it
    can the mtime. The first and the latest bytes that were read then tell whether it is still the
    same file.
    """

    __slots__ = ("_first_read", "_inode", "_latest_read")

    def __init__(self) -> None:
        self._inode: tuple[int, int, int] | None = None  # its size, number and ctime
        self._first_read = NOTHING_READ
        self._latest_read = NOTHING_READ

    def read(self, descriptor: int, start: int, end: int) -> bytes:
        """Return the bytes of a range of this version. They are fewer only where the file ends."""
        if self._inode is None:
            self.confirm(descriptor)
        assert self._inode is not None
        file_size = self._inode[0]
        length = max(0, min(end, file_size) - start)
        data = os.pread(descriptor, length, start)
        while self.confirm(descriptor):  # it was touched, perhaps during the read
            data = os.pread(descriptor, length, start)
        if data:
            tail = data[-COMPARED_BYTES:]
            self._latest_read = range_checksum(start + len(data) - len(tail), tail)
            if not self._first_read.length:
                self._first_read = range_checksum(start, data)
        return data

    def read_at(self, path: str, start: int, end: int) -> bytes:
        """Like `read`, but open the file each time, so that half-read shards hold no descriptor."""
        with os_errors():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                return self.read(descriptor, start, end)
            finally:
                os.close(descriptor)

    def watch(self, descriptor: int) -> None:
        """Check a file that was just opened by a reader that reads it directly.

        That reader must call `confirm` after its reads.
        """
        if self._inode is None:
            self.read(descriptor, 0, 4 * COMPARED_BYTES)
        self.confirm(descriptor)

    def confirm(self, descriptor: int) -> bool:
        """Raise unless an open file is this version. Return whether it was touched meanwhile."""
        result = os.fstat(descriptor)
        previous = self._inode
        current = (result.st_size, result.st_ino, result.st_ctime_ns)
        if previous is None or previous == current:
            self._inode = current
            return False
        if previous[0] != result.st_size:
            raise NotFound(REPLACED)
        for start, length, crc in (self._first_read, self._latest_read):
            if zlib.crc32(os.pread(descriptor, length, start)) != crc:
                raise NotFound(REPLACED)
        self._inode = current
        return True


class LocalSource(Source):
    """Reads one version of a file front to back."""

    def __init__(self, path: str, version: LocalVersion | None = None) -> None:
        self._path = path
        self._version = version or LocalVersion()
        self._position = 0
        self._version.read_at(path, 0, 0)  # a missing file is an error at once

    def read(self, size: int) -> bytes:
        data = self._version.read_at(self._path, self._position, self._position + size)
        self._position += len(data)
        return data

    def skip(self, size: int) -> None:
        self._position += size

    def close(self) -> None:
        pass
