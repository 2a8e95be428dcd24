"""The proxy that `http_proxy`, `https_proxy`, `all_proxy` and `no_proxy` name for a server."""

import base64
import http.client
import ipaddress
import re
import socket
import urllib.request
from typing import NamedTuple, NoReturn
from urllib.parse import SplitResult, unquote, urlsplit

from shardmix.errors import ConfigError
from shardmix.storage.faults import status_error
from shardmix.util.text import printable


def basic_login(address: SplitResult) -> str | None:
    """The value of an authorization header, for an address that holds a user's name."""
    if address.username is None:
        return None
    login = f"{unquote(address.username)}:{unquote(address.password or '')}"
    return f"Basic {base64.b64encode(login.encode()).decode()}"


class Proxy(NamedTuple):
    """An HTTP proxy. It relays plain requests, and gives a tunnel for those with TLS."""

    host: str
    port: int
    login: str | None
    url: str

    def tunnel(self, host: str, port: int, timeout: float) -> socket.socket:
        target = f"[{host}]:{port}" if ":" in host else f"{host.encode('idna').decode()}:{port}"
        login = f"proxy-authorization: {self.login}\r\n" if self.login else ""
        with socket.create_connection((self.host, self.port), timeout) as connected:
            connected.sendall(
                f"CONNECT {target} HTTP/1.1\r\nhost: {target}\r\n{login}\r\n".encode()
            )
            with http.client.HTTPResponse(connected, method="CONNECT") as reply:
                reply.begin()
            if reply.status != 200:
                status = (
                    407 if reply.status < 500 else reply.status
                )  # it is not the server that has answered
                raise status_error(
                    status, dict(reply.headers), f"the proxy answered {reply.status}"
                )
            return connected.dup()


def proxy_for(secure: bool, host: str, port: int) -> Proxy | None:
    """The proxy through which our own client reaches a server."""
    named = _named_proxy("https" if secure else "http", host, port)
    if named is None:
        return None
    named.require("http")
    try:
        address = urlsplit(named.url)
        return Proxy(address.hostname or "", address.port or 80, basic_login(address), named.url)
    except ValueError:  # its text may quote the password
        raise ConfigError(
            "the address in the proxy variables cannot be read. Percent-encode its password"
        ) from None


class NamedProxy(NamedTuple):
    """What the environment says of the way to `host`."""

    variable: str
    url: str
    host: str

    def require(self, *protocols: str) -> None:
        """Refuse a proxy that a client cannot talk to. Most clients would go around it without a word."""
        protocol = self.url.partition("://")[0].lower()
        if protocol not in protocols:
            usable = " or ".join(f"{name}://" for name in protocols)
            self.refuse(
                f"names a proxy of the kind {printable(protocol, 10)}://, which cannot be used here",
                f"Name an {usable} proxy",
            )

    def refuse(self, cause: str, cure: str) -> NoReturn:
        raise ConfigError(
            f"{self.variable} {cause}. {cure}, or allow direct requests with: "
            f"export no_proxy=$no_proxy,{printable(self.host)}"
        )


def proxy_named_for(url: str) -> NamedProxy | None:
    """The proxy that the environment has for an address of any protocol."""
    if not urllib.request.getproxies():
        return None
    address = urlsplit(url)
    port = address.port or {"http": 80, "https": 443}.get(address.scheme)
    return _named_proxy(address.scheme, address.hostname or "", port)


def _named_proxy(protocol: str, host: str, port: int | None) -> NamedProxy | None:
    known = urllib.request.getproxies()
    kind = protocol if protocol in known else "all"
    if kind not in known or _is_exempt(host, port, known.get("no")):
        return None
    url = known[kind] if "://" in known[kind] else f"http://{known[kind]}"
    return NamedProxy(f"{kind}_proxy", url, host)


def _is_exempt(host: str, port: int | None, no_proxy: str | None) -> bool:
    if no_proxy is None:
        return bool(urllib.request.proxy_bypass(host))  # macOS has a list in its own settings
    return any(
        _covers(entry, host.lower().rstrip("."), port)
        for entry in re.findall(r"[^,\s]+", no_proxy.lower())
    )


def _covers(entry: str, host: str, port: int | None) -> bool:
    """Whether an entry of `no_proxy` covers a server. It is ``*``, a domain, an address or a network, and a port."""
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
