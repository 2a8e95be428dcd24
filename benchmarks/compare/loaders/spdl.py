"""SPDL's pipeline of threads on the tars, with its own tar reader. It has no weighted mix.

Its threads decode with Pillow, which releases the GIL. Its own decoder, FFmpeg with `lowres` and a filter graph for
each image, is no faster for JPEGs.
"""

import mmap
import random
from collections.abc import Iterator
from functools import partial
from itertools import groupby

import spdl.io
from spdl.pipeline import PipelineBuilder

from benchmarks.compare.job import Job
from benchmarks.compare.rows import BATCH_SIZE, SHUFFLE_BUFFER
from benchmarks.compare.samples import Batch, Sample, collate


def _samples(job: Job) -> Iterator[Sample]:
    shards = [shard for subset in job.subsets for shard in subset.shards]
    while True:
        with random.choice(shards).open("rb") as file:
            files = spdl.io.iter_tarfile(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
        for _, own in groupby(files, lambda member: member[0].partition(".")[0]):
            yield {name.partition(".")[2]: bytes(data) for name, data in own}


def _shuffled_batches(samples: Iterator[Sample]) -> Iterator[list[Sample]]:
    held = [next(samples) for _ in range(SHUFFLE_BUFFER)]
    while True:
        places = random.sample(range(SHUFFLE_BUFFER), BATCH_SIZE)
        yield [held[place] for place in places]
        for place in places:
            held[place] = next(samples)


def batches(job: Job) -> Iterator[Batch]:
    pipeline = (
        PipelineBuilder()
        .add_source(_shuffled_batches(_samples(job)))
        .pipe(partial(collate, job.row), concurrency=job.row.workers)
        .add_sink(2)
        .build(num_threads=job.row.workers + 1)
    )
    with pipeline.auto_stop():
        yield from pipeline
