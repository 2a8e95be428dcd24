"""litdata on its own uncompressed 64 MB chunks, through CombinedStreamingDataset and StreamingDataLoader."""

import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from litdata import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset, index_parquet_dataset, optimize
from litdata.streaming.item_loader import ParquetLoader

from benchmarks import real_size
from benchmarks.compare.job import DocumentJob, Job, RealJob
from benchmarks.compare.rows import BATCH_SIZE, DOWNLOAD_CACHE, AnyRow
from benchmarks.compare.samples import Batch, Sample, collate, epochs, stored


def _samples(shards: list[Path], number: int) -> Iterator[Sample]:
    yield from stored(shards[number])


def prepare(job: Job) -> None:
    for subset in job.subsets:
        numbers, folder = list(range(len(subset.shards))), str(job.home / subset.name)
        optimize(partial(_samples, subset.shards), numbers, folder, chunk_bytes="64MB", num_workers=1)


def _collate(row: AnyRow, samples: list[Sample]) -> Batch:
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


def prepare_real(job: RealJob) -> None:
    """Converts the one tar, and then links its chunks once for each shard."""
    converted = job.home / "converted"
    optimize(partial(_samples, [job.original]), [0], str(converted), chunk_bytes="64MB", num_workers=1)
    index = json.loads((converted / "index.json").read_text())
    chunks = []
    for shard in range(job.row.folder.shards):
        for number, chunk in enumerate(index["chunks"]):
            chunks.append({**chunk, "filename": f"chunk-{shard}-{number}.bin"})
            os.link(converted / chunk["filename"], job.home / chunks[-1]["filename"])
    (job.home / "index.json").write_text(json.dumps({**index, "chunks": chunks}))


def real_batches(job: RealJob, scratch: Path) -> Iterator[Batch]:
    os.environ.update(GLOBAL_RANK=str(real_size.RANK), WORLD_SIZE=str(real_size.WORLD_SIZE))
    # Its default of asynchronous downloads by obstore is many times faster than the other way, and stalls if fewer run
    # at once. A larger cache, one in /dev/shm, a deeper max_pre_download and unpacking in windows all gain nothing.
    source = StreamingDataset(
        f"s3://{job.home_on_s3}",
        cache_dir=str(scratch / "chunks"),
        max_cache_size=DOWNLOAD_CACHE,
        batch_decode=0,
        shuffle=True,
        seed=job.seed,
        storage_options={"endpoint_url": job.url},
    )
    yield from epochs(StreamingDataLoader(source, batch_size=BATCH_SIZE, collate_fn=partial(_collate, job.row)))


def document_batches(job: DocumentJob, scratch: Path) -> Iterator[Batch]:
    """With ``low_memory=False``, which decodes each file whole and is its fastest way to shuffle Parquet."""
    sources = []
    for subset in job.subsets:
        subset.link_into(folder := scratch / subset.name)
        index_parquet_dataset(str(folder))
        rows = ParquetLoader(low_memory=False, columns=list(job.row.fields))
        sources.append(StreamingDataset(str(folder), item_loader=rows, shuffle=True, seed=job.seed))
    weights = [subset.weight for subset in job.subsets]
    mix = CombinedStreamingDataset(sources, seed=job.seed, weights=weights, iterate_over_all=False)
    yield from epochs(StreamingDataLoader(mix, batch_size=BATCH_SIZE, collate_fn=partial(collate, job.row)))
