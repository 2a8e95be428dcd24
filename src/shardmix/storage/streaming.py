"""Single requests over HTTP and to S3, with the client of their fsspec filesystem.

`cat_file` would hide the status, miss an ignored Range, and throw away the bytes that came before a fault.
"""

import asyncio
import re
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent import futures
from contextvars import ContextVar
from typing import Any, TypeVar
from urllib.parse import quote

from shardmix.config.access import Network
from shardmix.errors import StorageError
from shardmix.storage.base import Denied, Stat
from shardmix.storage.faults import Passing, status_error
from shardmix.storage.generic import Backend, Reply

_PIECE = 4 * 2**20
T = TypeVar("T")
STOPPED: ContextVar[threading.Event] = ContextVar("stopped")  # of the reader that is making a request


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


class Http(_Streaming):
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


class S3(_Streaming):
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
