"""One way to read, list and write, whatever the kind of address."""

import contextlib
import functools
import glob
import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from shardmix.config.storage import StorageConfig
from shardmix.config.storage_options import StorageOptions
from shardmix.errors import DataError, StorageError, errors_at
from shardmix.storage import local
from shardmix.storage.backend import Backend
from shardmix.storage.base import AccessDenied, Hidden, Monitor, NotFound, Source, Stat, check_size
from shardmix.storage.cache import CachedFile, DiskCache
from shardmix.storage.pipe import PipeSource
from shardmix.storage.registry import backend_for
from shardmix.storage.remote import RangeFile, RemoteFile, retrying
from shardmix.storage.remote_source import ReadAhead, RemoteSource
from shardmix.storage.versions import RemoteVersion
from shardmix.util import urls
from shardmix.util.caches import SharedCache
from shardmix.util.threads import ThreadPool, in_order
from shardmix.util.urls import redact_url

T = TypeVar("T")
R = TypeVar("R")
PIECE_BYTES = 4 * 2**20
_MAX_STATS = 2**12
_MAX_VERSIONS = 2**16  # the versions of the most recently read shards are remembered
_STAMPED_BYTES = 2**16  # hashed in place of an ETag, where a server gives none
# By process and repository, so that subsets which are opened together ask once and get one commit.
_pinning_locks: dict[tuple[int, str], threading.Lock] = {}
_this_thread = threading.local()


def digest(*parts: object) -> str:
    """Hash the `repr` of some values to 16 hexadecimal digits, for names in caches."""
    text = repr(parts).encode("utf-8", "backslashreplace")
    return hashlib.blake2b(text, digest_size=8).hexdigest()


