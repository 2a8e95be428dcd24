"""Data of the size that shardmix is for: tens of millions of samples in thousands of shards, on little disk.

All shards of a kind are hard links to one sparse tar, whose images are holes. So they also share one copy in the page
cache.
"""

import json
import os
import shutil
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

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

    def original(self, data: Path) -> Path:
        """The one tar, written on first use."""
        path = data / "real-size-originals" / self.name / "shard.tar"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".draft.{os.getpid()}")
            _write_tar(draft, self.members(self.samples))
            draft.replace(path)
        return path

    def sample_bytes(self, data: Path) -> float:
        """The mean size of a sample in the tar, with its headers and padding."""
        return self.original(data).stat().st_size / self.samples


IMAGES = Kind("images", 10_000, ("jpg", "json", "txt"), _images)
TEXT = Kind("text", 50_000, ("txt",), _texts)
LABELS = Kind("labels", 1_500_000, ("cls",), _labels)


@dataclass(frozen=True)
class Folder:
    """Shards with a shared index, or else with only img2dataset's counts beside them."""

    name: str
    kind: Kind
    shards: int
    indexed: bool = True
    values: bool = False

    @property
    def samples(self) -> int:
        return self.shards * self.kind.samples

    def pattern(self, root: str | Path, first: int = 0, count: int | None = None) -> str:
        """The shards' brace pattern. The root is the data's folder, a server's URL, or ``s3:/``."""
        last = first + (count or self.shards) - 1
        return f"{root}/{BUCKET}/{self.name}/{{{first:05d}..{last:05d}}}.tar"

    def write(self, data: Path) -> None:
        """Writes what is missing, and the index anew if it is not of the version that shardmix writes."""
        target = data / BUCKET / self.name
        if not target.exists():
            draft = target.with_name(f".{self.name}.{os.getpid()}")
            draft.mkdir(parents=True)
            shards = [draft / f"{number:05d}.tar" for number in range(self.shards)]
            for shard in shards:
                os.link(self.kind.original(data), shard)
            if not self.indexed:
                _write_counts(shards, self.kind.samples)
            draft.replace(target)
        if self.indexed and not linked_index.is_current(target):
            linked_index.write(target, ["--value", VALUE] if self.values else [])


FOLDERS = {
    folder.name: folder
    for folder in (
        Folder("images", IMAGES, 2000),
        Folder("text", TEXT, 1000),
        Folder("images-counts", IMAGES, 2000, indexed=False),
        Folder("text-counts", TEXT, 1000, indexed=False),
        Folder("images-20", IMAGES, 20),
        Folder("images-values", IMAGES, 100, values=True),
    )
}


def captions(root: str | Path, folder: Folder) -> str:
    """The pattern of the Parquet files that `write_captions` makes."""
    return f"{root}/{BUCKET}/{folder.name}-captions/{{00000..{folder.shards - 1:05d}}}.parquet"


def write_captions(data: Path, folder: Folder) -> None:
    """What img2dataset writes for each shard of images, in its row groups of 100, and an index of those files."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from shardmix.catalog.indexer import write_joins
    from shardmix.config.model import checked
    from shardmix.config.settings import Settings

    target = data / BUCKET / f"{folder.name}-captions"
    if linked_index.is_current(target):
        return
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    first, *others = (target / f"{number:05d}.parquet" for number in range(folder.shards))
    rows = [json.loads(payload) for name, payload in _images(folder.kind.samples) if name.endswith(".json")]
    pq.write_table(pa.Table.from_pylist(rows), first, row_group_size=100)
    for other in others:
        os.link(first, other)
    linked_index.write(target)
    # The last step of `shardmix index CONFIG`. The steps before it would read each of the linked tars.
    join = {"meta": {"shards": captions(data, folder), "key": "key"}}
    write_joins(checked(Settings, {"subsets": {"a": {"shards": folder.pattern(data), "join": join}}}), ["a"])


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
