"""An HTTP file server on loopback that can be slow, faulty or ignorant of ranges."""

import contextlib
import random
import re
import socket
import ssl
import struct
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

FAULTS = ("503", "reset", "cut", "stall")
_CHUNK = 3000


def self_signed(path, name="IP:127.0.0.1"):
    """Writes a certificate and its key into one file."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=tests"
    arguments = ["-addext", f"subjectAltName={name}", "-keyout", path.with_suffix(".key"), "-out", path]
    subprocess.run([*command.split(), *arguments], check=True, capture_output=True)
    path.write_text(path.read_text() + path.with_suffix(".key").read_text())
    return str(path)


class Request(NamedTuple):
    path: str
    query: str
    headers: dict[str, str]  # with names in lower case
    connection: socket.socket

    @property
    def is_for_shard(self):
        return self.path.endswith(".tar")


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, root, certificate=None, handler=None):
        """With `certificate`, a PEM file that also holds the key, it speaks HTTPS."""
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.root, self.url = Path(root), f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        if certificate:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(certificate)
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.latency, self.ranges = 0, True
        self.framing = "length"  # how a body's end is told: or "chunked", or "close"
        self.fault_rate, self.faults, self.stall = 0, FAULTS, 0.6
        self.faulty = ""  # the end of the paths that faults befall
        self.status = {}  # by the end of a path
        self.query = None  # the exact query string that shards need, as with a signature
        self.cookie = None  # that redirects set
        self.log = []  # the path, first byte and length of each reply with a body
        self.requests, self.connections = [], []
        self.injected = []
        self.rng = random.Random(0)
        # Rules, which are asked about each Request.
        self.holds = lambda request: False  # whether it gets no answer until `release`
        self.refuses = lambda request: None  # a status to answer with
        self.redirects = lambda request: None  # a status and a location
        self.drips = lambda request: False  # whether the body's second half comes at 20 bytes a second
        self.version_headers = lambda stat: {"ETag": f'"{stat.st_mtime_ns}"'}
        self.held, self._released = [], threading.Event()

    def process_request(self, request, address):
        self.connections.append(request)
        super().process_request(request, address)

    def handle_error(self, request, address):
        pass  # clients hang up on purpose

    def shard_log(self):
        return [entry for entry in self.log if ".tar" in entry[0] and not entry[0].endswith(".idx")]

    def bytes_sent(self, end=""):
        """The bytes of all files whose paths have this end."""
        return sum(length for path, _, length in self.log if path.endswith(end))

    def forget(self):
        """Start counting anew."""
        self.log.clear()
        self.requests.clear()

    def hold(self, request):
        self.held.append(request)
        self._released.wait()

    def wait_until_held(self, start="/"):
        """Wait until a request is held whose path has this start."""
        deadline = time.monotonic() + 120
        while not any(request.path.startswith(start) for request in self.held):
            assert time.monotonic() < deadline, f"no request for {start} was held"
            time.sleep(0.01)

    def release(self):
        self._released.set()

    def hang_up(self):
        """Close every connection, as servers do with idle ones."""
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def running(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        with self:
            try:
                yield self
            finally:
                self.release()
                self.shutdown()
                self.hang_up()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, length=0, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            if value is not None:
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def do_GET(self):
        server = self.server
        name, _, query = self.path.partition("?")
        path = server.root / unquote(name).lstrip("/")
        request = self.asked = Request(
            name, query, {key.lower(): value for key, value in self.headers.items()}, self.connection
        )
        server.requests.append(request)
        if server.holds(request):
            server.hold(request)
        time.sleep(server.latency)
        fault = (
            server.rng.choice(server.faults)
            if name.endswith(server.faulty) and server.rng.random() < server.fault_rate
            else None
        )
        server.injected += [fault] * bool(fault)
        status = next((status for end, status in server.status.items() if name.endswith(end)), None)
        status = status or server.refuses(request)
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.shutdown(socket.SHUT_RDWR)
            self.close_connection = True
        elif fault == "503" or status:
            self.reply(status or 503)
        elif redirect := server.redirects(request):
            self.reply(redirect[0], Location=redirect[1], Set_Cookie=server.cookie)
        elif server.query not in (None, query):
            self.reply(403)
        elif not path.is_file():
            self.reply(404)
        else:
            self.send_file(path, name, fault)

    def do_HEAD(self):
        self.do_GET()

    def send_file(self, path, name, fault):
        stat = path.stat()
        if self.command == "HEAD":
            return self.reply(200, stat.st_size, **self.server.version_headers(stat))
        start, end, headers = 0, stat.st_size, self.server.version_headers(stat)
        asked = self.server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if asked:
            start, end = int(asked[1]), min(end, int(asked[2]) + 1)
            if start >= end:
                return self.reply(416)
            headers["Content_Range"] = f"bytes {start}-{end - 1}/{stat.st_size}"
        framing, drips = self.server.framing, self.server.drips(self.asked)
        headers |= {"chunked": {"Transfer_Encoding": "chunked"}, "close": {"Connection": "close"}}.get(framing, {})
        length = (end - start) // 2 if fault or drips else end - start
        self.server.log.append((name, start, length))
        self.reply(206 if asked else 200, end - start if framing == "length" else None, **headers)
        with path.open("rb") as file:
            file.seek(start)
            if framing == "chunked":
                self.send_chunks(file.read(length), last=not fault)
            elif length:
                self.connection.sendfile(file, start, length)
            for _ in range(end - start - length if drips else 0):
                self.wfile.write(file.read(1))
                time.sleep(0.05)
        if fault:
            time.sleep(self.server.stall if fault == "stall" else 0.02)
            self.close_connection = True

    def send_chunks(self, data, last):
        """With an extension and a trailer, which are rare but allowed."""
        chunks = (data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK))
        self.wfile.write(b"".join(b"%X;note=1\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks))
        if last:
            time.sleep(0.005)  # so that a client has the whole body before it learns of the end
            self.wfile.write(b"0\r\nX-Trailer: 1\r\n\r\n")
