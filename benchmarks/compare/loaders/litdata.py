"""litdata on its own uncompressed 64 MB chunks, through CombinedStreamingDataset and StreamingDataLoader."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from litdata import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset, optimize

from benchmarks.compare.job import Job
from benchmarks.compare.rows import BATCH_SIZE, Row
from benchmarks.compare.samples import Batch, Sample, collate, epochs, stored


def _samples(shards: list[Path], number: int) -> Iterator[Sample]:
    yield from stored(shards[number])


def prepare(job: Job) -> None:
    for subset in job.subsets:
        numbers, folder = list(range(len(subset.shards))), str(job.home / subset.name)
        optimize(partial(_samples, subset.shards), numbers, folder, chunk_bytes="64MB", num_workers=1)


def _collate(row: Row, samples: list[Sample]) -> Batch:
    """litdata gives views of a mapped chunk. Their data has not been read yet, and they cannot leave a worker."""
    if row.decode:
        return collate(row, samples)
    return {field: [bytes(sample[field]) for sample in samples] for field in row.fields}


def batches(job: Job) -> Iterator[Batch]:
    # Its default unpacks windows of rows. That is fastest for small samples in one process, and ten times slower
    # elsewhere, where the shuffle leaves each window again and again.
    window = "auto" if job.row.data == "small" and not job.row.workers else 0
    folders = [str(job.home / subset.name) for subset in job.subsets]
    sources = [StreamingDataset(folder, shuffle=True, seed=job.seed, batch_decode=window) for folder in folders]
    weights = [subset.weight for subset in job.subsets]
    mix = CombinedStreamingDataset(sources, seed=job.seed, weights=weights, iterate_over_all=False)
    loader = StreamingDataLoader(
        mix,
        batch_size=BATCH_SIZE,
        num_workers=job.row.workers,
        persistent_workers=job.row.workers > 0,
        collate_fn=partial(_collate, job.row),
    )
    yield from epochs(loader)
