"""One HTTP/1.1 connection that sends GET requests and reads their replies.

It is our own because a reader makes thousands of requests a second under one GIL, and Python's HTTP clients spend
several times as long on each (docs/performance.md).
"""

import io
import socket
import ssl
import struct
from typing import Any

from shardmix.errors import StorageError
from shardmix.storage.deadline import POLL_SECONDS, Deadline
from shardmix.storage.faults import TransientError
from shardmix.storage.proxy import Proxy

_BUFFER = 2**15  # a reply below this size takes one system call
_LONGEST_LINE, _MOST_HEADERS = 2**16, 256
_MALFORMED = "the server's reply is not HTTP"


class Closed(TransientError):
    """The server closed the connection instead of answering, as servers do with idle ones."""


class _Socket(io.RawIOBase):
    """A socket as a file that keeps to a deadline.

    A fault looks like the file's end and is kept in `fault`, so that a buffered read gives the bytes before it.
    """

    def __init__(self, connected: socket.socket, deadline: Deadline) -> None:
        self.socket, self._deadline = connected, deadline
        self.fault: Exception | None = None
        self._wait_for_all = 0
        if isinstance(connected, ssl.SSLSocket):
            connected.settimeout(POLL_SECONDS)
        else:  # the kernel then fills a whole buffer in one call, without waking Python for each packet
            connected.settimeout(None)
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                connected.setsockopt(
                    socket.SOL_SOCKET, option, struct.pack("ll", 0, int(POLL_SECONDS * 1e6))
                )
            self._wait_for_all = int(socket.MSG_WAITALL)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        flags = (
            self._wait_for_all if len(buffer) > _BUFFER else 0
        )  # only a body's own bytes bypass the buffer
        while self.fault is None:
            try:
                self._deadline.check()
                size = self.socket.recv_into(buffer, len(buffer), flags)
            except (BlockingIOError, TimeoutError):
                continue
            except Exception as fault:
                self.fault = fault.with_traceback(None)
            else:
                self._deadline.received(size)
                return size
        return 0

    def close(self) -> None:
        self.socket.close()
        super().close()


class Connection:
    """Call `request`, then `read` until the body ends. After `finish`, the next request may follow."""

    def __init__(
        self, host: str, port: int, tls: ssl.SSLContext | None, timeout: float, proxy: Proxy | None
    ) -> None:
        if proxy and tls:
            connected = proxy.tunnel(host, port, timeout)
        else:
            connected = socket.create_connection(
                (proxy.host, proxy.port) if proxy else (host, port), timeout
            )
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            connected = tls.wrap_socket(connected, server_hostname=host)
        self._deadline = Deadline(timeout)
        self._socket = _Socket(connected, self._deadline)
        self._file = io.BufferedReader(self._socket, _BUFFER)
        self._left: int | None = (
            0  # of the body or its present chunk. None if the body lasts until the server closes
        )
        self._chunks_follow = self._stays_open = False
        self.length: int | None = None  # of the body, if the server says

    def request(self, message: bytes) -> tuple[int, dict[str, str]]:
        """Send a request, and return the reply's status and its headers, by their names in lower case."""
        self._deadline.restart()
        self._stays_open = False
        try:
            self._socket.socket.sendall(message)
            line = self._line()
        except (ConnectionError, ssl.SSLEOFError, EOFError):
            raise Closed("the server closed the connection") from None
        while True:
            version, _, rest = line.partition(" ")
            if not version.startswith("HTTP/1.") or not rest[:3].isdecimal():
                raise TransientError(_MALFORMED)
            status, headers = int(rest[:3]), self._headers()
            if status >= 200:  # lower ones only announce the real reply
                break
            line = self._line()
        has_body = status not in (204, 304) and not message.startswith(b"HEAD ")
        self._chunks_follow = has_body and "chunked" in headers.get("transfer-encoding", "").lower()
        length = headers.get("content-length", "") if has_body else "0"
        self.length = int(length) if length.isdecimal() and not self._chunks_follow else None
        self._left = 0 if self._chunks_follow else self.length
        self._stays_open = (
            version == "HTTP/1.1" and "close" not in headers.get("connection", "").lower()
        )
        return status, headers

    def _line(self) -> str:
        line = self._file.readline(_LONGEST_LINE)
        if not line.endswith(b"\n"):
            raise self._socket.fault or (
                TransientError(_MALFORMED) if line else EOFError("the reply was cut short")
            )
        return line.decode("latin-1").rstrip("\r\n")

    def _headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        for _ in range(_MOST_HEADERS):
            if not (line := self._line()):
                return headers
            name, _, value = line.partition(":")
            name, value = name.lower(), value.strip()
            headers[name] = (
                f"{headers[name]}\n{value}" if name == "set-cookie" and name in headers else value
            )
        raise TransientError(_MALFORMED)

    def read(self, size: int) -> bytes:
        """Up to `size` bytes of the body, and none at its end. Those before a fault come first, then the fault."""
        size = self._readable(size)
        data = self._file.read(size)
        self._count(len(data), size)
        return data

    def read_into(self, room: memoryview) -> int:
        """Like `read`, but the bytes go into `room`, and their number is returned."""
        size = self._readable(len(room))
        return self._count(self._file.readinto(room[:size]), size)

    def _readable(self, size: int) -> int:
        """How many of so many bytes belong to the body or its present chunk."""
        self._deadline.restart()  # the time since the last read was not the server's
        if self._left == 0 and self._chunks_follow:
            self._start_chunk()
        return size if self._left is None else min(size, self._left)

    def _count(self, received: int, expected: int) -> int:
        if expected and not received and (self._socket.fault or self._left):
            raise self._socket.fault or TransientError("the reply was cut short")
        if self._left is not None:
            self._left -= received
        return received

    def _start_chunk(self) -> None:
        line = self._line() or self._line()  # the chunk before ends with an empty line
        digits = line.partition(";")[0].strip()
        if not digits or digits.strip("0123456789abcdefABCDEF"):
            raise TransientError(_MALFORMED)
        self._left = int(digits, 16)
        if not self._left:
            self._headers()
            self._chunks_follow = False

    def finish(self) -> bool:
        """Whether the reply was read to its end, and the connection can serve another request."""
        if self._left != 0 or not self._stays_open:
            return False
        try:
            return not self.read(1)  # a chunked body has its closing chunk still to come
        except (OSError, EOFError, TransientError, StorageError):
            return False

    def close(self) -> None:
        self._file.close()
