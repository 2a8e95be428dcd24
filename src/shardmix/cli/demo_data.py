"""The demo's data: coloured shapes in three subsets of different sizes and resolutions."""

import io
import random
from pathlib import Path
from typing import NamedTuple

import webdataset
from PIL import Image, ImageDraw


class DemoSubset(NamedTuple):
    """How many images one subset has, in how many shards, and of which height and width."""

    samples: int
    shards: int
    size: tuple[int, int]


SUBSETS = {
    "circles": DemoSubset(3000, 6, (32, 32)),
    "squares": DemoSubset(960, 3, (48, 64)),
    "lines": DemoSubset(120, 1, (96, 96)),
}
_COLOURS = ("crimson", "seagreen", "royalblue", "orange")
_CONFIGS = {
    "mixed": """\
# Every batch mixes all subsets, so their images are brought to one size.
batch_size: 32
fields: {image: png, label: cls}
decode: true
resize: [32, 32]
subsets:
  circles: {shards: circles-*.tar, weight: 2}
  squares: {shards: squares-*.tar, weight: 1}
  lines: {shards: lines-*.tar, weight: 10%}
""",
    "per_subset": """\
# Every batch comes from one subset, which keeps its own resolution and batch size.
batch_size: 16
batching: per_subset
draws: even
drop_last: true
fields: {image: png, label: cls}
decode: true
subsets:
  circles: {shards: circles-*.tar, weight: 2}
  squares: {shards: squares-*.tar, weight: 1, batch_size: 8}
  lines: {shards: lines-*.tar, weight: 10%, batch_size: 4}
""",
}


def _picture(name: str, size: tuple[int, int], colour: str, rng: random.Random) -> bytes:
    height, width = size
    image = Image.new("RGB", (width, height), "white")
    side = rng.randint(height // 3, 2 * height // 3)
    left, top = rng.randrange(width - side), rng.randrange(height - side)
    box, pen = (left, top, left + side, top + side), ImageDraw.Draw(image)
    if name == "lines":
        pen.line(box, colour, 6)
    else:
        (pen.ellipse if name == "circles" else pen.rectangle)(box, colour)
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def write(folder: str) -> dict[str, Path]:
    """Write the shards, and a config for each kind of batching."""
    root, rng = Path(folder), random.Random(0)
    root.mkdir(parents=True, exist_ok=True)
    for name, subset in SUBSETS.items():
        for shard in range(subset.shards):
            with (
                (root / f"{name}-{shard:03}.tar").open("wb") as file,
                webdataset.TarWriter(file) as writer,
            ):
                for number in range(shard, subset.samples, subset.shards):
                    label = rng.randrange(len(_COLOURS))
                    picture = _picture(name, subset.size, _COLOURS[label], rng)
                    writer.write({"__key__": f"{name}{number:04}", "png": picture, "cls": label})
    for batching, text in _CONFIGS.items():
        (root / f"{batching}.yaml").write_text(text)
    return {batching: root / f"{batching}.yaml" for batching in _CONFIGS}
