"""Writes two datasets of made-up scenes, at different resolutions. Each sample has a photo, its depth and a mask.

Balls and boxes stand on a plain, in haze that tells how far away they are.
"""

import io
from pathlib import Path

import numpy as np
import webdataset
from PIL import Image

SIZES = {"rooms": (120, 160), "streets": (96, 320)}  # height and width
FARTHEST = {"rooms": 8.0, "streets": 30.0}  # metres
CLASSES = SKY, GROUND, BALL, BOX = range(4)
HAZE = np.array([200, 215, 235])
SHARD_SAMPLES = 200


def scene(rng: np.random.Generator, height: int, width: int, farthest: float) -> tuple[np.ndarray, ...]:
    """The photo, the depth in millimetres and the class ids. The sky has no depth, which is stored as 0."""
    rows, columns = np.indices((height, width))
    horizon = height * rng.uniform(0.15, 0.4)
    nearness = np.clip((rows - horizon) / (height - horizon), 0, 1)
    metres = farthest / (1 + 9 * nearness)
    mask = np.where(rows > horizon, GROUND, SKY).astype(np.uint8)
    colours = np.zeros((height, width, 3)) + rng.uniform((40, 70, 20), (70, 100, 40))
    for foot in np.sort(rng.integers(int(horizon) + 4, height, width // 30)):  # from far to near
        radius, middle = 3 + nearness[foot, 0] * height * rng.uniform(0.1, 0.25), rng.integers(width)
        down, across, kind = rows - foot + radius, columns - middle, rng.choice([BALL, BOX])
        inside = (np.hypot(down, across) if kind == BALL else np.maximum(abs(down), abs(across))) < radius
        colour = rng.uniform((140, 20, 10), (200, 50, 30)) if kind == BALL else rng.uniform((10, 20, 10), (60, 50, 30))
        metres[inside], mask[inside], colours[inside] = farthest / (1 + 9 * nearness[foot, 0]), kind, colour
    clear = (np.exp(-metres / 12) * (mask != SKY))[..., None]
    photo = colours * clear + HAZE * (1 - clear) + rng.normal(0, 4, colours.shape)
    return photo.clip(0, 255).astype(np.uint8), (metres * 1000 * (mask != SKY)).astype(np.uint16), mask


def encoded(pixels: np.ndarray, kind: str) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, quality=90)
    return file.getvalue()


def write_all(folder: Path, samples: int) -> None:
    """So many samples of each dataset for training, and a tenth as many for testing. Shards that are there stay."""
    for part, (split, count) in enumerate({"train": samples, "test": max(1, samples // 10)}.items()):
        for number, (name, size) in enumerate(SIZES.items()):
            for first in range(0, count, SHARD_SAMPLES):
                path = folder / split / name / f"{first:06}.tar"
                if path.exists():
                    continue
                path.parent.mkdir(parents=True, exist_ok=True)
                rng = np.random.default_rng([part, number, first])
                with path.with_suffix(".new").open("wb") as file, webdataset.TarWriter(file, encoder=False) as writer:
                    for key in range(first, min(count, first + SHARD_SAMPLES)):
                        photo, depth, mask = scene(rng, *size, FARTHEST[name])
                        labels = {"depth.png": encoded(depth, "PNG"), "seg.png": encoded(mask, "PNG")}
                        writer.write({"__key__": f"{key:06}", "jpg": encoded(photo, "JPEG"), **labels})
                path.with_suffix(".new").replace(path)
