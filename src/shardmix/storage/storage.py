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
from shardmix.storage.base import AccessDenied, Hidden, Monitor, NotFound, Source, Stat, changed
from shardmix.storage.cache import CachedFile, DiskCache
from shardmix.storage.pipe import PipeSource
from shardmix.storage.registry import backend_for
from shardmix.storage.remote import Ranges, RemoteFile, retrying
from shardmix.storage.remote_source import ReadAhead, RemoteSource
from shardmix.storage.versions import RemoteVersion
from shardmix.storage.without_options import WithoutOptions
from shardmix.util import urls
from shardmix.util.caches import SharedCache
from shardmix.util.threads import ThreadPool, in_order
from shardmix.util.urls import redact_url

T = TypeVar("T")
R = TypeVar("R")
PIECE_BYTES = 4 * 2**20
_KNOWN_STATS = 2**12
_KNOWN_VERSIONS = 2**16  # of the shards that one reader has read from last
_STAMPED_BYTES = 2**16
# By process and repository, so that subsets which are opened together ask once and get one commit.
_pinning: dict[tuple[int, str], threading.Lock] = {}
_this_thread = threading.local()


def digest(*parts: object) -> str:
    return hashlib.blake2b(
        repr(parts).encode("utf-8", "backslashreplace"), digest_size=8
    ).hexdigest()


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
        if options and not isinstance(options, StorageOptions):
            raise TypeError(
                "options must be StorageOptions, which know the servers that they are for"
            )
        self.options = options if isinstance(options, StorageOptions) else StorageOptions()
        self.config, self.limits = config, config.limits
        self.monitor = monitor or Monitor()
        self._pool = pool
        self._backends: dict[str, Backend] = {}
        self._cached_as: SharedCache[Stat] = SharedCache(_KNOWN_STATS)
        self._remote_versions: dict[str, RemoteVersion] = {}
        self._local_versions: dict[str, local.LocalVersion] = {}

    def with_options(self, options: Mapping[str, Any]) -> "Storage":
        """For files that take other storage options. It shares this one's counters and pool."""
        return (
            self
            if options is self.options
            else Storage(options, self.config, self.monitor, self._pool)
        )

    def expect(self, shards: Sequence[str]) -> None:
        """Get ready for the shards that a subset has turned out to have, so that what is refused is refused now.

        This settles whom a local manifest's options are for, and pins the commits of repositories on the Hub.
        """
        examples = _one_from_each_place(shards)
        servers = {urls.server_of(url) for url in (*examples, *self._backends)}
        self.options.note_listed({server for server in servers if server})
        self._backends.clear()
        for url in examples:
            with errors_at(f"shard {redact_url(url)}"):
                backend = self._backend(url)
                retrying(
                    functools.partial(backend.check_route, url), self.config.network, self.monitor
                )
                self._pinned(url)
                if isinstance(backend, WithoutOptions):
                    with contextlib.suppress(
                        NotFound
                    ):  # that is damage, and is dealt with when it is read
                        self.stat(url)

    def _pinned(self, url: str) -> str:
        """An address on the Hub at the commit that this mix reads. Any other address stays as it is."""
        repository = urls.hub_repository(url) if urls.makes_commits(url) else None
        if repository is None:
            return url
        key, commits = self._branch(repository), self.config.commits
        if key not in commits:
            with _pinning.setdefault((os.getpid(), repository), threading.Lock()):
                if key not in commits:
                    commits[key] = self._call(url, lambda hub: hub.commit_of(repository)) or ""
        commit = commits.get(key)
        return f"{repository.partition('@')[0]}@{commit}{url[len(repository) :]}" if commit else url

    def _branch(self, repository: str) -> tuple[str, str]:
        return self._options_for(repository).get("endpoint") or "", repository

    def _options_for(self, url: str) -> Mapping[str, Any]:
        return self.options if self.options.are_for(url) else {}

    def _backend(self, url: str) -> Backend:
        root, network = urls.root_of(url), self.config.network
        if root not in self._backends:
            self._backends[root] = retrying(
                lambda: backend_for(url, self.options, network), network, self.monitor
            )
        return self._backends[root]

    def _call(self, url: str, action: Callable[[Backend], T]) -> T:
        backend = self._backend(url)

        def request() -> T:
            self.monitor.add("requests")
            return action(backend)

        return retrying(request, self.config.network, self.monitor)

    def side_by_side(
        self, request: Callable[[T], R], items: Sequence[T], title: str
    ) -> Iterator[R]:
        """Make a small request for each item. Storages that share a `pool` keep to `network.concurrency` together.

        If a request makes several itself, they run in its own thread, since all others may be waiting for it.
        """

        def in_pool(item: T) -> R:
            _this_thread.is_in_pool = True
            return request(item)

        if getattr(_this_thread, "is_in_pool", False):
            return map(request, items)
        return in_order(in_pool, items, self.config.network.concurrency, title, self._pool)

    def identity(self, url: str) -> str:
        """A name for a file in this machine's caches. A new signature does not make it another file."""
        if urls.is_local(url):
            return digest(os.path.realpath(url))
        options = self._options_for(url)
        endpoint = options.get("endpoint_url") or options.get("client_kwargs", {}).get(
            "endpoint_url"
        )
        return digest(urls.stable(url), endpoint)

    def stat(self, url: str) -> Stat:
        if urls.is_pipe(url):
            return Stat(-1, "")
        if urls.is_local(url):
            return local.stat(url)
        pinned = self._pinned(url)
        found = self._call(url, lambda remote: remote.stat(pinned))
        if found.stamp:
            return found
        # Caches go by the stamp, and would otherwise take any file of the same size for this one.
        return Stat(found.size, digest(self.read_range(url, 0, _STAMPED_BYTES, cached=False)))

    def _ranges(self, url: str, size: int = -1, *, cached: bool = True) -> Ranges:
        """A reader of a remote file. One that is `cached` is a shard, and all its readers keep to one version."""
        backend, network, pinned = self._backend(url), self.config.network, self._pinned(url)
        version = _kept(self._remote_versions, url, RemoteVersion) if cached else RemoteVersion()
        if cached and self.config.cache:
            found = self._cached_as.get(url, lambda: self._stat_for_cache(url, version))
            if found.stamp and found.size >= 0 and size in (-1, found.size):
                file = RemoteFile(pinned, found.size, backend, network, self.monitor, version)
                name, cache = (
                    digest(self.identity(url), *found),
                    DiskCache(self.config.cache, self.monitor),
                )
                return CachedFile(file, found.size, name, version, cache, self.monitor)
        return RemoteFile(pinned, size, backend, network, self.monitor, version)

    def _stat_for_cache(self, url: str, version: RemoteVersion) -> Stat:
        """The size and the tag of the version that is being read. It has no stamp if nothing tells it from others."""
        backend, pinned = self._backend(url), self._pinned(url)
        if not backend.is_immutable(pinned):
            file = RemoteFile(pinned, -1, backend, self.config.network, self.monitor, version)
            with contextlib.closing(file):
                file.read(0, 1)
            if version.first_tag and file.size is not None:
                return Stat(file.size, version.first_tag)
        found = self._call(url, lambda remote: remote.stat(pinned))
        if found.size > 0 and not found.stamp:
            server = urls.server_of(url)
            self.monitor.warn(
                f"no tag {server}",
                f"{server} gives no ETag or date, so its shards are not kept in the disk cache, and are fetched anew",
            )
        return found

    def local_version(self, path: str) -> local.LocalVersion:
        """The version of a local shard that all of this storage's readers keep to."""
        return _kept(self._local_versions, path, local.LocalVersion)

    def read_range(
        self, url: str, start: int, end: int, size: int = -1, *, cached: bool = True
    ) -> bytes:
        """Some bytes of a file, and fewer only where it ends. A remote one must have `size` bytes if that is known.

        A file that is not `cached` is no shard: it stays out of the disk cache, and may change between calls.
        """
        if urls.is_local(url):
            return (
                self.local_version(url).read_at(url, start, end)
                if cached
                else local.read_range(url, start, end)
            )
        with contextlib.closing(self._ranges(url, size, cached=cached)) as file:
            return file.read(start, end)

    def read_into(self, url: str, start: int, room: memoryview, size: int = -1) -> memoryview:
        """Like `read_range` for a remote file, into memory from `room_for`. Returns the part that was filled."""
        with contextlib.closing(self._ranges(url, size)) as file:
            return file.read_into(start, room)

    def open(
        self, url: str, size: int = -1, piece: int = PIECE_BYTES, ahead: ReadAhead | None = None
    ) -> Source:
        """A file from its start. It must have `size` bytes if that is known, and a remote one comes by the `piece`."""
        if urls.is_pipe(url):
            return PipeSource(url, self.config.network, self.monitor)
        if not urls.is_local(url):
            return RemoteSource(self._ranges(url, size), piece, ahead)
        if size >= 0 and (now := local.stat(url).size) != size:
            raise changed(f"{size} bytes then, {now} now")
        return local.LocalSource(url, self.local_version(url))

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

    def find(
        self, url: str, most: int | None = None, *, decides_samples: bool = False
    ) -> bytes | None:
        """A file that may not be there. That storage could not be asked is an error, and never means that it is not.

        A local file that we may not read is passed over, unless it `decides_samples` as a split file does. The others
        hold only what can be worked out again.
        """
        try:
            return self.read(url, most)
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
        with errors_at(f"cannot write {redact_url(url)}"):
            if not urls.is_local(url):
                self._call(url, lambda remote: remote.put(url, data))
                return self._unpin(url)
            try:
                local.write_atomically(url, data)
            except OSError as error:
                raise StorageError(error.strerror) from None

    def write_together(self, files: Mapping[str, bytes]) -> None:
        """Write some files of one folder, in their order. Where writing makes commits, they are one."""
        first = next(iter(files))
        if urls.makes_commits(first):
            with errors_at(f"cannot write {redact_url(first)}"):
                self._call(first, lambda remote: remote.commit(files))
            return self._unpin(first)
        for url, data in files.items():
            self.write(url, data)

    def _unpin(self, url: str) -> None:
        """Read a repository at its new commit from now on, since what was just written is only in that one."""
        if repository := urls.hub_repository(url):
            self.config.commits.pop(self._branch(repository), None)

    def glob(self, pattern: str) -> list[str]:
        """The files that a pattern matches, in order."""
        return [url for url in self.glob_with_folders(pattern) if not url.endswith("/")]

    def glob_with_folders(self, pattern: str) -> list[str]:
        """The files and folders that a pattern matches, in order. A folder ends in a slash."""
        with errors_at(redact_url(pattern)):
            if urls.is_local(pattern):
                paths = glob.glob(pattern, recursive=True)
                return sorted(
                    os.path.join(path, "") if os.path.isdir(path) else path for path in paths
                )
            pinned = self._pinned(pattern)
            found = self._call(pattern, lambda remote: remote.glob(pinned))
        if pinned != pattern:
            as_named, as_pinned = (
                urls.hub_repository(pattern) or "",
                urls.hub_repository(pinned) or "",
            )
            found = [as_named + url.removeprefix(as_pinned) for url in found]
        return sorted(url for url in found if not urls.name_of(url).startswith("."))


def _kept(versions: dict[str, T], url: str, make: Callable[[], T]) -> T:
    """A file's entry among the versions, which takes the place of the oldest if there are too many."""
    if version := versions.get(url):
        return version
    if len(versions) >= _KNOWN_VERSIONS:
        with contextlib.suppress(RuntimeError, KeyError):  # another thread was quicker
            del versions[next(iter(versions))]
    return versions.setdefault(url, make())


def _one_from_each_place(shards: Sequence[str]) -> list[str]:
    """One remote shard from each server and each repository. There may be millions, mostly in one folder."""
    shared_start = os.path.commonprefix(list(shards))  # noqa: RUF071 (addresses are compared as text)
    if urls.is_local(shared_start) or urls.is_pipe(shared_start):
        return []
    if (
        shared_start.count("/") > (4 if shared_start.startswith("hf://") else 2)
        and "::" not in shards[0]
    ):
        return [shards[0]]
    places: dict[str | None, str] = {}
    for url in shards:
        if not (urls.is_local(url) or urls.is_pipe(url)):
            places.setdefault(urls.hub_repository(url) or urls.server_of(url), url)
    return list(places.values())
