"""The workloads, one for each row of the table."""

from dataclasses import dataclass
from typing import Literal

from benchmarks.compare.contenders import BASELINE, CEILING, CONTENDERS, SUBJECT

BATCH_SIZE = 64
SIDE = 224


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    data: Literal["small", "images", "small_gzip"]
    workers: int = 0
    decode: Literal["full", "draft"] | None = None  # how the peers call Pillow
    sequential: bool = False  # shardmix reads whole shards through a shuffle window
    cold: bool = False
    index: bool = False
    contenders: tuple[str, ...] = tuple(CONTENDERS)
    default: bool = True

    @property
    def fields(self) -> tuple[str, str]:
        return ("jpg", "cls") if self.data == "images" else ("txt", "json")


_LOADERS = tuple(name for name in CONTENDERS if name != CEILING)
_PAIR = (SUBJECT, BASELINE)

ROWS = {
    row.name: row
    for row in (
        Row("small", "Small, one process", "small"),
        Row("image", "Images as bytes, one process", "images"),
        Row("small-workers", "Small, 2 workers", "small", 2),
        Row("image-workers", "Images as bytes, 2 workers", "images", 2),
        Row("decode", "Decode and resize, 2 workers", "images", 2, "full", contenders=_LOADERS),
        Row("decode-draft", "Decode, peers with draft()", "images", 2, "draft", contenders=_LOADERS, default=False),
        Row("sequential", "Small, sequential access", "small", sequential=True, contenders=_PAIR),
        Row("gzip", "Small, gzip shards", "small_gzip", sequential=True, contenders=_PAIR, default=False),
        Row("small-cold", "Small, cold page cache", "small", cold=True, default=False),
        Row("image-cold", "Images, cold page cache", "images", cold=True, default=False),
        Row("index", "Building the index, 2 workers", "small", 2, index=True, contenders=(SUBJECT, "energon")),
    )
}
