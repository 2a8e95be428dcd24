"""Reads the files that other tools leave beside each shard: img2dataset's statistics, and each format's offsets."""

from shardmix.catalog.manifests import reading
from shardmix.config.text import parse
from shardmix.config.values import sample_count
from shardmix.formats.base import Sidecar
from shardmix.formats.registry import format_of
from shardmix.storage.storage import Storage
from shardmix.util import urls

_IMG2DATASET = Sidecar("_stats.json", lambda data: sample_count(parse(data, ".json")["successes"], "successes"))


def kinds_for(url: str) -> tuple[Sidecar, ...]:
    """The sidecars that a shard may have, those with offsets first."""
    return (*format_of(url).sidecars, _IMG2DATASET)


def find_count(storage: Storage, sidecar: Sidecar, url: str) -> int | None:
    """A shard's count of samples, or None if it has no such sidecar."""
    stem = format_of(url).stem(url)
    if stem is None or not urls.folder_of(url):
        return None
    data = storage.find(stem + sidecar.suffix)
    with reading(stem + sidecar.suffix):
        return None if data is None else sidecar.count(data)


def index_from(storage: Storage, suffix: str, url: str) -> bytes | None:
    """An index in our own format, made of the shard's sidecar. None if that does not cover the shard."""
    [to_index] = [sidecar.to_index for sidecar in kinds_for(url) if sidecar.suffix == suffix and sidecar.to_index]
    address = f"{format_of(url).stem(url)}{suffix}"
    data, size = storage.read(address), storage.stat(url).size
    with reading(address):
        return to_index(data, size, storage.limits)
