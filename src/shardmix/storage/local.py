"""Files on this machine."""

import contextlib
import os
import uuid
from collections.abc import Iterator

import platformdirs

from shardmix.errors import StorageError
from shardmix.storage.base import Denied, Missing, Stat


@contextlib.contextmanager
def os_errors() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise Missing("there is no such file") from None
    except PermissionError:
        raise Denied("permission denied") from None
    except (OSError, ValueError) as error:
        raise StorageError(getattr(error, "strerror", None) or str(error)) from None


def stat(file: str | int) -> Stat:
    with os_errors():
        found = os.stat(file)
    return Stat(found.st_size, str(found.st_mtime_ns))


def cache_folder(*parts: str) -> str:
    root = os.environ.get("SHARDMIX_CACHE") or platformdirs.user_cache_dir("shardmix")
    return os.path.join(os.path.abspath(os.path.expanduser(root)), *parts)


def write_atomically(path: str, data: bytes, scratch: str | None = None) -> None:
    """Readers see the old file or the whole new one, whenever this process dies."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    scratch = scratch or f"{path}.{uuid.uuid4().hex}.part"
    try:
        with open(scratch, "wb") as file:
            file.write(data)
        os.replace(scratch, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(scratch)


class LocalSource:
    """Opens the file for each read, so that many half-read shards hold no descriptors."""

    def __init__(self, path: str) -> None:
        self._path, self._at = path, 0
        self._stat = stat(path)

    def read(self, size: int) -> bytes:
        size = min(size, self._stat.size - self._at)
        if size <= 0:
            return b""
        with os_errors():
            descriptor = os.open(self._path, os.O_RDONLY)
            try:
                data = os.pread(descriptor, size, self._at)
                now = stat(descriptor)
            finally:
                os.close(descriptor)
        if now != self._stat:
            raise Missing("it was replaced while it was being read")
        self._at += len(data)
        return data

    def skip(self, size: int) -> None:
        self._at += size

    def close(self) -> None:
        pass
