"""Reads the files that other tools leave beside each shard: img2dataset's statistics, and each format's offsets."""

import contextlib

from shardmix.catalog.manifests import passed_over, reading
from shardmix.config.text import parse
from shardmix.config.values import sample_count
from shardmix.errors import DataError
from shardmix.formats.base import Sidecar
from shardmix.formats.compression import without_encoding
from shardmix.formats.registry import format_of
from shardmix.storage.storage import Storage
from shardmix.util import urls

_IMG2DATASET = Sidecar("_stats.json", lambda data: sample_count(parse(data, ".json")["successes"], "successes"))


def kinds_for(url: str) -> tuple[Sidecar, ...]:
    """The sidecars that a shard may have, those with offsets first."""
    return (*format_of(url).sidecars, _IMG2DATASET)


def find_count(storage: Storage, sidecar: Sidecar, url: str) -> int | None:
    """A shard's count of samples, or None if it has no such sidecar that can be used."""
    stem = format_of(url).stem(url)
    if stem is None or not urls.folder_of(url) or (data := storage.find(stem + sidecar.suffix)) is None:
        return None
    with passed_over(storage, f"{urls.folder_of(url)}/*{sidecar.suffix}"), reading(stem + sidecar.suffix):
        return sidecar.count(without_encoding(data, storage.limits.decompressed_bytes))
    return None


def counts_videos_of_clips(storage: Storage, sidecar: Sidecar, url: str) -> bool:
    """video2dataset's statistics are img2dataset's, and count videos even where it cut each into several samples."""
    if sidecar is not _IMG2DATASET:
        return False
    statistics = storage.find(f"{format_of(url).stem(url)}{sidecar.suffix}") or b""
    if b"failed_to_subsample" not in without_encoding(statistics, storage.limits.decompressed_bytes):
        return False
    with (
        contextlib.suppress(DataError),
        contextlib.closing(format_of(url).scan(storage, url, values=False, piece=2**16)) as samples,
    ):
        for key, _ in samples:
            return not key.isdecimal()  # a clip has its own number behind the video's
    return True


def index_from(storage: Storage, suffix: str, url: str) -> bytes | None:
    """An index in our own format, made of the shard's sidecar. None if that is unusable or leaves samples out."""
    [to_index] = [sidecar.to_index for sidecar in kinds_for(url) if sidecar.suffix == suffix and sidecar.to_index]
    address = f"{format_of(url).stem(url)}{suffix}"
    size = storage.stat(url).size
    with passed_over(storage, f"{urls.folder_of(url)}/*{suffix}"):
        data = storage.read(address)
        with reading(address):
            return to_index(without_encoding(data, storage.limits.decompressed_bytes), size, storage.limits)
    return None
