"""Single requests to any fsspec filesystem."""

import os
import re
import threading
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any, TypeVar

from shardmix.config.storage import Network
from shardmix.storage.backend import Backend, Reply
from shardmix.storage.base import NotFound, Stat
from shardmix.storage.deadline import POLL_SECONDS, Deadline

T = TypeVar("T")
_LISTING_TIMEOUTS = 20  # a listing is many requests


def _open_filesystem(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    if url.startswith(("gs://", "gcs://")) and "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT" not in os.environ:
        from gcsfs.core import GCSFileSystem  # the default one talks gRPC, which does not survive a fork

        session = {"trust_env": True, **options.get("session_kwargs", {})}
        return GCSFileSystem(**options | {"session_kwargs": session}), url
    return url_to_fs(url, **options)


class Filesystem(Backend):
    """The backend for every protocol that has none of its own."""

    def __init__(self, url: str, options: Mapping[str, Any], network: Network) -> None:
        self._network = network
        self._downloads_whole_files = url.startswith(("simplecache::", "filecache::"))  # however little is read
        self._resolve = lambda address: _open_filesystem(address, dict(options))
        self.fs = self._resolve(url)[0]

    def path(self, url: str) -> str:
        return self._resolve(url)[1] if "::" in url else self.fs._strip_protocol(url)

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

    def stat(self, url: str) -> Stat:
        info = self.timed(lambda: self.fs.info(self.path(url), **self._cancelling(0)))
        if info.get("type") == "directory":
            raise NotFound("it is a folder")
        stamps = (info.get(key) for key in ("etag", "ETag", "blob_id", "mtime", "last_modified", "created"))
        return Stat(int(info["size"]), str(next(filter(None, stamps), "")))

    def get(self, url: str, start: int, end: int, total: int | None) -> Reply:
        total = self.stat(url).size if total is None else total
        end = max(start, min(end, total))
        data = self.timed(lambda: self._read(self.path(url), start, end), end - start) if end > start else b""
        if len(data) == end - start:
            return Reply(start, end, total, data=data)
        if (start, end) == (0, total) and len(data) > total:  # the client has undone a Content-Encoding
            return Reply(0, len(data), len(data), data=data)
        total = self.stat(url).size
        if len(data) != total:
            return Reply(start, min(end, total), total, data=data)
        whole = Reply(0, total, total, data=data)
        whole.ignored_range = True
        return whole

    def _read(self, path: str, start: int, end: int) -> bytes:
        from fsspec import AbstractFileSystem

        if type(self.fs).cat_file is AbstractFileSystem.cat_file and not self.fs.async_impl:
            # This one opens the file, which by default reads megabytes ahead.
            return self.fs.cat_file(path, start=start, end=end, cache_type="none")
        return self.fs.cat_file(path, start=start, end=end, **self._cancelling(end - start))

    def put(self, url: str, data: bytes) -> None:
        path = self.path(url)
        if not self.fs.async_impl:  # object stores have no folders, and write whole objects or nothing
            self.fs.makedirs(self.fs._parent(path), exist_ok=True)
        self.timed(lambda: self.fs.pipe_file(path, data), len(data))

    def glob(self, pattern: str) -> list[str]:
        self.fs.invalidate_cache()
        path = self.path(pattern)
        found = self.timed(lambda: self.fs.glob(path, detail=True), timeouts=_LISTING_TIMEOUTS)
        fixed = re.split(r"[*?\[]", path)[0].rpartition("/")[0]
        root = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
        return [root + name[len(fixed) :] for name, info in found.items() if info["type"] == "file"]
