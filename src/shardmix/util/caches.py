"""Caches that keep the values which were used last, up to some size."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

from shardmix.util.threads import Job

T = TypeVar("T")


def sized_lru(limit: int, size_of: Callable[[T], int]) -> LRUCache[Any, T]:
    """For one thread. A value above the limit is kept alone, where cachetools would refuse it."""
    return LRUCache(limit, lambda value: min(limit, size_of(value)))


class SharedCache(Generic[T]):
    """An LRU cache for many threads. Those that ask for the same missing key wait for one of them to make it."""

    def __init__(self, size: int, size_of: Callable[[T], int] = lambda _: 1) -> None:
        self._values: LRUCache[Hashable, T] = sized_lru(size, size_of)
        self._making: dict[Hashable, Job[T]] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if key in self._values:
                return self._values[key]
            theirs = self._making.get(key)
            if theirs is None:
                own = self._making[key] = Job(make)
        if theirs is not None:
            return theirs.result()
        own.run()
        with self._lock:
            del self._making[key]
            self._values[key] = own.result()
        return own.result()

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._values.pop(key, None)

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
