"""Runs a function on every shard of a catalog, with progress shown."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from shardmix.catalog.catalog import Catalog
from shardmix.util.threads import in_order

T = TypeVar("T")
_REMOTE_THREADS = 8


def each_shard(
    catalog: Catalog, work: Callable[[int], T], title: str, local_threads: int = 1
) -> Iterator[T]:
    """Yield the result of `work` for each shard's number, in order.

    Several shards are worked on at once if they or a join's shards are remote.
    """
    is_remote = any(side.remote for side in catalog.with_joins)
    threads = max(local_threads, _REMOTE_THREADS) if is_remote else local_threads
    return in_order(work, range(len(catalog.rows)), threads, title)
