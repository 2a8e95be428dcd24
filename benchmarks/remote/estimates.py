"""Holds ``shardmix plan``'s estimates against the server's count of a rank's epoch, and its peak of memory."""

import time
from typing import Any, NamedTuple

from benchmarks import markdown, nginx
from benchmarks.measuring import memory_growth
from benchmarks.nginx import Server, Traffic
from benchmarks.real_size import FOLDERS, RANK, SELECTIONS, WORLD_SIZE, Folder
from benchmarks.remote import mixes
from benchmarks.remote.process import fresh
from shardmix import Loader, Mixer

TOLERANCE = 0.25  # of an estimate, as a part of what was measured


class Case(NamedTuple):
    title: str
    folder: Folder
    world_size: int = WORLD_SIZE
    subsets: int = 1
    settings: dict[str, Any] = {}  # of each subset
    batching: str = "mixed"
    on_s3: bool = False
    steps: int | None = None  # of the epoch, if a whole pass would take too long
    pause: float = 2  # seconds, twice in the epoch. The buffer then fills, as it does beside a model

    def mixer(self, server: Server) -> Mixer:
        root, settings = server.url, dict(self.settings)
        if self.on_s3:
            root, settings["storage_options"] = "s3:/", nginx.s3_options(server.url)
        if self.folder.join:
            settings["join"] = {"meta": {"shards": self.folder.captions.pattern(root), "key": "key"}}
            settings["fields"] = {"jpg": "jpg", "json": "json", "txt": "meta.caption"}
        subsets = mixes.subsets(self.folder, root, self.subsets, **settings)
        stop = {"stop": {"steps": self.steps}} if self.steps else {}
        return Mixer(subsets, mixes.BATCH_SIZE, batching=self.batching, rank=RANK, world_size=self.world_size, **stop)


CASES = (
    Case("Indexed images", FOLDERS["images"]),
    Case("Indexed text", FOLDERS["text"], 128),
    Case("Counts only", FOLDERS["images-counts"]),
    Case("20 shards", FOLDERS["images-20"]),
    Case("300 subsets of tars", FOLDERS["text-3000"], subsets=300),
    Case("300 subsets of Parquet", FOLDERS["parquet-3000"], subsets=300),
    Case("3,000 subsets of tars", FOLDERS["text-3000"], subsets=3000),
    Case("3,000 subsets of Parquet", FOLDERS["parquet-3000"], subsets=3000, steps=5000),
    Case("A join", FOLDERS["images-joined"]),
    Case("S3", FOLDERS["images"], on_s3=True),
    # The folder with values has few shards, so it takes fewer ranks for an epoch to span several shuffle windows.
    Case(
        "`split_by` into 9, without shared reads",
        FOLDERS["images-values"],
        32,
        settings=SELECTIONS["split_by"] | {"share_reads": False},
        batching="per_subset",
    ),
    Case("`where` keeps a third", FOLDERS["images-values"], 16, settings=SELECTIONS["where"], batching="per_subset"),
)


class Run(NamedTuple):
    building: Traffic
    stats: dict[str, float]
    memory: int  # the most that reading has added to the built mix


def table(server: Server) -> str:
    head = [f"An epoch of rank {RANK}", "Figure", "Measured", "`stats()`", "Ratio", "`plan`", "Ratio"]
    lines = [line for case in CASES for line in lines_of(case, server)]
    return markdown.table([*head, f"Within {TOLERANCE:.0%}"], lines)


def is_close(estimate: float, count: float) -> bool:
    return abs(estimate - count) <= TOLERANCE * count


def lines_of(case: Case, server: Server) -> list[list[str]]:
    plan = fresh(_plan, case, server)
    server.traffic()
    run = fresh(_epoch, case, server)
    reading = server.traffic()
    lines = []
    for figure, key, count, unit in (
        ("MB", "bytes_fetched", reading.total_bytes, 1e6),
        ("kB of index", "index_bytes_fetched", reading.index_bytes, 1e3),
        ("Requests", "requests", reading.requests, 1),
        ("MB of memory", "memory_bytes", run.memory, 1e6),
        ("kB to build the mix", "setup_bytes_fetched", run.building.total_bytes, 1e3),
        ("Requests to build it", "setup_requests", run.building.requests, 1),
    ):
        counted = _beside(run.stats[key], count, unit) if key in run.stats else ["", ""]
        planned = ["", "", ""]  # plan leaves out the building
        if key in plan:
            planned = [*_beside(plan[key], count, unit), markdown.verdict(is_close(plan[key], count))]
        title = "" if lines else f"{case.title}, {case.world_size} ranks"
        lines.append([title, figure, f"{count / unit:,.0f}", *counted, *planned])
    return lines


def _beside(value: float, count: float, unit: float) -> list[str]:
    return [f"{value / unit:,.0f}", f"{value / count:.2f}x" if count else ""]


def _plan(case: Case, server: Server) -> dict[str, Any]:
    """The report that ``shardmix plan --json`` prints."""
    return dict(case.mixer(server).plan())


def _epoch(case: Case, server: Server) -> Run:
    loader = Loader(case.mixer(server))
    building = server.traffic()
    pauses = [len(loader) * quarter // 4 for quarter in (1, 2)]
    with memory_growth() as growth:
        for step, _ in enumerate(loader):
            if step in pauses:
                time.sleep(case.pause)
        return Run(building, loader.stats(), growth())
