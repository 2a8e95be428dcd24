"""Counts what the server sends for the same epoch with no disk cache, with a cold one and with a warm one."""

import tempfile
from collections.abc import Iterator
from typing import Any

from benchmarks import markdown
from benchmarks.measuring import FOLDER, timed
from benchmarks.nginx import Server
from benchmarks.real_size import FOLDERS, RANK, Folder
from benchmarks.remote import mixes
from benchmarks.remote.process import fresh
from shardmix import Loader, Mixer

CASES = ((FOLDERS["images"], 1024), (FOLDERS["text"], 256))  # with the ranks that make an epoch a window or two
ROOM = "8GiB"  # more than any case reads


def table(server: Server) -> str:
    head = [f"An epoch of rank {RANK}", "Disk cache", "MB", "To no cache", "Requests", "Seconds"]
    return markdown.table(head, [line for folder, ranks in CASES for line in _lines(server, folder, ranks)])


def _lines(server: Server, folder: Folder, ranks: int) -> Iterator[list[str]]:
    served = {}
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as place:
        cache = {"dir": place, "max_bytes": ROOM}
        for state, settings in (("none", None), ("cold", cache), ("warm", cache)):
            server.traffic()
            seconds = fresh(_epoch, server, folder, ranks, settings)
            traffic = server.traffic()
            served[state] = traffic.total_bytes
            size = [f"{served[state] / 1e6:,.1f}", f"{served[state] / served['none']:.3f}x"]
            yield [f"{folder.name}, {ranks:,} ranks", state, *size, f"{traffic.requests:,}", f"{seconds:.1f}"]


def _epoch(server: Server, folder: Folder, ranks: int, cache: dict[str, Any] | None) -> float:
    mix = Mixer(mixes.subsets(folder, server.url), mixes.BATCH_SIZE, cache=cache, rank=RANK, world_size=ranks)
    seconds, _ = timed(lambda: sum(1 for _ in Loader(mix)))
    return seconds
