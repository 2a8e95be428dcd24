"""The ceiling for a warm cache: one ``pread`` for each field, at known offsets, in an order shuffled once.

It has no mixing rule, keys or checks. Workers read straight into shared memory, and the consumer copies the bytes out.
With a cold cache it waits for one read at a time, so a loader that reads ahead can beat it.

In the rows that crop, it is the bare decode: each JPEG is decoded whole, at the scale that a random crop needs, and
nothing is cropped, resized or handed over.

For Parquet and JSON Lines it is pyarrow or orjson going through the files in their order, in one thread.
"""

import io
import itertools
import mmap
import multiprocessing
import os
import tarfile
from collections.abc import Iterator
from multiprocessing.synchronize import Semaphore
from pathlib import Path

import numpy as np
import simplejpeg
import torch

from benchmarks.compare.job import DocumentJob, Job
from benchmarks.compare.rows import BATCH_SIZE, SIDE
from benchmarks.compare.samples import Batch, random_box, reduction

SLOTS = 4  # batches in each worker's ring


def _shards(job: Job) -> list[Path]:
    return [shard for subset in job.subsets for shard in subset.shards]


def prepare(job: Job) -> None:
    places: dict[str, list[tuple[int, int, int]]] = {field: [] for field in job.row.fields}
    for number, shard in enumerate(_shards(job)):
        with tarfile.open(shard) as tar:
            for member in tar:
                places[member.name.partition(".")[2]].append((number, member.size, member.offset_data))
    np.save(job.home / "places.npy", np.stack(list(places.values()), 1))


def batches(job: Job) -> Iterator[Batch]:
    places = np.load(job.home / "places.npy")  # sample, field, (file, size, offset)
    places[..., 0] = np.array([os.open(shard, os.O_RDONLY) for shard in _shards(job)])[places[..., 0]]
    order = np.random.default_rng(job.seed).permutation(len(places))[: len(places) // BATCH_SIZE * BATCH_SIZE]
    plan = places[order].reshape(-1, 2 * BATCH_SIZE, 3)
    first, second = job.row.fields
    if job.row.augment:
        yield from _bare_decode(plan, job.row.workers)
    for values in _through_workers(plan, job.row.workers) if job.row.workers else _direct(plan):
        yield {first: values[::2], second: values[1::2]}


def document_batches(job: DocumentJob, scratch: Path) -> Iterator[Batch]:
    import orjson
    import pyarrow as pa
    import pyarrow.parquet as pq

    for path in itertools.cycle(shard for subset in job.subsets for shard in subset.shards):
        if job.row.ending == "parquet":
            for group in pq.ParquetFile(path).iter_batches(1024, columns=list(job.row.fields), use_threads=False):
                columns = group.to_pydict()
                for first in range(0, len(group), BATCH_SIZE):
                    yield {name: values[first : first + BATCH_SIZE] for name, values in columns.items()}
            continue
        with io.BufferedReader(pa.input_stream(path) if path.suffix == ".zst" else io.FileIO(path), 2**18) as file:
            while rows := list(map(orjson.loads, itertools.islice(file, BATCH_SIZE))):
                yield {name: [row[name] for row in rows] for name in job.row.fields}


def _direct(plan: np.ndarray) -> Iterator[list[bytes]]:
    for reads in itertools.cycle(plan):
        yield list(map(os.pread, *reads.T.tolist()))


def _bare_decode(plan: np.ndarray, workers: int) -> Iterator[Batch]:
    context = multiprocessing.get_context("fork")
    done = context.Semaphore(0)

    def work(worker: int) -> None:
        buffer = bytearray(2**23)
        for values in _direct(plan[worker::workers]):
            for jpeg in filter(simplejpeg.is_jpeg, values):
                height, width, *_ = simplejpeg.decode_jpeg_header(jpeg)
                factor = reduction(*random_box(width, height)[2:])
                simplejpeg.decode_jpeg(jpeg, min_height=height // factor, min_width=width // factor, buffer=buffer)
            done.release()

    for worker in range(workers):
        context.Process(target=work, args=(worker,), daemon=True).start()
    images = torch.zeros((BATCH_SIZE, 3, SIDE, SIDE), dtype=torch.uint8)
    while done.acquire():
        yield {"jpg": images, "cls": torch.zeros(BATCH_SIZE, dtype=torch.int64)}


def _through_workers(plan: np.ndarray, workers: int) -> Iterator[list[bytes]]:
    context = multiprocessing.get_context("fork")
    edges = np.pad(plan[..., 1].cumsum(1), ((0, 0), (1, 0)))
    slot = int(edges.max())
    memory = mmap.mmap(-1, workers * SLOTS * slot)

    def edges_at(step: int) -> list[int]:
        return (edges[step % len(plan)] + step % (workers * SLOTS) * slot).tolist()

    def work(worker: int, free: Semaphore, full: Semaphore) -> None:
        view = memoryview(memory)
        for step in itertools.count(worker, workers):
            free.acquire()
            for (file, size, offset), start in zip(plan[step % len(plan)].tolist(), edges_at(step)):
                os.preadv(file, [view[start : start + size]], offset)
            full.release()

    rings = [(context.Semaphore(SLOTS), context.Semaphore(0)) for _ in range(workers)]
    for worker, ring in enumerate(rings):
        context.Process(target=work, args=(worker, *ring), daemon=True).start()
    for step, (free, full) in enumerate(itertools.cycle(rings)):
        full.acquire()
        values = [memory[start:end] for start, end in itertools.pairwise(edges_at(step))]
        free.release()
        yield values
