"""Holds the peak growth of a reader's private memory, from before the mix is built, against ``buffer_bytes``."""

import contextlib
import itertools
import signal
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, NoReturn

from benchmarks import markdown
from benchmarks.measuring import DATA, MIB, memory_growth
from benchmarks.nginx import Server
from benchmarks.real_size import FOLDERS, RANK, WORLD_SIZE, Folder
from benchmarks.remote import mixes
from benchmarks.remote.process import fresh
from shardmix import Loader, Mixer

WORKING_MIB, OPEN_SHARD_MIB = 100, 1  # at most what docs/storage.md allows on top of the buffer
BUFFERS_MIB = (512, 64)
MANY, SHORTER = 300, 50  # subsets, and how many times shorter their shards are
SECONDS = 8  # a run ends once it has delivered a buffer's worth of samples, or else after so long


class _TimeIsUp(BaseException):
    """Not an `Exception`, which the reader might take for a fault and retry."""


class Case(NamedTuple):
    folder: Folder
    access: str
    buffer_mib: int
    subsets: int
    rank: int = RANK
    world_size: int = WORLD_SIZE

    @property
    def limit_mib(self) -> int:
        """Counts one open shard for each sequential subset, which is the fewest that it can have."""
        return self.buffer_mib + WORKING_MIB + OPEN_SHARD_MIB * self.subsets * (self.access == "sequential")


def _cases() -> Iterator[Case]:
    for name, access, mib in itertools.product(("images", "text"), ("seek", "sequential"), BUFFERS_MIB):
        yield Case(FOLDERS[name], access, mib, 1)
        yield Case(_short(FOLDERS[name]), access, mib, MANY, rank=0, world_size=1)


def _short(folder: Folder) -> Folder:
    """Shards for many subsets. At full length, `sequential` would skip through gigabytes before its first batch."""
    name = f"{folder.name}-many-subsets"
    return Folder(name, replace(folder.kind, name=name, samples=folder.kind.samples // SHORTER), 10 * MANY)


def table(server: Server) -> str:
    head = ["Samples", "Access", "`buffer_bytes`", "Subsets", "Delivered", "Peak growth", "Limit", "Within it"]
    return markdown.table(head, [_line(server, case) for case in _cases()])


def _line(server: Server, case: Case) -> list[str]:
    case.folder.write(DATA)
    growth, delivered = (size / MIB for size in fresh(_read, server, case))
    met = growth <= case.limit_mib
    verdict = "unfinished" if met and delivered < case.buffer_mib else markdown.verdict(met)  # it may still grow
    setting = [case.folder.name.partition("-")[0], f"`{case.access}`", f"{case.buffer_mib} MiB", f"{case.subsets}"]
    return [*setting, f"{delivered:,.0f} MiB", f"{growth:,.0f} MiB", f"{case.limit_mib} MiB", verdict]


def _read(server: Server, case: Case) -> tuple[float, float]:
    """The peak growth and the delivered samples, both in bytes."""
    subsets = mixes.subsets(case.folder, server.url, case.subsets, access=case.access)
    settings = {"buffer_bytes": case.buffer_mib * MIB, "rank": case.rank, "world_size": case.world_size}
    sample_bytes, delivered = case.folder.kind.sample_bytes(DATA), 0.0
    with memory_growth() as growth:
        batches = iter(Loader(Mixer(subsets, mixes.BATCH_SIZE, stop="never", **settings)))
        with _for_at_most(SECONDS):
            while delivered < case.buffer_mib * MIB:
                delivered += len(next(batches)["__key__"]) * sample_bytes
        return growth(), delivered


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
