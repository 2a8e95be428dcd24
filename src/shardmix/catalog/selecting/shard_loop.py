"""Runs a function on every shard of a catalog, with progress shown."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from shardmix.catalog.catalog import Catalog
from shardmix.util.threads import in_order

P = TypeVar("P")
T = TypeVar("T")
_REMOTE_THREADS = 8


def each_shard(
    catalog: Catalog, work: Callable[[int], T], title: str, local_threads: int = 1
) -> Iterator[T]:
    """Yield the result of `work` for each shard's number, in order."""
    return each_of(catalog, work, range(len(catalog.rows)), title, local_threads)


def each_of(
    catalog: Catalog, work: Callable[[P], T], parts: Sequence[P], title: str, local_threads: int
) -> Iterator[T]:
    """Yield the result of `work` for each of some shards or parts of shards, in order.

    Several are worked on at once if they or a join's shards are remote.
    """
    is_remote = any(side.remote for side in catalog.with_joins)
    threads = max(local_threads, _REMOTE_THREADS) if is_remote else local_threads
    return in_order(work, parts, threads, title)
