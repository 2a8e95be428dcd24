"""GCS and Azure. Their filesystems' `cat_file` does not say which version it has read, so their clients are asked."""

import os
from typing import Any

from shardmix.storage.filesystem import Filesystem, Piece
from shardmix.storage.other_clients import require_usable_proxy


class Gcs(Filesystem):
    """The backend for Google Cloud Storage."""

    def _open(self, url: str, options: dict[str, Any]) -> tuple[Any, str]:
        if "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT" in os.environ:
            return super()._open(url, options)
        from gcsfs.core import (
            GCSFileSystem,  # the default one talks gRPC, which does not survive a fork
        )

        return GCSFileSystem(**options), url

    def _connect(self, url: str) -> Any:
        filesystem = self._open(url, self._options)[0]
        require_usable_proxy(filesystem.base, self._options)
        return filesystem

    def _read(self, url: str, start: int, end: int) -> Piece:
        if (
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT" in os.environ
        ):  # zonal buckets are not read over HTTP
            return super()._read(url, start, end)
        asked = {"Range": f"bytes={start}-{end - 1}"}
        headers, data = self._on_loop(
            self.fs._call("GET", self.fs.url(self.path(url)), headers=asked), end - start
        )
        return Piece(data, headers.get("x-goog-generation") or headers.get("ETag", ""))


class Azure(Filesystem):
    """The backend for Azure's blob storage."""

    def _connect(self, url: str) -> Any:
        filesystem = self._open(url, self._options)[0]
        require_usable_proxy(filesystem.service_client.url, self._options)
        return filesystem

    def _read(self, url: str, start: int, end: int) -> Piece:
        return self._on_loop(self._download(self.path(url), start, end), end - start)

    async def _download(self, path: str, start: int, end: int) -> Piece:
        container, name, version = self.fs.split_path(path)
        async with self.fs.service_client.get_blob_client(container=container, blob=name) as blob:
            stream = await blob.download_blob(
                start, end - start, version_id=version, max_concurrency=self.fs.max_concurrency
            )
            return Piece(await stream.readall(), stream.properties.etag)
