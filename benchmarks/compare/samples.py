"""What a user of the peers writes: reading tars for conversion, decoding with Pillow, and collating."""

import io
import itertools
import math
import random
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.compare.rows import SIDE, AnyRow

Sample = dict[str, Any]
Batch = dict[str, Any]


def stored(shard: Path) -> Iterator[Sample]:
    """Fields only. Converted copies leave the keys out, which spares the peers a field."""
    with tarfile.open(shard) as tar:
        for _, members in itertools.groupby(tar, lambda member: member.name.partition(".")[0]):
            yield {member.name.partition(".")[2]: tar.extractfile(member).read() for member in members}


def resized(jpeg: bytes, draft: bool) -> np.ndarray:
    """Cover and centre crop, as one bicubic resize of only the part that is kept."""
    image = Image.open(io.BytesIO(jpeg))
    if draft:
        image.draft("RGB", (SIDE, SIDE))
    kept = min(image.size)
    left, top = (image.width - kept) / 2, (image.height - kept) / 2
    image = image if image.mode == "RGB" else image.convert("RGB")
    return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, (left, top, left + kept, top + kept)))


def random_box(width: int, height: int) -> tuple[int, int, int, int]:
    """Left, top, width and height of a random resized crop, with the usual bounds on its area and shape."""
    while True:
        area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if across <= width and down <= height:
            return random.randint(0, width - across), random.randint(0, height - down), across, down


def reduction(across: int, down: int) -> int:
    """How many times smaller a JPEG can be decoded for a crop of this size."""
    return next(factor for factor in (8, 4, 2, 1) if factor == 1 or min(across, down) >= factor * SIDE)


def augmented(jpeg: bytes) -> np.ndarray:
    """A random resized crop and a flip, decoded at the smallest scale that serves the crop."""
    image = Image.open(io.BytesIO(jpeg))
    left, top, across, down = random_box(*image.size)
    factor = reduction(across, down)
    image.draft("RGB", (image.width // factor, image.height // factor))
    box = left / factor, top / factor, (left + across) / factor, (top + down) / factor
    pixels = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box))
    return pixels[:, ::-1] if random.random() < 0.5 else pixels


def arrays(row: AnyRow, samples: list[Sample]) -> Batch:
    """Lists of bytes, or NumPy arrays in a row that decodes."""
    if not row.decode:
        return {field: [sample[field] for sample in samples] for field in row.fields}
    images = np.empty((len(samples), 3, SIDE, SIDE), np.uint8)
    for image, sample in zip(images, samples):
        pixels = augmented(sample["jpg"]) if row.augment else resized(sample["jpg"], row.decode == "draft")
        image[:] = pixels.transpose(2, 0, 1)
    return {"jpg": images, "cls": np.array([int(sample["cls"]) for sample in samples], np.int64)}


def tensors(row: AnyRow, batch: Batch) -> Batch:
    import torch  # Grain's workers import this module, and would start seconds later with torch

    return {field: torch.from_numpy(values) for field, values in batch.items()} if row.decode else batch


def collate(row: AnyRow, samples: list[Sample]) -> Batch:
    return tensors(row, arrays(row, samples))


def epochs(loader: Iterable[Batch]) -> Iterator[Batch]:
    while True:
        yield from loader
