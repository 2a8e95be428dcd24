"""The per-user index: what first use learns about a shard, kept in the cache folder and never beside the data."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from filelock import FileLock, Timeout

from shardmix.config.storage import Limits
from shardmix.errors import ShardmixError, StorageError, errors_at
from shardmix.formats.base import Summary
from shardmix.formats.tar import offsets
from shardmix.formats.tar.format import TAR
from shardmix.formats.tar.offsets import Offsets
from shardmix.storage import local
from shardmix.storage.base import Stat
from shardmix.storage.store import Storage, digest
from shardmix.util import urls
from shardmix.util.threads import in_order
from shardmix.util.urls import redact_url

T = TypeVar("T")
_USUAL_LIMITS = Limits()


def path_of(storage: Storage, url: str, suffix: str) -> str:
    name = storage.identity(url)
    if storage.limits != _USUAL_LIMITS:  # what was refused under some limits may be fine under others
        suffix = f"{digest(storage.limits)}.{suffix}"
    return local.cache_folder(f"index-v{offsets.VERSION}", name[:2], f"{name}.{suffix}")


def kept(path: str, load: Callable[[], T | None], make: Callable[[], bytes], wait: bool = True) -> T | None:
    """Load a cache entry, or make it under a lock so that processes which start together do the work once.

    Without `wait`, the answer is None while another process is making it.
    """
    if (found := load()) is not None:
        return found
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with FileLock(os.path.join(os.path.dirname(path), "lock"), timeout=-1 if wait else 0):
            if (found := load()) is not None:
                return found
            local.write_atomically(path, make())
            return load()
    except Timeout:
        return None
    except OSError as error:
        folder = redact_url(local.cache_folder())
        raise StorageError(f"cannot write to the cache in {folder} ({error.strerror}). Set SHARDMIX_CACHE") from None


def _load(path: str, stat: Stat, tolerant: bool, limits: Limits, whole: bool) -> Offsets | None:
    """An entry that is current. With `whole` its pages are checked too, so that a damaged one is made again."""
    try:
        found = Offsets(functools.partial(local.read_range, path), limits=limits)
        complete = local.stat(path).size == found.file_size and (not whole or found.is_whole())
    except ShardmixError:
        return None
    current = complete and (found.summary.size, found.summary.stamp) == stat
    return found if current and (tolerant or not found.summary.damage) else None


def index_of(
    storage: Storage, url: str, stat: Stat, tolerant: bool, *, whole: bool = True, wait: bool = True
) -> Offsets | None:
    """A shard's index from the cache, which is made if need be. See `kept` for `wait`."""
    build = functools.partial(TAR.build_index, storage, url, stat, tolerant)
    if urls.is_pipe(url):  # nothing tells whether a command's output has changed
        return Offsets(offsets.in_memory(build()), limits=storage.limits)
    path = path_of(storage, url, "offsets")
    return kept(path, lambda: _load(path, stat, tolerant, storage.limits, whole), build, wait)


def summaries(storage: Storage, shards: Sequence[tuple[str, Stat]], tolerant: bool, title: str) -> list[Summary]:
    """Index the shards that need it. Shards that another process is working on are left until last."""
    known = [_load(path_of(storage, url, "offsets"), stat, tolerant, storage.limits, False) for url, stat in shards]
    results = {number: found.summary for number, found in enumerate(known) if found}

    def index(job: tuple[int, bool]) -> None:
        url, stat = shards[job[0]]
        storage.monitor.raise_if_stopped()
        with errors_at(f"shard {redact_url(url)}"):
            if found := index_of(storage, url, stat, tolerant, whole=False, wait=job[1]):
                results[job[0]] = found.summary

    for wait in (False, True):
        jobs = [(number, wait) for number in range(len(shards)) if number not in results]
        width = 1 if all(urls.is_local(shards[number][0]) for number, _ in jobs) else 8
        list(in_order(index, jobs, width, title))
    return [results[number] for number in range(len(shards))]
