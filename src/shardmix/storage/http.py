"""Range requests over HTTP and HTTPS, on connections that are kept open."""

import functools
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote, urljoin, urlsplit

from shardmix.config.storage import Network
from shardmix.storage import idle_connections
from shardmix.storage.backend import Backend, Reply
from shardmix.storage.base import AccessDenied
from shardmix.storage.certificates import tls_context
from shardmix.storage.connection import Closed, Connection
from shardmix.storage.deadline import count
from shardmix.storage.faults import TransientError, after_redirect, cause_in, status_error
from shardmix.storage.proxy import basic_login, proxy_for
from shardmix.util import urls

REDIRECTS, MOST_REDIRECTS = (301, 302, 303, 307, 308), 10
_URL = re.compile(r"(?P<origin>https?://[^/?#]*)/?(?P<target>[^#]*)", re.IGNORECASE)
_UNSAFE = re.compile(r"[^\w%/:?#\[\]@!$&'()*+,;=~|^{}.-]+", re.ASCII)
_DRAINED_BYTES = 2**16  # an error's page is read up to this size, to keep its connection


def escaped(url: str) -> str:
    """Escape only what cannot stand in a URL. Anything more would break a signature."""
    return _UNSAFE.sub(lambda found: quote(found[0], errors="surrogateescape"), url)


def redirected(url: str, location: str) -> str:
    """Where a redirect leads. `urljoin` would tidy a whole address, and so break its signature."""
    path, mark, query = location.partition("?")
    return location if _URL.match(location) else urljoin(url, path) + mark + query


class _Server(NamedTuple):
    """Where a connection goes."""

    secure: bool
    host: str
    port: int


class _Address(NamedTuple):
    """A URL, taken apart for a request."""

    server: _Server
    headers: dict[str, str]  # those that follow from the URL
    target: str  # the path and query


@functools.lru_cache(2**10)  # about the shards of one window
def _parse(url: str) -> _Address:
    parts = _URL.match(url)
    if parts is None:
        raise ValueError("not an HTTP address")
    return _Address(*_parse_origin(parts["origin"]), "/" + escaped(parts["target"]))


@functools.lru_cache(2**8)
def _parse_origin(origin: str) -> tuple[_Server, dict[str, str]]:
    parts = urlsplit(origin)
    if not parts.hostname:
        raise ValueError("not an HTTP address")
    secure = parts.scheme == "https"
    host = parts.netloc.rpartition("@")[2].removesuffix(
        ":443" if secure else ":80"
    )  # as signatures have it
    headers = {"host": host.encode("idna").decode()}
    if login := basic_login(parts):
        headers["authorization"] = login
    return _Server(secure, parts.hostname, parts.port or (443 if secure else 80)), headers


class _Body(Reply):
    """A reply that is read from a connection. Closing it hands the connection to `keep`, if it can be used again."""

    def __init__(self, connection: Connection, keep: Callable[[Connection], None]) -> None:
        super().__init__(0, 0, None)
        self._connection: Connection | None = connection
        self._keep, self.length = keep, connection.length

    def read(self, size: int) -> bytes:
        return self._connection.read(size) if self._connection else b""

    def read_into(self, room: memoryview) -> memoryview:
        return room[: self._connection.read_into(room) if self._connection else 0]

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection and connection.finish():
            self._keep(connection)
        elif connection:
            connection.close()


class _Answer(NamedTuple):
    """What came back at the end of any redirects, from `place`."""

    body: _Body
    status: int
    headers: dict[str, str]
    place: str
    has_moved: bool  # to another server


_Cookies: TypeAlias = dict[_Server, dict[str, str]]  # that redirects have set


