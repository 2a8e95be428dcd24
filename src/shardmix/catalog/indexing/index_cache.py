"""Keeps what first use learns about a shard in the user's cache, and never beside the data."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from shardmix.errors import DataError, ShardmixError, errors_at
from shardmix.formats.base import INDEX_SUFFIX, INDEX_SUFFIXES, ShardFormat, Summary, in_memory
from shardmix.formats.offsets import Offsets
from shardmix.storage import cache_entries, local
from shardmix.storage.base import Stat
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.threads import in_order, in_order_if_waiting
from shardmix.util.urls import redact_url

T = TypeVar("T")
Data = TypeVar("Data", bytes, list[Any])

# How many remote shards are indexed at once, if they are read whole and if only their metadata is.
_PARALLEL_DOWNLOADS = 8
_PARALLEL_FOOTERS = 64


def load_or_make(
    path: str,
    load: Callable[[], T | None],
    make: Callable[[], Data],
    unpack: Callable[[Data], T | None],
    wait: bool = True,
) -> T | None:
    """Load a cache entry, or make it under a lock, so that of several processes only one does.

    Args:
        path: The entry's file.
        load: Returns the entry's value, or None if it is missing or stale.
        make: Returns the bytes of a new entry, or a list of buffers that have them.
        unpack: Maps those bytes to their value. It serves where the cache is full or cannot be
            written, so that this costs only time.
        wait: If false, return None while another process is making the entry.
    """
    if (found := load()) is not None:
        return found
    with cache_entries.locked(os.path.join(os.path.dirname(path), "lock"), wait) as is_locked:
        if not is_locked:
            return None
        if (found := load()) is not None:
            return found
        data = make()
        cache_entries.write(path, data)
        found = load()
    return unpack(data) if found is None else found


def _load(
    storage: Storage, path: str, stat: Stat, *, up_to_damage: bool, check_pages: bool
) -> Offsets | None:
    """Return the index at `path` if it is intact and is that of the shard with this `stat`."""
    try:
        index = Offsets(functools.partial(local.read_range, path), 0, storage.limits)
        if local.stat(path).size != index.file_size or (check_pages and not index.is_whole()):
            return None
    except ShardmixError:
        return None
    summary = index.summary
    if (summary.size, summary.stamp) != stat or (summary.damage and not up_to_damage):
        return None
    return index


def new_index(
    storage: Storage,
    shard_format: ShardFormat,
    url: str,
    earlier: Offsets | None,
    stat: Stat | None = None,
) -> tuple[Summary, bytes]:
    """Convert a shard's `earlier` index of version 1, or else read the shard.

    Returns:
        The shard's summary, and the file of its index.
    """
    if earlier and shard_format.needs_offsets:  # the others take only their metadata
        return earlier.summary, earlier.upgraded()
    return shard_format.build_index(storage, url, stat or shard_format.stat(storage, url))


def index_of(
    storage: Storage,
    shard_format: ShardFormat,
    url: str,
    stat: Stat,
    up_to_damage: bool,
    *,
    check_pages: bool = True,
    wait: bool = True,
) -> Offsets | None:
    """Return a shard's index from the cache, where it is made if need be.

    Args:
        stat: The shard's, as it is now.
        up_to_damage: Whether an index up to a shard's corruption will do. Otherwise that raises.
        check_pages: Whether the whole entry is read, so that a corrupt one is made again.
        wait: If false, return None while another process is indexing the shard.
    """

    def build() -> bytes:
        earlier = None
        if not urls.is_pipe(url):
            path = shard_format.cache_path(storage, url, INDEX_SUFFIXES[1])
            earlier = _load(storage, path, stat, up_to_damage=up_to_damage, check_pages=True)
        summary, file = new_index(storage, shard_format, url, earlier, stat)
        if summary.damage and not up_to_damage:
            raise DataError(summary.damage)
        return file

    def unpack(file: bytes) -> Offsets:
        return Offsets(in_memory(file), 0, storage.limits)

    if urls.is_pipe(url):  # nothing tells whether a command's output has changed
        return unpack(build())
    path = shard_format.cache_path(storage, url, INDEX_SUFFIX)
    load = functools.partial(
        _load, storage, path, stat, up_to_damage=up_to_damage, check_pages=check_pages
    )
    return load_or_make(path, load, build, unpack, wait)


def summaries(
    storage: Storage, shard_format: ShardFormat, shards: Sequence[tuple[str, Stat]], title: str
) -> list[Summary]:
    """Return each shard's summary, and index those that need it under a progress bar's `title`.

    Shards that another process is indexing are left until last.
    """
    up_to_damage = storage.config.tolerant

    def without_indexing(shard: tuple[str, Stat]) -> Summary | None:
        url, stat = shard
        with errors_at(f"shard {redact_url(url)}"):
            if urls.is_local(url) and (summary := shard_format.quick_summary(storage, url)):
                return summary
        path = shard_format.cache_path(storage, url, INDEX_SUFFIX)
        cached = _load(storage, path, stat, up_to_damage=up_to_damage, check_pages=False)
        return cached.summary if cached else None

    known = in_order_if_waiting(without_indexing, shards, _PARALLEL_DOWNLOADS, title, False)
    results = {number: summary for number, summary in enumerate(known) if summary}

    def index(wait: bool, number: int) -> None:
        url, stat = shards[number]
        storage.monitor.raise_if_stopped()
        with errors_at(f"shard {redact_url(url)}"):
            found = index_of(
                storage, shard_format, url, stat, up_to_damage, check_pages=False, wait=wait
            )
        if found:
            results[number] = found.summary

    if shard_format.needs_offsets:
        remote_width = _PARALLEL_DOWNLOADS
    else:
        remote_width = min(_PARALLEL_FOOTERS, storage.config.network.concurrency)
    for wait in (False, True):
        left = [number for number in range(len(shards)) if number not in results]
        width = 1 if urls.all_local(shards[number][0] for number in left) else remote_width
        list(in_order(functools.partial(index, wait), left, width, title))
    return [results[number] for number in range(len(shards))]
