"""Makes DINO's ten views of each JPEG, beside Pillow and DALI on the CPU, and times what `normalize` costs.

The views are two of 224 pixels with 40% to 100% of the area, and eight of 96 with 5% to 40%, each flipped at random.
All contenders decode a photo once, and deliver uint8 tensors [B, count, 3, H, W] from local tars.
"""

import argparse
import io
import json
import math
import os
import random
import statistics
import subprocess
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import data, markdown
from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.environments import python_for
from benchmarks.measuring import DATA, FOLDER, ROOT, timed

BATCH_SIZE = 32
RATIO = (3 / 4, 4 / 3)
PHOTOS = {"256x256": data.thumbnails, "640x480": data.images, "1600x1200": data.large_images}
TIMES_PILLOW, MOST_NORMALIZING = 2, 0.1

Batch = dict[str, Any]


class View(NamedTuple):
    count: int
    side: int
    scale: tuple[float, float]


VIEWS = {"global": View(2, 224, (0.4, 1.0)), "local": View(8, 96, (0.05, 0.4))}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--photos", choices=PHOTOS, default="640x480")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="processes, or DALI's threads")
    parser.add_argument("--seconds", type=float, default=3, help="of each run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="*", choices=[*LOADERS, "normalize"], default=[*LOADERS, "normalize"])
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)  # a contender and its shards


def mix_of(shards: list[str], with_views: bool) -> Any:
    import shardmix

    views = {
        name: {"count": view.count, "resize": view.side, "crop": {"random_resized": {"scale": view.scale}}}
        for name, view in VIEWS.items()
    }
    geometry = {"views": views} if with_views else {"resize": 224, "crop": "random_resized"}
    return shardmix.Mixer({"photos": shards}, BATCH_SIZE, stop="never", fields=["jpg"], flip=0.5, **geometry)


def shardmix_batches(shards: list[str], workers: int) -> Iterator[Batch]:
    import shardmix

    return iter(shardmix.Loader(mix_of(shards, with_views=True), num_workers=workers))


def files_in(shard: str) -> list[tarfile.TarInfo]:
    with tarfile.open(shard) as tar:
        return [file for file in tar if file.name.endswith(".jpg")]


def random_box(width: int, height: int, scale: tuple[float, float]) -> tuple[int, int, int, int]:
    """Draw left, top, right and bottom as torchvision's RandomResizedCrop does, without its slow calls to torch."""
    for _ in range(10):
        area = width * height * random.uniform(*scale)
        aspect = math.exp(random.uniform(*map(math.log, RATIO)))
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if across <= width and down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return left, top, left + across, top + down
    return 0, 0, width, height


def pillow_views(jpeg: bytes) -> Batch:
    """Decode at the smallest scale that loses no view any detail, and crop within the resize."""
    import numpy as np
    import torch
    from PIL import Image

    image = Image.open(io.BytesIO(jpeg))
    width, height = image.size
    boxes = {name: [random_box(width, height, view.scale) for _ in range(view.count)] for name, view in VIEWS.items()}
    spare = min(min(box[2] - box[0], box[3] - box[1]) / VIEWS[name].side for name in VIEWS for box in boxes[name])
    image.draft("RGB", (math.ceil(width / spare), math.ceil(height / spare)))
    factor = image.width / width
    sample = {}
    for name, view in VIEWS.items():
        pixels = np.empty((view.count, view.side, view.side, 3), np.uint8)
        for target, box in zip(pixels, boxes[name]):
            crop = image.resize((view.side, view.side), Image.Resampling.BILINEAR, [edge * factor for edge in box])
            target[:] = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else crop
        sample[f"jpg.{name}"] = torch.from_numpy(pixels)
    return sample


def pillow_batches(shards: list[str], workers: int) -> Iterator[Batch]:
    """A DataLoader that reads each file by its offset. The channels stay last in memory, which spares it work."""
    from torch.utils.data import DataLoader, Dataset, RandomSampler

    descriptors = {shard: os.open(shard, os.O_RDONLY) for shard in shards}
    places = [(descriptors[shard], file.size, file.offset_data) for shard in shards for file in files_in(shard)]

    class Photos(Dataset):
        def __getitem__(self, index: int) -> Batch:
            return pillow_views(os.pread(*places[index]))

    sampler = RandomSampler(places, num_samples=10**9)
    for batch in DataLoader(Photos(), BATCH_SIZE, sampler=sampler, num_workers=workers):
        yield {name: pixels.permute(0, 1, 4, 2, 3) for name, pixels in batch.items()}


