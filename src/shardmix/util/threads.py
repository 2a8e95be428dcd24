"""Threads for work that mostly waits for storage. None of them keeps a process from exiting."""

import _thread
import contextlib
import functools
import itertools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from shardmix.util.progress import Progress

T = TypeVar("T")
R = TypeVar("R")
_JOIN_SECONDS = 1.0
_TICK_SECONDS = 0.2


def join_briefly(threads: Sequence[threading.Thread]) -> None:
    """Wait for threads that were told to stop. One that hangs in a call which cannot be interrupted is left behind."""
    deadline = time.monotonic() + _JOIN_SECONDS
    for thread in threads:
        if (
            thread is not threading.current_thread() and not sys.is_finalizing()
        ):  # the collector closes from anywhere
            thread.join(max(0, deadline - time.monotonic()))


def never_on_helper_threads(close: Callable[[T], None]) -> Callable[[T], None]:
    """Makes a method that takes its helpers' locks safe for the garbage collector.

    That closes a dropped iterator in whichever thread it happens to run, and a helper may hold one of those locks just
    then. `Thread.start` will not do for handing the call on, as it waits for a lock too.
    """

    is_finalizing = sys.is_finalizing  # an interpreter that ends empties the modules, this one too

    @functools.wraps(close)
    def guarded(owner: T) -> None:
        try:
            if threading.current_thread().name.startswith("shardmix"):
                _thread.start_new_thread(close, (owner,))
            else:
                close(owner)
        except Exception:
            if not is_finalizing():
                raise

    return guarded


class Job(Generic[R]):
    """A call that one thread runs and others wait for. Readers make thousands a second, so it is a light `Future`."""

    __slots__ = ("_error", "_result", "_unfinished", "_work")

    def __init__(self, work: Callable[[], R]) -> None:
        self._work: Callable[[], R] | None = work  # None once it is done
        self._error: BaseException | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        assert self._work is not None
        try:
            self._result = self._work()
        except BaseException as error:
            self._error = error
        self._finish()

    def cancel(self) -> None:
        """Call this in place of `run`."""
        self._error = CancelledError()
        self._finish()

    def _finish(self) -> None:
        self._work = None
        self._unfinished.release()

    def done(self) -> bool:
        return self._work is None

    def result(self, timeout: float = -1) -> R:
        if self._work is not None:
            if not self._unfinished.acquire(timeout=timeout):
                raise TimeoutError
            self._unfinished.release()
        if self._error is not None:
            raise self._error
        return self._result


class ThreadPool:
    """Runs jobs in order on up to `width` threads, which are started as they are needed.

    Python joins a `ThreadPoolExecutor`'s threads at exit, so one stalled request would hold up Ctrl-C. With a width of
    0, each job runs at once in the caller's thread. Pools that share `turns` run only so many jobs together.
    """

    def __init__(
        self, width: int, name: str = "shardmix", turns: threading.Semaphore | None = None
    ) -> None:
        self._width, self._name, self._turns = width, name, turns or contextlib.nullcontext()
        self._jobs: SimpleQueue[Job[Any] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._idle: deque[None] = deque(
            maxlen=width
        )  # an entry for each thread that is free for a new job
        self._closed = False

    def submit(self, work: Callable[..., R], /, *args: Any) -> Job[R]:
        job = Job(functools.partial(work, *args))
        if not self._width:
            job.run()
            return job
        with self._lock:
            if self._closed:
                job.cancel()
                return job
            self._jobs.put(job)
            if self._idle:
                self._idle.pop()
            elif len(self._threads) < self._width:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
        return job

    def _serve(self) -> None:
        while job := self._jobs.get():
            with self._turns:
                if self._closed:
                    job.cancel()
                else:
                    job.run()
            del job  # or an idle thread would keep its last result alive
            self._idle.append(None)

    def shutdown(self) -> None:
        """Drop the jobs that have not started, and give the others a moment to end."""
        with self._lock:
            self._closed = True
        for _ in self._threads:
            self._jobs.put(None)
        join_briefly(self._threads)


def wait_with_progress(job: Job[R] | Future[R], progress: Progress) -> R:
    """The result of one step of some work, which goes on being shown however long the step takes."""
    while not job.done():
        with contextlib.suppress(TimeoutError):
            job.result(_TICK_SECONDS)
        progress.advance(0)
    progress.advance(1)
    return job.result()


def in_order(
    work: Callable[[T], R],
    items: Sequence[T],
    width: int,
    title: str | None = None,
    pool: ThreadPool | Executor | None = None,
) -> Iterator[R]:
    """`map` with `width` calls running, in threads of its own or in a `pool`. It stops when a call or the caller does.

    With a `title`, work that takes long shows its progress.
    """
    left = iter(items)
    with contextlib.ExitStack() as stack, Progress(title, len(items)) as progress:
        if pool is None:
            pool = ThreadPool(width)
            stack.callback(pool.shutdown)
        running = deque(pool.submit(work, item) for item in itertools.islice(left, 2 * width))
        while running:
            result = wait_with_progress(running.popleft(), progress)
            running.extend(pool.submit(work, item) for item in itertools.islice(left, 1))
            yield result


def made_ahead(items: Iterator[T], count: int) -> Iterator[T]:
    """Hides the wait for work that making an item starts: each comes after `count` later ones were made.

    That lead grows from none, so that the first item comes at once.
    """
    made: deque[T] = deque()
    for number, item in enumerate(items):
        made.append(item)
        if len(made) > min(count, (number + 1) // 2):
            yield made.popleft()
    while made:
        yield made.popleft()
