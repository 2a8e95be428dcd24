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
from shardmix.storage.fsspec_http import chain_options
from shardmix.storage.proxy import require_proxy_for_filesystem
from shardmix.util import urls

T = TypeVar("T")
LISTING_TIMEOUTS = 20  # a listing is many requests
_SLOWEST_BYTES_PER_SECOND = 2**20
# The keys of `info` that tell a file's version, the best first.
_STAMP_KEYS = (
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


class TaggedBytes(NamedTuple):
    """The bytes of a range, and the tag of the version that they are from."""

    data: bytes
    tag: str


class Filesystem(Backend):
    """The backend for every protocol that has none of its own, and the base of the clouds'."""

    def __init__(self, url: str, options: Mapping[str, Any], network: Network) -> None:
        self._network = network
        self._options = _with_client_options(url, options)
        self._downloads_whole_files = url.startswith(("simplecache::", "filecache::"))
        self._uses_tags = not self._downloads_whole_files
        self.fs = self._connect(url)
        self._path_in_chain = functools.lru_cache(2**10)(lambda chain: self._url_to_fs(chain)[1])

    def is_immutable(self, url: str) -> bool:
        return self._downloads_whole_files

    def stat(self, url: str) -> Stat:
        info = self._timed(lambda: self.fs.info(self._path(url), **self._timeout_option(0)))
        if info.get("type") == "directory":
            raise NotFound("it is a folder")
        stamp = next((info[key] for key in _STAMP_KEYS if info.get(key)), "")
        return Stat(int(info["size"]), str(stamp))

    def get(self, url: str, start: int, end: int, total: int | None) -> Reply:
        if total is None:
            total = self.stat(url).size
        end = max(start, min(end, total))
        data, tag = self._read(url, start, end) if end > start else TaggedBytes(b"", "")
        reply = self._reply_of(url, start, end, total, data)
        reply.tag = tag
        reply.is_immutable = self._downloads_whole_files
        return reply

    def put(self, url: str, data: bytes) -> None:
        path = self._path(url)
        # The asynchronous filesystems are object stores, which have no folders.
        if not self.fs.async_impl:
            self.fs.makedirs(self.fs._parent(path), exist_ok=True)  # noqa: SLF001
        self._timed(lambda: self.fs.pipe_file(path, data), len(data))

    def glob(self, pattern: str) -> list[str]:
        self.fs.invalidate_cache()
        path = self._path(pattern)
        matches = self._timed(lambda: self.fs.glob(path, detail=True), timeouts=LISTING_TIMEOUTS)
        files = [name for name, info in matches.items() if info["type"] == "file"]
        folders = [
            name.rstrip("/") + "/" for name, info in matches.items() if info["type"] == "directory"
        ]
        # The filesystem returns paths, so give them the start that the pattern has as a URL.
        path_start = len(folder_before_wildcards(path))
        url_start = folder_before_wildcards(pattern)
        return [url_start + name[path_start:] for name in files + folders]

    def _connect(self, url: str) -> Any:
        """Make the filesystem, unless it would bypass a proxy. Many connect as they are made."""
        require_proxy_for_filesystem(urls.last_link(url), self._options)
        return self._url_to_fs(url)[0]

    def _url_to_fs(self, url: str) -> tuple[Any, str]:
        """Return the filesystem for an address, and the path in it."""
        from fsspec.core import url_to_fs

        return url_to_fs(url, **self._options)

    def _path(self, url: str) -> str:
        """Return an address as the filesystem wants it."""
        if urls.version_of(url) and not getattr(self.fs, "version_aware", False):
            raise ConfigError(  # it would read the latest version instead
                "its address names a version, which needs storage_options: {version_aware: true}"
            )
        if "::" in url:
            return self._path_in_chain(url)
        return self.fs._strip_protocol(url)  # noqa: SLF001

    def _timed(self, call: Callable[[], T], size: int = 0, timeouts: int = 1) -> T:
        """Make a call in a thread, and stop waiting when it takes too long.

        Filesystems have no common setting for a timeout, and show no progress.

        Args:
            call: The filesystem's blocking call.
            size: The bytes that it transfers. Each MiB adds a second.
            timeouts: How many times `network.timeout` it may take besides.
        """
        future: futures.Future[T] = futures.Future()

        def run() -> None:
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="shardmix-call", daemon=True).start()
        deadline = Deadline(self._seconds_for(size, timeouts))
        while futures.wait([future], POLL_SECONDS).not_done:
            if self._downloads_whole_files:  # so `size` does not bound the time
                deadline.restart()
            deadline.check()
        return future.result()

    def _seconds_for(self, size: int, timeouts: int = 1) -> float:
        return self._network.timeout * timeouts + size / _SLOWEST_BYTES_PER_SECOND

    def _timeout_option(self, size: int) -> dict[str, float]:
        """Return the keyword with which an asynchronous filesystem also cancels the request."""
        return {"timeout": self._seconds_for(size)} if self.fs.async_impl else {}

    def _on_loop(self, request: Coroutine[Any, Any, T], size: int) -> T:
        """Request `size` bytes with the client of an asynchronous filesystem."""
        return wait_for(asyncio.wait_for(request, self._seconds_for(size)), self.fs.loop)

    def _fresh_stat(self, url: str) -> Stat:
        """Ask the server, and not a listing that the filesystem remembers."""
        count("requests")
        self.fs.invalidate_cache()
        return self.stat(url)

    def _reply_of(self, url: str, start: int, end: int, total: int, data: bytes) -> Reply:
        """Work out from their number which bytes have come."""
        if len(data) == end - start:
            return Reply(start, end, total, data=data)
        asked_for_all = start == 0 and end == total
        if asked_for_all and len(data) > total:  # the client has undone a Content-Encoding
            return Reply(0, len(data), len(data), data=data)
        total = self._fresh_stat(url).size
        if len(data) != total:
            return Reply(start, min(end, total), total, data=data)
        whole_file = Reply(0, total, total, data=data)
        whole_file.ignored_range = True
        return whole_file

    def _read(self, url: str, start: int, end: int) -> TaggedBytes:
        """Read a range. The tag is asked for last, so that new bytes never get the old tag."""
        data = self._timed(lambda: self._cat(self._path(url), start, end), end - start)
        return TaggedBytes(data, self._tag(url))

    def _tag(self, url: str) -> str:
        """Return a file's stamp, or nothing where each costs a listing and comparing is cheaper."""
        from fsspec import AbstractFileSystem

        if not self._uses_tags:
            return ""
        stamp = self._fresh_stat(url).stamp
        lists_by_default = not self.fs.async_impl and type(self.fs).info is AbstractFileSystem.info
        has_listed = len(self.fs.dircache) > 0
        if lists_by_default or has_listed or not stamp:
            self._uses_tags = False
        return stamp if self._uses_tags else ""

    def _cat(self, path: str, start: int, end: int) -> bytes:
        from fsspec import AbstractFileSystem

        if type(self.fs).cat_file is AbstractFileSystem.cat_file and not self.fs.async_impl:
            # This one opens the file, which by default reads megabytes ahead.
            return self.fs.cat_file(path, start=start, end=end, cache_type="none")
        return self.fs.cat_file(path, start=start, end=end, **self._timeout_option(end - start))


def folder_before_wildcards(pattern: str) -> str:
    """Return the longest folder at the start of a glob that has no wildcard."""
    return re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]


def _with_client_options(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Add the options with which aiohttp uses the environment's proxy, and redirects safely."""
    link = urls.last_link(url)
    family = urls.protocol_family(link)
    if family not in ("gs", "http"):
        return dict(options)
    # A chain has each link's options under the name of its protocol.
    protocol = link.partition("://")[0]
    link_options = dict(options if link == url else options.get(protocol, {}))
    if family == "gs":
        session_options = link_options.get("session_kwargs", {})
        link_options["session_kwargs"] = {"trust_env": True, **session_options}
    else:
        link_options = chain_options(link_options)
    return link_options if link == url else {**options, protocol: link_options}