class Storage:
    """Reads, lists and writes the files of one subset, in one process and from any thread.

    Errors from `stat`, `open` and `read_range` leave it to the caller to name the file.

    Args:
        options: The subset's `StorageOptions`, or an empty mapping.
        config: The limits, and the settings for the network and the disk cache.
        monitor: Counts traffic and takes warnings. By default, warnings go to `warnings.warn`.
        pool: The threads for `side_by_side`. By default, each call starts its own.
    """

    def __init__(
        self,
        options: Mapping[str, Any],
        config: StorageConfig,
        monitor: Monitor | None = None,
        pool: ThreadPool | None = None,
    ) -> None:
        if options and not isinstance(options, StorageOptions):
            raise TypeError(
                "options must be StorageOptions, which know the servers that they are for"
            )
        self.options = options if isinstance(options, StorageOptions) else StorageOptions()
        self.config = config
        self.limits = config.limits
        self.monitor = monitor or Monitor()
        self._pool = pool
        self._backends: dict[str, Backend] = {}
        self._disk_cache_stats: SharedCache[Stat] = SharedCache(_MAX_STATS)
        self._remote_versions: SharedCache[RemoteVersion] = SharedCache(_MAX_VERSIONS)
        self._local_versions: SharedCache[local.LocalVersion] = SharedCache(_MAX_VERSIONS)

    def with_options(self, options: Mapping[str, Any]) -> "Storage":
        """Return a storage with other options, which shares this one's monitor and pool."""
        if options is self.options:
            return self
        return Storage(options, self.config, self.monitor, self._pool)

    def expect(self, shards: Sequence[str]) -> None:
        """Prepare for a subset's shards once they are found, so that any refusal comes now.

        This settles which server gets the options of a local manifest, and pins the commits of
        repositories on the Hub.
        """
        examples = _one_shard_per_server(shards)
        servers = {urls.server_of(url) for url in (*examples, *self._backends)}
        self.options.set_listed_servers({server for server in servers if server})
        self._backends.clear()
        for url in examples:
            with errors_at(f"shard {redact_url(url)}"):
                backend = self._backend(url)
                check_proxy = functools.partial(backend.check_proxy, url)
                retrying(check_proxy, self.config.network, self.monitor)
                self._pinned(url)
                if backend.lacks_options:
                    # A missing shard is left to `on_error`, when it is read.
                    with contextlib.suppress(NotFound):
                        self.stat(url)

    def side_by_side(
        self, request: Callable[[T], R], items: Sequence[T], title: str
    ) -> Iterator[R]:
        """Call `request` on each item concurrently, and yield the results in order.

        Storages that share a pool keep to `network.concurrency` together. A nested call runs in its
        caller's thread, since all other threads may be waiting for that one.

        Args:
            request: Makes a small request.
            items: Its arguments.
            title: The label of the progress bar, which is shown if this takes long.
        """

        def request_in_pool(item: T) -> R:
            _this_thread.is_in_pool = True
            return request(item)

        if getattr(_this_thread, "is_in_pool", False):
            return map(request, items)
        # A TLS handshake costs as much as 20 requests, and a near server needs few connections.
        width = self.config.network.concurrency
        starts_narrow = len(items) > width
        return in_order(request_in_pool, items, width, title, self._pool, starts_narrow)

    def identity(self, url: str) -> str:
        """Return a file's name in this machine's caches. A new signature does not change it."""
        if urls.is_local(url):
            return digest(os.path.realpath(url))
        options = self._options_for(url)
        client_options = options.get("client_kwargs", {})
        endpoint = options.get("endpoint_url") or client_options.get("endpoint_url")
        return digest(urls.stable(url), endpoint)

    def stat(self, url: str) -> Stat:
        """Return a file's size and stamp. A command has neither."""
        if urls.is_pipe(url):
            return Stat(-1, "")
        if urls.is_local(url):
            return local.stat(url)
        pinned = self._pinned(url)
        stat = self._call(url, lambda backend: backend.stat(pinned))
        if stat.stamp:
            return stat
        # Caches go by the stamp, and would otherwise take any file of the same size for this one.
        return Stat(stat.size, digest(self.read_range(url, 0, _STAMPED_BYTES, cached=False)))

    def local_version(self, path: str) -> local.LocalVersion:
        """Return the version of a local shard that all of this storage's readers keep to."""
        return self._local_versions.get(path, local.LocalVersion)

    def read_range(
        self, url: str, start: int, end: int, size: int = -1, *, cached: bool = True
    ) -> bytes:
        """Return the bytes of a range. They are fewer only where the file ends.

        Args:
            url: A local or remote file.
            start: The position of the first byte.
            end: The position after the last byte.
            size: The size that a remote file must have, or -1 if that is not known.
            cached: False for a file that is not a shard. It then stays out of the disk cache, and
                may change between calls.
        """
        if not urls.is_local(url):
            with contextlib.closing(self._remote_file(url, size, cached=cached)) as file:
                return file.read(start, end)
        if cached:
            return self.local_version(url).read_at(url, start, end)
        return local.read_range(url, start, end)

    def read_into(self, url: str, start: int, room: memoryview, size: int = -1) -> memoryview:
        """Read a range of a remote shard into memory, and return the part that was filled.

        Args:
            url: The shard's address.
            start: The position of the first byte.
            room: The memory to fill, which the thread that wants the bytes has allocated.
            size: The size that the shard must have, or -1 if that is not known.
        """
        with contextlib.closing(self._remote_file(url, size)) as file:
            return file.read_into(start, room)

    def read_whole(self, url: str, on_size: Callable[[int], None]) -> bytes:
        """Return a remote loose file, with one request or through the disk cache.

        There may be millions, so nothing about it is remembered. One byte beyond
        `limits.member_bytes` is the most that is read.

        Args:
            url: The file's address.
            on_size: Gets its size as soon as that is known, and may raise to give up.
        """
        version = RemoteVersion()
        if self.config.cache:
            stat = self._stat_for_cache(url, version)
            if stat.stamp and stat.size >= 0:
                on_size(stat.size)
                with contextlib.closing(self._cached_file(url, stat, version)) as cached:
                    return cached.read(0, stat.size)
        with contextlib.closing(self._uncached_file(url, -1, version)) as file:
            file.on_size = on_size
            data = file.read(0, self.limits.member_bytes + 1)
        if file.size is None:
            on_size(len(data))
        return data

    def open(
        self, url: str, size: int = -1, piece: int = PIECE_BYTES, ahead: ReadAhead | None = None
    ) -> Source:
        """Open a shard to read it from its start.

        Args:
            url: A local or remote file, or a command.
            size: The size that the file must have, or -1 if that is not known.
            piece: The bytes of each request for a remote file.
            ahead: How far a remote file is prefetched. By default it is not.
        """
        if urls.is_pipe(url):
            return PipeSource(url, self.config.network, self.monitor)
        if not urls.is_local(url):
            return RemoteSource(self._remote_file(url, size), piece, ahead)
        if size >= 0:
            check_size(size, local.stat(url).size)
        return local.LocalSource(url, self.local_version(url))

    def read(self, url: str, max_bytes: int | None = None) -> bytes:
        """Return a whole index or sidecar, or its first `max_bytes`."""
        limit = self.limits.decompressed_bytes
        with errors_at(redact_url(url)):
            if urls.is_local(url):
                data = local.LocalSource(url).read(max_bytes or limit + 1)
            else:
                data = self.read_range(url, 0, max_bytes or limit + 1, cached=False)
            if len(data) > limit:
                raise DataError(f"it is larger than {limit} bytes (limits.decompressed_bytes)")
        return data

    def find(
        self, url: str, max_bytes: int | None = None, *, decides_samples: bool = False
    ) -> bytes | None:
        """Read an optional file, or return None if it is absent. A failure to ask is an error.

        Args:
            url: The file's address.
            max_bytes: Read only so many of its first bytes.
            decides_samples: True for a file such as a split file. Any other holds only what can be
                worked out again, so a local one that we may not read gives a warning and None.
        """
        try:
            return self.read(url, max_bytes)
        except (NotFound, Hidden):
            return None
        except AccessDenied as error:
            if decides_samples or not urls.is_local(url):
                raise
            self.monitor.warn(
                f"unreadable {url}", f"{error}, so what it holds is worked out from the shards"
            )
            return None

    def write(self, url: str, data: bytes) -> None:
        """Write a whole file. A local one is replaced atomically."""
        with errors_at(f"cannot write {redact_url(url)}"):
            if urls.is_local(url):
                try:
                    local.write_atomically(url, data)
                except OSError as error:
                    raise StorageError(error.strerror) from None
            else:
                self._call(url, lambda backend: backend.put(url, data))
                self._unpin(url)

    def write_together(self, files: Mapping[str, bytes]) -> None:
        """Write some files of one folder in their order, or on the Hub as one commit."""
        first = next(iter(files))
        if urls.makes_commits(first):
            with errors_at(f"cannot write {redact_url(first)}"):
                self._call(first, lambda backend: backend.commit(files))
            self._unpin(first)
        else:
            for url, data in files.items():
                self.write(url, data)

    def glob(self, pattern: str) -> list[str]:
        """Return the files that a pattern matches, sorted."""
        return [url for url in self.glob_with_folders(pattern) if not url.endswith("/")]

    def glob_with_folders(self, pattern: str) -> list[str]:
        """Return the files and folders that a pattern matches, sorted. A folder ends in a slash."""
        with errors_at(redact_url(pattern)):
            if urls.is_local(pattern):
                paths = glob.glob(pattern, recursive=True)
                return sorted(
                    os.path.join(path, "") if os.path.isdir(path) else path for path in paths
                )
            pinned = self._pinned(pattern)
            matches = self._call(pattern, lambda backend: backend.glob(pinned))
        if pinned != pattern:  # the results name the branch, as the pattern does
            at_branch = urls.hub_repository(pattern) or ""
            at_commit = urls.hub_repository(pinned) or ""
            matches = [at_branch + url.removeprefix(at_commit) for url in matches]
        return sorted(url for url in matches if not urls.name_of(url).startswith("."))

    def _options_for(self, url: str) -> Mapping[str, Any]:
        return self.options if self.options.are_for(url) else {}

    def _backend(self, url: str) -> Backend:
        root = urls.root_of(url)
        if root not in self._backends:
            connect = functools.partial(backend_for, url, self.options, self.config.network)
            self._backends[root] = retrying(connect, self.config.network, self.monitor)
        return self._backends[root]

    def _call(self, url: str, action: Callable[[Backend], T]) -> T:
        """Make one request to an address's backend, with retries."""
        backend = self._backend(url)

        def request() -> T:
            self.monitor.add("requests")
            return action(backend)

        return retrying(request, self.config.network, self.monitor, backend.lacks_options)

    def _remote_file(self, url: str, size: int = -1, *, cached: bool = True) -> RangeFile:
        """Return a reader of a remote file. The arguments are those of `read_range`."""
        if not cached:
            return self._uncached_file(url, size, RemoteVersion())
        version = self._remote_versions.get(url, RemoteVersion)
        if self.config.cache:
            stat = self._disk_cache_stats.get(url, lambda: self._stat_for_cache(url, version))
            if stat.stamp and stat.size >= 0 and size in (-1, stat.size):
                return self._cached_file(url, stat, version)
        return self._uncached_file(url, size, version)

    def _cached_file(self, url: str, stat: Stat, version: RemoteVersion) -> CachedFile:
        assert self.config.cache is not None
        file = self._uncached_file(url, stat.size, version)
        name = digest(self.identity(url), *stat)
        cache = DiskCache(self.config.cache, self.monitor)
        return CachedFile(file, stat.size, name, version, cache, self.monitor)

    def _uncached_file(self, url: str, size: int, version: RemoteVersion) -> RemoteFile:
        backend = self._backend(url)
        pinned = self._pinned(url)
        return RemoteFile(pinned, size, backend, self.config.network, self.monitor, version)

    def _stat_for_cache(self, url: str, version: RemoteVersion) -> Stat:
        """Return the size and tag of the version being read. It has no stamp without a tag."""
        pinned = self._pinned(url)
        if not self._backend(url).is_immutable(pinned):
            with contextlib.closing(self._uncached_file(url, -1, version)) as file:
                file.read(0, 1)
            if version.first_tag and file.size is not None:
                return Stat(file.size, version.first_tag)
        stat = self._call(url, lambda backend: backend.stat(pinned))
        if stat.size > 0 and not stat.stamp:
            server = urls.server_of(url)
            self.monitor.warn(
                f"no tag {server}",
                f"{server} gives no ETag or date, so its shards are not kept in the disk cache, "
                "and are fetched anew",
            )
        return stat

    def _pinned(self, url: str) -> str:
        """Return an address on the Hub at the commit that this mix reads, or any other as it is."""
        repository = urls.hub_repository(url) if urls.makes_commits(url) else None
        if repository is None:
            return url
        key = self._commit_key(repository)
        commits = self.config.commits
        if key not in commits:
            with _pinning_locks.setdefault((os.getpid(), repository), threading.Lock()):
                if key not in commits:
                    commits[key] = self._call(url, lambda hub: hub.commit_of(repository)) or ""
        commit = commits.get(key)
        if not commit:
            return url
        return f"{repository.partition('@')[0]}@{commit}{url.removeprefix(repository)}"

    def _unpin(self, url: str) -> None:
        """Read a repository at its new commit from now on, which has what was just written."""
        if repository := urls.hub_repository(url):
            self.config.commits.pop(self._commit_key(repository), None)

    def _commit_key(self, repository: str) -> tuple[str, str]:
        return self._options_for(repository).get("endpoint") or "", repository


def _one_shard_per_server(shards: Sequence[str]) -> list[str]:
    """Return one remote shard from each server, and from each repository on the Hub."""
    # There may be millions, mostly in one folder. Their common prefix then saves the loop.
    prefix = os.path.commonprefix(list(shards))  # noqa: RUF071 (addresses are compared as text)
    if urls.is_local(prefix) or urls.is_pipe(prefix):
        return []
    slashes_in_root = 4 if prefix.startswith("hf://") else 2
    if prefix.count("/") > slashes_in_root and "::" not in shards[0]:
        return [shards[0]]
    examples: dict[str | None, str] = {}
    for url in shards:
        if not (urls.is_local(url) or urls.is_pipe(url)):
            examples.setdefault(urls.hub_repository(url) or urls.server_of(url), url)
    return list(examples.values())
