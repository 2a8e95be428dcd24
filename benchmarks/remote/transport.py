"""Times range requests from many threads, through shardmix's storage and through other clients, over TLS."""

import http.client
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import local

import urllib3

from benchmarks import markdown, nginx
from benchmarks.measuring import DATA, MIB, timed
from benchmarks.real_size import BUCKET, FOLDERS
from benchmarks.remote.process import fresh
from shardmix.config.storage import StorageConfig
from shardmix.config.storage_options import StorageOptions
from shardmix.storage.storage import Storage

THREADS, SECONDS = 16, 1.5
SMALL, LARGE = 32 * 1024, MIB
FOLDER = FOLDERS["images-20"]
PATHS = [f"/{BUCKET}/{FOLDER.name}/{number:05d}.tar" for number in range(FOLDER.shards)]

Read = Callable[[str, int, int], bytes]  # a path on the server, a start and an end
Client = Callable[[nginx.Server], Read]


def _range(start: int, end: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{end - 1}"}


def _http_client(server: nginx.Server) -> Read:
    own = local()

    def read(path: str, start: int, end: int) -> bytes:
        if not hasattr(own, "connection"):
            own.connection = http.client.HTTPSConnection(nginx.HOST, server.port)
        own.connection.request("GET", path, headers=_range(start, end))
        return own.connection.getresponse().read()

    return read


def _urllib3(server: nginx.Server) -> Read:
    pool = urllib3.HTTPSConnectionPool(nginx.HOST, server.port, maxsize=THREADS)
    return lambda path, start, end: pool.request("GET", path, headers=_range(start, end)).data


def _our_http(server: nginx.Server) -> Read:
    storage = Storage({}, StorageConfig())
    return lambda path, start, end: storage.read_range(f"{server.url}{path}", start, end)


def _our_s3(server: nginx.Server) -> Read:
    storage = Storage(StorageOptions.for_shards(nginx.s3_options(server.url), ["s3://bucket"]), StorageConfig())
    return lambda path, start, end: storage.read_range(f"s3:/{path}", start, end)


CEILING = "`http.client`, a connection for each thread"
CLIENTS = {"shardmix, HTTPS": _our_http, "shardmix, S3": _our_s3, CEILING: _http_client, "urllib3": _urllib3}


def table(server: nginx.Server) -> str:
    FOLDER.write(DATA)
    small, large = ({name: fresh(_rate, server, c, size) for name, c in CLIENTS.items()} for size in (SMALL, LARGE))
    lines = [
        [
            name,
            f"{large[name] * LARGE / 1e6:,.0f}",
            f"{large[name] / large[CEILING]:.0%}",
            f"{small[name]:,.0f}",
            f"{small[name] / small[CEILING]:.0%}",
        ]
        for name in CLIENTS
    ]
    head = [f"Range requests, {THREADS} threads", "1 MiB, MB/s", "To `http.client`", "32 KiB, requests/s"]
    return markdown.table([*head, "To `http.client`"], lines)


def _rate(server: nginx.Server, client: Client, size: int) -> float:
    """Requests per second, after a warm-up that opens the connections and, on S3, signs the shards' URLs."""
    read, shard_bytes = client(server), FOLDER.kind.original(DATA).stat().st_size

    def ask(seed: int, until: float) -> int:
        rng, done = random.Random(seed), 0
        while time.perf_counter() < until:
            start = rng.randrange(shard_bytes - size)
            if len(read(rng.choice(PATHS), start, start + size)) != size:
                raise ValueError("a reply is not as long as its range")
            done += 1
        return done

    with ThreadPoolExecutor(THREADS) as pool:

        def ask_together(seconds: float) -> int:
            return sum(pool.map(ask, range(THREADS), [time.perf_counter() + seconds] * THREADS))

        for path in PATHS:
            read(path, 0, size)
        ask_together(SECONDS / 3)
        seconds, requests = timed(lambda: ask_together(SECONDS))
    return requests / seconds
