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


def write(folder: str) -> dict[str, Path]:
    """Write the shards and a config for each kind of batching, and return the configs' paths."""
    root = Path(folder)
    root.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    for name, subset in SUBSETS.items():
        for shard in range(subset.shards):
            numbers = range(shard, subset.samples, subset.shards)
            _write_shard(root / f"{name}-{shard:03}.tar", name, numbers, rng)

    configs = {}
    for batching, text in _CONFIGS.items():
        configs[batching] = root / f"{batching}.yaml"
        configs[batching].write_text(text)
    return configs


def describe() -> str:
    """Return the text that tells the user what `write` has written."""
    lines = ["Wrote three subsets with webdataset's writer:"]
    for name, subset in SUBSETS.items():
        height, width = subset.size
        images = f"{subset.samples:5,} images of {height}x{width}"
        lines.append(f"  {name:8} {images}, in {subset.shards} tar")
    return "\n".join(lines)


def _write_shard(path: Path, subset: str, numbers: range, rng: random.Random) -> None:
    with path.open("wb") as file, webdataset.TarWriter(file) as writer:
        for number in numbers:
            label = rng.randrange(len(_COLOURS))
            png = _draw_shape(subset, _COLOURS[label], rng)
            writer.write({"__key__": f"{subset}{number:04}", "png": png, "cls": label})


def _draw_shape(subset: str, colour: str, rng: random.Random) -> bytes:
    """Return a PNG with the subset's shape at a random place and size."""
    height, width = SUBSETS[subset].size
    side = rng.randint(height // 3, 2 * height // 3)
    left = rng.randrange(width - side)
    top = rng.randrange(height - side)
    box = (left, top, left + side, top + side)

    image = Image.new("RGB", (width, height), "white")
    pen = ImageDraw.Draw(image)
    if subset == "lines":
        pen.line(box, colour, width=6)
    elif subset == "circles":
        pen.ellipse(box, colour)
    else:
        pen.rectangle(box, colour)
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
