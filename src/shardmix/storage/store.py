"""One way to read, list and write, whatever the kind of address."""

import contextlib
import glob
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from shardmix.config.access import Reach
from shardmix.errors import DataError, ShardmixError, StorageError, shown
from shardmix.storage import local, urls
from shardmix.storage.backends import backend
from shardmix.storage.base import Denied, Missing, Monitor, Source, Stat, changed
from shardmix.storage.cache import CachedFile, DiskCache
from shardmix.storage.generic import Backend
from shardmix.storage.pipe import PipeSource
from shardmix.storage.remote import Ranges, RangeSource, RemoteFile, retrying

T = TypeVar("T")


@contextlib.contextmanager
def at(place: str) -> Iterator[None]:
    """Say where an error happened, keeping its kind."""
    try:
        yield
    except ShardmixError as error:
        raise type(error)(f"{place}: {error}") from None


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode("utf-8", "backslashreplace"), digest_size=8).hexdigest()


class Storage:
    """Errors from `stat`, `open` and `ranges` leave it to the caller to name the file."""

    def __init__(self, options: Mapping[str, Any], reach: Reach, monitor: Monitor | None = None) -> None:
        self.options, self.reach, self.limits = options, reach, reach.limits
        self.monitor = monitor or Monitor()
        self._versions: dict[str, Stat] = {}

    def _call(self, url: str, action: Callable[[Backend], T]) -> T:
        network = self.reach.network
        return retrying(lambda: action(backend(url, self.options, network)), network, self.monitor)

    def identity(self, url: str) -> str:
        """A name for a file in this machine's caches. A new signature does not make it another file."""
        if urls.is_local(url):
            return digest(os.path.realpath(url))
        endpoint = self.options.get("endpoint_url") or self.options.get("client_kwargs", {}).get("endpoint_url")
        return digest(urls.stable(url), endpoint)

    def stat(self, url: str) -> Stat:
        if urls.is_pipe(url):
            return Stat(-1, "")
        return local.stat(url) if urls.is_local(url) else self._call(url, lambda remote: remote.stat(url))

    def ranges(self, url: str, size: int = -1, *, cached: bool = True) -> Ranges:
        """A remote file, which must have `size` bytes if that is known."""
        remote, network = self._call(url, lambda remote: remote), self.reach.network
        if cached and self.reach.cache:
            version = self._versions.get(url) or self._versions.setdefault(url, self.stat(url))
            if version.size >= 0 and size in (-1, version.size):
                file = RemoteFile(url, version.size, remote, network, self.monitor, version.stamp)
                name = digest(self.identity(url), version)
                return CachedFile(file, version.size, name, DiskCache(self.reach.cache, self.monitor))
        return RemoteFile(url, size, remote, network, self.monitor)

    def open(self, url: str, size: int = -1, ahead: int = 4 * 2**20) -> Source:
        if urls.is_pipe(url):
            return PipeSource(url, self.reach.network.timeout, self.monitor)
        if not urls.is_local(url):
            return RangeSource(self.ranges(url, size), ahead)
        if size >= 0 and (now := local.stat(url).size) != size:
            raise changed(f"{size} bytes then, {now} now")
        return local.LocalSource(url)

    def read(self, url: str, most: int | None = None) -> bytes:
        """A whole index or sidecar, or its first `most` bytes."""
        limit = self.limits.decompressed_bytes
        with at(shown(url)):
            if urls.is_local(url):
                data = local.LocalSource(url).read(most or limit + 1)
            else:
                with contextlib.closing(self.ranges(url, cached=False)) as file:
                    data = file.read(0, most or limit + 1)
            if len(data) > limit:
                raise DataError(f"it is larger than {limit} bytes (limits.decompressed_bytes)")
        return data

    def find(self, url: str, most: int | None = None) -> bytes | None:
        """A file that may not be there. Buckets answer 403 for those too, unless listing is allowed."""
        try:
            data = self.read(url, most)
        except (Missing, Denied):
            return None
        return None if data.lstrip()[:9].lower().startswith((b"<!doctype", b"<html")) else data

    def write(self, url: str, data: bytes) -> None:
        with at(f"cannot write {shown(url)}"):
            if not urls.is_local(url):
                return self._call(url, lambda remote: remote.put(url, data))
            try:
                local.write_atomically(url, data)
            except OSError as error:
                raise StorageError(error.strerror) from None

    def glob(self, pattern: str) -> list[str]:
        with at(shown(pattern)):
            if urls.is_local(pattern):
                return sorted(path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path))
            found = self._call(pattern, lambda remote: remote.glob(pattern))
        return sorted(url for url in found if not urls.name_of(url).startswith("."))
