"""The per-user index: what first use learns about a shard, kept in the cache folder and never beside the data."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from filelock import FileLock, Timeout

from shardmix.config.storage import Limits
from shardmix.errors import DataError, ShardmixError, errors_at
from shardmix.formats.base import ColumnFormat, ShardFormat, Summary, in_memory
from shardmix.formats.offsets import VERSION, Offsets
from shardmix.storage import local
from shardmix.storage.base import Stat, warn_once
from shardmix.storage.storage import Storage, digest
from shardmix.util import urls
from shardmix.util.threads import in_order
from shardmix.util.urls import redact_url

T = TypeVar("T")
_USUAL_LIMITS = Limits()
_REMOTE_SHARDS, _REMOTE_FOOTERS = 8, 64  # that are read at once


def path_of(storage: Storage, shard_format: ShardFormat, url: str, suffix: str) -> str:
    """Where the cache keeps one kind of file about a shard. A file may be tried as several formats."""
    name = storage.identity(url)
    if (
        storage.limits != _USUAL_LIMITS
    ):  # what was refused under some limits may be fine under others
        suffix = f"{digest(storage.limits)}.{suffix}"
    if shard_format.has_rows:
        suffix = f"{shard_format.name}.{suffix}"
    return local.cache_folder(f"index-v{VERSION}", name[:2], f"{name}.{suffix}")


def load_or_make(
    path: str,
    load: Callable[[], T | None],
    make: Callable[[], bytes],
    unpack: Callable[[bytes], T | None],
    wait: bool = True,
) -> T | None:
    """Load a cache entry, or make it under a lock so that processes which start together do the work once.

    A cache that is full or cannot be written costs only time: `unpack` then gives the value of the entry's bytes.
    Without `wait`, the answer is None while another process is making the entry.
    """
    if (found := load()) is not None:
        return found
    with contextlib.ExitStack() as locked:
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            locked.enter_context(
                FileLock(os.path.join(os.path.dirname(path), "lock"), timeout=-1 if wait else 0)
            )
        except Timeout:
            return None
        except OSError as error:
            _warn_of_unwritable_cache(error)
        if (found := load()) is not None:
            return found
        data = make()
        try:
            local.write_atomically(path, data)
        except OSError as error:
            _warn_of_unwritable_cache(error)
        found = load()
    return unpack(data) if found is None else found


def _warn_of_unwritable_cache(error: OSError) -> None:
    warn_once(
        "index cache",
        f"cannot write to the cache in {redact_url(local.cache_folder())} ({error.strerror}), so each process indexes "
        "and selects for itself, at every start. Set SHARDMIX_CACHE to a folder with room",
    )


def _load(
    storage: Storage,
    shard_format: ShardFormat,
    url: str,
    stat: Stat,
    up_to_damage: bool,
    whole: bool,
) -> Offsets | None:
    """An entry that is current. With `whole` its pages are checked too, so that a damaged one is made again."""
    path = path_of(storage, shard_format, url, "offsets")
    try:
        found = Offsets(functools.partial(local.read_range, path), 0, storage.limits)
        complete = local.stat(path).size == found.file_size and (not whole or found.is_whole())
    except ShardmixError:
        return None
    current = complete and (found.summary.size, found.summary.stamp) == stat
    return found if current and (up_to_damage or not found.summary.damage) else None


def index_of(
    storage: Storage,
    shard_format: ShardFormat,
    url: str,
    stat: Stat,
    up_to_damage: bool,
    *,
    whole: bool = True,
    wait: bool = True,
) -> Offsets | None:
    """A shard's index from the cache, which is made if need be. See `load_or_make` for `wait`.

    A damaged shard is an error, unless an index `up_to_damage` will do.
    """

    def build() -> bytes:
        summary, file = shard_format.build_index(storage, url, stat)
        if summary.damage and not up_to_damage:
            raise DataError(summary.damage)
        return file

    def unpack(file: bytes) -> Offsets:
        return Offsets(in_memory(file), 0, storage.limits)

    if urls.is_pipe(url):  # nothing tells whether a command's output has changed
        return unpack(build())
    load = functools.partial(_load, storage, shard_format, url, stat, up_to_damage, whole)
    return load_or_make(path_of(storage, shard_format, url, "offsets"), load, build, unpack, wait)


def summaries(
    storage: Storage, shard_format: ShardFormat, shards: Sequence[tuple[str, Stat]], title: str
) -> list[Summary]:
    """Index the shards that need it. Shards that another process is working on are left until last."""
    up_to_damage = storage.config.tolerant
    known = [
        _load(storage, shard_format, url, stat, up_to_damage, whole=False) for url, stat in shards
    ]
    results = {number: found.summary for number, found in enumerate(known) if found}

    def index(wait: bool, number: int) -> None:
        url, stat = shards[number]
        storage.monitor.raise_if_stopped()
        with errors_at(f"shard {redact_url(url)}"):
            if found := index_of(
                storage, shard_format, url, stat, up_to_damage, whole=False, wait=wait
            ):
                results[number] = found.summary

    most = min(_REMOTE_FOOTERS, storage.config.network.concurrency)
    remote_width = most if isinstance(shard_format, ColumnFormat) else _REMOTE_SHARDS
    for wait in (False, True):
        left = [number for number in range(len(shards)) if number not in results]
        width = 1 if urls.all_local(shards[number][0] for number in left) else remote_width
        list(in_order(functools.partial(index, wait), left, width, title))
    return [results[number] for number in range(len(shards))]
