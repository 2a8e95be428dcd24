"""Measures packing and batches by length on a slow server: 2,000 Parquet shards, with 20 million documents of ids."""

import contextlib
import io
import json
import os
import tempfile
import time
from typing import Any

import pyarrow.parquet as pq

from benchmarks import lengths, markdown, nginx
from benchmarks.measuring import DATA, MIB, timed
from benchmarks.real_size import RANK, WORLD_SIZE
from benchmarks.remote.process import fresh
from shardmix import Loader, Mixer
from shardmix.cli import index

SHARDS, DOCUMENTS = 2000, 10_000  # and those of one shard
FOLDER = DATA / "lengths" / "real-size"
CASES: dict[str, dict[str, Any]] = {
    "8 rows of 2,048": {"batch_size": lengths.ROWS, "pack": lengths.LENGTH},
    "16 buckets": {"batching": "by_length", "length": "input_ids", "batch_budget": 2**16, "pad": True},
}


def table(server: nginx.Server) -> str:
    lines = []
    for title, settings in CASES.items():
        _write(settings)
        with tempfile.TemporaryDirectory() as cache:
            first_build = fresh(_first_build, server, settings, cache)
            lines.append([title, f"{first_build:.0f} s", *fresh(_epoch, server, settings, cache)])
    head = ["First build", "Next build", "First batch", "Steps", "Epoch", "MiB", "Planned", "Requests", "Planned"]
    return markdown.table([f"Rank {RANK} of {WORLD_SIZE}, {nginx.DELAY * 1000:g} ms a request", *head], lines)


def _write(settings: dict[str, Any]) -> None:
    """The shards, which are hard links to one, and an index with the lengths that these settings need."""
    if not FOLDER.exists():
        lengths.write()
        FOLDER.mkdir()
        ids = pq.read_table(lengths.IDS / "0.parquet", columns=["input_ids"]).slice(0, DOCUMENTS)
        pq.write_table(ids, FOLDER / "0000.parquet", row_group_size=1000, use_dictionary=False)
        for number in range(1, SHARDS):
            os.link(FOLDER / "0000.parquet", FOLDER / f"{number:04}.parquet")
    config = FOLDER.with_suffix(".json")
    config.write_text(json.dumps({"subsets": {"documents": str(FOLDER)}, **settings}))
    with contextlib.redirect_stdout(io.StringIO()):
        index.command([str(config)])


def _mix(server: nginx.Server, settings: dict[str, Any], cache: str) -> Mixer:
    os.environ["SHARDMIX_CACHE"] = cache
    shards = f"{server.delayed_url}/{FOLDER.relative_to(DATA)}/{{0000..{SHARDS - 1}}}.parquet"
    return Mixer({"documents": shards}, stop="total", rank=RANK, world_size=WORLD_SIZE, **settings)


def _first_build(server: nginx.Server, settings: dict[str, Any], cache: str) -> float:
    return timed(lambda: _mix(server, settings, cache))[0]


def _epoch(server: nginx.Server, settings: dict[str, Any], cache: str) -> list[str]:
    build, mix = timed(lambda: _mix(server, settings, cache))
    plan, loader = mix.plan(), Loader(mix)
    started = time.perf_counter()
    times = [time.perf_counter() - started for _ in loader]
    fetched, requests = loader.stats()["bytes_fetched"], loader.stats()["requests"]
    speed = [f"{build:.1f} s", f"{times[0]:.1f} s", f"{len(times):,}", f"{times[-1]:.1f} s"]
    cost = [f"{fetched / MIB:,.0f}", f"{plan['bytes_fetched'] / fetched:.0%}"]
    return [*speed, *cost, f"{requests:,}", f"{plan['requests'] / requests:.0%}"]
