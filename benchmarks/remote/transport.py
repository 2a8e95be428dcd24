"""Times range requests over TLS from many threads, alone and beside a busy Python thread, with several clients."""

import contextlib
import http.client
import multiprocessing
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import urllib3

from benchmarks import markdown, nginx
from benchmarks.measuring import DATA, MIB, timed
from benchmarks.real_size import BUCKET, FOLDERS
from benchmarks.remote.process import fresh
from shardmix.config.storage import StorageConfig
from shardmix.config.storage_options import StorageOptions
from shardmix.storage.storage import Storage

THREADS, SECONDS = 16, 1.0
SMALL, LARGE = 32 * 1024, MIB
FOLDER = FOLDERS["images-20"]
PATHS = [f"/{BUCKET}/{FOLDER.name}/{number:05d}.tar" for number in range(FOLDER.shards)]

Read = Callable[[str, int, int], bytes]  # a path on the server, a start and an end
Client = Callable[[nginx.Server], Read]


def _range(start: int, end: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{end - 1}"}


def _http_client(server: nginx.Server) -> Read:
    this_thread = threading.local()

    def read(path: str, start: int, end: int) -> bytes:
        if not hasattr(this_thread, "connection"):
            this_thread.connection = http.client.HTTPSConnection(nginx.HOST, server.port)
        this_thread.connection.request("GET", path, headers=_range(start, end))
        return this_thread.connection.getresponse().read()

    return read


def _urllib3(server: nginx.Server) -> Read:
    pool = urllib3.HTTPSConnectionPool(nginx.HOST, server.port, maxsize=THREADS)
    return lambda path, start, end: pool.request("GET", path, headers=_range(start, end)).data


def _ours(root: str, options: StorageOptions | None = None) -> Read:
    storage = Storage({} if options is None else options, StorageConfig())
    return lambda path, start, end: storage.read_range(root + path, start, end)


def _our_https(server: nginx.Server) -> Read:
    return _ours(server.url)


def _our_http(server: nginx.Server) -> Read:
    return _ours(server.plain_url)


def _our_s3(server: nginx.Server) -> Read:
    return _ours("s3:/", StorageOptions.for_shards(nginx.s3_options(server.url), ["s3://bucket"]))


def table(server: nginx.Server) -> str:
    FOLDER.write(DATA)
    rows = {
        "shardmix, HTTPS": partial(_figures, server, _our_https),
        "The same in a forked worker": partial(_figures_after_fork, server, _our_https),
        "shardmix, S3": partial(_figures, server, _our_s3),
        "`http.client`, a connection for each thread": partial(_figures, server, _http_client),
        "urllib3": partial(_figures, server, _urllib3),
        "shardmix, HTTP without TLS": partial(_figures, server, _our_http),
    }
    lines = [[name, *(f"{figure:,.0f}" for figure in fresh(measure))] for name, measure in rows.items()]
    busy = "Beside a busy thread"
    head = [f"Range requests, {THREADS} threads", "1 MiB, MB/s", busy, "32 KiB, requests/s", busy]
    return markdown.table(head, lines)


def _figures(server: nginx.Server, client: Client) -> list[float]:
    """One line of the table, after a warm-up that opens the connections."""
    read = client(server)
    with ThreadPoolExecutor(THREADS) as pool:
        rate = partial(_rate, pool, read)
        for path in PATHS:
            read(path, 0, SMALL)
        rate(LARGE, SECONDS / 2)
        large, small = rate(LARGE), rate(SMALL)
        with _busy_thread():
            busy_large, busy_small = rate(LARGE), rate(SMALL)
    return [large * LARGE / 1e6, busy_large * LARGE / 1e6, small, busy_small]


def _figures_after_fork(server: nginx.Server, client: Client) -> list[float]:
    """The same in a daemonic child, as a DataLoader's worker is, of a parent that has fetched before."""
    client(server)(PATHS[0], 0, SMALL)
    with multiprocessing.get_context("fork").Pool(1) as worker:
        return worker.apply(_figures, (server, client))


@contextlib.contextmanager
def _busy_thread() -> Iterator[None]:
    """Runs Python without a pause, as a heavy transform does."""
    done = threading.Event()

    def spin() -> None:
        while not done.is_set():
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _rate(pool: ThreadPoolExecutor, read: Read, size: int, seconds: float = SECONDS) -> float:
    """Requests per second from all threads."""
    shard_bytes = FOLDER.kind.original(DATA).stat().st_size
    until = time.perf_counter() + seconds

    def ask(seed: int) -> int:
        rng, done = random.Random(seed), 0
        while time.perf_counter() < until:
            start = rng.randrange(shard_bytes - size)
            if len(read(rng.choice(PATHS), start, start + size)) != size:
                raise ValueError("a reply is not as long as its range")
            done += 1
        return done

    elapsed, requests = timed(lambda: sum(pool.map(ask, range(THREADS))))
    return requests / elapsed
