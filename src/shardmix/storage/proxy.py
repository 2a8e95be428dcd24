"""The proxy that `http_proxy`, `https_proxy`, `all_proxy` and `no_proxy` name for a server."""

import http.client
import ipaddress
import re
import socket
import urllib.request
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn
from urllib.parse import urlsplit

from shardmix.errors import ConfigError
from shardmix.storage.connecting import connect
from shardmix.storage.faults import status_error
from shardmix.storage.transport import Server, basic_login
from shardmix.util import urls
from shardmix.util.text import printable

PROXY_VARIABLES = (
    *("http_proxy", "https_proxy", "all_proxy", "no_proxy"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
)
_PROTOCOLS_WITHOUT_NETWORK = (
    "memory",
    "file",
    "local",
    "data",
    "zip",
    "tar",
    "libarchive",
    "dir",
    "reference",
)
_PROTOCOLS_OVER_HTTPS = ("s3", "gs", "az", "hf")


class Proxy(NamedTuple):
    """An HTTP proxy for our own connections. It relays plain requests, and tunnels TLS."""

    host: str
    port: int
    login: str | None

    def tunnel(self, host: str, port: int, timeout: float) -> socket.socket:
        """Return a socket that the proxy has connected to a server, by HTTP's CONNECT."""
        target = f"[{host}]:{port}" if ":" in host else f"{host.encode('idna').decode()}:{port}"
        login = f"proxy-authorization: {self.login}\r\n" if self.login else ""
        request = f"CONNECT {target} HTTP/1.1\r\nhost: {target}\r\n{login}\r\n"
        with connect(self.host, self.port, timeout) as connected:
            connected.sendall(request.encode())
            with http.client.HTTPResponse(connected, method="CONNECT") as reply:
                reply.begin()
            if reply.status != 200:
                # The proxy's 403 or 404 must not pass for the server's word on a file.
                status = 407 if reply.status < 500 else reply.status
                cause = f"the proxy answered {reply.status}"
                raise status_error(status, dict(reply.headers), cause)
            return connected.dup()


class NamedProxy(NamedTuple):
    """The proxy that an environment variable names for `host`. It may be of any kind."""

    variable: str
    url: str
    host: str

    def require(self, *protocols: str) -> None:
        """Refuse a proxy that a client cannot talk to. Most clients would silently bypass it."""
        protocol = self.url.partition("://")[0].lower()
        if protocol not in protocols:
            usable = " or ".join(f"{name}://" for name in protocols)
            kind = printable(protocol, 10)
            self.refuse(
                f"names a proxy of the kind {kind}://, which cannot be used here",
                f"Name an {usable} proxy",
            )

    def refuse(self, cause: str, cure: str) -> NoReturn:
        """Raise `ConfigError`, with `no_proxy` as a second cure. `cause` follows the variable."""
        raise ConfigError(
            f"{self.variable} {cause}. {cure}, or allow direct requests with: "
            f"export no_proxy=$no_proxy,{printable(self.host)}"
        )


def proxy_for(server: Server) -> Proxy | None:
    """Return the proxy through which our own connections reach a server."""
    named = _named_proxy(server.scheme, server.host, server.port)
    if named is None:
        return None
    named.require("http")
    try:
        address = urlsplit(named.url)
        return Proxy(address.hostname or "", address.port or 80, basic_login(address))
    except ValueError:  # its text may quote the password
        raise ConfigError(
            "the address in the proxy variables cannot be read. Percent-encode its password"
        ) from None


def proxy_named_for(url: str) -> NamedProxy | None:
    """Return the proxy that the environment has for an address of any protocol."""
    if not urllib.request.getproxies():
        return None
    address = urlsplit(url)
    port = address.port or {"http": 80, "https": 443}.get(address.scheme)
    return _named_proxy(address.scheme, address.hostname or "", port)


def require_proxy_for_filesystem(url: str, options: Mapping[str, Any]) -> None:
    """Refuse an address if the environment has a proxy that its filesystem would bypass.

    Those that speak HTTP read only `http_proxy` and `https_proxy`, and know only http:// proxies.
    """
    family = urls.protocol_family(url)
    if family in _PROTOCOLS_WITHOUT_NETWORK or "proxy" in options.get("session_kwargs", {}):
        return
    if family in _PROTOCOLS_OVER_HTTPS:  # in a chain, where its endpoint is not known
        url = "https://" + url.partition("://")[2]
    proxy = proxy_named_for(url)
    if proxy is None:
        return
    protocol = url.partition("://")[0]
    if not urls.is_http(url):
        proxy.refuse(
            f"is set, but the client for {protocol}:// may not use that proxy",
            f"Unset {proxy.variable}",
        )
    proxy.require("http")
    if proxy.variable == "all_proxy":
        proxy.refuse(
            "is set, but this storage's client does not read it",
            f"Run export {protocol}_proxy=$all_proxy",
        )


def _named_proxy(protocol: str, host: str, port: int | None) -> NamedProxy | None:
    proxies = urllib.request.getproxies()
    kind = protocol if protocol in proxies else "all"
    if kind not in proxies or _is_exempt(host, port, proxies.get("no")):
        return None
    url = proxies[kind] if "://" in proxies[kind] else f"http://{proxies[kind]}"
    return NamedProxy(f"{kind}_proxy", url, host)


def _is_exempt(host: str, port: int | None, no_proxy: str | None) -> bool:
    if no_proxy is None:
        return bool(urllib.request.proxy_bypass(host))  # macOS has a list in its own settings
    entries = re.findall(r"[^,\s]+", no_proxy.lower())
    return any(_covers(entry, host.lower().rstrip("."), port) for entry in entries)


def _covers(entry: str, host: str, port: int | None) -> bool:
    """Return whether an entry of `no_proxy` covers a server.

    An entry is ``*``, a domain, an IP address or a network, and may end in a port.
    """
    if with_port := re.fullmatch(r"(\[.*\]|[^:]*):(\d+)", entry):
        if int(with_port[2]) != port:
            return False
        entry = with_port[1]
    if entry == "*":
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        domain = entry.removeprefix("*.").strip(".")
        return host == domain or host.endswith(f".{domain}")
    try:
        return address in ipaddress.ip_network(re.sub(r"[\[\]]", "", entry), strict=False)
    except ValueError:
        return False
