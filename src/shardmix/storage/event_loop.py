"""Requests through the asynchronous clients of fsspec's filesystems, for settings that only those understand.

`cat_file` would hide the status, miss an ignored Range, and throw away the bytes that came before a fault.
"""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent import futures
from typing import Any, TypeVar

from shardmix.config.storage import Network
from shardmix.config.storage_options import route_options
from shardmix.errors import ConfigError
from shardmix.storage.backend import Backend, Reply
from shardmix.storage.base import AccessDenied
from shardmix.storage.certificates import added_bundles, tls_context
from shardmix.storage.deadline import POLL_SECONDS, Deadline, check_stopped
from shardmix.storage.faults import after_redirect, cause_in, status_error
from shardmix.storage.http import MOST_REDIRECTS, REDIRECTS, escaped, redirected
from shardmix.storage.proxy import proxy_named_for
from shardmix.util import urls

T = TypeVar("T")
_END_MARK_SECONDS = 0.5


def wait_for(work: Coroutine[Any, Any, T], loop: Any) -> T:
    """Run on fsspec's event loop. A stalled server must not hold up a reader that is closing."""
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        while futures.wait([future], POLL_SECONDS).not_done:
            check_stopped()
        return future.result()
    finally:
        future.cancel()


class LoopReply(Reply):
    """A reply whose body arrives on fsspec's event loop. `receive` gives up to so many of its next bytes."""

    def __init__(
        self,
        loop: Any,
        timeout: float,
        receive: Callable[[int], Awaitable[bytes]],
        release: Callable[[], Any],
    ) -> None:
        super().__init__(0, 0, None)
        self._loop, self._timeout, self._receive, self._release = loop, timeout, receive, release
        self._fault: Exception | None = None

    def read(self, size: int) -> bytes:
        parts = [] if self._fault else wait_for(self._gather(size), self._loop)
        if not parts and self._fault:
            raise self._fault
        return b"".join(parts)

    async def _gather(self, size: int) -> list[bytes]:
        parts, deadline = [], Deadline(self._timeout)
        try:
            while size > 0 and (part := await self._receive(size)):
                parts.append(part)
                size -= len(part)
                deadline.received(len(part))
                deadline.check()
        except Exception as fault:  # raised by the next read, so that the bytes before it are kept
            self._fault = fault
        return parts

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._release)


class Aiohttp(Backend):
    """HTTP with `storage_options` other than headers, which are aiohttp's: its auth, proxy or TLS settings."""

    def __init__(self, options: Mapping[str, Any], network: Network) -> None:
        import fsspec

        # A session would send its credentials to every server, so they go with the requests instead.
        session = dict(options.get("client_kwargs", {}))
        credentials = {
            "cookies": {**(session.pop("cookies", None) or {}), **(options.get("cookies") or {})},
            "headers": {**(session.pop("headers", None) or {}), **(options.get("headers") or {})},
            "auth": options.get("auth") or session.get("auth"),
        }
        session.pop("auth", None)
        self._fs, self._timeout = (
            fsspec.filesystem("http", **{**options, "client_kwargs": session}),
            network.timeout,
        )
        # The filesystem has added what is in fsspec's configuration, which the caller may have left out on purpose.
        of_requests = {name: value for name, value in self._fs.kwargs.items() if name in options}
        if added_bundles() and "connector" not in session:
            of_requests.setdefault("ssl", tls_context())
        self._for_the_server, self._for_others = (
            of_requests | credentials,
            route_options(of_requests),
        )
        self._has_proxy = "proxy" in options or "proxy" in session  # which beats the environment's

    def get(self, url: str, start: int, end: int, total: int | None) -> Reply:
        return self._get(url, url, start, end)

    def check_route(self, url: str) -> None:
        self._proxy_from_environment(url)

    def _proxy_from_environment(self, url: str) -> str | None:
        proxy = None if self._has_proxy else proxy_named_for(url)
        if proxy is None:
            return None
        proxy.require("http", "https")
        return proxy.url

    def _get(self, url: str, place: str, start: int, end: int) -> Reply:
        """Ask for a range of the file at `url`, beginning at a `place` that it is known to redirect to."""
        reply = wait_for(self._request(url, place, f"bytes={start}-{end - 1}"), self._fs.loop)
        return reply or self.past_the_end(url, start)

    async def _request(self, url: str, place: str, byte_range: str) -> Reply | None:
        """None if the range lies past the end of the file."""
        response, place = await self._follow(url, place, byte_range)
        has_moved = urls.server_of(place) != urls.server_of(url)
        if response.status not in (200, 206):
            page = await response.content.read(2**16)
            response.release()
            if response.status == 416:
                return None
            error = status_error(response.status, response.headers, cause_in(page))
            raise after_redirect(error) if has_moved else error
        received = 0

        async def receive(size: int) -> bytes:
            nonlocal received
            part = await response.content.read(size)
            received += len(part)
            if part and reply.start + received == reply.end and not response.content.is_eof():
                # A chunked body's end mark may come after its last byte, and only then is the connection kept.
                with contextlib.suppress(Exception):
                    await asyncio.wait_for(response.content.wait_eof(), _END_MARK_SECONDS)
            return part

        reply = LoopReply(self._fs.loop, self._timeout, receive, response.release)
        content_range = (
            response.headers.get("Content-Range", "") if response.status == 206 else None
        )
        reply.modified = response.headers.get("Last-Modified", "")
        reply.describe(
            content_range, response.content_length, response.headers.get("ETag") or reply.modified
        )
        if has_moved:
            reply.mirror, reply.ask_mirror = (
                urls.server_of(place),
                functools.partial(self._get, url, place),
            )
        return reply

    async def _follow(self, url: str, place: str, byte_range: str) -> tuple[Any, str]:
        """The response at the end of any redirects, and its address. aiohttp would pass our headers on."""
        import aiohttp
        import yarl

        session = await self._fs.set_session()
        timeout = aiohttp.ClientTimeout(sock_connect=self._timeout, sock_read=self._timeout)
        for _ in range(MOST_REDIRECTS):
            has_moved = urls.server_of(place) != urls.server_of(url)
            if has_moved and (session.headers or session.auth):
                raise ConfigError(
                    "it redirects to another server, which would get the headers or the login of get_client's session. "
                    "Give them as `headers` or `auth` in storage_options instead"
                )
            options = dict(self._for_others if has_moved else self._for_the_server)
            if place != url:  # a redirect's address is whole as it stands
                options.pop("params", None)
            if proxy := self._proxy_from_environment(place):
                options["proxy"] = proxy
            options["headers"] = {
                **options.get("headers", {}),
                "Range": byte_range,
                "Accept-Encoding": "identity",
            }
            options |= {
                "timeout": timeout,
                "allow_redirects": False,
                "auto_decompress": False,
                "read_bufsize": 2**20,
            }
            response = await session.get(yarl.URL(escaped(place), encoded=True), **options)
            if response.status not in REDIRECTS or "Location" not in response.headers:
                return response, place
            response.release()
            place = redirected(place, response.headers["Location"])
        raise AccessDenied(f"the server redirected the request more than {MOST_REDIRECTS} times")