def dali_batches(shards: list[str], workers: int) -> Iterator[Batch]:
    """DALI's CPU pipeline, with the channels last in memory.

    Cropping and flipping within its resize is no faster, and decoding each crop by itself takes nearly twice as long.
    """
    import torch
    from nvidia.dali import fn, pipeline_def, types

    indexes = [
        FOLDER / "prepared" / "views" / f"{Path(shard).parents[1].name}-{Path(shard).stem}.idx" for shard in shards
    ]
    for shard, index in zip(shards, indexes):
        lines = [f"jpg {file.offset_data} {file.size} {file.name}" for file in files_in(shard)]
        index.parent.mkdir(parents=True, exist_ok=True)
        index.write_text("\n".join([f"v1.2 {len(lines)}", *lines, ""]))

    def cropped(image: Any, view: View) -> Any:
        crop = fn.random_resized_crop(image, size=view.side, random_area=view.scale, interp_type=types.INTERP_LINEAR)
        return fn.flip(crop, horizontal=fn.random.coin_flip())

    @pipeline_def(batch_size=BATCH_SIZE, num_threads=max(1, workers), device_id=None, seed=1)
    def pipeline() -> Any:
        jpeg = fn.readers.webdataset(
            paths=shards, index_paths=list(map(str, indexes)), ext=["jpg"], random_shuffle=True
        )
        image = fn.decoders.image(jpeg)
        return tuple(fn.stack(*[cropped(image, view) for _ in range(view.count)]) for view in VIEWS.values())

    running = pipeline()
    running.build()
    while True:  # its buffers are used again, so each batch is copied
        arrays = [torch.from_numpy(output.as_array()) for output in running.run()]
        yield {f"jpg.{name}": pixels.permute(0, 1, 4, 2, 3) for name, pixels in zip(VIEWS, arrays)}


LOADERS = {"shardmix": shardmix_batches, "pillow": pillow_batches, "dali": dali_batches}


def photos_per_second(batches: Iterator[Batch], seconds: float, workers: int) -> float:
    """Time whole rounds of the workers, after two in which they start."""
    turn = max(1, workers)
    for _ in range(2 * turn):
        batch = next(batches)
        for name, view in VIEWS.items():
            assert batch[f"jpg.{name}"].shape == (BATCH_SIZE, view.count, 3, view.side, view.side)
    started, count = time.perf_counter(), 0
    while count % turn or time.perf_counter() - started < seconds:
        next(batches)
        count += 1
    return count * BATCH_SIZE / (time.perf_counter() - started)


def measure(name: str, shards: list[str], arguments: argparse.Namespace) -> float:
    """Run a contender in a process of its own, and DALI in its own environment."""
    python = python_for(CONTENDERS["dali" if name == "dali" else "shardmix"], FOLDER / "envs").program
    options = ["--workers", str(arguments.workers), "--seconds", str(arguments.seconds), "--child", name, *shards]
    done = subprocess.run([python, "-m", "benchmarks", "views", *options], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def normalizing_cost(shards: list[str], with_views: bool, seconds: float) -> list[str]:
    """Time both steps on one thread, batch by batch. The last batch is still held, as in a training loop.

    The first two batches, which get new memory, are left out.
    """
    import torch

    import shardmix
    from shardmix.config.normalize import Normalize
    from shardmix.torch.normalizing import Normalizer

    torch.set_num_threads(1)
    mix = mix_of(shards, with_views)
    normalizer = Normalizer(Normalize.model_validate("imagenet"), mix.core.mixture.settings)
    names = [f"jpg.{name}" for name in VIEWS] if with_views else ["jpg"]
    loader = shardmix.Loader(mix)
    decoding, normalizing = [], []
    for batch in loader:
        decoding.append(loader.stats()["seconds_decoding"] - sum(decoding))
        taken, _held = timed(lambda: normalizer.normalized(batch, names))  # noqa: B023 (it is called at once)
        normalizing.append(taken)
        if sum(decoding[2:]) > seconds:
            break
    decode, normalize = (statistics.mean(times[2:]) / BATCH_SIZE * 1e3 for times in (decoding, normalizing))
    figures = [f"{decode:.2f}", f"{normalize:.3f}", f"{normalize / decode:.1%}"]
    title = "Ten views" if with_views else "One random crop of 224"
    return [title, *figures, markdown.verdict(normalize / decode < MOST_NORMALIZING)]


def main(arguments: argparse.Namespace) -> None:
    if arguments.child:
        name, *shards = arguments.child
        print(photos_per_second(LOADERS[name](shards, arguments.workers), arguments.seconds, arguments.workers))
        return
    shards = list(map(str, data.shards(PHOTOS[arguments.photos](DATA)["c"])))
    rates: dict[str, list[float]] = {name: [] for name in LOADERS if name in arguments.only}
    for _ in range(arguments.rounds):  # interleaved, since a machine's speed drifts
        for name, runs in rates.items():
            runs.append(measure(name, shards, arguments))
    lines = []
    for name, runs in rates.items():
        line = [name, f"{statistics.median(runs):,.0f}", f"{min(runs):,.0f} to {max(runs):,.0f}", "", ""]
        if name != "shardmix" and "shardmix" in rates:
            ratio = statistics.median(rates["shardmix"]) / statistics.median(runs)
            line[3:] = f"{ratio:.2f}", markdown.verdict(ratio >= (TIMES_PILLOW if name == "pillow" else 1))
        lines.append(line)
    if lines:
        print(markdown.table(["Ten views", "Photos/s", "Range", "shardmix's factor", "Target"], lines), end="\n\n")
    if "normalize" in arguments.only:
        lines = [normalizing_cost(shards, with_views, arguments.seconds) for with_views in (False, True)]
        print(markdown.table(["On the CPU", "Decoding, ms a photo", "Normalizing", "Share", "Under 10%"], lines))
