"""The program of the TLS relay, which `tls_relay.py` starts and describes.

It runs as a script and imports only the standard library, so that it is small and starts quickly.
"""

import contextlib
import functools
import json
import os
import resource
import select
import socket
import ssl
import sys
from typing import Any, NamedTuple

READY = b"ready"
MAX_MESSAGE_BYTES = 2**15
OPENSSL_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
# A fault is reported as the first of these types that it has.
FAULT_TYPES = (
    ssl.SSLCertVerificationError,
    ssl.SSLEOFError,
    ssl.SSLError,
    ConnectionError,
    OSError,
)
_RECORD_BYTES = 2**14  # the most that one TLS record holds
_BATCH_BYTES = 2**17  # the most that is decrypted for one connection before the next has its turn
_PARENT_CHECK_SECONDS = 0.5


class Trust(NamedTuple):
    """The certificate authorities that a connection trusts. Each path is a file or a folder."""

    only: str | None  # takes the place of the system's authorities
    added: tuple[str, ...]
    variables: tuple[str | None, ...]  # the values of the `OPENSSL_VARIABLES`


@functools.lru_cache(8)  # loading a bundle is slow
def context_for(trust: Trust) -> ssl.SSLContext:
    """Return a context that checks servers. The environment must have `trust.variables`."""
    context = ssl.create_default_context(**(as_keyword(trust.only) if trust.only else {}))
    for path in trust.added:
        context.load_verify_locations(**as_keyword(path))
    return context


def as_keyword(path: str) -> dict[str, Any]:
    """Return the keyword by which `ssl` takes a file or folder of authorities."""
    return {"capath": path} if os.path.isdir(path) else {"cafile": path}


class _Relay:
    """Serves all links of one parent, in one thread."""

    def __init__(self, control: socket.socket) -> None:
        self.buffer = memoryview(bytearray(_BATCH_BYTES))
        self._control = control
        self._epoll = select.epoll()
        self._epoll.register(control, select.EPOLLIN)
        self._watched: dict[int, tuple[_Link, int]] = {}  # by descriptor, with the events awaited

    def run(self, parent: int) -> None:
        """Serve until the parent ends. Its children may keep the control socket open after that."""
        control = self._control.fileno()
        while os.getppid() == parent:
            ready = dict(self._epoll.poll(_PARENT_CHECK_SECONDS))
            for descriptor, events in ready.items():
                if watched := self._watched.get(descriptor):
                    watched[0].on_ready(descriptor, events)
            # A new link may reuse the descriptors of a closed one, so it must miss these events.
            if control in ready and not self._add_link():
                return

    def watch(self, link: "_Link", connected: socket.socket, events: int) -> None:
        """Call a link when one of its sockets has any of `events`. With 0, forget the socket."""
        descriptor = connected.fileno()
        _, old_events = self._watched.get(descriptor, (link, 0))
        if events == old_events:
            return
        if old_events:
            self._epoll.unregister(descriptor)
            del self._watched[descriptor]
        if events:
            self._epoll.register(descriptor, events)
            self._watched[descriptor] = (link, events)

    def _add_link(self) -> bool:
        """Take the parent's next connection. Return False if it has closed the control socket."""
        message, descriptors, _, _ = socket.recv_fds(self._control, MAX_MESSAGE_BYTES, 2)
        if not message:
            return False
        sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors]
        # Fewer arrive at the limit of open files, and the parent then retries.
        if len(sockets) == 2:
            host, (only, added, variables) = json.loads(message)
            _Link(self, *sockets).start(host, Trust(only, tuple(added), tuple(variables)))
        return True


