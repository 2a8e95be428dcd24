"""Saves the used samples of a run of 100 million samples on 2,048 lanes, and goes on from that file with another seed.

A sample has 1 KB. With the default shuffle window, a lane's whole slice is then one window, so the used samples lie
scattered among the others. That is the worst case for the file's size and for streaming. With --window 4096, most of
them are whole blocks. Streaming is timed on one rank, in turns with and without the file.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import markdown
from benchmarks.measuring import DATA, MIB, apart, memory_growth, timed
from benchmarks.real_size import FOLDERS, PARQUET

MODES: dict[str, dict[str, Any]] = {
    "tar": {"batch_size": 64},
    "parquet": {"batch_size": 64},
    "buckets": {"batching": "by_length", "length": "n", "batch_budget": 32768},
    "rows": {"batch_size": 8, "pack": {"length": 4096, "by": "n"}},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--modes", nargs="*", choices=MODES, default=list(MODES))
    parser.add_argument("--shards", type=int, default=2000, help="of 50,000 samples each, up to 3000")
    parser.add_argument("--lanes", type=int, default=2048)
    parser.add_argument("--used", type=float, default=0.3, help="the part of the pass that the first run takes")
    parser.add_argument("--window", type=int, help="the shuffle_window")
    parser.add_argument("--seconds", type=float, default=2, help="that a timed run lasts at most")
    parser.add_argument("--rounds", type=int, default=3, help="of timed runs")


def write_shards(mode: str, count: int) -> str:
    """Returns their pattern. For buckets and rows, the Parquet rows get a column of lengths."""
    if mode in ("tar", "parquet"):
        folder = FOLDERS["text-3000" if mode == "tar" else "parquet-3000"]
        folder.write(DATA)
        return folder.pattern(DATA, count=count)
    import pyarrow.parquet as pq

    shards = [DATA / f"with-lengths/{number:05}.parquet" for number in range(count)]
    if not shards[0].exists():
        shards[0].parent.mkdir(parents=True, exist_ok=True)
        lengths = np.random.default_rng(0).lognormal(5.5, 0.8, PARQUET.samples).clip(1, 4096).astype(np.int32)
        table = pq.read_table(PARQUET.original(DATA)).append_column("n", [lengths])
        pq.write_table(table, shards[0], row_group_size=PARQUET.group_rows)
    for shard in itertools.filterfalse(Path.exists, shards):
        os.link(shards[0], shard)
    return f"{shards[0].parent}/{{00000..{count - 1:05}}}.parquet"


def new_loader(settings: dict[str, Any]) -> Any:
    import shardmix

    warnings.simplefilter("ignore", shardmix.ShardmixWarning)
    return shardmix.Loader(shardmix.Mixer(stop="total", rank=0, **settings))


def save(settings: dict[str, Any], used: float, path: Path) -> list[str]:
    first_build, loader = timed(lambda: new_loader(settings))
    loader.skip(int(len(loader) * used))
    with memory_growth() as growth:
        seconds, _ = timed(lambda: loader.save_used(path))
        return [f"{first_build:.1f} s", f"{seconds:.1f} s", f"{growth() / MIB:,.0f} MiB"]


def build(settings: dict[str, Any]) -> list[str]:
    with memory_growth() as growth:
        seconds, _ = timed(lambda: new_loader(settings))
        return [f"{seconds:.1f} s", f"{growth() / MIB:,.0f} MiB"]


def speed(settings: dict[str, Any], seconds: float) -> float:
    """Returns batches a second, from the start of the iteration, since a scan reads its window before the first."""
    loader = new_loader(settings)
    started = time.perf_counter()
    count = sum(1 for _ in itertools.takewhile(lambda _: time.perf_counter() < started + seconds, loader))
    return count / (time.perf_counter() - started)


def measure(mode: str, arguments: argparse.Namespace, path: Path) -> list[str]:
    shards = apart(write_shards, mode, arguments.shards)
    settings = MODES[mode] | {"subsets": {"s": shards}, "shuffle_window": arguments.window}
    settings["world_size"] = arguments.lanes
    saving = apart(save, settings, arguments.used, path)
    bits = 8 * path.stat().st_size / (arguments.shards * PARQUET.samples)
    whole, going_on = settings | {"seed": 1}, settings | {"seed": 1, "after": path}
    building = apart(build, going_on)
    ratios = [
        apart(speed, going_on, arguments.seconds) / apart(speed, whole, arguments.seconds)
        for _ in range(arguments.rounds)
    ]
    return [mode, *saving, f"{bits:.3f}", *building, f"{statistics.median(ratios):.0%}" if ratios else ""]


def main(arguments: argparse.Namespace) -> None:
    import shardmix.torch.loader  # noqa: F401  (once, before the forks)

    head = ["", "First build", "save_used", "Its memory", "Bits a sample", "Next build", "Its memory", "Speed kept"]
    with tempfile.TemporaryDirectory() as folder:
        print(markdown.table(head, [measure(mode, arguments, Path(folder, "run.used")) for mode in arguments.modes]))