class Http(Backend):
    """Files on HTTP servers. `headers` go with each request, except after a redirect to another server.

    `certificates` is a file or folder of those to trust, in place of the system's.
    """

    def __init__(
        self,
        headers: Mapping[str, Any],
        network: Network,
        redirects: bool = True,
        certificates: str | None = None,
    ) -> None:
        self._certificates, self._proxy_for = certificates, functools.cache(proxy_for)
        self._network, self._redirects = network, REDIRECTS if redirects else ()
        self._headers = {str(name).lower(): str(value) for name, value in headers.items()}
        if any(
            character in name + value
            for name, value in self._headers.items()
            for character in "\r\n"
        ):
            raise ValueError("a header holds a line break")

    def get(self, url: str, start: int, end: int, total: int | None) -> Reply:
        return self._get(url, url, {}, start, end)

    def _get(self, url: str, place: str, cookies: _Cookies, start: int, end: int) -> Reply:
        """Ask for a range of the file at `url`, beginning at a `place` that it is known to redirect to."""
        answer = self._follow(url, place, cookies, f"bytes={start}-{end - 1}")
        reply, status, found = answer.body, answer.status, answer.headers
        if status not in (200, 206):
            page = reply.discard(_DRAINED_BYTES)
            if status == 416:
                return self.past_the_end(url, start)
            error = status_error(status, found, cause_in(page))
            raise after_redirect(error) if answer.has_moved and self._headers else error
        reply.modified = found.get("last-modified", "")
        content_range = found.get("content-range", "") if status == 206 else None
        reply.describe(content_range, reply.length, found.get("etag") or reply.modified)
        if answer.has_moved:
            reply.mirror = urls.server_of(answer.place)
            reply.ask_mirror = functools.partial(self._get, url, answer.place, cookies)
        return reply

    def check_route(self, url: str) -> None:
        self._proxy_for(*_parse(url).server)

    def locate(self, url: str) -> str:
        """The first address on another server that a file redirects to, or else its last on this one."""
        answer = self._follow(url, url, {}, None)
        answer.body.discard(_DRAINED_BYTES)
        if answer.status == 200 or (answer.status in REDIRECTS and "location" in answer.headers):
            return answer.place
        raise status_error(answer.status, answer.headers)

    def _follow(self, url: str, place: str, cookies: _Cookies, byte_range: str | None) -> _Answer:
        """Follow redirects from `place`. Without a `byte_range`, ask only for headers, and stop at another server."""
        origin = _parse(url)
        address = origin if place is url else _parse(place)
        for _ in range(MOST_REDIRECTS):
            has_moved = address.server != origin.server
            headers = {"user-agent": "shardmix", **address.headers}
            if not has_moved:
                headers |= origin.headers | self._headers
            headers["accept-encoding"] = "identity"
            if byte_range:
                headers["range"] = byte_range
            if jar := cookies.get(address.server):
                headers["cookie"] = "; ".join(filter(None, [headers.get("cookie"), *jar.values()]))
            connection, status, found = self._send(
                "GET" if byte_range else "HEAD", address, headers
            )
            body = _Body(connection, functools.partial(self._keep, address.server))
            if status not in self._redirects or "location" not in found:
                return _Answer(body, status, found, place, has_moved)
            for cookie in found.get("set-cookie", "").splitlines():
                cookies.setdefault(address.server, {})[cookie.partition("=")[0]] = cookie.partition(
                    ";"
                )[0]
            body.discard(_DRAINED_BYTES)
            place = redirected(
                place, found["location"].encode("latin-1").decode("utf-8", "surrogateescape")
            )
            address = _parse(place)
            if not byte_range and address.server != origin.server:
                return _Answer(body, status, found, place, True)
            count("requests")
        raise AccessDenied(f"the server redirected the request more than {MOST_REDIRECTS} times")

    def _send(
        self, method: str, address: _Address, headers: Mapping[str, str]
    ) -> tuple[Connection, int, dict[str, str]]:
        server, target = address.server, address.target
        proxy = self._proxy_for(*server)
        if proxy and not server.secure:
            target = f"http://{headers['host']}{target}"
            headers = {**headers, "proxy-authorization": proxy.login} if proxy.login else headers
        lines = [
            f"{method} {target} HTTP/1.1",
            *(f"{name}: {value}" for name, value in headers.items()),
            "",
            "",
        ]
        message = "\r\n".join(lines).encode()
        if idle := idle_connections.take(self._route(server)):
            try:
                return _exchange(idle, message)
            except Closed:  # the server has given it up
                pass
            except (
                TransientError
            ):  # it may have been cut off in silence, and then the others were too
                idle_connections.drop(self._route(server))
                raise
        tls = tls_context(self._certificates) if server.secure else None
        return _exchange(
            Connection(server.host, server.port, tls, self._network.timeout, proxy), message
        )

    def _route(self, server: _Server) -> Hashable:
        """What two connections must have in common to stand for each other."""
        return server, self._proxy_for(*server), self._certificates, self._network.timeout

    def _keep(self, server: _Server, connection: Connection) -> None:
        idle_connections.keep(self._route(server), connection, most=2 * self._network.concurrency)


def _exchange(connection: Connection, message: bytes) -> tuple[Connection, int, dict[str, str]]:
    try:
        return connection, *connection.request(message)
    except BaseException:
        connection.close()
        raise
