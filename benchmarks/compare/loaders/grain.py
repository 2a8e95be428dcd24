"""Grain on uncompressed ArrayRecord files with one record to a group, fully shuffled, and with no read threads."""

import pickle
from collections.abc import Iterator
from functools import partial

import grain
from absl import flags
from array_record.python.array_record_module import ArrayRecordWriter

from benchmarks.compare.job import Job
from benchmarks.compare.rows import BATCH_SIZE, Row
from benchmarks.compare.samples import Batch, arrays, stored, tensors

flags.FLAGS.mark_as_parsed()  # Grain reads its flags, and expects absl.app to have run


def prepare(job: Job) -> None:
    for subset in job.subsets:
        writer = ArrayRecordWriter(str(job.home / f"{subset.name}.array_record"), "group_size:1,uncompressed")
        for shard in subset.shards:
            for sample in stored(shard):
                writer.write(pickle.dumps(sample))
        writer.close()


def _batch(row: Row, records: list[bytes]) -> Batch:
    return arrays(row, [pickle.loads(record) for record in records])


def batches(job: Job) -> Iterator[Batch]:
    files = [grain.sources.ArrayRecordDataSource(str(job.home / f"{s.name}.array_record")) for s in job.subsets]
    sources = [grain.MapDataset.source(file).shuffle(seed=job.seed).repeat() for file in files]
    mix = grain.MapDataset.mix(sources, [subset.weight for subset in job.subsets])
    stream = mix.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    stream = stream.batch(BATCH_SIZE, batch_fn=partial(_batch, job.row))
    if job.row.workers:
        stream = stream.mp_prefetch(grain.MultiprocessingOptions(job.row.workers, per_worker_buffer_size=2))
    iterator = iter(stream)
    try:
        for batch in iterator:
            yield tensors(job.row, batch)
    finally:
        iterator.close()
