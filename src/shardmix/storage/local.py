"""Files on this machine."""

import contextlib
import os
import uuid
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


def _version(path: str) -> Stat:
    """Stamped with the inode's last change, which a writer cannot put back as it can the file's date."""
    with os_errors():
        found = os.stat(path)
    return Stat(found.st_size, str(found.st_ctime_ns))


class LocalSource(Source):
    """Reads a file front to back. It is opened for each read, so that many half-read shards hold no descriptors."""

    def __init__(self, path: str) -> None:
        self._path, self._at = path, 0
        self._version = _version(path)
        self._witnesses: dict[str, tuple[int, bytes]] = {}  # the first and the latest bytes read, with their places

    def read(self, size: int) -> bytes:
        size = min(size, self._version.size - self._at)
        if size <= 0:
            return b""
        data = read_range(self._path, self._at, self._at + size)
        while (now := _version(self._path)) != self._version:
            if not self._was_only_touched(now):
                raise NotFound("it was replaced while it was being read")
            self._version = now
            data = read_range(self._path, self._at, self._at + size)
        self._witnesses.setdefault("first", (self._at, data[:_WITNESS_BYTES]))
        self._at += len(data)
        latest = data[-_WITNESS_BYTES:]
        self._witnesses["latest"] = self._at - len(latest), latest
        return data

    def _was_only_touched(self, now: Stat) -> bool:
        """Whether a file with a new date still has the size and the bytes that were seen."""
        return now.size == self._version.size and all(
            read_range(self._path, start, start + len(seen)) == seen for start, seen in self._witnesses.values()
        )

    def skip(self, size: int) -> None:
        self._at += size

    def close(self) -> None:
        pass
