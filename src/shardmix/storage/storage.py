"""One way to read, list and write, whatever the kind of address."""

import contextlib
import glob
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from shardmix.config.storage import StorageConfig
from shardmix.errors import DataError, StorageError, errors_at
from shardmix.storage import local
from shardmix.storage.backend import Backend
from shardmix.storage.base import AccessDenied, Hidden, Monitor, NotFound, Source, Stat, changed
from shardmix.storage.cache import CachedFile, DiskCache
from shardmix.storage.pipe import PipeSource
from shardmix.storage.registry import backend_for
from shardmix.storage.remote import Ranges, RemoteFile, retrying
from shardmix.storage.remote_source import ReadAhead, RemoteSource
from shardmix.util import urls
from shardmix.util.caches import SharedCache
from shardmix.util.threads import ThreadPool, in_order
from shardmix.util.urls import redact_url

T = TypeVar("T")
R = TypeVar("R")
PIECE_BYTES = 4 * 2**20
_KNOWN_VERSIONS = 2**12


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode("utf-8", "backslashreplace"), digest_size=8).hexdigest()


class Storage:
    """Reads, lists and writes the files of one subset, in one process and from any thread.

    Errors from `stat`, `open` and `read_range` leave it to the caller to name the file.
    """

    def __init__(
        self,
        options: Mapping[str, Any],
        config: StorageConfig,
        monitor: Monitor | None = None,
        pool: ThreadPool | None = None,
    ) -> None:
        self.options, self.config, self.limits = options, config, config.limits
        self.monitor = monitor or Monitor()
        self._pool = pool
        self._backends: dict[str, Backend] = {}
        self._versions: SharedCache[Stat] = SharedCache(_KNOWN_VERSIONS)

    def with_options(self, options: Mapping[str, Any]) -> "Storage":
        """For files that take other storage options. It shares this one's counters and pool."""
        return self if options == self.options else Storage(options, self.config, self.monitor, self._pool)

    def _backend(self, url: str) -> Backend:
        root, network = urls.root_of(url), self.config.network
        if root not in self._backends:
            self._backends[root] = retrying(lambda: backend_for(url, self.options, network), network, self.monitor)
        return self._backends[root]

    def _call(self, url: str, action: Callable[[Backend], T]) -> T:
        backend = self._backend(url)

        def request() -> T:
            self.monitor.add("requests")
            return action(backend)

        return retrying(request, self.config.network, self.monitor)

    def side_by_side(self, request: Callable[[T], R], items: Sequence[T], title: str) -> Iterator[R]:
        """Make a small request for each item. Storages that share a `pool` keep to `network.concurrency` together."""
        return in_order(request, items, self.config.network.concurrency, title, self._pool)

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

    def _ranges(self, url: str, size: int = -1, *, cached: bool = True) -> Ranges:
        backend, network = self._backend(url), self.config.network
        if cached and self.config.cache:
            version = self._versions.get(url, lambda: self.stat(url))
            if version.size >= 0 and size in (-1, version.size):
                file = RemoteFile(url, version.size, backend, network, self.monitor, version.stamp)
                name, cache = digest(self.identity(url), *version), DiskCache(self.config.cache, self.monitor)
                return CachedFile(file, version.size, name, cache, self.monitor)
        return RemoteFile(url, size, backend, network, self.monitor)

    def read_range(self, url: str, start: int, end: int, size: int = -1, *, cached: bool = True) -> bytes:
        """Some bytes of a file, and fewer only where it ends. A remote one must have `size` bytes if that is known."""
        if urls.is_local(url):
            return local.read_range(url, start, end)
        with contextlib.closing(self._ranges(url, size, cached=cached)) as file:
            return file.read(start, end)

    def read_into(self, url: str, start: int, room: memoryview, size: int = -1) -> memoryview:
        """Like `read_range` for a remote file, into memory from `room_for`. Returns the part that was filled."""
        with contextlib.closing(self._ranges(url, size)) as file:
            return file.read_into(start, room)

    def open(self, url: str, size: int = -1, piece: int = PIECE_BYTES, ahead: ReadAhead | None = None) -> Source:
        """A file from its start. It must have `size` bytes if that is known, and a remote one comes by the `piece`."""
        if urls.is_pipe(url):
            return PipeSource(url, self.config.network, self.monitor)
        if not urls.is_local(url):
            return RemoteSource(self._ranges(url, size), piece, ahead)
        if size >= 0 and (now := local.stat(url).size) != size:
            raise changed(f"{size} bytes then, {now} now")
        return local.LocalSource(url)

    def read(self, url: str, most: int | None = None) -> bytes:
        """A whole index or sidecar, or its first `most` bytes."""
        limit = self.limits.decompressed_bytes
        with errors_at(redact_url(url)):
            if urls.is_local(url):
                data = local.LocalSource(url).read(most or limit + 1)
            else:
                data = self.read_range(url, 0, most or limit + 1, cached=False)
            if len(data) > limit:
                raise DataError(f"it is larger than {limit} bytes (limits.decompressed_bytes)")
        return data

    def find(self, url: str, most: int | None = None) -> bytes | None:
        """A file that may not be there. That storage could not be asked is an error, and never means that it is not."""
        try:
            return self.read(url, most)
        except (NotFound, Hidden):
            return None
        except AccessDenied as error:
            if not urls.is_local(url):
                raise
            self.monitor.warn(f"unreadable {url}", f"{error}, so it is not used")
            return None

    def write(self, url: str, data: bytes) -> None:
        with errors_at(f"cannot write {redact_url(url)}"):
            if not urls.is_local(url):
                return self._call(url, lambda remote: remote.put(url, data))
            try:
                local.write_atomically(url, data)
            except OSError as error:
                raise StorageError(error.strerror) from None

    def write_together(self, files: Mapping[str, bytes]) -> None:
        """Write some files of one folder, in their order. Where writing makes commits, they are one."""
        first = next(iter(files))
        if urls.makes_commits(first):
            with errors_at(f"cannot write {redact_url(first)}"):
                return self._call(first, lambda remote: remote.commit(files))
        for url, data in files.items():
            self.write(url, data)

    def glob(self, pattern: str) -> list[str]:
        with errors_at(redact_url(pattern)):
            if urls.is_local(pattern):
                return sorted(path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path))
            found = self._call(pattern, lambda remote: remote.glob(pattern))
        return sorted(url for url in found if not urls.name_of(url).startswith("."))
