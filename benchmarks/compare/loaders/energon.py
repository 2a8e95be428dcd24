"""Megatron Energon on the prepared tars: crude samples with no decoder, blended by a metadataset."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from megatron import energon
from megatron.energon.flavors import BaseWebdatasetFactory

from benchmarks.compare import samples
from benchmarks.compare.job import Job
from benchmarks.compare.rows import BATCH_SIZE, Row
from benchmarks.compare.samples import Batch


@dataclass
class Fields(energon.Sample):
    values: samples.Sample


@energon.stateless
def _cook(sample: samples.Sample) -> Fields:
    return Fields(**energon.basic_sample_keys(sample), values=sample)


class Encoder(energon.TaskEncoder):
    cookers = (energon.Cooker(_cook),)
    decoder = None

    def __init__(self, row: Row) -> None:
        super().__init__()
        self.row = row

    @energon.stateless
    def batch(self, cooked: list[Fields]) -> Batch:
        return samples.collate(self.row, [sample.values for sample in cooked])


def _index(folder: Path, workers: int) -> int:
    """What ``energon prepare`` does after its questions."""
    names = sorted(shard.name for shard in folder.glob("*.tar"))
    BaseWebdatasetFactory.prepare_dataset(folder, names, split_parts_ratio=[("train", 1)], workers=workers)
    return sum(json.loads((folder / ".nv-meta" / ".info.json").read_text())["shard_counts"].values())


def prepare(job: Job) -> None:
    for subset in job.subsets:
        subset.link_into(job.home / subset.name)
        _index(job.home / subset.name, workers=2)
        kind = {"__module__": "megatron.energon", "__class__": "CrudeWebdataset"}
        (job.home / subset.name / ".nv-meta" / "dataset.yaml").write_text(json.dumps(kind))
    blend = [{"path": subset.name, "weight": subset.weight} for subset in job.subsets]
    mix = {"__module__": "megatron.energon", "__class__": "MetadatasetV2", "splits": {"train": {"blend": blend}}}
    (job.home / "mix.yaml").write_text(json.dumps(mix))


def batches(job: Job) -> Iterator[Batch]:
    mix = energon.get_train_dataset(
        job.home / "mix.yaml",
        worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=job.row.workers, seed_offset=job.seed),
        batch_size=BATCH_SIZE,
        shuffle_buffer_size=100,
        max_samples_per_sequence=100,
        task_encoder=Encoder(job.row),
    )
    yield from energon.get_loader(mix)


def indexer(job: Job, folder: Path) -> Callable[[], int]:
    for subset in job.subsets:
        subset.link_into(folder / "shards")
    return lambda: _index(folder / "shards", job.row.workers)
