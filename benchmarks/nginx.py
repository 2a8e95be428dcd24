"""A fast server on loopback for the remote benchmarks, which also counts what it is asked for.

It serves a folder over HTTPS and as path-style S3, where each folder at the top is a bucket and signatures are ignored.
It speaks TLS 1.3 with AES-128-GCM, and clients verify its self-made certificate. One port has plain HTTP.
"""

import contextlib
import http.client
import math
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import NamedTuple

from benchmarks.measuring import DATA, FOLDER

HOST = "127.0.0.1"
DELAY = 0.05
PATIENCE = 10  # seconds, for nginx to start or to write its log
CERTIFICATE, KEY = FOLDER / "tls" / "certificate.pem", FOLDER / "tls" / "key.pem"

# For a process that reads from the server. Its clients then trust the certificate, and look for no keys elsewhere.
CLIENT_ENVIRONMENT = {
    "SSL_CERT_FILE": str(CERTIFICATE),
    "CURL_CA_BUNDLE": str(CERTIFICATE),
    "REQUESTS_CA_BUNDLE": str(CERTIFICATE),
    "AWS_CA_BUNDLE": str(CERTIFICATE),
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": HOST,
    "no_proxy": HOST,
}

_MISSING = "remote rows need nginx, its echo module and openssl: apt install nginx libnginx-mod-http-echo openssl"
_MODULE_FOLDERS = ("/usr/lib/nginx/modules", "/usr/lib64/nginx/modules", "/usr/share/nginx/modules")
_SHARD = re.compile(r"\.(tar|bin|parquet|jsonl|zst)(\?|$)")  # the second is a chunk of litdata's

_FILES = """
        error_page 404 @missing;
        location @missing { default_type application/xml; return 404 '<Error><Code>NoSuchKey</Code></Error>'; }
        location @files { try_files $uri =404; }  # a folder is a missing key, as on S3
"""
_CONFIG = Template("""
$load_module
daemon off;
master_process off;  # one process, which serves as the user who started it
pid nginx.pid;
error_log error.log crit;
worker_rlimit_nofile 16384;
events { worker_connections 4096; }
http {
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    uwsgi_temp_path temp;
    scgi_temp_path temp;
    log_format counted '$$msec $$request_time $$body_bytes_sent $$request_uri';
    access_log access.log counted buffer=1m flush=200ms;
    sendfile on;
    keepalive_requests 100000000;
    keepalive_timeout 600s;
    send_timeout 600s;
    default_type application/octet-stream;
    root "$root";
    ssl_certificate "$certificate";
    ssl_certificate_key "$key";
    ssl_protocols TLSv1.3;
    ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256;
    server {
        listen $host:$port ssl backlog=4096;
        listen $host:$plain_port backlog=4096;
        location = /.status { stub_status; }
        location / { try_files $$uri =404; }
        $files
    }
    server {
        listen $host:$delayed_port ssl backlog=4096;
        location / { echo_sleep $delay; echo_exec @files; }
        $files
    }
}
""")


class ServerError(Exception):
    """nginx is missing, or does not work."""


class Request(NamedTuple):
    """One line of the access log. Times are those of ``time.time``."""

    start: float
    end: float
    size: int  # of the reply's body, as far as it was sent
    of_shard: bool

    def size_within(self, start: float, end: float) -> float:
        """A long reply counts as if it was sent at an even pace."""
        if self.end == self.start:
            return self.size if start <= self.end < end else 0
        return self.size * max(0, min(end, self.end) - max(start, self.start)) / (self.end - self.start)


@dataclass(frozen=True)
class Traffic:
    """The server's count. All that is not a shard counts as index: offsets, values, counts and misses."""

    log: list[Request]

    @property
    def requests(self) -> int:
        return len(self.log)

    @property
    def shard_requests(self) -> int:
        return sum(request.of_shard for request in self.log)

    @property
    def shard_bytes(self) -> int:
        return sum(request.size for request in self.log if request.of_shard)

    @property
    def index_bytes(self) -> int:
        return sum(request.size for request in self.log if not request.of_shard)

    @property
    def total_bytes(self) -> int:
        return sum(request.size for request in self.log)

    def requests_within(self, start: float, end: float) -> int:
        return sum(start <= request.start < end for request in self.log)

    def bytes_within(self, start: float, end: float = math.inf) -> float:
        return sum(request.size_within(start, end) for request in self.log)


