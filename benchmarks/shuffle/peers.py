"""Other loaders' global batches, at the settings of the speed benchmark.

Each runs its own shuffling code, in its own environment, on samples that are just their numbers. None can jump to
a step, so the first steps are run, and the later half of those is scored. By then the buffers are full.
"""

import itertools
import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from benchmarks.compare.rows import SHUFFLE_BUFFER
from benchmarks.shuffle.score import BATCH_SIZE, RANKS, SAMPLES, SHARD_SAMPLES, SHARDS, percentages

STEPS = {1: 2000, 8: 200, 256: 64}  # by the number of ranks
SEED = 0


def _side_by_side(stream_of: Callable[[int, int], Iterable[int]], ranks: int) -> np.ndarray:
    """Returns a row for each step, with the batches of all ranks. `stream_of` takes a rank and their number."""
    count = STEPS[ranks] * BATCH_SIZE
    streams = (np.fromiter(stream_of(rank, ranks), np.int64, count) for rank in range(ranks))
    return np.hstack([stream.reshape(-1, BATCH_SIZE) for stream in streams])


def _webdataset(rank: int, ranks: int) -> Iterable[int]:
    import webdataset

    def samples_in(shards: Iterable[int]) -> Iterator[int]:
        for shard in shards:
            yield from range(shard * SHARD_SAMPLES, (shard + 1) * SHARD_SAMPLES)

    shards = list(range(SHARDS))[rank::ranks]  # as split_by_node would
    shard_shuffle = webdataset.shuffle(100, seed=SEED + rank)
    return webdataset.shuffle(SHUFFLE_BUFFER, seed=rank)(samples_in(shard_shuffle(iter(shards))))


def _litdata(rank: int, ranks: int) -> Iterator[int]:
    """A shard's 50 MB are one chunk. This is the shuffle of remote data."""
    from litdata.streaming.item_loader import Interval
    from litdata.streaming.shuffle import FullShuffle
    from litdata.utilities.env import _DistributedEnv

    starts = range(0, SAMPLES, SHARD_SAMPLES)
    intervals = [Interval(start, start, start + SHARD_SAMPLES, start + SHARD_SAMPLES) for start in starts]
    cache = SimpleNamespace(get_chunk_intervals=lambda: intervals, _reader=None)
    shuffle = FullShuffle(cache, SEED, drop_last=ranks > 1)
    world, epoch = _DistributedEnv(ranks, rank, num_nodes=max(1, ranks // 8)), 1
    chunks, parts = shuffle.get_chunks_and_intervals_per_workers(world, 1, BATCH_SIZE, epoch)
    for chunk, (_, start, end, _) in zip(chunks[rank], parts[rank]):
        yield from shuffle(np.arange(start, end), SHARDS, epoch, int(chunk))


def _energon(rank: int, ranks: int, shard_iters: int = 1, per_sequence: int | None = None) -> Iterator[int]:
    from megatron.energon import WorkerConfig
    from megatron.energon.flavors.webdataset.sample_loader import WebdatasetSampleLoaderDataset
    from megatron.energon.flavors.webdataset.sharder import Sharder
    from megatron.energon.flavors.webdataset.structs import ShardInfo
    from megatron.energon.wrappers import ShuffleBufferDataset

    worker = WorkerConfig(rank=rank, world_size=ranks, num_workers=0, seed_offset=SEED)
    shards = [ShardInfo(name=f"{number}.tar", path=None, count=SHARD_SAMPLES) for number in range(SHARDS)]
    slices = Sharder.shard_workers(shards, worker, max_samples_per_sequence=per_sequence)
    source = WebdatasetSampleLoaderDataset(
        [range(SAMPLES)], slices, worker_config=worker, shuffle_over_epochs=1, parallel_slice_iters=shard_iters
    )
    worker.worker_activate(0)
    try:
        for sample in ShuffleBufferDataset(source, SHUFFLE_BUFFER, worker_config=worker):
            yield sample.data[0]
    finally:
        worker.worker_deactivate()


def _datasets(ranks: int) -> np.ndarray:
    import datasets
    import pyarrow as pa
    import pyarrow.parquet as pq
    from datasets.distributed import split_dataset_by_node

    def numbers(source: datasets.IterableDataset) -> Iterator[int]:
        return itertools.chain.from_iterable(batch["number"] for batch in source.iter(BATCH_SIZE))

    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, f"{shard:05d}.parquet")) for shard in range(SHARDS)]
        for file, shard in zip(files, np.arange(SAMPLES, dtype=np.int32).reshape(SHARDS, -1)):
            compact = {"use_dictionary": False, "column_encoding": "DELTA_BINARY_PACKED"}
            pq.write_table(pa.table({"number": shard}), file, row_group_size=1000, **compact)
        source = datasets.IterableDataset.from_parquet(files, cache_dir=folder)
        source = source.shuffle(seed=SEED, buffer_size=SHUFFLE_BUFFER)
        if source.num_shards % ranks == 0:
            return _side_by_side(lambda *place: numbers(split_dataset_by_node(source, *place)), ranks)
        # Every rank then reads the whole stream and keeps its turn's samples, so reading it once tells all.
        return np.fromiter(numbers(source), np.int64, STEPS[ranks] * ranks * BATCH_SIZE).reshape(STEPS[ranks], -1)


class Peer(NamedTuple):
    """One line of the table."""

    contender: str  # whose environment it needs
    title: str
    global_batches: Callable[[int], np.ndarray]


PEERS = {
    "webdataset": Peer("webdataset", "webdataset, tar", partial(_side_by_side, _webdataset)),
    "datasets": Peer("datasets", "datasets, Parquet", _datasets),
    "litdata": Peer("litdata", "litdata, its chunks", partial(_side_by_side, _litdata)),
    "energon": Peer("energon", "Energon, tar", partial(_side_by_side, _energon)),
    # The speed benchmark's remote rows leave these out, since they are slower.
    "energon-slices": Peer(
        "energon",
        "Energon, 16 slices of 100 at once",
        partial(_side_by_side, partial(_energon, shard_iters=16, per_sequence=100)),
    ),
}


def main(name: str) -> None:
    """Prints a peer's percentages as JSON: a list of those for each of `GROUPS`, for each of `RANKS`."""
    by_ranks = [percentages(PEERS[name].global_batches(ranks)[STEPS[ranks] // 2 :]) for ranks in RANKS]
    print(json.dumps([list(by_groups.values()) for by_groups in by_ranks]))


if __name__ == "__main__":
    main(sys.argv[1])
