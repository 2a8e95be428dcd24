"""Zephon on Parquet and JSON Lines, with its index made beforehand.

It reads a file of JSON Lines from its start for every fetch, and decodes a row group for every fetch that touches it.
So it is fastest when it shuffles blocks of neighbouring rows, and fetches as many as it plans at once.
More threads make it slower.
"""

from collections.abc import Iterator
from pathlib import Path

from zephon import Pipeline
from zephon.build_index import build_index
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

from benchmarks.compare.job import DocumentJob
from benchmarks.compare.rows import BATCH_SIZE, SHUFFLE_BUFFER, ZEPHON_CHUNK
from benchmarks.compare.samples import Batch


def document_batches(job: DocumentJob, scratch: Path) -> Iterator[Batch]:
    sources = []
    for subset in job.subsets:
        if not (folder := job.home / job.row.ending / subset.name).exists():
            subset.link_into(folder)
            build_index(job.row.ending.partition(".")[0], folder)
        sources.append(Dataset.from_path(subset.name, str(folder)))
    work = StaticMixtureWorkSource(
        sources,
        {subset.name: subset.weight for subset in job.subsets},
        chunk_size=ZEPHON_CHUNK,
        seed=job.seed,
        shuffle_block_size=SHUFFLE_BUFFER,
        exhausted_policy="repeat",
        stop_after_passes=None,
    )
    pipeline = Pipeline(work).fetch(parallelism=1, max_batch=ZEPHON_CHUNK).batch(BATCH_SIZE).options(runner="inline")
    for batch in pipeline:
        yield {field: [record.payload[field] for record in batch.records] for field in job.row.fields}
