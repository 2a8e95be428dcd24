"""Single requests to any fsspec filesystem."""

import asyncio
import functools
import re
import threading
from collections.abc import Callable, Coroutine, Mapping
from concurrent import futures
from typing import Any, NamedTuple, TypeVar

from shardmix.config.storage import Network
from shardmix.errors import ConfigError
from shardmix.storage.backend import Backend, Reply
from shardmix.storage.base import NotFound, Stat
from shardmix.storage.deadline import POLL_SECONDS, Deadline, count
from shardmix.storage.event_loop import wait_for
from shardmix.storage.other_clients import guarded_options, require_usable_proxy
from shardmix.util import urls

T = TypeVar("T")
LISTING_TIMEOUTS = 20  # a listing is many requests
_STAMPS = (
    "etag",
    "ETag",
    "blob_id",
    "xet_hash",
    "mtime",
    "last_modified",
    "LastModified",
    "modify",
    "created",
)


class Piece(NamedTuple):
    """The bytes of a range, and the tag of the version that they are from."""

    data: bytes
    tag: str


class Filesystem(Backend):
    """The backend for every protocol that has none of its own."""

    def __init__(self, url: str, options: Mapping[str, Any], network: Network) -> None:
        self._network, self._options = network, guarded_options(url, options)
        self._downloads_whole_files = url.startswith(
            ("simplecache::", "filecache::")
        )  # however little is read
        self.fs = self._connect(url)
        self._path_in_chain = functools.lru_cache(2**10)(
            lambda chain: self._open(chain, self._options)[1]
        )
        self._asks_for_tags = not self._downloads_whole_files

    def _connect(self, url: str) -> Any:
        """Make the filesystem, unless it would go around a proxy. Many connect as they are made."""
        require_usable_proxy(urls.last_link(url), self._options)
        return self._open(url, self._options)[0]

    def _open(self, url: str, options: dict[str, Any]) -> tuple[Any, str]:
        """The filesystem for an address, and the path in it."""
        from fsspec.core import url_to_fs

        return url_to_fs(url, **options)

    def path(self, url: str) -> str:
        if urls.version_of(url) and not getattr(
            self.fs, "version_aware", False
        ):  # it would read the latest
            raise ConfigError(
                "its address names a version, which needs storage_options: {version_aware: true}"
            )
        return self._path_in_chain(url) if "::" in url else self.fs._strip_protocol(url)

    def is_immutable(self, url: str) -> bool:
        return self._downloads_whole_files

    def timed(self, call: Callable[[], T], size: int = 0, timeouts: int = 1) -> T:
        """Make a call in a thread, and stop waiting when it takes too long.

        Filesystems have no common setting for that, and show no progress. So the time allows for 1 MiB/s on top.
        """
        future: futures.Future[T] = futures.Future()

        def run() -> None:
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="shardmix-call", daemon=True).start()
        deadline = Deadline(self._network.timeout * timeouts + size / 2**20)
        while futures.wait([future], POLL_SECONDS).not_done:
            if self._downloads_whole_files:
                deadline.restart()
            deadline.check()
        return future.result()

    def _cancelling(self, size: int) -> dict[str, float]:
        """An asynchronous filesystem can also give up the request itself."""
        return {"timeout": self._network.timeout + size / 2**20} if self.fs.async_impl else {}

    def _on_loop(self, request: Coroutine[Any, Any, T], size: int) -> T:
        """Make a request with the client of an asynchronous filesystem."""
        return wait_for(asyncio.wait_for(request, self._cancelling(size)["timeout"]), self.fs.loop)

    def stat(self, url: str) -> Stat:
        info = self.timed(lambda: self.fs.info(self.path(url), **self._cancelling(0)))
        if info.get("type") == "directory":
            raise NotFound("it is a folder")
        stamps = (info.get(key) for key in _STAMPS)
        return Stat(int(info["size"]), str(next(filter(None, stamps), "")))

    def _stat_anew(self, url: str) -> Stat:
        """Ask the server, and not a listing that the filesystem remembers."""
        count("requests")
        self.fs.invalidate_cache()
        return self.stat(url)

    def get(self, url: str, start: int, end: int, total: int | None) -> Reply:
        total = self.stat(url).size if total is None else total
        end = max(start, min(end, total))
        data, tag = self._read(url, start, end) if end > start else Piece(b"", "")
        reply = self._reply_of(url, start, end, total, data)
        reply.tag, reply.is_immutable = tag, self._downloads_whole_files
        return reply

    def _reply_of(self, url: str, start: int, end: int, total: int, data: bytes) -> Reply:
        """Work out from their number which bytes have come."""
        if len(data) == end - start:
            return Reply(start, end, total, data=data)
        if (start, end) == (0, total) and len(
            data
        ) > total:  # the client has undone a Content-Encoding
            return Reply(0, len(data), len(data), data=data)
        total = self._stat_anew(url).size
        if len(data) != total:
            return Reply(start, min(end, total), total, data=data)
        whole = Reply(0, total, total, data=data)
        whole.ignored_range = True
        return whole

    def _read(self, url: str, start: int, end: int) -> Piece:
        """The tag is asked for after the bytes, so that bytes of a new version never come with the old tag."""
        data = self.timed(lambda: self._cat(self.path(url), start, end), end - start)
        return Piece(data, self._tag(url))

    def _tag(self, url: str) -> str:
        """A file's stamp, or nothing where each would cost a listing. Comparing some bytes is cheaper then."""
        from fsspec import AbstractFileSystem

        if not self._asks_for_tags:
            return ""
        stamp = self._stat_anew(url).stamp
        lists_by_default = not self.fs.async_impl and type(self.fs).info is AbstractFileSystem.info
        if lists_by_default or len(self.fs.dircache) > 0 or not stamp:
            self._asks_for_tags = False
        return stamp if self._asks_for_tags else ""

    def _cat(self, path: str, start: int, end: int) -> bytes:
        from fsspec import AbstractFileSystem

        if type(self.fs).cat_file is AbstractFileSystem.cat_file and not self.fs.async_impl:
            # This one opens the file, which by default reads megabytes ahead.
            return self.fs.cat_file(path, start=start, end=end, cache_type="none")
        return self.fs.cat_file(path, start=start, end=end, **self._cancelling(end - start))

    def put(self, url: str, data: bytes) -> None:
        path = self.path(url)
        if (
            not self.fs.async_impl
        ):  # object stores have no folders, and write whole objects or nothing
            self.fs.makedirs(self.fs._parent(path), exist_ok=True)
        self.timed(lambda: self.fs.pipe_file(path, data), len(data))

    def glob(self, pattern: str) -> list[str]:
        self.fs.invalidate_cache()
        path = self.path(pattern)
        found = self.timed(lambda: self.fs.glob(path, detail=True), timeouts=LISTING_TIMEOUTS)
        fixed = re.split(r"[*?\[]", path)[0].rpartition("/")[0]
        root = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
        files = [name for name, info in found.items() if info["type"] == "file"]
        folders = [
            name.rstrip("/") + "/" for name, info in found.items() if info["type"] == "directory"
        ]
        return [root + name[len(fixed) :] for name in files + folders]
