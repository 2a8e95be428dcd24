"""The mixes that the measurements read."""

from typing import Any

from benchmarks.measuring import DATA
from benchmarks.real_size import Folder
from shardmix import Subset

BATCH_SIZE = 64


def subsets(folder: Folder, url: str, count: int = 1, **settings: Any) -> dict[str, Subset]:
    """Divides a folder's shards evenly among `count` subsets, and writes the folder if it is missing."""
    folder.write(DATA)
    return {name: Subset(pattern, **settings) for name, pattern in folder.subsets(url, count).items()}