@dataclass(frozen=True)
class Server:
    port: int
    delayed_port: int
    plain_port: int
    log: Path

    @property
    def url(self) -> str:
        return f"https://{HOST}:{self.port}"

    @property
    def delayed_url(self) -> str:
        """The same files, with each reply held back for ``DELAY`` seconds."""
        return f"https://{HOST}:{self.delayed_port}"

    @property
    def plain_url(self) -> str:
        """The same files without TLS."""
        return f"http://{HOST}:{self.plain_port}"

    def traffic(self) -> Traffic:
        """All since the last call, from any process. A reply counts once it has ended, so close the clients first."""
        mark, deadline = uuid.uuid4().hex, time.monotonic() + 1
        while "Writing: 1 " not in self._status("") and time.monotonic() < deadline:  # that one is the status itself
            time.sleep(0.02)
        self._status(mark)
        deadline = time.monotonic() + PATIENCE
        while mark not in (text := self.log.read_text()):
            if time.monotonic() > deadline:
                raise ServerError("nginx does not write its access log")
            time.sleep(0.05)
        os.truncate(self.log, 0)
        lines = (line.split(" ", 3) for line in text.splitlines() if " /.status" not in line)
        return Traffic(
            [
                Request(float(end) - float(seconds), float(end), int(size), bool(_SHARD.search(address)))
                for end, seconds, size, address in lines
            ]
        )

    def _status(self, mark: str) -> str:
        with contextlib.closing(http.client.HTTPConnection(HOST, self.plain_port, timeout=PATIENCE)) as connection:
            connection.request("GET", f"/.status?{mark}")
            return connection.getresponse().read().decode()


def s3_options(url: str) -> dict[str, str]:
    """The ``storage_options`` that send s3fs to the server."""
    return {"endpoint_url": url, "key": "dummy", "secret": "dummy"}


@contextlib.contextmanager
def serving(root: Path) -> Iterator[Server]:
    """Runs nginx on free ports for the length of the block."""
    program, load_module = _installation()
    _write_certificate()
    with tempfile.TemporaryDirectory(prefix="nginx-") as name:
        home, ports = Path(name), _free_ports("port", "delayed_port", "plain_port")
        places = {"root": root.resolve(), "host": HOST, "certificate": CERTIFICATE, "key": KEY, **ports}
        (home / "nginx.conf").write_text(_CONFIG.substitute(places, load_module=load_module, delay=DELAY, files=_FILES))
        command = [program, "-p", name, "-c", "nginx.conf", "-e", "error.log"]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            _await_start(process, home)
            yield Server(**ports, log=home / "access.log")
        finally:
            process.kill()
            process.wait()


def _installation() -> tuple[str, str]:
    """The program, and the directive that loads its echo module unless that is built in."""
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if program is None or shutil.which("openssl") is None:
        raise ServerError(_MISSING)
    for folder in _MODULE_FOLDERS:
        if (module := Path(folder, "ngx_http_echo_module.so")).exists():
            return program, f"load_module {module};"
    if "echo" not in subprocess.run([program, "-V"], capture_output=True, text=True).stderr:
        raise ServerError(_MISSING)
    return program, ""


def _write_certificate() -> None:
    """It signs itself. It must not claim to be an authority, or the clients that are written in Rust refuse it."""
    if CERTIFICATE.exists():
        return
    CERTIFICATE.parent.mkdir(parents=True, exist_ok=True)
    request = ["req", "-x509", "-config", os.devnull, "-days", "3650", "-subj", "/CN=shardmix benchmarks"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", KEY]
    names = ["-addext", f"subjectAltName=IP:{HOST}", "-addext", "basicConstraints=critical,CA:FALSE"]
    subprocess.run(["openssl", *request, *key, *names, "-out", CERTIFICATE], check=True, capture_output=True)


def _free_ports(*names: str) -> dict[str, int]:
    with contextlib.ExitStack() as held:
        return {name: held.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for name in names}


def _await_start(process: subprocess.Popen[bytes], home: Path) -> None:
    deadline = time.monotonic() + PATIENCE
    while not (home / "nginx.pid").exists():  # written once it listens
        if process.poll() is not None or time.monotonic() > deadline:
            log = home / "error.log"
            raise ServerError(f"nginx did not start: {log.read_text().strip() if log.exists() else 'it left no log'}")
        time.sleep(0.02)


def main() -> None:
    with serving(DATA) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"Serving {DATA} at {server.url}, and {DELAY * 1000:g} ms later at {server.delayed_url}")
        print(f"Without TLS it is at {server.plain_url}. For the others, set SSL_CERT_FILE={CERTIFICATE}", flush=True)
        signal.pause()
