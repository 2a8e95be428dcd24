"""Data of the size that shardmix is for: tens of millions of samples in thousands of shards, on little disk.

All shards of a kind are hard links to one file, in which images are holes. So they also share one copy in the page
cache.
"""

import json
import os
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from benchmarks import linked_index

BUCKET = "real-size"  # the folder below the data's, and so the bucket's name on S3
RANK, WORLD_SIZE = 7, 256
VALUE, VALUE_COUNT = "json.bucket", 9
A_THIRD = {VALUE: [0, 1, 2]}
SELECTIONS = {"split_by": {"split_by": VALUE}, "where": {"where": A_THIRD}}  # as keywords of a Subset

Members = Iterator[tuple[str, bytes | int]]  # a name with its payload, or with the size of a hole


def _images(samples: int) -> Members:
    """As img2dataset writes them: a JPEG of about 30 KB, its metadata and its caption."""
    rng = np.random.default_rng(0)
    for row in range(samples):
        key, caption = f"{row:09d}", _words(rng, int(rng.integers(20, 120)))
        meta = {
            "caption": caption.decode(),
            "url": f"https://images.example.com/{rng.bytes(12).hex()}.jpg",
            "key": key,
            "status": "success",
            "width": 256,
            "height": 256,
            "sha256": rng.bytes(32).hex(),
            "bucket": int(rng.integers(VALUE_COUNT)),
        }
        yield f"{key}.jpg", int(rng.gamma(9, 30_000 / 9)) + 1000
        yield f"{key}.json", json.dumps(meta).encode()
        yield f"{key}.txt", caption


def _texts(samples: int) -> Members:
    rng = np.random.default_rng(1)
    for row in range(samples):
        yield f"{row:09d}.txt", _words(rng, int(rng.integers(950, 1025)))


def _labels(samples: int) -> Members:
    for row in range(samples):
        yield f"{row:09d}.cls", b"%d" % (row % 1000)


def _words(rng: np.random.Generator, size: int) -> bytes:
    return rng.integers(ord("a") - 5, ord("z") + 1, size, np.uint8).tobytes().translate(_SPACES)


_SPACES = bytes(ord(" ") if code < ord("a") else code for code in range(256))


@dataclass(frozen=True)
class Kind:
    """What each shard of a folder holds."""

    name: str
    samples: int
    fields: tuple[str, ...]
    members: Callable[[int], Members]
    ending: Literal["tar", "parquet"] = "tar"
    group_rows: int = 1000  # of Parquet

    def original(self, data: Path) -> Path:
        """The one shard, written on first use."""
        path = data / "real-size-originals" / self.name / f"shard.{self.ending}"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".draft.{os.getpid()}")
            if self.ending == "tar":
                _write_tar(draft, self.members(self.samples))
            else:
                _write_parquet(draft, self.members(self.samples), self.group_rows)
            draft.replace(path)
        return path

    def sample_bytes(self, data: Path) -> float:
        """The mean size of a sample in the shard, with its headers and padding."""
        return self.original(data).stat().st_size / self.samples


IMAGES = Kind("images", 10_000, ("jpg", "json", "txt"), _images)
CAPTIONS = Kind("captions", IMAGES.samples, ("caption",), _images, "parquet", 100)  # as img2dataset writes them
TEXT = Kind("text", 50_000, ("txt",), _texts)
PARQUET = replace(TEXT, name="parquet", ending="parquet")
LABELS = Kind("labels", 1_500_000, ("cls",), _labels)


