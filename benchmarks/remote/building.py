"""Measures what it takes to build a mix on a slow server. Subsets in one folder should cost little more than one."""

from benchmarks import markdown, nginx
from benchmarks.measuring import timed
from benchmarks.real_size import FOLDERS, RANK, WORLD_SIZE, Folder
from benchmarks.remote import mixes
from benchmarks.remote.process import fresh
from shardmix import Mixer

CASES = (
    ("Indexed", FOLDERS["images"], 1),
    ("Indexed", FOLDERS["images"], 100),
    ("Counts only", FOLDERS["images-counts"], 1),
    ("Counts only", FOLDERS["images-counts"], 100),
)


def table(server: nginx.Server) -> str:
    lines = []
    for title, folder, count in CASES:
        server.traffic()
        seconds = fresh(_build, server, folder, count)
        traffic = server.traffic()
        cost = [f"{seconds:.2f}", f"{traffic.requests:,}", f"{traffic.total_bytes / 1e3:,.0f}"]
        lines.append([f"{title}, {folder.shards:,} shards", f"{count}", *cost])
    head = [f"Building a mix, {nginx.DELAY * 1000:g} ms a request", "Subsets", "Seconds", "Requests", "kB"]
    return markdown.table(head, lines)


def _build(server: nginx.Server, folder: Folder, count: int) -> float:
    subsets = mixes.subsets(folder, server.delayed_url, count)
    seconds, _ = timed(lambda: Mixer(subsets, mixes.BATCH_SIZE, rank=RANK, world_size=WORLD_SIZE))
    return seconds
