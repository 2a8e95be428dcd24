"""One HTTP/1.1 connection that sends GET requests and reads their replies.

It is our own because a reader makes thousands of requests a second under one GIL, and Python's
HTTP clients spend several times as long on each (docs/performance.md). A request gives up the GIL
about three times: to send, to wait for the headers, and to wait for the rest of the body.
"""

import io
import socket
import ssl
import struct
from typing import Any

from shardmix.errors import StorageError
from shardmix.storage import tls_relay
from shardmix.storage.connecting import connect
from shardmix.storage.deadline import POLL_SECONDS, Deadline
from shardmix.storage.faults import TransientError
from shardmix.storage.proxy import Proxy
from shardmix.storage.tls_relay_program import Trust, context_for, is_plain_close

_BUFFER_BYTES = 2**15  # a reply below this size takes one system call
_MAX_LINE_BYTES, _MAX_HEADERS = 2**16, 256
_MALFORMED = "the server's reply is not HTTP"


class ConnectionClosed(TransientError):
    """The server closed the connection instead of answering, as servers do with idle ones."""


class _Socket(io.RawIOBase):
    """A socket as a file that keeps to a deadline.

    A fault looks like the file's end and is kept in `fault`, so that a buffered read still gives
    the bytes before it.
    """

    def __init__(self, connected: socket.socket, deadline: Deadline, is_relayed: bool) -> None:
        self.socket = connected
        self._deadline = deadline
        self._is_relayed = is_relayed
        self._has_ended = False
        self.fault: Exception | None = None
        self._position = 0
        self.promised_until = 0  # the server has said that it will send the bytes up to here
        if isinstance(connected, ssl.SSLSocket):
            connected.settimeout(POLL_SECONDS)
            self._wait_for_all = 0
        else:
            # With a blocking socket and the kernel's timeouts, one call fills a whole buffer,
            # without waking Python for each packet.
            connected.settimeout(None)
            timeval = struct.pack("ll", 0, int(POLL_SECONDS * 1e6))
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                connected.setsockopt(socket.SOL_SOCKET, option, timeval)
            self._wait_for_all = int(socket.MSG_WAITALL)
        # A dead relay must not end a program that has restored the default action of SIGPIPE.
        self._send_flags = int(socket.MSG_NOSIGNAL) if is_relayed else 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def send(self, message: bytes) -> None:
        """Send all of a message."""
        self.socket.sendall(message, self._send_flags)

    def readinto(self, buffer: Any) -> int:
        while not self._has_ended:
            try:
                self._deadline.check()
                return self._receive(buffer)
            except (BlockingIOError, TimeoutError):
                continue
            except Exception as fault:
                self._has_ended = True
                self.fault = None if is_plain_close(fault) else fault.with_traceback(None)
        return 0

    def _receive(self, buffer: Any) -> int:
        promised = min(len(buffer), self.promised_until - self._position)
        if promised > 0:
            size = self.socket.recv_into(buffer, promised, self._wait_for_all)
        else:
            size = self.socket.recv_into(buffer)
        self._position += size
        self._deadline.received(size)
        if not size:
            if self._is_relayed:
                self.fault = tls_relay.fault_of(self.socket, self._deadline)
            self._has_ended = True
        return size

    def close(self) -> None:
        self.socket.close()
        super().close()