@dataclass(frozen=True)
class Folder:
    """Shards with a shared index, or else with only img2dataset's counts beside them."""

    name: str
    kind: Kind
    shards: int
    indexed: bool = True
    values: bool = False
    join: bool = False  # the index also matches the samples with the rows of `captions`
    expand: str | None = None  # the index also has the counts of this value's entries
    source: Path | None = None  # of the shardmix that writes the index, unless that is the working tree's

    @property
    def samples(self) -> int:
        return self.shards * self.kind.samples

    @property
    def captions(self) -> "Folder":
        return Folder(f"{self.name}-captions", CAPTIONS, self.shards)

    def indexed_by(self, source: Path) -> "Folder":
        """The same shards in a folder of their own, since another revision may not read our index."""
        return replace(self, name=f"{self.name}-{source.name}", source=source)

    def pattern(self, root: str | Path, first: int = 0, count: int | None = None) -> str:
        """The shards' brace pattern. The root is the data's folder, a server's URL, or ``s3:/``."""
        last = first + (count or self.shards) - 1
        return f"{root}/{BUCKET}/{self.name}/{{{first:05d}..{last:05d}}}.{self.kind.ending}"

    def subsets(self, root: str | Path, count: int) -> dict[str, str]:
        """Divides the shards evenly among so many subsets, and returns their names with their patterns."""
        each = self.shards // count
        return {f"{number:03d}": self.pattern(root, number * each, each) for number in range(count)}

    def write(self, data: Path) -> None:
        """Writes what is missing, and the index anew if it is not of the version that shardmix writes."""
        target = self._link_shards(data)
        if self.indexed:
            options = ["--value", VALUE] if self.values else []
            join = self.captions._link_shards(data) if self.join else None
            linked_index.write(target, self.source, options, join, expand=self.expand)

    def _link_shards(self, data: Path) -> Path:
        target = data / BUCKET / self.name
        if not target.exists():
            draft = target.with_name(f".{self.name}.{os.getpid()}")
            draft.mkdir(parents=True)
            original = self.kind.original(data)
            shards = [draft / f"{number:05d}.{self.kind.ending}" for number in range(self.shards)]
            for shard in shards:
                os.link(original, shard)
            if not self.indexed:
                _write_counts(shards, self.kind.samples)
            draft.replace(target)
        return target


FOLDERS = {
    folder.name: folder
    for folder in (
        Folder("images", IMAGES, 2000),
        Folder("text", TEXT, 1000),
        Folder("images-counts", IMAGES, 2000, indexed=False),
        Folder("text-counts", TEXT, 1000, indexed=False),
        Folder("images-20", IMAGES, 20),
        Folder("images-values", IMAGES, 100, values=True),
        Folder("images-joined", IMAGES, 2000, join=True),
        Folder("text-3000", TEXT, 3000),
        Folder("parquet-3000", PARQUET, 3000),
    )
}


def _write_parquet(path: Path, members: Members, group_rows: int) -> None:
    """Has a row for each sample: the entries of its JSON if it has one, and else its text."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    payloads = dict(members)
    rows = [json.loads(payload) for name, payload in payloads.items() if name.endswith(".json")]
    rows = rows or [{"txt": payload.decode()} for payload in payloads.values()]
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=group_rows)


def _write_tar(path: Path, members: Members) -> None:
    """Plain ustar headers with no PAX records, which are the quickest for a reader that parses them all."""
    with path.open("wb") as file:
        for name, payload in members:
            info = tarfile.TarInfo(name)
            info.size, info.mtime = payload if isinstance(payload, int) else len(payload), 1_700_000_000
            file.write(info.tobuf(tarfile.USTAR_FORMAT))
            padding = -info.size % tarfile.BLOCKSIZE
            if isinstance(payload, int):
                file.seek(payload + padding, os.SEEK_CUR)
            else:
                file.write(payload + bytes(padding))
        file.write(bytes(2 * tarfile.BLOCKSIZE))


def _write_counts(shards: list[Path], samples: int) -> None:
    stats = {"count": samples, "successes": samples, "failed_to_download": 0, "failed_to_resize": 0}
    first, *others = (shard.with_name(f"{shard.stem}_stats.json") for shard in shards)
    first.write_text(json.dumps({**stats, "status_dict": {"success": samples}}, indent=4))
    for other in others:
        os.link(first, other)
