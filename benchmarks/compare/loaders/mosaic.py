"""Mosaic Streaming on its own uncompressed 64 MB MDS shards: one Stream for each subset, with the default shuffle."""

import importlib
import sys
import types
from collections.abc import Iterator
from functools import partial

from torch.utils.data import DataLoader

from benchmarks.compare.job import Job
from benchmarks.compare.rows import BATCH_SIZE
from benchmarks.compare.samples import Batch, collate, epochs, stored

# Only the ready-made vision datasets need torchvision, and none of them is used.
sys.modules["streaming.vision"] = types.ModuleType("streaming.vision")
streaming = importlib.import_module("streaming")


def prepare(job: Job) -> None:
    columns = dict.fromkeys(job.row.fields, "bytes")
    for subset in job.subsets:
        with streaming.MDSWriter(out=str(job.home / subset.name), columns=columns) as writer:
            for shard in subset.shards:
                for sample in stored(shard):
                    writer.write(sample)


def batches(job: Job) -> Iterator[Batch]:
    streams = [streaming.Stream(local=str(job.home / s.name), proportion=s.weight) for s in job.subsets]
    mix = streaming.StreamingDataset(streams=streams, shuffle=True, shuffle_seed=job.seed, batch_size=BATCH_SIZE)
    workers, collate_fn = job.row.workers, partial(collate, job.row)
    yield from epochs(
        DataLoader(mix, BATCH_SIZE, num_workers=workers, persistent_workers=workers > 0, collate_fn=collate_fn)
    )
