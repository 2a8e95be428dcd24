"""Megatron Energon on the prepared tars: crude samples with no decoder, blended by a metadataset."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from megatron import energon
from megatron.energon.flavors import BaseWebdatasetFactory

from benchmarks import real_size
from benchmarks.compare import samples
from benchmarks.compare.job import Job, RealJob
from benchmarks.compare.rows import BATCH_SIZE, SHUFFLE_BUFFER, AnyRow
from benchmarks.compare.samples import Batch

_CRUDE = json.dumps({"__module__": "megatron.energon", "__class__": "CrudeWebdataset"})


@dataclass
class Fields(energon.Sample):
    values: samples.Sample


@energon.stateless
def _cook(sample: samples.Sample) -> Fields:
    return Fields(**energon.basic_sample_keys(sample), values=sample)


class Encoder(energon.TaskEncoder):
    cookers = (energon.Cooker(_cook),)
    decoder = None

    def __init__(self, row: AnyRow) -> None:
        super().__init__()
        self.row = row

    @energon.stateless
    def batch(self, cooked: list[Fields]) -> Batch:
        return samples.collate(self.row, [sample.values for sample in cooked])


def build_index(folder: Path, workers: int) -> int:
    """What ``energon prepare`` does after its questions."""
    names = sorted(shard.name for shard in folder.glob("*.tar"))
    BaseWebdatasetFactory.prepare_dataset(folder, names, split_parts_ratio=[("train", 1)], workers=workers)
    return sum(json.loads((folder / ".nv-meta" / ".info.json").read_text())["shard_counts"].values())


def prepare(job: Job) -> None:
    for subset in job.subsets:
        subset.link_into(job.home / subset.name)
        build_index(job.home / subset.name, workers=2)
        (job.home / subset.name / ".nv-meta" / "dataset.yaml").write_text(_CRUDE)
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


def prepare_real(job: RealJob) -> None:
    """Prepares the one tar, and then links it and its offsets once for each shard."""
    first, *others = (job.home / f"{number:05d}.tar" for number in range(job.row.folder.shards))
    os.link(job.original, first)
    count = build_index(job.home, workers=1)
    for shard in others:
        os.link(first, shard)
        os.link(f"{first}.idx", f"{shard}.idx")
    meta, names = job.home / ".nv-meta", [shard.name for shard in (first, *others)]
    info = json.loads((meta / ".info.json").read_text())
    (meta / ".info.json").write_text(json.dumps({**info, "shard_counts": dict.fromkeys(names, count)}))
    (meta / "split.yaml").write_text(json.dumps({"split_parts": {"train": names}, "exclude": []}))
    (meta / "dataset.yaml").write_text(_CRUDE)


def _configure_storage(url: str, scratch: Path) -> None:
    """Energon reads S3 through the Multi-Storage Client, whose settings are a file.

    Its disk cache spares Energon a request for each small read, and short lines bring the first batch sooner. Its Rust
    client is several times slower here, with or without the cache, and a cache in /dev/shm gains nothing.
    """
    options = {"base_path": "", "endpoint_url": url, "region_name": "us-east-1"}
    profile = {"storage_provider": {"type": "s3", "options": options}, "caching_enabled": True}
    cache = {
        "location": str(scratch / "lines"),
        "size": "4G",
        "cache_line_size": "8M",
        "check_source_version": False,
        "eviction_policy": {"policy": "fifo", "refresh_interval": 1},
    }
    (scratch / "msc.json").write_text(json.dumps({"profiles": {"bench": profile}, "cache": cache}))
    os.environ["MSC_CONFIG"] = str(scratch / "msc.json")


def real_batches(job: RealJob, scratch: Path) -> Iterator[Batch]:
    _configure_storage(job.url, scratch)
    ranks = energon.WorkerConfig(
        rank=real_size.RANK, world_size=real_size.WORLD_SIZE, num_workers=0, seed_offset=job.seed
    )
    source = energon.get_train_dataset(
        f"msc://bench/{job.home_on_s3}",
        worker_config=ranks,
        batch_size=BATCH_SIZE,
        shuffle_buffer_size=SHUFFLE_BUFFER,
        max_samples_per_sequence=None,  # each jump to another place fetches a cache line that is partly wasted
        parallel_shard_iters=1,  # a little faster than its default of 16
        task_encoder=Encoder(job.row),
    )
    yield from energon.get_loader(source)