class _Link:
    """One connection: plain bytes to and from the parent (the client), and TLS with the server.

    The server is read only while the client has taken all earlier bytes, so a link holds at most
    one batch.
    """

    def __init__(self, relay: _Relay, client: socket.socket, server: socket.socket) -> None:
        client.setblocking(False)
        server.setblocking(False)
        self._relay = relay
        self._client = client
        self._server = server
        self._tls: ssl.SSLSocket | None = None  # None again once the server's side has ended
        self._is_verified = False
        self._server_events = select.EPOLLIN  # what TLS waits for
        self._unsent_request = b""
        self._unsent_reply = b""
        self._fault: Exception | None = None

    def start(self, host: str, trust: Trust) -> None:
        """Begin the handshake."""
        try:
            _set_openssl_variables(trust)
            self._server = self._tls = context_for(trust).wrap_socket(
                self._server,
                server_hostname=host,
                do_handshake_on_connect=False,
                suppress_ragged_eofs=False,
            )
        except (OSError, ValueError) as fault:
            self._end(fault)
        self.on_ready(self._server.fileno(), 0)

    def on_ready(self, descriptor: int, events: int) -> None:
        """Move all bytes that can move now that one of the two sockets is ready."""
        try:
            if descriptor == self._client.fileno() and events != select.EPOLLOUT:
                self._read_client()
                self._talk_to_server(reads=False)
            elif self._unsent_reply:
                self._send_reply(self._unsent_reply)
            else:
                self._talk_to_server(reads=True)
            if not self._tls and not self._unsent_reply:
                self._client.shutdown(socket.SHUT_WR)
        except (OSError, EOFError):  # the client is done with this connection
            self._close()
            return
        if self._unsent_reply:
            self._watch(select.EPOLLIN | select.EPOLLOUT, 0)
        else:
            self._watch(select.EPOLLIN, self._server_events if self._tls else 0)

    def _read_client(self) -> None:
        """Take a request, or the socket with which a client asks why its bytes have ended."""
        request, descriptors, _, _ = socket.recv_fds(self._client, MAX_MESSAGE_BYTES, 1)
        if descriptors:
            with socket.socket(fileno=descriptors[0]) as asker:
                asker.send(_described(self._fault))
        if descriptors or not request:
            raise EOFError
        self._unsent_request += request

    def _talk_to_server(self, reads: bool) -> None:
        """Go on with the handshake, then with the request, and then with the reply if `reads`."""
        if (tls := self._tls) is None:
            return
        buffer = self._relay.buffer
        filled = 0
        self._server_events = select.EPOLLIN
        try:
            if not self._is_verified:
                tls.do_handshake()
                self._is_verified = True
            while self._unsent_request:
                self._unsent_request = self._unsent_request[tls.send(self._unsent_request) :]
            # With room for a whole record, OpenSSL keeps back no bytes that epoll would miss.
            while reads and filled + _RECORD_BYTES <= len(buffer):
                # Given a buffer, `read` returns a count. Its stub knows only of bytes.
                size: int = tls.read(_RECORD_BYTES, buffer[filled:])  # type: ignore[assignment]
                if not size:
                    self._end(None)
                    break
                filled += size
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLWantWriteError:
            self._server_events = select.EPOLLOUT
        except OSError as fault:
            self._end(None if self._is_verified and is_plain_close(fault) else fault)
        if filled:
            self._send_reply(buffer[:filled])

    def _send_reply(self, data: bytes | memoryview) -> None:
        try:
            sent = self._client.send(data)
        except BlockingIOError:
            sent = 0
        self._unsent_reply = bytes(data[sent:])

    def _watch(self, client_events: int, server_events: int) -> None:
        self._relay.watch(self, self._client, client_events)
        self._relay.watch(self, self._server, server_events)

    def _end(self, fault: Exception | None) -> None:
        """Close the server's side. The client still gets the bytes that came before."""
        self._fault = fault
        self._tls = None
        self._relay.watch(self, self._server, 0)
        self._server.close()

    def _close(self) -> None:
        self._watch(0, 0)
        self._server.close()
        self._client.close()


def _set_openssl_variables(trust: Trust) -> None:
    """Follow the parent's environment, which may have changed since it started this process."""
    for name, value in zip(OPENSSL_VARIABLES, trust.variables):
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def is_plain_close(fault: Exception) -> bool:
    """Return whether the server has only closed without TLS's closing alert, as many do."""
    if not isinstance(fault, ssl.SSLEOFError):
        return False
    # With OpenSSL 3, some Pythons raise this for a reset too, but then without a reason.
    return ssl.OPENSSL_VERSION_INFO < (3,) or fault.reason is not None


def _described(fault: Exception | None) -> bytes:
    """Return a fault's number in `FAULT_TYPES`, its errno and its text as JSON, or else null."""
    if fault is None:
        return b"null"
    if not isinstance(fault, OSError):
        fault = OSError(0, str(fault))
    number = [isinstance(fault, fault_type) for fault_type in FAULT_TYPES].index(True)
    return json.dumps([number, fault.errno, fault.strerror or str(fault)]).encode()


def main() -> None:
    """Serve the process whose id is the argument. Standard input is the control socket."""
    parent = int(sys.argv[1])
    if os.getppid() != parent:
        return
    # Each connection has two descriptors here, and only one in the parent.
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    control = socket.socket(fileno=0)
    relay = _Relay(control)
    control.send(READY)
    relay.run(parent)


if __name__ == "__main__":
    main()
