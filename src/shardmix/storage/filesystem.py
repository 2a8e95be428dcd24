"""Single requests to any fsspec filesystem."""

import re
from collections.abc import Mapping
from typing import Any

from shardmix.config.storage import Network
from shardmix.storage.backend import Backend, Reply
from shardmix.storage.base import NotFound, Stat


class Filesystem(Backend):
    """The backend for every protocol that has none of its own."""

    def __init__(self, url: str, options: Mapping[str, Any], network: Network) -> None:
        from fsspec.core import url_to_fs

        self._network = network
        self._resolve = lambda address: url_to_fs(address, **options)
        self.fs = self._resolve(url)[0]

    def path(self, url: str) -> str:
        return self._resolve(url)[1] if "::" in url else self.fs._strip_protocol(url)

    def _timeout(self, size: int) -> dict[str, float]:
        """These filesystems only time whole calls, so allow for 1 MiB/s on top."""
        return {"timeout": self._network.timeout + size / 2**20} if self.fs.async_impl else {}

    def stat(self, url: str) -> Stat:
        info = self.fs.info(self.path(url), **self._timeout(0))
        if info.get("type") == "directory":
            raise NotFound("it is a folder")
        stamps = (info.get(key) for key in ("etag", "ETag", "blob_id", "mtime", "last_modified", "created"))
        return Stat(int(info["size"]), str(next(filter(None, stamps), "")))

    def get(self, url: str, start: int, end: int, total: int | None) -> Reply:
        total = self.stat(url).size if total is None else total
        end = max(start, min(end, total))
        data = self._read(self.path(url), start, end) if end > start else b""
        if len(data) == end - start:
            return Reply(start, end, total, data=data)
        total = self.stat(url).size
        if len(data) != total:
            return Reply(start, min(end, total), total, data=data)
        whole = Reply(0, total, total, data=data)
        whole.ignored_range = True
        return whole

    def _read(self, path: str, start: int, end: int) -> bytes:
        from fsspec import AbstractFileSystem

        if type(self.fs).cat_file is AbstractFileSystem.cat_file and not self.fs.async_impl:
            # This one opens the file, which by default reads megabytes ahead. The Hub's filesystem is of that kind.
            return self.fs.cat_file(path, start=start, end=end, cache_type="none")
        return self.fs.cat_file(path, start=start, end=end, **self._timeout(end - start))

    def put(self, url: str, data: bytes) -> None:
        path = self.path(url)
        if not self.fs.async_impl:  # object stores have no folders, and write whole objects or nothing
            self.fs.makedirs(self.fs._parent(path), exist_ok=True)
        self.fs.pipe_file(path, data)

    def glob(self, pattern: str) -> list[str]:
        self.fs.invalidate_cache()
        path = self.path(pattern)
        found = self.fs.glob(path, detail=True)
        fixed = re.split(r"[*?\[]", path)[0].rpartition("/")[0]
        root = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
        return [root + name[len(fixed) :] for name, info in found.items() if info["type"] == "file"]
