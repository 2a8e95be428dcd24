"""GCS and Azure. Their clients are asked directly, as `cat_file` does not say the version."""

import os
from typing import Any

from shardmix.storage.filesystem import Filesystem, TaggedBytes
from shardmix.storage.proxy import require_proxy_for_filesystem

_GRPC_VARIABLE = "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"


class Gcs(Filesystem):
    """The backend for Google Cloud Storage."""

    def _url_to_fs(self, url: str) -> tuple[Any, str]:
        if _GRPC_VARIABLE in os.environ:
            return super()._url_to_fs(url)
        # The default filesystem talks gRPC, which does not survive a fork.
        from gcsfs.core import GCSFileSystem

        return GCSFileSystem(**self._options), url

    def _connect(self, url: str) -> Any:
        filesystem = self._url_to_fs(url)[0]
        require_proxy_for_filesystem(filesystem.base, self._options)
        return filesystem

    def _read(self, url: str, start: int, end: int) -> TaggedBytes:
        if _GRPC_VARIABLE in os.environ:  # zonal buckets are not read over HTTP
            return super()._read(url, start, end)
        range_header = {"Range": f"bytes={start}-{end - 1}"}
        object_url = self.fs.url(self._path(url))
        request = self.fs._call("GET", object_url, headers=range_header)  # noqa: SLF001
        headers, data = self._on_loop(request, end - start)
        return TaggedBytes(data, headers.get("x-goog-generation") or headers.get("ETag", ""))


class Azure(Filesystem):
    """The backend for Azure's blob storage."""

    def _connect(self, url: str) -> Any:
        filesystem = self._url_to_fs(url)[0]
        require_proxy_for_filesystem(filesystem.service_client.url, self._options)
        return filesystem

    def _read(self, url: str, start: int, end: int) -> TaggedBytes:
        return self._on_loop(self._download(self._path(url), start, end), end - start)

    async def _download(self, path: str, start: int, end: int) -> TaggedBytes:
        container, name, version = self.fs.split_path(path)
        async with self.fs.service_client.get_blob_client(container=container, blob=name) as blob:
            stream = await blob.download_blob(
                start, end - start, version_id=version, max_concurrency=self.fs.max_concurrency
            )
            return TaggedBytes(await stream.readall(), stream.properties.etag)
