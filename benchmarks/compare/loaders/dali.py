"""DALI's CPU pipeline on the tars, with their indexes and a thread for each core. It has no weighted mix.

Its decoder crops as it decodes, and its resize flips.
"""

import tarfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from nvidia.dali import fn, pipeline_def, types

from benchmarks.compare.job import Job
from benchmarks.compare.rows import BATCH_SIZE, SHUFFLE_BUFFER, SIDE
from benchmarks.compare.samples import Batch


def _indexes(job: Job) -> dict[Path, Path]:
    return {shard: job.home / f"{shard.stem}.idx" for subset in job.subsets for shard in subset.shards}


def prepare(job: Job) -> None:
    for shard, index in _indexes(job).items():
        with tarfile.open(shard) as tar:
            lines = [
                " ".join(f"{file.name.partition('.')[2]} {file.offset_data} {file.size} {file.name}" for file in files)
                for _, files in groupby(tar, lambda file: file.name.partition(".")[0])
            ]
        index.write_text("\n".join([f"v1.2 {len(lines)}", *lines, ""]))


def batches(job: Job) -> Iterator[Batch]:
    @pipeline_def(batch_size=BATCH_SIZE, num_threads=job.row.workers, device_id=None, seed=job.seed + 1)
    def pipeline() -> Any:
        jpeg, label = fn.readers.webdataset(
            paths=list(map(str, _indexes(job))),
            index_paths=list(map(str, _indexes(job).values())),
            ext=["jpg", "cls"],
            random_shuffle=True,
            initial_fill=SHUFFLE_BUFFER,
        )
        if job.row.augment:
            image = fn.decoders.image_random_crop(jpeg, random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3])
            width = fn.random.choice([float(SIDE), -float(SIDE)])  # a negative size flips
            image = fn.resize(image, resize_x=width, resize_y=SIDE, interp_type=types.INTERP_LINEAR, antialias=True)
        else:
            image = fn.resize_crop_mirror(
                fn.decoders.image(jpeg), resize_shorter=SIDE, crop=(SIDE, SIDE), interp_type=types.INTERP_CUBIC
            )
        return image, label

    running = pipeline()
    running.build()
    while True:
        images, labels = running.run()
        # Its buffers are used again, so the batch is copied. The channels stay last in memory, which spares it work.
        pixels = torch.from_numpy(images.as_array()).permute(0, 3, 1, 2)
        yield {"jpg": pixels, "cls": torch.tensor([int(labels.at(row).tobytes()) for row in range(BATCH_SIZE)])}
