"""Reads the files that other tools leave beside each shard: img2dataset's statistics, and each format's offsets."""

import contextlib

from shardmix.catalog.finding.manifests import passed_over, reading
from shardmix.config.text import parse
from shardmix.config.values import sample_count
from shardmix.errors import DataError
from shardmix.formats.base import ShardFormat, Sidecar
from shardmix.formats.compression import without_encoding
from shardmix.storage.storage import Storage
from shardmix.util import urls

_IMG2DATASET = Sidecar(
    "_stats.json", lambda data: sample_count(parse(data, ".json")["successes"], "successes")
)


def kinds_for(shard_format: ShardFormat) -> tuple[Sidecar, ...]:
    """The sidecars that a shard may have, those with offsets first."""
    return (*shard_format.sidecars, _IMG2DATASET)


def find_count(
    storage: Storage, shard_format: ShardFormat, sidecar: Sidecar, url: str
) -> int | None:
    """A shard's count of samples, or None if it has no such sidecar that can be used."""
    stem = shard_format.stem(url)
    if (
        stem is None
        or not urls.folder_of(url)
        or (data := storage.find(stem + sidecar.suffix)) is None
    ):
        return None
    with (
        passed_over(storage, f"{urls.folder_of(url)}/*{sidecar.suffix}"),
        reading(stem + sidecar.suffix),
    ):
        return sidecar.count(without_encoding(data, storage.limits.decompressed_bytes))
    return None


def counts_videos_of_clips(
    storage: Storage, shard_format: ShardFormat, sidecar: Sidecar, url: str
) -> bool:
    """video2dataset's statistics are img2dataset's, and count videos even where it cut each into several samples."""
    if sidecar is not _IMG2DATASET:
        return False
    statistics = storage.find(f"{shard_format.stem(url)}{sidecar.suffix}") or b""
    if b"failed_to_subsample" not in without_encoding(
        statistics, storage.limits.decompressed_bytes
    ):
        return False
    with (
        contextlib.suppress(DataError),
        contextlib.closing(shard_format.glance(storage, url)) as samples,
    ):
        for key, _ in samples:
            return not key.isdecimal()  # a clip has its own number behind the video's
    return True


def index_from(storage: Storage, shard_format: ShardFormat, suffix: str, url: str) -> bytes | None:
    """An index in our own format, made of the shard's sidecar. None if that is unusable or leaves samples out."""
    [to_index] = [
        sidecar.to_index
        for sidecar in kinds_for(shard_format)
        if sidecar.suffix == suffix and sidecar.to_index
    ]
    address = f"{shard_format.stem(url)}{suffix}"
    size = storage.stat(url).size
    with passed_over(storage, f"{urls.folder_of(url)}/*{suffix}"):
        data = storage.read(address)
        with reading(address):
            return to_index(
                without_encoding(data, storage.limits.decompressed_bytes), size, storage.limits
            )
    return None
