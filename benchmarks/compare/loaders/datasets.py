"""Hugging Face datasets streaming the tars: a buffer of 1,000 for each subset, under interleave_datasets.

Its WebDataset reader always parses text, JSON and labels. Image decoding is turned off.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import datasets
from torch.utils.data import DataLoader

from benchmarks.compare.job import DocumentJob, Job, Subset
from benchmarks.compare.rows import BATCH_SIZE, Row
from benchmarks.compare.samples import Batch, Sample, collate, epochs


def _source(job: Job, subset: Subset) -> datasets.IterableDataset:
    files = [str(shard) for shard in subset.shards]
    source = datasets.load_dataset("webdataset", data_files=files, split="train", streaming=True)
    return source.decode(False).shuffle(seed=job.seed, buffer_size=1000)


def _collate(row: Row, samples: list[Sample]) -> Batch:
    if row.data == "images":
        samples = [{"jpg": sample["jpg"]["bytes"], "cls": sample["cls"]} for sample in samples]
    return collate(row, samples)


def batches(job: Job) -> Iterator[Batch]:
    sources = [_source(job, subset) for subset in job.subsets]
    mix = datasets.interleave_datasets(sources, [subset.weight for subset in job.subsets], seed=job.seed)
    workers, collate_fn = job.row.workers, partial(_collate, job.row)
    yield from epochs(
        DataLoader(mix, BATCH_SIZE, num_workers=workers, persistent_workers=workers > 0, collate_fn=collate_fn)
    )


def document_batches(job: DocumentJob, scratch: Path) -> Iterator[Batch]:
    """Its own batching is a little faster than a DataLoader's, or than batches in Arrow's form."""
    builder, sources = "parquet" if job.row.ending == "parquet" else "json", []
    for subset in job.subsets:
        source = datasets.load_dataset(builder, data_files=list(map(str, subset.shards)), split="train", streaming=True)
        sources.append(source.select_columns(list(job.row.fields)).shuffle(seed=job.seed, buffer_size=1000))
    mix = datasets.interleave_datasets(sources, [subset.weight for subset in job.subsets], seed=job.seed)
    while True:
        yield from mix.iter(BATCH_SIZE)
