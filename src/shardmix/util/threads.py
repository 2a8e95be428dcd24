"""Threads for work that mostly waits for storage. None of them keeps a process from exiting."""

import contextlib
import itertools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Executor, Future
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

from shardmix.util.progress import Progress

T = TypeVar("T")
R = TypeVar("R")
_JOIN_SECONDS = 1.0
_TICK_SECONDS = 0.2


def join_briefly(threads: Sequence[threading.Thread]) -> None:
    """Wait for threads that were told to stop. One that hangs in a call which cannot be interrupted is left behind."""
    deadline = time.monotonic() + _JOIN_SECONDS
    for thread in threads:
        if thread is not threading.current_thread() and not sys.is_finalizing():  # the collector closes from anywhere
            thread.join(max(0, deadline - time.monotonic()))


class ThreadPool(Executor):
    """Runs jobs in order on up to `width` threads, which are started as they are needed.

    Python joins a `ThreadPoolExecutor`'s threads at exit, so one stalled request would hold up Ctrl-C.
    """

    def __init__(self, width: int, name: str = "shardmix") -> None:
        self._width, self._name = width, name
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._unfinished = 0
        self._closed = False

    def submit(self, work: Callable[..., R], /, *args: Any, **keywords: Any) -> Future[R]:
        future: Future[R] = Future()
        with self._lock:
            if self._closed:
                future.cancel()
                return future
            self._jobs.put((future, lambda: work(*args, **keywords)))
            self._unfinished += 1
            if len(self._threads) < min(self._unfinished, self._width):
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
        return future

    def _serve(self) -> None:
        while job := self._jobs.get():
            if self._closed:
                job[0].cancel()
            else:
                _run(*job)
            del job  # or an idle thread would keep its last result alive
            with self._lock:
                self._unfinished -= 1

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        """Drop the jobs that have not started, and give the others a moment to end."""
        self._closed = True
        for _ in range(self._width):
            self._jobs.put(None)
        if wait:
            join_briefly(self._threads)


def _run(future: Future[R], work: Callable[[], R]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


def wait_with_progress(future: Future[R], progress: Progress) -> R:
    """The result of one step of some work, which goes on being shown however long the step takes."""
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(_TICK_SECONDS)
        progress.advance(0)
    progress.advance(1)
    return future.result()


def in_order(
    work: Callable[[T], R], items: Sequence[T], width: int, title: str | None = None, pool: Executor | None = None
) -> Iterator[R]:
    """`map` with `width` calls running, which stops soon after an error or when the caller does.

    With a `title`, work that takes long shows its progress.
    """
    pool, left = pool or ThreadPool(width), iter(items)
    try:
        with Progress(title, len(items)) as progress:
            running = deque(pool.submit(work, item) for item in itertools.islice(left, 2 * width))
            while running:
                result = wait_with_progress(running.popleft(), progress)
                running.extend(pool.submit(work, item) for item in itertools.islice(left, 1))
                yield result
    finally:
        pool.shutdown(cancel_futures=True)


class SharedCache(Generic[T]):
    """An LRU cache for many threads. Those that ask for the same missing key wait for one of them to make it."""

    def __init__(self, size: int, size_of: Callable[[T], int] = lambda _: 1) -> None:
        self._values: LRUCache[Hashable, T] = LRUCache(size, lambda value: min(size, size_of(value)))
        self._making: dict[Hashable, Future[T]] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if key in self._values:
                return self._values[key]
            theirs = self._making.get(key)
            if theirs is None:
                own = self._making[key] = Future()
        if theirs is not None:
            return theirs.result()
        _run(own, make)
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
