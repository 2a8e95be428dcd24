"""shardmix at its defaults, on the tars, with an index made beforehand."""

import contextlib
import importlib
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import shardmix
from benchmarks.compare.job import Job
from benchmarks.compare.rows import BATCH_SIZE, SIDE
from benchmarks.compare.samples import Batch
from shardmix import Loader, Mixer, Subset
from shardmix.cli import index

_LAZY_IMPORTS = ("cli.targets", "mix.selection", "shards.indexer", "shards.finder")


def prepare(job: Job) -> None:
    for subset in job.subsets:
        index.command([str(shard) for shard in subset.shards], out=str(job.home / subset.name))


def batches(job: Job) -> Iterator[Batch]:
    access = {"access": "sequential"} if job.row.sequential else {}
    decoding = {"decode": True, "resize": SIDE} if job.row.decode else {}
    subsets = {
        subset.name: Subset(
            [str(shard) for shard in subset.shards], weight=subset.weight, index=str(job.home / subset.name), **access
        )
        for subset in job.subsets
    }
    mix = Mixer(subsets, batch_size=BATCH_SIZE, stop="never", seed=job.seed, **decoding)
    yield from Loader(mix, num_workers=job.row.workers)


def indexer(job: Job, folder: Path) -> Callable[[], int]:
    for name in _LAZY_IMPORTS:
        importlib.import_module(f"{shardmix.__name__}.{name}")
    for subset in job.subsets:
        subset.link_into(folder / "shards")

    def work() -> int:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            index.command([str(folder / "shards" / "*.tar")], workers=job.row.workers, as_json=True)
        return json.loads(output.getvalue())["samples"]

    return work
