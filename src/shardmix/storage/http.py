"""The HTTP client: range requests, the redirect loop, and which server gets the credentials."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from shardmix.storage.backend import Backend, Reply
from shardmix.storage.base import AccessDenied
from shardmix.storage.deadline import count
from shardmix.storage.faults import cause_in, status_error, with_hint
from shardmix.storage.transport import Address, Response, Transport, parse_address, redirect_target

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10
_MAX_PAGE_BYTES = 2**16  # an error page is read up to this size, to keep its connection
_AFTER_REDIRECT = (
    "It came from another server after a redirect, which gets no storage_options or login"
)

# The cookies that redirects have set, as "name=value", by server and name.
_Cookies: TypeAlias = dict[str, dict[str, str]]


class _Destination(NamedTuple):
    """Where a chain of redirects ended."""

    response: Response
    url: str
    other_server: str | None  # None if it is the server that was asked first


class Http(Backend):
    """The backend for HTTP and HTTPS.

    Credentials go only to the server of the URL that is asked for, and never to another one that
    it redirects to. They are the URL's login, the headers, and whatever the transport adds.

    Args:
        transport: What sends each request.
        headers: The user's headers.
        follows_redirects: If false, a redirect is an error like any other status.
    """

    def __init__(
        self, transport: Transport, headers: Mapping[str, Any], follows_redirects: bool = True
    ) -> None:
        self._transport = transport
        self._redirects = _REDIRECTS if follows_redirects else ()
        self._headers = {str(name).lower(): str(value) for name, value in headers.items()}
        for name, value in self._headers.items():
            if "\r" in name + value or "\n" in name + value:
                raise ValueError("a header holds a line break")

    def get(self, url: str, start: int, end: int, total: int | None) -> Reply:
        return self._get(url, url, {}, start, end)

    def check_proxy(self, url: str) -> None:
        self._transport.check_proxy(parse_address(url))

    def locate(self, url: str) -> str:
        """Follow a file's redirects until they end or leave its server, and return that URL."""
        response, final_url, _ = self._follow_redirects(url, url, {}, None)
        response.body.discard(_MAX_PAGE_BYTES)
        if response.status == 200 or self._is_redirect(response):
            return final_url
        raise status_error(response.status, response.headers)

    def _get(self, url: str, start_url: str, cookies: _Cookies, start: int, end: int) -> Reply:
        """Request a range of the file at `url`. `start_url` is that URL or one it redirects to."""
        response, final_url, other_server = self._follow_redirects(
            url, start_url, cookies, f"bytes={start}-{end - 1}"
        )
        status, headers, reply, length = response
        if status not in (200, 206):
            page = reply.discard(_MAX_PAGE_BYTES)
            if status == 416:
                return self.past_the_end(url, start)
            error = status_error(status, headers, cause_in(page))
            if other_server and self._has_credentials and isinstance(error, AccessDenied):
                raise with_hint(error, _AFTER_REDIRECT)
            raise error
        reply.modified = headers.get("last-modified", "")
        content_range = headers.get("content-range", "") if status == 206 else None
        reply.describe(content_range, length, headers.get("etag") or reply.modified)
        if other_server:
            reply.mirror = other_server
            reply.request_from_mirror = functools.partial(self._get, url, final_url, cookies)
        return reply

    @property
    def _has_credentials(self) -> bool:
        return bool(self._headers) or self._transport.without_credentials() is not self._transport

    def _follow_redirects(
        self, url: str, current_url: str, cookies: _Cookies, byte_range: str | None
    ) -> _Destination:
        """Send requests until one is not redirected.

        Args:
            url: The file's URL, whose server gets the credentials.
            current_url: Where to begin: `url`, or one that it is known to redirect to.
            cookies: Those that earlier redirects have set. New ones are added.
            byte_range: The Range header. With None, ask only for headers, and stop before the
                first request to another server.
        """
        origin = parse_address(url)
        is_redirect = current_url != url
        address = parse_address(current_url) if is_redirect else origin
        method = "GET" if byte_range else "HEAD"
        for _ in range(_MAX_REDIRECTS):
            server = address.server.name
            transport, headers = self._credentials_for(address, origin)
            headers["accept-encoding"] = "identity"
            if byte_range:
                headers["range"] = byte_range
            if jar := cookies.get(server):
                headers["cookie"] = "; ".join(filter(None, [headers.get("cookie"), *jar.values()]))
            response = transport.send(method, address, headers, is_redirect)
            if not self._is_redirect(response):
                other_server = None if server == origin.server.name else server
                return _Destination(response, current_url, other_server)

            for line in response.headers.get("set-cookie", "").splitlines():
                cookie = line.partition(";")[0]
                cookies.setdefault(server, {})[cookie.partition("=")[0]] = cookie
            response.body.discard(_MAX_PAGE_BYTES)
            # Headers are read as Latin-1, but a location's bytes must be sent on unchanged.
            location = response.headers["location"].encode("latin-1")
            current_url = redirect_target(current_url, location.decode("utf-8", "surrogateescape"))
            address = parse_address(current_url)
            is_redirect = True
            if not byte_range and address.server.name != origin.server.name:
                return _Destination(response, current_url, address.server.name)
            count("requests")
        raise AccessDenied(f"the server redirected the request more than {_MAX_REDIRECTS} times")

    def _credentials_for(
        self, address: Address, origin: Address
    ) -> tuple[Transport, dict[str, str]]:
        """Return the transport and headers for a request that began at `origin`."""
        headers = {"authorization": address.login} if address.login else {}
        if address.server.name != origin.server.name:
            return self._transport.without_credentials(), headers
        if origin.login:
            headers["authorization"] = origin.login
        return self._transport, headers | self._headers

    def _is_redirect(self, response: Response) -> bool:
        return response.status in self._redirects and "location" in response.headers
