"""HTTP addresses, and the interface for sending one request without following its redirect."""

import abc
import base64
import functools
import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from shardmix.storage.backend import Reply
from shardmix.util import urls

_URL = re.compile(r"(?P<origin>https?://[^/?#]*)/?(?P<target>[^#]*)", re.IGNORECASE)
_UNSAFE = re.compile(r"[^\w%/:?#\[\]@!$&'()*+,;=~|^{}.-]+", re.ASCII)


class Server(NamedTuple):
    """The server of an HTTP address."""

    name: str  # as `urls.server_of` gives it. Credentials stay with the server of this name
    scheme: str
    host: str
    port: int
    host_header: str


class Address(NamedTuple):
    """A URL, taken apart for a request."""

    server: Server
    login: str | None  # the authorization header, if the URL holds a user name
    target: str  # the path and the query

    @property
    def url(self) -> str:
        """The URL without its login."""
        return f"{self.server.scheme}://{self.server.host_header}{self.target}"


class Response(NamedTuple):
    """A server's answer to one request."""

    status: int
    headers: dict[str, str]  # by lower-case name. Repeated set-cookie headers are one line each
    body: Reply
    length: int | None  # of the body, if the server says


class Transport(abc.ABC):
    """Sends single requests. Redirects and credentials are the business of `Http`."""

    @abc.abstractmethod
    def send(
        self, method: str, address: Address, headers: Mapping[str, str], is_redirect: bool
    ) -> Response:
        """Send a request, and return once the response's headers have arrived.

        Args:
            method: GET or HEAD.
            address: Where to send it. Its login is in `headers` already.
            headers: The request's headers, by lower-case name.
            is_redirect: Whether a server gave the address, so that nothing may be added to it.
        """

    @abc.abstractmethod
    def check_proxy(self, address: Address) -> None:
        """Raise `ConfigError` if the environment names a proxy that this transport cannot use."""

    @abc.abstractmethod
    def without_credentials(self) -> "Transport":
        """Return a transport with the same proxy and certificates that adds no credentials."""


@functools.lru_cache(2**10)  # about the shards of one window
def parse_address(url: str) -> Address:
    """Take a URL apart. Escape only what cannot stand in one, since more would break signatures."""
    parts = _URL.match(url)
    if parts is None:
        raise ValueError("not an HTTP address")
    server, login = _parse_origin(parts["origin"])
    target = _UNSAFE.sub(lambda found: quote(found[0], errors="surrogateescape"), parts["target"])
    return Address(server, login, f"/{target}")


@functools.lru_cache(2**8)
def _parse_origin(origin: str) -> tuple[Server, str | None]:
    parts = urlsplit(origin)
    if not parts.hostname:
        raise ValueError("not an HTTP address")
    default_port = 443 if parts.scheme == "https" else 80
    # Signatures cover the host header, and have it without the default port.
    host_header = parts.netloc.rpartition("@")[2].removesuffix(f":{default_port}")
    name = urls.server_of(f"{parts.scheme}://{host_header}")
    assert name is not None
    server = Server(
        name=name,
        scheme=parts.scheme,
        host=parts.hostname,
        port=parts.port or default_port,
        host_header=host_header.encode("idna").decode(),
    )
    return server, basic_login(parts)


def basic_login(url: SplitResult) -> str | None:
    """Return the authorization header for a URL's user and password, or None if it has no user."""
    if url.username is None:
        return None
    login = f"{unquote(url.username)}:{unquote(url.password or '')}"
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def redirect_target(url: str, location: str) -> str:
    """Resolve a Location header. `urljoin` alone would tidy it, and so break its signature."""
    if _URL.match(location):
        return location
    path, separator, query = location.partition("?")
    return urljoin(url, path) + separator + query
