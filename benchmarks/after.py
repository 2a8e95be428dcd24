"""Saves the used samples of a run of 100 million samples on 2,048 lanes, and goes on from that file with another seed.

A sample has 1 KB. With the default shuffle window, a lane's whole slice is then one window, so the used samples lie
scattered among the others. That is the worst case for the file's size, for save_used and for streaming. The case
"small windows" stands for data that is far larger than its windows. Packed rows go on at twice their length.

Unless --full is given, the slower cases have a fifth of the samples and lanes, and their times are multiplied by 5.
Their memory is as measured. Streaming is timed on one rank over a first pass, in turns with and without the file.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import markdown
from benchmarks.measuring import DATA, MIB, apart, memory_growth, timed
from benchmarks.real_size import FOLDERS, PARQUET

SHARDS, LANES = 2000, 2048


class Case(NamedTuple):
    data: str
    settings: dict[str, Any]
    changes: dict[str, Any] = {}  # for the run that goes on
    divisor: int = 1  # of the samples and lanes


CASES = {
    "tar": Case("text-3000", {"batch_size": 64}),
    "parquet": Case("parquet-3000", {"batch_size": 64}),
    "small-windows": Case("parquet-3000", {"batch_size": 64, "shuffle_window": 4096}, divisor=5),
    "buckets": Case("with-lengths", {"batching": "by_length", "length": "n", "batch_budget": 32768}, divisor=5),
    "rows": Case(
        "with-lengths",
        {"batch_size": 8, "pack": {"length": 4096, "by": "n"}},
        {"batch_size": 4, "pack": {"length": 8192, "by": "n"}},
        divisor=5,
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--full", action="store_true", help="give every case 100 million samples")
    parser.add_argument("--used", type=float, default=0.3, help="the part of the pass that the first run takes")
    parser.add_argument("--rounds", type=int, default=5, help="of timed runs")


def write_shards(data: str, count: int) -> str:
    """Returns their pattern. "with-lengths" is Parquet with a column of lengths."""
    if folder := FOLDERS.get(data):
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


def build(settings: dict[str, Any]) -> float:
    return timed(lambda: new_loader(settings))[0]


def save(settings: dict[str, Any], used: float, path: Path) -> tuple[float, str]:
    loader = new_loader(settings)  # from the cache, so that it leaves no freed memory for save_used to hide in
    loader.skip(int(len(loader) * used))
    with memory_growth() as growth:
        seconds, _ = timed(lambda: loader.save_used(path))
        return seconds, f"{growth() / MIB:,.0f} MiB"


def go_on(settings: dict[str, Any], path: Path, rounds: int) -> tuple[float, list[str]]:
    with memory_growth() as growth:
        seconds, going_on = timed(lambda: new_loader(settings | {"after": path}).dataset)
        memory = f"{growth() / MIB:,.0f} MiB"
    whole = new_loader(settings).dataset
    speed(whole)  # which imports what reading needs
    ratio = statistics.median(speed(going_on) / speed(whole) for _ in range(rounds))
    overheads = (f"{mix.plan()['read_overhead']:.2f}" for mix in (going_on, whole))
    return seconds, [memory, f"{ratio:.0%}", ", ".join(overheads)]


def speed(mix: Any) -> float:
    """Returns batches a second, from the start of the iteration, since a scan reads its window before the first."""
    import shardmix

    loader = shardmix.Loader(mix)
    started = time.perf_counter()
    return sum(1 for _ in loader) / (time.perf_counter() - started)


def measure(name: str, arguments: argparse.Namespace, path: Path) -> list[str]:
    case = CASES[name]
    divisor = 1 if arguments.full else case.divisor
    samples = SHARDS // divisor * PARQUET.samples
    shards = apart(write_shards, case.data, SHARDS // divisor)
    settings = case.settings | {"subsets": {"s": shards}, "world_size": LANES // divisor}
    first_build = apart(build, settings)
    saving, memory = apart(save, settings, arguments.used, path)
    next_build, rest = apart(go_on, settings | case.changes | {"seed": 1}, path, arguments.rounds)
    first_build, saving, next_build = (f"{seconds * divisor:.0f} s" for seconds in (first_build, saving, next_build))
    bits = 8 * path.stat().st_size / samples
    return [name, f"{samples // 10**6} million", first_build, saving, memory, f"{bits:.3f}", next_build, *rest]


def main(arguments: argparse.Namespace) -> None:
    import shardmix.torch.loader  # noqa: F401  (once, before the forks)

    head = ["", "Measured on", "First build", "save_used", "Its memory", "Bits a sample", "Next build", "Its memory"]
    head += ["Speed kept", "Read overhead in plan, with and without"]
    with tempfile.TemporaryDirectory() as folder:
        # Indexes and lengths stay cached. But a second run must not find its rows packed and its buckets sorted.
        indexes = Path(os.environ["SHARDMIX_CACHE"], "index-v1").absolute()
        indexes.mkdir(parents=True, exist_ok=True)
        Path(folder, indexes.name).symlink_to(indexes)
        os.environ["SHARDMIX_CACHE"] = folder
        print(markdown.table(head, [measure(name, arguments, Path(folder, "run.used")) for name in arguments.cases]))
    print("\nTimes are for 100 million samples. `python -m benchmarks selection` times a first selection of that size.")
