"""Holds the peak growth of a reader's private memory, from before the mix is built, against ``buffer_bytes``."""

import contextlib
import itertools
import math
import signal
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, NoReturn

from benchmarks import markdown
from benchmarks.measuring import DATA, MIB, memory_growth, timed
from benchmarks.nginx import Server
from benchmarks.real_size import FOLDERS, RANK, WORLD_SIZE, Folder
from benchmarks.remote import mixes
from benchmarks.remote.process import fresh
from shardmix import Loader, Mixer

WORKING_MIB, OPEN_SHARD_MIB = 100, 1  # at most what docs/storage.md allows on top of the buffer
BUFFERS_MIB = (512, 64)
MANY, SHORTER = 300, 50  # subsets, and how many times shorter their shards are
SECONDS = 8  # a run ends once it has delivered a buffer's worth of samples, or else after so long
THOUSANDS, THOUSANDS_SECONDS = 3000, 30  # subsets of one shard each, and their time


class _TimeIsUp(BaseException):
    """Not an `Exception`, which the reader might take for a fault and retry."""


class Case(NamedTuple):
    folder: Folder
    access: str | None
    buffer_mib: int
    subsets: int
    rank: int = RANK
    world_size: int = WORLD_SIZE
    seconds: int = SECONDS

    @property
    def limit_mib(self) -> int:
        """Counts one open shard for each sequential subset, which is the fewest that it can have."""
        return self.buffer_mib + WORKING_MIB + OPEN_SHARD_MIB * self.subsets * (self.access == "sequential")


class Reading(NamedTuple):
    building: float  # seconds
    first_batch: float
    delivered: float  # bytes
    growth: int


def _cases() -> Iterator[Case]:
    for name, access, mib in itertools.product(("images", "text"), ("seek", "sequential"), BUFFERS_MIB):
        yield Case(FOLDERS[name], access, mib, 1)
        yield Case(_short(FOLDERS[name]), access, mib, MANY, rank=0, world_size=1)


def _short(folder: Folder) -> Folder:
    """Shards for many subsets. At full length, `sequential` would skip through gigabytes before its first batch."""
    name = f"{folder.name}-many-subsets"
    return Folder(name, replace(folder.kind, name=name, samples=folder.kind.samples // SHORTER), 10 * MANY)


def table(server: Server) -> str:
    return _table(server, _cases())


def thousands_table(server: Server) -> str:
    folders = FOLDERS["text-3000"], FOLDERS["parquet-3000"]
    return _table(server, (Case(folder, None, 512, THOUSANDS, seconds=THOUSANDS_SECONDS) for folder in folders))


def _table(server: Server, cases: Iterable[Case]) -> str:
    settings = ["Samples", "Access", "`buffer_bytes`", "Subsets"]
    figures = ["Building", "Then the first batch", "Delivered", "Peak growth", "Limit", "Within it"]
    return markdown.table([*settings, *figures], [_line(server, case) for case in cases])


def _line(server: Server, case: Case) -> list[str]:
    case.folder.write(DATA)
    found = fresh(_read, server, case)
    growth, delivered = found.growth / MIB, found.delivered / MIB
    met = growth <= case.limit_mib and delivered > 0
    verdict = "unfinished" if met and delivered < case.buffer_mib else markdown.verdict(met)  # it may still grow
    access = f"`{case.access}`" if case.access else "default"
    setting = [case.folder.name.partition("-")[0], access, f"{case.buffer_mib} MiB", f"{case.subsets:,}"]
    times = [f"{found.building:.1f} s", f"{found.first_batch:.1f} s" if delivered else f"none in {case.seconds} s"]
    return [*setting, *times, f"{delivered:,.0f} MiB", f"{growth:,.0f} MiB", f"{case.limit_mib} MiB", verdict]


def _read(server: Server, case: Case) -> Reading:
    subsets = mixes.subsets(case.folder, server.url, case.subsets, **({"access": case.access} if case.access else {}))
    settings = {"buffer_bytes": case.buffer_mib * MIB, "rank": case.rank, "world_size": case.world_size}
    sample_bytes, delivered, first_batch = case.folder.kind.sample_bytes(DATA), 0.0, math.inf
    with memory_growth() as growth:
        building, batches = timed(lambda: iter(Loader(Mixer(subsets, mixes.BATCH_SIZE, stop="never", **settings))))
        start = time.perf_counter()
        with _for_at_most(case.seconds):
            while delivered < case.buffer_mib * MIB:
                delivered += len(next(batches)["__key__"]) * sample_bytes
                first_batch = min(first_batch, time.perf_counter() - start)
        return Reading(building, first_batch, delivered, growth())


@contextlib.contextmanager
def _for_at_most(seconds: int) -> Iterator[None]:
    """Ends the block even in the middle of a batch, since under `sequential` one can take minutes."""

    def interrupt(*_: object) -> NoReturn:
        raise _TimeIsUp

    signal.signal(signal.SIGALRM, interrupt)
    with contextlib.suppress(_TimeIsUp):
        signal.alarm(seconds)
        try:
            yield
        finally:
            signal.alarm(0)
