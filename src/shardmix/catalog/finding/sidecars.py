"""Reads sidecars, the files that other tools leave beside each shard with its count or index."""

import contextlib

from shardmix.catalog.finding.metadata_files import decompress, parse_errors, warn_of_unusable
from shardmix.catalog.shard_start import peek_at_fields
from shardmix.config.text import parse
from shardmix.config.values import sample_count
from shardmix.errors import ConfigError, DataError
from shardmix.formats.base import ShardFormat, Sidecar
from shardmix.storage.storage import Storage
from shardmix.util import urls


def _img2dataset_count(data: bytes) -> int:
    return sample_count(parse(data, ".json")["successes"], "successes")


_IMG2DATASET = Sidecar("_stats.json", _img2dataset_count)


def _kinds_of(shard_format: ShardFormat) -> tuple[Sidecar, ...]:
    """Return the kinds of sidecar that a shard may have, those with an index first."""
    return (*shard_format.sidecars, _IMG2DATASET)


def kind_with_count(storage: Storage, shard_format: ShardFormat, url: str) -> Sidecar | None:
    """Return the best kind of sidecar that has the count of the shard at `url`, if any does."""
    for sidecar in _kinds_of(shard_format):
        if find_count(storage, shard_format, sidecar, url) is None:
            continue
        if sidecar is _IMG2DATASET and _counts_videos_and_not_clips(storage, shard_format, url):
            return None
        return sidecar
    return None


def kind_with_index(storage: Storage, shard_format: ShardFormat, url: str) -> Sidecar | None:
    """Return the first kind of sidecar that has an index of the shard at `url`, if any does."""
    for sidecar in _kinds_of(shard_format):
        if sidecar.to_index and find_count(storage, shard_format, sidecar, url) is not None:
            return sidecar
    return None


def find_count(
    storage: Storage, shard_format: ShardFormat, sidecar: Sidecar, url: str
) -> int | None:
    """Return a shard's number of samples, or None if it has no usable sidecar of this kind."""
    stem = shard_format.stem(url)
    if stem is None or not urls.folder_of(url):
        return None
    sidecar_url = stem + sidecar.suffix
    data = storage.find(sidecar_url)
    if data is None:
        return None
    try:
        with parse_errors(sidecar_url):
            return sidecar.count(decompress(storage, data))
    except (DataError, ConfigError) as error:
        _warn_once_per_folder(storage, url, sidecar.suffix, error)
        return None


def index_from(storage: Storage, shard_format: ShardFormat, suffix: str, url: str) -> bytes | None:
    """Convert the sidecar with this `suffix` of the shard at `url` to an index in our format.

    Return None if the sidecar is unusable or leaves samples out.
    """
    [sidecar] = [kind for kind in _kinds_of(shard_format) if kind.suffix == suffix]
    assert sidecar.to_index is not None
    sidecar_url = f"{shard_format.stem(url)}{suffix}"
    shard_size = storage.stat(url).size
    try:
        data = storage.read(sidecar_url)
        with parse_errors(sidecar_url):
            return sidecar.to_index(decompress(storage, data), shard_size, storage.limits)
    except (DataError, ConfigError) as error:
        _warn_once_per_folder(storage, url, suffix, error)
        return None


def _warn_once_per_folder(storage: Storage, url: str, suffix: str, error: Exception) -> None:
    warn_of_unusable(storage, f"{urls.folder_of(url)}/*{suffix}", error)


def _counts_videos_and_not_clips(storage: Storage, shard_format: ShardFormat, url: str) -> bool:
    """Return whether a shard's ``_stats.json`` counts videos, while its samples are their clips.

    video2dataset writes the same file as img2dataset, even where it cut each video into clips.
    """
    statistics = storage.find(f"{shard_format.stem(url)}{_IMG2DATASET.suffix}") or b""
    is_video2dataset = b"failed_to_subsample" in decompress(storage, statistics)
    if not is_video2dataset:
        return False
    with (
        contextlib.suppress(DataError),
        contextlib.closing(peek_at_fields(shard_format, storage, url)) as samples,
    ):
        for key, _ in samples:
            return not key.isdecimal()  # a video's key is like 0001, and a clip's like 0001_02
    return True
