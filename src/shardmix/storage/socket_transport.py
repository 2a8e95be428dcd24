"""Sends HTTP requests over our own connections, which are kept open between requests."""

import functools
from collections.abc import Hashable, Mapping

from shardmix.config.storage import Network
from shardmix.storage import idle_connections
from shardmix.storage.backend import Reply
from shardmix.storage.certificates import trusted
from shardmix.storage.connection import Connection, ConnectionClosed
from shardmix.storage.faults import TransientError
from shardmix.storage.proxy import proxy_for
from shardmix.storage.transport import Address, Response, Transport


class SocketTransport(Transport):
    """The fast transport, for requests that need no options besides headers.

    Args:
        network: The timeout, and the concurrency that bounds the idle connections.
        certificates: A file or folder of authorities to trust, in place of the system's.
    """

    def __init__(self, network: Network, certificates: str | None = None) -> None:
        self._timeout = network.timeout
        self._max_idle = 2 * network.concurrency
        self._certificates = certificates
        self._proxy_for = functools.cache(proxy_for)

    def check_proxy(self, address: Address) -> None:
        self._proxy_for(address.server)

    def without_credentials(self) -> Transport:
        return self

    def send(
        self, method: str, address: Address, headers: Mapping[str, str], is_redirect: bool
    ) -> Response:
        server = address.server
        proxy = self._proxy_for(server)
        target = address.target
        all_headers = {"user-agent": "shardmix", "host": server.host_header, **headers}
        if proxy and server.scheme == "http":  # HTTPS goes through a tunnel instead
            target = f"http://{all_headers['host']}{target}"
            if proxy.login:
                all_headers["proxy-authorization"] = proxy.login
        header_lines = "".join([f"{name}: {value}\r\n" for name, value in all_headers.items()])
        message = f"{method} {target} HTTP/1.1\r\n{header_lines}\r\n".encode()

        route = (server, proxy, self._certificates, self._timeout)
        if idle := idle_connections.take(route):
            try:
                return self._exchange(idle, route, message)
            except ConnectionClosed:  # the server closed it while it was idle
                pass
            except TransientError:  # it may have been cut off silently, and the others with it
                idle_connections.drop(route)
                raise
        trust = trusted(self._certificates) if server.scheme == "https" else None
        connection = Connection(server.host, server.port, trust, self._timeout, proxy)
        return self._exchange(connection, route, message)

    def _exchange(self, connection: Connection, route: Hashable, message: bytes) -> Response:
        try:
            status, headers = connection.request(message)
        except BaseException:
            connection.close()
            raise
        body = _ConnectionReply(connection, route, self._max_idle)
        return Response(status, headers, body, connection.length)


class _ConnectionReply(Reply):
    """A reply that is read from a connection. Closing it keeps the connection for reuse."""

    def __init__(self, connection: Connection, route: Hashable, max_idle: int) -> None:
        super().__init__(0, 0, None)
        self._connection: Connection | None = connection
        self._route = route
        self._max_idle = max_idle

    def read(self, size: int) -> bytes:
        return self._connection.read(size) if self._connection else b""

    def read_into(self, buffer: memoryview) -> memoryview:
        filled = self._connection.read_into(buffer) if self._connection else 0
        return buffer[:filled]

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is None:
            return
        if connection.finish():
            idle_connections.keep(self._route, connection, self._max_idle)
        else:
            connection.close()
