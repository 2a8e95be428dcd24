"""Single requests to remote storage, through fsspec's filesystems.

HTTP and S3 use the filesystem's own client directly. `cat_file` would hide the status, miss an ignored Range, and
throw away the bytes that came before a fault.
"""

import asyncio
import os
import re
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent import futures
from contextvars import ContextVar
from typing import Any, TypeVar
from urllib.parse import quote

from shardmix.config.access import Network
from shardmix.errors import ConfigError, ShardmixError, StorageError, cause
from shardmix.shards.storage import urls
from shardmix.shards.storage.base import Denied, Missing, Stat

_EXTRAS = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "az": "azure",
    "abfs": "azure",
    "abfss": "azure",
    "hf": "hf",
}
_PIECE = 4 * 2**20
T = TypeVar("T")
STOPPED: ContextVar[threading.Event] = ContextVar("stopped")  # of the reader that is making a request


class Passing(Exception):
    """A fault that may be gone on the next try."""


def _wait(work: Coroutine[Any, Any, T], loop: Any) -> T:
    """Run on fsspec's event loop. A stalled server must not hold up a reader that is closing."""
    future, stopped = asyncio.run_coroutine_threadsafe(work, loop), STOPPED.get(None)
    try:
        while futures.wait([future], 0.1).not_done:
            if stopped and stopped.is_set():
                raise StorageError("reading was stopped")
        return future.result()
    finally:
        future.cancel()


def status_error(status: int) -> Exception:
    if status in (404, 410):
        return Missing(f"not found (HTTP {status})")
    if status in (401, 403):
        return Denied(f"access denied (HTTP {status}). Check the credentials, or whether a signed URL has expired")
    if status >= 500 or status in (408, 425, 429):
        return Passing(f"the server is unavailable (HTTP {status})")
    return Denied(f"the server refused the request (HTTP {status})")


def classified(error: Exception) -> Exception:
    """Any client's error as one of ours, or as `Passing`."""
    if isinstance(error, ShardmixError | Passing):
        return error
    response = getattr(error.__cause__ or error, "response", None)
    if isinstance(response, dict) and (status := response.get("ResponseMetadata", {}).get("HTTPStatusCode")):
        timed_out = response.get("Error", {}).get("Code") == "RequestTimeout"
        return status_error(408 if timed_out else status)
    if isinstance(error, FileNotFoundError | IsADirectoryError):
        return Missing("not found")
    if isinstance(error, PermissionError) or re.search("Credential|Certificate", type(error).__name__):
        return Denied(f"access denied ({cause(error)}). Check the credentials in storage_options")
    if isinstance(error, ValueError | TypeError | NotImplementedError) or "Validation" in type(error).__name__:
        return Denied(f"the request could not be made ({cause(error)}). Check the URL and storage_options")
    return Passing("timed out (network.timeout)" if "Timeout" in type(error).__name__ else cause(error))


class Reply:
    """The bytes from `start` to `end` of a file of `total` bytes. Either is None where the server does not say."""

    def __init__(self, start: int, end: int | None, total: int | None, tag: str = "", data: bytes = b"") -> None:
        self.start, self.end, self.total, self.tag = start, end, total, tag
        self.ignored_range = False
        self._data = data

    def read(self) -> bytes:
        data, self._data = self._data, b""
        return data

    def close(self) -> None:
        pass


class _Streamed(Reply):
    """A reply whose body arrives on fsspec's event loop."""

    def __init__(
        self, loop: Any, content_range: str | None, length: int | None, tag: str,
        receive: Callable[[], Awaitable[bytes]], release: Callable[[], Any],
    ) -> None:  # fmt: skip
        if content_range is None:
            super().__init__(0, length, length, tag)
            self.ignored_range = True
        elif found := re.fullmatch(r"bytes[ =](\d+)-(\d+)/(\d+|\*)", content_range.strip()):
            super().__init__(int(found[1]), int(found[2]) + 1, None if found[3] == "*" else int(found[3]), tag)
        else:
            release()
            raise Passing("the server sent a malformed Content-Range")
        self._loop, self._receive, self._release = loop, receive, release
        self._fault: Exception | None = None

    def read(self) -> bytes:
        parts = [] if self._fault else _wait(self._gather(), self._loop)
        if not parts and self._fault:
            raise self._fault
        return b"".join(parts)

    async def _gather(self) -> list[bytes]:
        parts, size = [], 0
        try:
            while size < _PIECE and (part := await self._receive()):
                parts.append(part)
                size += len(part)
        except Exception as fault:  # raised by the next read, so that the bytes before it are kept
            self._fault = fault
        return parts

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._release)


