"""The proxy that `http_proxy`, `https_proxy`, `all_proxy` and `no_proxy` name for a server."""

import base64
import http.client
import socket
import urllib.request
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from shardmix.errors import ConfigError
from shardmix.storage.base import warn_once
from shardmix.storage.faults import status_error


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
            connected.sendall(f"CONNECT {target} HTTP/1.1\r\nhost: {target}\r\n{login}\r\n".encode())
            with http.client.HTTPResponse(connected, method="CONNECT") as reply:
                reply.begin()
            if reply.status != 200:
                status = 407 if reply.status < 500 else reply.status  # it is not the server that has answered
                raise status_error(status, dict(reply.headers), f"the proxy answered {reply.status}")
            return connected.dup()


def proxy_for(secure: bool, host: str, port: int) -> Proxy | None:
    known = urllib.request.getproxies()
    url = known.get("https" if secure else "http") or known.get("all")
    if not url or urllib.request.proxy_bypass(f"{host}:{port}"):
        return None
    url = url if "://" in url else f"http://{url}"
    if not url.lower().startswith("http://"):
        warn_once("proxy", "only http:// proxies are supported, so the one in the proxy variables is not used")
        return None
    try:
        address = urlsplit(url)
        return Proxy(address.hostname or "", address.port or 80, basic_login(address), url)
    except ValueError:  # its text may quote the password
        raise ConfigError("the address in the proxy variables cannot be read. Percent-encode its password") from None
