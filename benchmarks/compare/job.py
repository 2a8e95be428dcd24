"""What the parent tells a contender's process. Workers import this too, so it needs only the standard library."""

import os
from dataclasses import dataclass
from pathlib import Path

from benchmarks.compare.rows import Row


@dataclass(frozen=True)
class Subset:
    name: str
    weight: float
    shards: list[Path]

    def link_into(self, folder: Path) -> None:
        """Hard links, for tools that write beside the shards."""
        folder.mkdir(parents=True, exist_ok=True)
        for shard in self.shards:
            os.link(shard, folder / shard.name)


@dataclass(frozen=True)
class Job:
    contender: str
    row: Row
    subsets: list[Subset]
    samples: int
    home: Path  # the contender's own files for this data: a converted copy, an index, caches
    seconds: float
    seed: int = 0
