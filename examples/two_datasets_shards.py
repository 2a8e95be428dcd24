"""Writes scikit-learn's digits (8x8) and Fashion-MNIST (28x28) as shards, for two_datasets.py.

The digits were collected and labelled by E. Alpaydin and C. Kaynak, and Fashion-MNIST by Zalando Research.
"""

import gzip
import io
import sys
from pathlib import Path

import numpy as np
import webdataset
from PIL import Image

SHARD_SAMPLES = 2000
FASHION_SAMPLES = {"train": 20_000, "test": 2000}  # a part of it, to keep the example short


def read_idx(folder: Path, name: str) -> np.ndarray:
    path = next((path for path in (folder / f"{name}.gz", folder / name) if path.is_file()), None)
    if path is None:
        sys.exit(f"{folder} has no {name}.gz. Install Debian's dataset-fashion-mnist, or pass --fashion FOLDER")
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    shape = np.frombuffer(data, ">u4", data[3], 4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def write(folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for start in range(0, len(images), SHARD_SAMPLES):
        with (
            (folder / f"{start // SHARD_SAMPLES:03}.tar").open("wb") as file,
            webdataset.TarWriter(file, mtime=0) as tar,
        ):
            for number in range(start, min(start + SHARD_SAMPLES, len(images))):
                png = io.BytesIO()
                Image.fromarray(images[number]).save(png, "PNG")
                tar.write({"__key__": f"{number:05}", "png": png.getvalue(), "cls": int(labels[number])})


def write_all(root: Path, fashion: Path) -> None:
    """Makes root/train/digits, root/test/fashion and so on, unless an earlier run has."""
    if (root / "done").exists():
        return
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    digits, held_out = (pixels.reshape(-1, 8, 8) * 255 / 16).astype(np.uint8), np.arange(len(labels)) % 5 == 0
    for split, prefix, chosen in (("train", "train", ~held_out), ("test", "t10k", held_out)):
        clothes = read_idx(fashion, f"{prefix}-images-idx3-ubyte")[: FASHION_SAMPLES[split]]
        write(root / split / "fashion", clothes, read_idx(fashion, f"{prefix}-labels-idx1-ubyte"))
        write(root / split / "digits", digits[chosen], labels[chosen])
    (root / "done").touch()
