"""shardmix at its defaults, on the tars, with an index made beforehand."""

import contextlib
import io
import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks import nginx, real_size
from benchmarks.compare.job import DocumentJob, Job, RealJob
from benchmarks.compare.rows import BATCH_SIZE, SIDE
from benchmarks.compare.samples import Batch
from shardmix import Loader, Mixer, Subset
from shardmix.cli import index


def prepare(job: Job) -> None:
    for subset in job.subsets:
        index.command([str(shard) for shard in subset.shards], out=str(job.home / subset.name))


def batches(job: Job) -> Iterator[Batch]:
    access = {"access": "sequential"} if job.row.sequential else {}
    decoding = {"decode": True, "resize": SIDE} if job.row.decode else {}
    if job.row.augment:
        decoding |= {"crop": "random_resized", "flip": 0.5}
    subsets = {
        subset.name: Subset(
            [str(shard) for shard in subset.shards], weight=subset.weight, index=str(job.home / subset.name), **access
        )
        for subset in job.subsets
    }
    mix = Mixer(subsets, batch_size=BATCH_SIZE, stop="never", seed=job.seed, **decoding)
    yield from Loader(mix, num_workers=job.row.workers)


def real_batches(job: RealJob, scratch: Path) -> Iterator[Batch]:
    row = job.row
    settings = dict(real_size.SELECTIONS.get(row.selection, {}))
    if row.source == "s3":
        settings["storage_options"] = nginx.s3_options(job.url)
    if row.folder.join:
        settings["join"] = {"meta": {"shards": row.folder.captions.pattern(job.root), "key": "key"}}
        settings["fields"] = {"jpg": "jpg", "json": "json", "txt": "meta.caption"}
    if row.sequential:
        settings["access"] = "sequential"
    mix = Mixer(
        {name: Subset(pattern, **settings) for name, pattern in row.folder.subsets(job.root, row.subsets).items()},
        batch_size=BATCH_SIZE,
        batching="per_subset" if row.per_subset else "mixed",
        stop="never",
        seed=job.seed,
        rank=real_size.RANK,
        world_size=real_size.WORLD_SIZE,
    )
    yield from Loader(mix)


def document_batches(job: DocumentJob, scratch: Path) -> Iterator[Batch]:
    root = job.url or job.data
    subsets = {
        own.name: Subset(f"{root}/{own.shards[0].parent.relative_to(job.data)}", own.weight) for own in job.subsets
    }
    yield from Loader(Mixer(subsets, batch_size=BATCH_SIZE, stop="never", seed=job.seed, fields=job.row.fields))


def build_index(folder: Path, workers: int) -> int:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        index.command([str(folder / "*.tar")], workers=workers, as_json=True)
    return json.loads(output.getvalue())["samples"]
