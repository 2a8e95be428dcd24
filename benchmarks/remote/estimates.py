"""Holds ``shardmix plan``'s estimate and the totals of ``stats()`` against the server's count of a rank's epoch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks import markdown
from benchmarks.nginx import Server, Traffic
from benchmarks.real_size import FOLDERS, RANK, SELECTIONS, WORLD_SIZE, Folder
from benchmarks.remote import mixes
from benchmarks.remote.process import fresh
from shardmix import Loader, Mixer

TOLERANCE = 0.25  # of an estimate, as a part of the server's count


class Case(NamedTuple):
    title: str
    folder: Folder
    world_size: int = WORLD_SIZE
    subset: dict[str, Any] = {}

    def mixer(self, server: Server) -> Mixer:
        subsets = mixes.subsets(self.folder, server.url, **self.subset)
        batching = "per_subset" if self.subset else "mixed"  # as in the rows of benchmarks.compare
        return Mixer(subsets, mixes.BATCH_SIZE, batching=batching, rank=RANK, world_size=self.world_size)


# The folder with values has few shards, so it takes fewer ranks for an epoch to span several shuffle windows.
CASES = (
    Case("Indexed images", FOLDERS["images"]),
    Case("Indexed text", FOLDERS["text"], 128),
    Case("Counts only", FOLDERS["images-counts"]),
    Case(
        "`split_by` into 9, without shared reads",
        FOLDERS["images-values"],
        32,
        SELECTIONS["split_by"] | {"share_reads": False},
    ),
    Case("`where` keeps a third", FOLDERS["images-values"], 16, SELECTIONS["where"]),
)


def table(server: Server) -> str:
    head = [f"An epoch of rank {RANK}", "Figure", "nginx", "`stats()`", "To nginx", "`plan`", "To nginx"]
    lines = [line for case in CASES for line in _lines(case, server)]
    return markdown.table([*head, f"Within {TOLERANCE:.0%}"], lines)


def is_close(estimate: float, count: float) -> bool:
    return abs(estimate - count) <= TOLERANCE * count


def _lines(case: Case, server: Server) -> Iterator[list[str]]:
    plan = fresh(_plan, case, server)
    server.traffic()
    building, stats = fresh(_epoch, case, server)
    reading = server.traffic()
    for figure, key, count, unit in (
        ("MB", "bytes_fetched", reading.total_bytes, 1e6),
        ("kB of index", "index_bytes_fetched", reading.index_bytes, 1e3),
        ("Requests", "requests", reading.requests, 1),
        ("kB to build the mix", "setup_bytes_fetched", building.total_bytes, 1e3),
        ("Requests to build it", "setup_requests", building.requests, 1),
    ):
        planned = ["", "", ""]  # plan leaves out the building
        if key in plan:
            planned = [*_beside(plan[key], count, unit), markdown.verdict(is_close(plan[key], count))]
        title = f"{case.title}, {case.world_size} ranks" if key == "bytes_fetched" else ""
        yield [title, figure, f"{count / unit:,.0f}", *_beside(stats[key], count, unit), *planned]


def _beside(value: float, count: float, unit: float) -> list[str]:
    return [f"{value / unit:,.0f}", f"{value / count:.2f}x" if count else ""]


def _plan(case: Case, server: Server) -> dict[str, Any]:
    """The report that ``shardmix plan --json`` prints."""
    return dict(case.mixer(server).plan())


def _epoch(case: Case, server: Server) -> tuple[Traffic, dict[str, float]]:
    """The server's count for building the mix, and the loader's totals after the epoch."""
    loader = Loader(case.mixer(server))
    building = server.traffic()
    for _ in loader:
        pass
    return building, loader.stats()
