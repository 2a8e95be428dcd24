"""What the parent tells a contender's process. Workers import this too, so it must not need torch."""

import os
from dataclasses import dataclass
from pathlib import Path

from benchmarks import documents
from benchmarks.compare.rows import DocumentRow, RealRow, Row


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
    """A measurement of a small row."""

    contender: str
    row: Row
    subsets: list[Subset]
    samples: int
    home: Path  # the contender's own files for this data: a converted copy, an index, caches
    seconds: float
    seed: int = 0

    url = None


@dataclass(frozen=True)
class RealJob:
    """A measurement at real size."""

    contender: str
    row: RealRow
    data: Path  # the folder that the server serves
    url: str | None  # the server's, unless the row is local
    seconds: float
    seed: int = 0

    @property
    def home(self) -> Path:
        """The contender's own layout of this data. It is served too."""
        return self.data / "peers" / self.row.folder.kind.name / self.contender

    @property
    def home_on_s3(self) -> str:
        """The bucket and the prefix."""
        return self.home.relative_to(self.data).as_posix()

    @property
    def original(self) -> Path:
        """The file that every shard is a link to."""
        return self.row.folder.kind.original(self.data)

    @property
    def root(self) -> str | Path:
        """What the shards' addresses start with."""
        return "s3:/" if self.row.source == "s3" else self.url or self.data

    @property
    def sample_bytes(self) -> float:
        return self.row.folder.kind.sample_bytes(self.data)


@dataclass(frozen=True)
class DocumentJob:
    """A measurement of Parquet or JSON Lines."""

    contender: str
    row: DocumentRow
    subsets: list[Subset]
    data: Path
    url: str | None
    seconds: float
    seed: int = 0

    @property
    def home(self) -> Path:
        return self.data / "peers" / "documents" / self.contender

    @property
    def sample_bytes(self) -> float:
        return documents.stored_bytes(self.data, self.row.ending)


AnyJob = Job | RealJob | DocumentJob
