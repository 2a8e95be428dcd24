"""Least-recently-used (LRU) caches that are limited by the total size of their values."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

from shardmix.util.threads import Job

T = TypeVar("T")


def sized_lru(limit: int, size_of: Callable[[T], int]) -> LRUCache[Any, T]:
    """Return an LRU cache for one thread, whose values' sizes add up to at most `limit`.

    A value above the limit evicts all others and is kept alone, where cachetools would refuse it.
    """
    return LRUCache(limit, lambda value: min(limit, size_of(value)))


class SharedCache(Generic[T]):
    """A thread-safe LRU cache that computes each missing value once ("single flight").

    Args:
        size: The limit on the sum of the values' sizes.
        size_of: Returns a value's size. By default it is 1, so that `size` counts values.
    """

    def __init__(self, size: int, size_of: Callable[[T], int] = lambda _: 1) -> None:
        self._values: LRUCache[Hashable, T] = sized_lru(size, size_of)
        self._in_flight: dict[Hashable, Job[T]] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the value of `key`, and call `make` for it if it is missing.

        Threads that ask for the key meanwhile wait for that call, and get its value or its error.
        Errors are not cached.
        """
        with self._lock:
            if key in self._values:
                return self._values[key]
            other_threads_job = self._in_flight.get(key)
            if other_threads_job is None:
                job = self._in_flight[key] = Job(make)
        if other_threads_job is not None:
            return other_threads_job.result()
        job.run()
        with self._lock:
            del self._in_flight[key]
            value = self._values[key] = job.result()
        return value

    def __contains__(self, key: Hashable) -> bool:
        with self._lock:
            return key in self._values

    def forget(self, key: Hashable) -> None:
        """Drop the value of `key`, if there is one."""
        with self._lock:
            self._values.pop(key, None)

    def clear(self) -> None:
        """Drop all values."""
        with self._lock:
            self._values.clear()
