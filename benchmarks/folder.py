"""A folder of JPEGs with random resized crops and flips, beside a DataLoader over Pillow.

The peer is torchvision's ImageFolder at its best: it chooses the crop from the header, decodes at the smallest scale
that serves it, resizes only the crop, and leaves the pixels as uint8 in the order in which Pillow gives them. Both have
a worker for each core. With --listing, this measures the listing of a folder of many files instead.
"""

import itertools
import os
import random
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks import data, markdown
from benchmarks.compare import samples
from benchmarks.compare.rows import SIDE
from benchmarks.measuring import DATA, MIB, apart, memory_growth, timed

BATCH, TARGET = 64, 1.7
CLASSES, FILES_IN_A_CLASS = 100, 100
SIZES = {"256x256": (256, 256, 96), "500x375": (500, 375, 96), "640x480": (640, 480, 90), "1600x1200": (1600, 1200, 75)}
WARM_UP_BATCHES = 6  # more than the workers make ahead


def write(size: str) -> Path:
    """The files of a class are hard links to those of the first."""
    folder = DATA / "folder" / size
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=DATA))
        photos = data.photos(*SIZES[size], np.random.default_rng(0), FILES_IN_A_CLASS)
        for label in range(CLASSES):
            (draft / f"n{label:04}").mkdir()
        for number, sample in enumerate(photos):
            first = draft / f"n0000/{number}.JPEG"
            first.write_bytes(sample["jpg"])
            for label in range(1, CLASSES):
                os.link(first, draft / f"n{label:04}" / first.name)
        folder.parent.mkdir(exist_ok=True)
        draft.rename(folder)
    return folder


class PillowFolder(torch.utils.data.Dataset):
    def __init__(self, folder: Path) -> None:
        classes = enumerate(sorted(folder.iterdir()))
        self.files = [(str(path), label) for label, of_class in classes for path in sorted(of_class.iterdir())]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, number: int) -> tuple[torch.Tensor, int]:
        path, label = self.files[number]
        with Image.open(path) as image:
            left, top, across, down = samples.random_box(*image.size)
            factor = samples.reduction(across, down)
            image.draft("RGB", (image.width // factor, image.height // factor))
            box = left / factor, top / factor, (left + across) / factor, (top + down) / factor
            crop = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box)
        if random.random() < 0.5:
            crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return torch.from_numpy(np.array(crop)), label


def _by_pillow(folder: Path, workers: int) -> Iterator[Any]:
    loader = torch.utils.data.DataLoader(PillowFolder(folder), BATCH, shuffle=True, num_workers=workers)
    return samples.epochs(loader)


def _by_shardmix(folder: Path, workers: int) -> Iterator[Any]:
    from shardmix import Loader, Mixer, Subset

    subsets = {"photos": Subset(folder, format="folder")}
    mix = Mixer(subsets, BATCH, stop="never", decode=True, resize=SIDE, crop="random_resized", flip=0.5)
    return iter(Loader(mix, num_workers=workers))


def _speed(batches: Iterator[Any], seconds: float, workers: int) -> float:
    """Samples a second, over whole rounds of the workers. Afterwards they have filled their queues, and are idle."""
    for _ in range(WARM_UP_BATCHES):
        next(batches)
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        count += len(list(itertools.islice(batches, workers)))
    time.sleep(WARM_UP_BATCHES * elapsed / count)
    return count * BATCH / elapsed


def measure(size: str, seconds: float, rounds: int) -> list[str]:
    """One line of the table. The two take turns, and the ratio is the median of those of the rounds."""
    folder = write(size)
    workers = len(os.sched_getaffinity(0))
    contenders = [_by_shardmix(folder, workers), _by_pillow(folder, workers)]
    speeds = [[_speed(batches, seconds, workers) for batches in contenders] for _ in range(rounds)]
    ratios = [ours / theirs for ours, theirs in speeds]
    kilobytes = np.mean([path.stat().st_size for path in (folder / "n0000").iterdir()]) / 1000
    figures = [f"{median(column):,.0f}" for column in zip(*speeds)]
    spread = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    return [f"{size}, {kilobytes:.0f} KB", *figures, spread, markdown.verdict(median(ratios) >= TARGET)]


def _write_names(files: int) -> Path:
    """As ImageNet has them, about 1,300 in a class. They are hard links to a few empty files."""
    folder = DATA / "folder" / f"names-{files}"
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=DATA))
        for start in range(0, files, 1300):
            name = f"n{start:08}"
            (draft / name).mkdir()
            (first := draft / name / f"{name}_0.JPEG").touch()
            for number in range(1, min(1300, files - start)):
                os.link(first, f"{draft}/{name}/{name}_{number}.JPEG")
        folder.parent.mkdir(exist_ok=True)
        draft.rename(folder)
    return folder


def _build(folder: Path, settings: dict[str, Any]) -> list[str]:
    from shardmix import Mixer, Subset

    with memory_growth() as growth:
        seconds, _ = timed(lambda: Mixer({"photos": Subset(folder, format="folder", **settings)}, BATCH))
        return [f"{seconds:.2f}", f"{growth() / MIB:,.0f}"]


def measure_listing(files: int) -> None:
    import shardmix.torch.mixer  # noqa: F401 (so that the forked processes need not)

    folder = _write_names(files)
    os.environ["SHARDMIX_CACHE"] = cache = tempfile.mkdtemp(dir=DATA)
    steps = {"First use": {}, "Again": {}, "With holdout": {"holdout": 0.01}, "With split_by": {"split_by": "label"}}
    try:
        lines = [[title, *apart(_build, folder, settings)] for title, settings in steps.items()]
    finally:
        shutil.rmtree(cache)
    print(markdown.table([f"Building a mix of {files:,} files", "Seconds", "Memory, MiB"], lines))


def add_arguments(parser: Any) -> None:
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES), help="of the photos")
    parser.add_argument("--seconds", type=float, default=0.7, help="of each turn")
    parser.add_argument("--rounds", type=int, default=3, help="the turns that each contender has")
    parser.add_argument("--listing", type=int, metavar="FILES", help="measure building a mix of so many files")


def main(arguments: Any) -> None:
    if arguments.listing:
        measure_listing(arguments.listing)
        return
    lines = [measure(size, arguments.seconds, arguments.rounds) for size in arguments.sizes]
    print(markdown.table(["JPEGs", "shardmix, samples/s", "Pillow", "Ratio", f"{TARGET}x met"], lines))