class Backend:
    """Any fsspec filesystem."""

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
            raise Missing("it is a folder")
        stamps = (info.get(key) for key in ("etag", "ETag", "blob_id", "mtime", "last_modified", "created"))
        return Stat(int(info["size"]), str(next(filter(None, stamps), "")))

    def get(self, url: str, start: int, end: int, total: int | None) -> Reply:
        total = self.stat(url).size if total is None else total
        end = max(start, min(end, total))
        data = (
            self.fs.cat_file(self.path(url), start=start, end=end, **self._timeout(end - start)) if end > start else b""
        )
        if len(data) == end - start:
            return Reply(start, end, total, data=data)
        total = self.stat(url).size
        if len(data) != total:
            return Reply(start, min(end, total), total, data=data)
        whole = Reply(0, total, total, data=data)
        whole.ignored_range = True
        return whole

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


class _Streaming(Backend):
    async def _request(self, url: str, byte_range: str) -> Reply | None:
        """None if the range lies past the end of the file."""
        raise NotImplementedError

    def get(self, url: str, start: int, end: int, total: int | None) -> Reply:
        reply = _wait(self._request(url, f"bytes={start}-{end - 1}"), self.fs.loop)
        return reply or Reply(start, start, self.stat(url).size if start else 0)

    def stat(self, url: str) -> Stat:
        """Asks for one byte, because a signed URL is not valid for HEAD."""
        reply = self.get(url, 0, 1, None)
        try:
            if not reply.ignored_range:
                reply.read()  # so that the connection can be used again
        finally:
            reply.close()
        return Stat(-1 if reply.total is None else reply.total, reply.tag)


class _Http(_Streaming):
    async def _request(self, url: str, byte_range: str) -> Reply | None:
        import aiohttp
        import yarl

        session = await self.fs.set_session()
        options = dict(self.fs.kwargs)
        options["headers"] = {**options.get("headers", {}), "Range": byte_range, "Accept-Encoding": "identity"}
        options["timeout"] = aiohttp.ClientTimeout(sock_connect=self._network.timeout, sock_read=self._network.timeout)
        # Only what cannot stand in a URL is escaped. Anything more would break a signature.
        exact = yarl.URL(quote(url, safe="%/:?#[]@!$&'()*+,;=~|^{}", errors="surrogateescape"), encoded=True)
        response = await session.get(exact, auto_decompress=False, read_bufsize=2**20, **options)
        if response.status not in (200, 206):
            response.release()
            if response.status == 416:
                return None
            raise status_error(response.status)
        content_range = response.headers.get("Content-Range", "") if response.status == 206 else None
        tag = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
        return _Streamed(
            self.fs.loop, content_range, response.content_length, tag, response.content.readany, response.release
        )

    def put(self, url: str, data: bytes) -> None:
        raise Denied("HTTP cannot be written to")


class _S3(_Streaming):
    def __init__(self, url: str, options: Mapping[str, Any], network: Network) -> None:
        config = {
            "connect_timeout": network.timeout,
            "read_timeout": network.timeout,
            "max_pool_connections": network.concurrency,
            "retries": {"total_max_attempts": 1},  # ours go on from the byte reached
        }
        super().__init__(url, {**options, "config_kwargs": config | options.get("config_kwargs", {})}, network)
        self.fs.connect()

    async def _request(self, url: str, byte_range: str) -> Reply | None:
        from botocore.exceptions import ClientError

        bucket, key, version = self.fs.split_path(url)
        client = await self.fs.get_s3(bucket)
        extra = self.fs.req_kw | ({"VersionId": version} if version else {})
        extra |= {name: value for name, value in self.fs.s3_additional_kwargs.items() if name.startswith("SSECustomer")}
        try:
            response = await client.get_object(Bucket=bucket, Key=key, Range=byte_range, **extra)
        except ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] == 416:
                return None
            raise
        body, tag = response["Body"], response.get("ETag", "")
        return _Streamed(
            self.fs.loop, response.get("ContentRange"), response.get("ContentLength"), tag,
            lambda: body.read(_PIECE), body.close,
        )  # fmt: skip


# A filesystem does not survive a fork, and dropping an inherited one stalls the child. So each process builds its
# own, and those of its parent stay in here untouched.
_backends: dict[tuple[int, str, str], Backend] = {}
_locks: dict[int, threading.Lock] = {}


def backend(url: str, options: Mapping[str, Any], network: Network) -> Backend:
    protocol = url.rpartition("://")[0]
    # Some filesystems are bound to a host, or to an archive that the URL names.
    root = url if "::" in url and not urls.is_http(url) else "/".join(url.split("/")[:3])
    key = (os.getpid(), root, repr((options, network)))
    with _locks.setdefault(key[0], threading.Lock()):
        if key not in _backends:
            kind = _Http if urls.is_http(url) else _S3 if protocol in ("s3", "s3a") else Backend
            try:
                _backends[key] = kind(root if kind is _Http else url, options, network)
            except ImportError as error:
                extra = _EXTRAS.get(protocol.rpartition("::")[2])
                cure = f"Install shardmix with its {extra} extra: shardmix[{extra}]" if extra else cause(error)
                raise ConfigError(f"the backend for {protocol}:// is not installed. {cure}") from None
            except (ValueError, TypeError) as error:
                raise ConfigError(f"cannot open {protocol}:// with these storage_options: {cause(error)}") from None
    return _backends[key]
