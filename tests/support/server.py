"""An HTTP file server on loopback that can be slow, faulty or ignorant of ranges."""

import contextlib
import random
import re
import socket
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

FAULTS = ("503", "reset", "cut", "stall")


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.url = Path(root), f"http://127.0.0.1:{self.server_port}"
        self.latency, self.ranges = 0, True
        self.fault_rate, self.faults, self.stall = 0, FAULTS, 0.6
        self.faulty = ""  # the end of the paths that faults befall
        self.status = {}  # by the end of a path
        self.query = None  # the exact query string that shards need, as with a signature
        self.log = []  # the path, first byte and length of each reply with a body
        self.injected = []
        self.rng = random.Random(0)

    def handle_error(self, request, address):
        pass  # clients hang up on purpose

    def shard_log(self):
        return [entry for entry in self.log if ".tar" in entry[0] and not entry[0].endswith(".idx")]

    @contextlib.contextmanager
    def running(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        with self:
            yield self
            self.shutdown()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, length=0, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def do_GET(self):
        server = self.server
        name, _, query = self.path.partition("?")
        path = server.root / unquote(name).lstrip("/")
        time.sleep(server.latency)
        fault = (
            server.rng.choice(server.faults)
            if name.endswith(server.faulty) and server.rng.random() < server.fault_rate
            else None
        )
        server.injected += [fault] * bool(fault)
        status = next((status for end, status in server.status.items() if name.endswith(end)), None)
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.shutdown(socket.SHUT_RDWR)
            self.close_connection = True
        elif fault == "503" or status:
            self.reply(status or 503)
        elif server.query not in (None, query):
            self.reply(403)
        elif not path.is_file():
            self.reply(404)
        else:
            self.send_file(path, name, fault)

    def send_file(self, path, name, fault):
        stat = path.stat()
        start, end, headers = 0, stat.st_size, {"ETag": f'"{stat.st_mtime_ns}"'}
        asked = self.server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if asked:
            start, end = int(asked[1]), min(end, int(asked[2]) + 1)
            if start >= end:
                return self.reply(416)
            headers["Content_Range"] = f"bytes {start}-{end - 1}/{stat.st_size}"
        self.reply(206 if asked else 200, end - start, **headers)
        length = (end - start) // 2 if fault else end - start
        self.server.log.append((name, start, length))
        if length:
            with path.open("rb") as file:
                self.connection.sendfile(file, start, length)
        if fault:
            time.sleep(self.server.stall if fault == "stall" else 0.02)
            self.close_connection = True