class Connection:
    """A connection to a server, directly or through a proxy.

    Call `request`, then `read` until the body ends. After `finish`, the next request may follow.

    Args:
        host: The server's name or IP address.
        port: The server's port.
        trust: The authorities for HTTPS, or None for HTTP.
        timeout: The seconds for connecting, and for each `Deadline`.
        proxy: The proxy to go through, if any.
    """

    def __init__(
        self, host: str, port: int, trust: Trust | None, timeout: float, proxy: Proxy | None
    ) -> None:
        if proxy and trust:
            connected = proxy.tunnel(host, port, timeout)
        elif proxy:
            connected = connect(proxy.host, proxy.port, timeout)
        else:
            connected = connect(host, port, timeout)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        relayed = None
        if trust:
            with connected:  # either way, TLS takes it over
                relayed = tls_relay.hand_over(connected, host, trust)
                # With ragged ends suppressed, a reset could pass for the end of a reply.
                connected = relayed or context_for(trust).wrap_socket(
                    connected, server_hostname=host, suppress_ragged_eofs=False
                )
        self._deadline = Deadline(timeout)
        self._socket = _Socket(connected, self._deadline, is_relayed=relayed is not None)
        self._file = io.BufferedReader(self._socket, _BUFFER_BYTES)
        # The bytes left of the body or its current chunk. None if it lasts until the server closes.
        self._remaining: int | None = 0
        self._chunks_follow = False
        self._stays_open = False
        self.length: int | None = None  # of the body, if the server says

    def request(self, message: bytes) -> tuple[int, dict[str, str]]:
        """Send a request, and return the reply's status and its headers by lower-case name."""
        self._deadline.restart()
        self._stays_open = False
        try:
            self._socket.send(message)
            line = self._read_line()
        except (ConnectionError, ssl.SSLEOFError, EOFError):
            raise ConnectionClosed("the server closed the connection") from None
        while True:
            version, _, rest = line.partition(" ")
            if not version.startswith("HTTP/1.") or not rest[:3].isdecimal():
                raise TransientError(_MALFORMED)
            status = int(rest[:3])
            headers = self._read_headers()
            if status >= 200:  # lower ones only announce the real reply
                break
            line = self._read_line()
        has_body = status not in (204, 304) and not message.startswith(b"HEAD ")
        self._chunks_follow = has_body and "chunked" in headers.get("transfer-encoding", "").lower()
        length = headers.get("content-length", "") if has_body else "0"
        self.length = int(length) if length.isdecimal() and not self._chunks_follow else None
        self._remaining = 0 if self._chunks_follow else self.length
        self._expect(self._remaining or 0)
        will_close = "close" in headers.get("connection", "").lower()
        self._stays_open = version == "HTTP/1.1" and not will_close
        return status, headers

    def _expect(self, size: int) -> None:
        """Let the socket wait for the next `size` bytes in one call."""
        self._socket.promised_until = self._file.tell() + size

    def _read_line(self) -> str:
        line = self._file.readline(_MAX_LINE_BYTES)
        if not line.endswith(b"\n"):
            if self._socket.fault:
                raise self._socket.fault
            raise TransientError(_MALFORMED) if line else EOFError("the reply was cut short")
        return line.decode("latin-1").rstrip("\r\n")

    def _read_headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        for _ in range(_MAX_HEADERS):
            if not (line := self._read_line()):
                return headers
            name, _, value = line.partition(":")
            name = name.lower()
            if name == "set-cookie" and name in headers:
                headers[name] += "\n" + value.strip()
            else:
                headers[name] = value.strip()
        raise TransientError(_MALFORMED)

    def read(self, size: int) -> bytes:
        """Return up to `size` bytes of the body, and none at its end.

        After a fault, the bytes that came before it are returned, and the next call raises.
        """
        size = self._begin_read(size)
        data = self._file.read(size)
        self._end_read(len(data), size)
        return data

    def read_into(self, buffer: memoryview) -> int:
        """Like `read`, but the bytes go into `buffer`, and their number is returned."""
        size = self._begin_read(len(buffer))
        return self._end_read(self._file.readinto(buffer[:size]), size)

    def _begin_read(self, size: int) -> int:
        """Return how many of `size` bytes belong to the body or its current chunk."""
        self._deadline.restart()  # the time since the last read was not the server's
        if self._remaining == 0 and self._chunks_follow:
            self._start_chunk()
        return size if self._remaining is None else min(size, self._remaining)

    def _end_read(self, received: int, expected: int) -> int:
        """Count the bytes of a read and return their number. Raise if the body was cut short."""
        if expected and not received and (self._socket.fault or self._remaining):
            raise self._socket.fault or TransientError("the reply was cut short")
        if self._remaining is not None:
            self._remaining -= received
        return received

    def _start_chunk(self) -> None:
        line = self._read_line() or self._read_line()  # the chunk before ends with an empty line
        digits = line.partition(";")[0].strip()
        if not digits or digits.strip("0123456789abcdefABCDEF"):
            raise TransientError(_MALFORMED)
        self._remaining = int(digits, 16)
        self._expect(self._remaining)
        if not self._remaining:
            self._read_headers()
            self._chunks_follow = False

    def finish(self) -> bool:
        """Return whether the reply was read to its end, so that another request may follow."""
        if self._remaining != 0 or not self._stays_open:
            return False
        try:
            return not self.read(1)  # a chunked body has its closing chunk still to come
        except (OSError, EOFError, TransientError, StorageError):
            return False

    def close(self) -> None:
        self._file.close()
