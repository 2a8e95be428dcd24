"""webdataset on the tars: shuffled shards and a buffer of 1,000 for each subset, under RandomMix."""

from collections.abc import Iterator
from functools import partial

import webdataset
from torch.utils.data import DataLoader

from benchmarks.compare.job import Job
from benchmarks.compare.rows import BATCH_SIZE
from benchmarks.compare.samples import Batch, collate


def batches(job: Job) -> Iterator[Batch]:
    sources = [
        webdataset.WebDataset([str(shard) for shard in subset.shards], shardshuffle=100).shuffle(1000).repeat()
        for subset in job.subsets
    ]
    mix = webdataset.RandomMix(sources, [subset.weight for subset in job.subsets])
    yield from DataLoader(mix, BATCH_SIZE, num_workers=job.row.workers, collate_fn=partial(collate, job.row))
