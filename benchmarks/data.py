"""Writes the benchmarks' shards, with webdataset's writer. The same scale always gives the same samples.

Each function returns the subsets' names with their brace patterns, and skips the shards that are already there.
"""

import gzip
import io
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from braceexpand import braceexpand
from PIL import Image

WEIGHTS = {"a": 0.5, "b": 0.3, "c": 0.2}  # also each subset's share of the samples
SMALL_SAMPLES = 100_000
IMAGE_SAMPLES = 10_000
SAMPLES = {"small": SMALL_SAMPLES, "small_gzip": SMALL_SAMPLES, "images": IMAGE_SAMPLES}  # per unit of scale
SAMPLES |= {"thumbnails": IMAGE_SAMPLES, "large_images": IMAGE_SAMPLES // 5}

Values = Callable[[np.random.Generator, int], Iterator[dict[str, Any]]]


def small(folder: str | Path, scale: float = 1) -> dict[str, str]:
    """100,000 samples per unit of scale, each a 1 KB ``txt`` and a 100 B ``json``."""
    return _write(Path(folder, f"small-x{scale:g}"), SMALL_SAMPLES, scale, _texts)


def images(folder: str | Path, scale: float = 1) -> dict[str, str]:
    """10,000 samples per unit of scale, each a 640x480 ``jpg`` of about 80 KB and a ``cls``."""
    return _write(Path(folder, f"images-x{scale:g}"), IMAGE_SAMPLES, scale, partial(photos, 640, 480, 90))


def thumbnails(folder: str | Path, scale: float = 1) -> dict[str, str]:
    """The same at 256x256 and about 28 KB."""
    return _write(Path(folder, f"thumbnails-x{scale:g}"), IMAGE_SAMPLES, scale, partial(photos, 256, 256, 96))


def large_images(folder: str | Path, scale: float = 1) -> dict[str, str]:
    """The same at 1600x1200 and about 265 KB, and a fifth as many."""
    large = partial(photos, 1600, 1200, 75)
    return _write(Path(folder, f"large-images-x{scale:g}"), SAMPLES["large_images"], scale, large)


def small_gzip(folder: str | Path, scale: float = 1) -> dict[str, str]:
    """The shards of ``small``, compressed."""
    patterns = {}
    for name, pattern in small(folder, scale).items():
        target = Path(folder, f"small-gzip-x{scale:g}", name).absolute()
        target.mkdir(parents=True, exist_ok=True)
        for shard in shards(pattern):
            packed = target / f"{shard.name}.gz"
            if not packed.exists():
                with shard.open("rb") as source, gzip.open(_draft(packed), "wb", compresslevel=6) as sink:
                    shutil.copyfileobj(source, sink)
                _draft(packed).replace(packed)
        patterns[name] = f"{target / Path(pattern).name}.gz"
    return patterns


def shards(pattern: str) -> list[Path]:
    return [Path(path) for path in braceexpand(pattern)]


def count(samples: int, scale: float) -> int:
    """The exact total at a scale, given one of ``SAMPLES``."""
    per_shard, shard_counts = _layout(samples, scale)
    return per_shard * sum(shard_counts.values())


def _layout(samples: int, scale: float) -> tuple[int, dict[str, int]]:
    """Twenty shards per unit of scale. Below a scale of 1 they shrink instead, so that every worker still gets some."""
    shard_counts = {name: round(20 * max(scale, 1) * weight) for name, weight in WEIGHTS.items()}
    return max(1, round(samples * min(scale, 1) / 20)), shard_counts


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}")


def _write(folder: Path, samples: int, scale: float, values: Values) -> dict[str, str]:
    import webdataset  # and so torch, which some peers' workers would wait for

    per_shard, shard_counts = _layout(samples, scale)
    unit = _write(folder.with_name(f"{folder.name.rpartition('-x')[0]}-x1"), samples, 1, values) if scale > 1 else {}
    originals = {name: shards(pattern) for name, pattern in unit.items()}

    def write(path: Path, seed: tuple[int, int]) -> None:
        if path.exists():
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if scale > 1:  # copies are as good to read, and take seconds to make instead of many minutes
            own = originals[path.parent.name]
            shutil.copyfile(own[seed[1] % len(own)], _draft(path))
            _draft(path).replace(path)
            return
        # A fractional time, like the default one, gives every member a PAX header.
        with _draft(path).open("wb") as stream, webdataset.TarWriter(stream, mtime=0.5) as writer:
            for row, fields in enumerate(values(np.random.default_rng(seed), per_shard)):
                writer.write({"__key__": f"{path.stem}-{row:05d}", **fields})
        _draft(path).replace(path)

    patterns = {
        name: f"{folder.absolute()}/{name}/{name}-{{0000..{number - 1:04d}}}.tar"
        for name, number in shard_counts.items()
    }
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [
            pool.submit(write, path, (subset, number))
            for subset, pattern in enumerate(patterns.values())
            for number, path in enumerate(shards(pattern))
        ]
    for job in jobs:
        job.result()
    return patterns


def _texts(rng: np.random.Generator, samples: int) -> Iterator[dict[str, Any]]:
    """Made-up words at Zipf frequencies, so that the text compresses roughly as prose does."""
    words = np.array([bytes(rng.integers(97, 123, size, np.uint8)) for size in rng.integers(2, 10, 5000)], object)
    odds = 1 / np.arange(1, len(words) + 1)
    for row, chosen in enumerate(rng.choice(words, (samples, 350), p=odds / odds.sum())):
        meta = f'{{"id": {row}, "lang": "en", "score": {rng.random():.4f}, "digest": "{rng.bytes(21).hex()}"}}'
        yield {"txt": b" ".join(chosen)[:1000], "json": meta.encode()}


def photos(width: int, height: int, quality: int, rng: np.random.Generator, samples: int) -> Iterator[dict[str, Any]]:
    """Each image is a random tint over two random crops of a texture with detail at every scale, as photos have."""
    texture = np.zeros((2 * height, 2 * width, 3), np.float32)
    for cell, strength in ((160, 30), (64, 22), (24, 14), (8, 11), (3, 9), (1, 4)):
        noise = rng.integers(0, 256, (2 * height // cell, 2 * width // cell, 4), np.uint8)
        layer = np.stack([_enlarged(noise[..., band], 2 * width, 2 * height) for band in range(4)], -1)
        texture += (layer[..., :3] * min(1, cell / 64) + layer[..., 3:] - 128 * (1 + min(1, cell / 64))) * strength / 74
    canvas = Image.fromarray((texture + 128).clip(0, 255).astype(np.uint8))
    for _ in range(samples):
        corners = rng.integers(0, (width, height), (2, 2)).tolist()
        first, second = (canvas.crop((x, y, x + width, y + height)) for x, y in corners)
        tint = (np.arange(256) * rng.uniform(0.8, 1.2, (3, 1))).clip(0, 255).astype(int).ravel().tolist()
        jpeg = io.BytesIO()
        Image.blend(first, second, rng.uniform(0.1, 0.4)).point(tint).save(jpeg, "JPEG", quality=quality)
        yield {"jpg": jpeg.getvalue(), "cls": int(rng.integers(1000))}


def _enlarged(band: np.ndarray, width: int, height: int) -> np.ndarray:
    return np.asarray(Image.fromarray(band).resize((width, height), Image.Resampling.BICUBIC), np.float32)
