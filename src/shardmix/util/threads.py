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
_PROGRESS_POLL_SECONDS = 0.2
_SIGNAL_POLL_SECONDS = 1.0
_TOLERATED_WAIT_SECONDS = 0.05
_NARROW_WIDTH = 8
_SECONDS_OF_A_QUICK_CALL = 0.00075
_FIRST_TRIAL_ROUNDS = 8  # items for each thread, after which it is known whether threads pay


def join_briefly(threads: Sequence[threading.Thread]) -> None:
    """Wait up to a second in all for threads that were told to stop.

    A thread that hangs in a call which cannot be interrupted is left behind.
    """
    deadline = time.monotonic() + _JOIN_SECONDS
    for thread in threads:
        # The garbage collector may call this from one of the threads, or while Python exits.
        if thread is not threading.current_thread() and not sys.is_finalizing():
            thread.join(max(0, deadline - time.monotonic()))


def never_on_helper_threads(close: Callable[[T], None]) -> Callable[[T], None]:
    """Decorate a `close` method so that it cannot deadlock when the garbage collector calls it.

    The collector closes a dropped iterator in whichever thread it happens to run. That may be one
    of shardmix's helper threads, which may hold a lock that `close` needs. The call is then handed
    to a new thread. `Thread.start` would wait for a lock too, so this uses `_thread`.
    """
    # Looked up now, because an exiting interpreter empties all modules, this one too.
    is_finalizing = sys.is_finalizing

    @functools.wraps(close)
    def safe_close(owner: T) -> None:
        try:
            if threading.current_thread().name.startswith("shardmix"):
                _thread.start_new_thread(close, (owner,))
            else:
                close(owner)
        except Exception:
            if not is_finalizing():
                raise

    return safe_close


class Job(Generic[R]):
    """A call that one thread runs and others wait for.

    This is a lighter `concurrent.futures.Future`, since reading makes thousands a second.
    """

    __slots__ = ("_error", "_result", "_unfinished", "_work")

    def __init__(self, work: Callable[[], R]) -> None:
        self._work: Callable[[], R] | None = work  # None once the job is done
        self._error: BaseException | None = None
        self._unfinished = threading.Lock()  # held until the job is done
        self._unfinished.acquire()

    def run(self) -> None:
        """Make the call in this thread, and keep its result or its error."""
        assert self._work is not None
        try:
            self._result = self._work()
        except BaseException as error:
            self._error = error
        self._finish()

    def cancel(self) -> None:
        """Finish the job with a `CancelledError`. Call either this or `run`, never both."""
        self._error = CancelledError()
        self._finish()

    def _finish(self) -> None:
        self._work = None
        self._unfinished.release()

    def done(self) -> bool:
        """Return whether the job has run or was cancelled."""
        return self._work is None

    def result(self, timeout: float = -1) -> R:
        """Wait for the job, and return its result or raise its error.

        Raises `TimeoutError` after `timeout` seconds. The default is to wait forever.
        """
        while self._work is not None:
            # Python misses a signal that comes just as a wait begins, until the wait has ended.
            if self._unfinished.acquire(timeout=_SIGNAL_POLL_SECONDS if timeout < 0 else timeout):
                self._unfinished.release()
            elif timeout >= 0:
                raise TimeoutError
        if self._error is not None:
            raise self._error
        return self._result


class ThreadPool:
    """Runs jobs first in, first out, on daemon threads that are started as they are needed.

    A `ThreadPoolExecutor` would not do. Python joins its threads at exit, so one stalled request
    would hold up Ctrl-C.

    Args:
        width: The most threads. With 0, each job runs at once in the thread that submits it.
        name: The threads' name. `never_on_helper_threads` needs it to start with "shardmix".
        turns: A semaphore that each running job holds. Pools that share one share its limit.
    """

    def __init__(
        self, width: int, name: str = "shardmix", turns: threading.Semaphore | None = None
    ) -> None:
        self._width = width
        self._name = name
        self._turns = turns or contextlib.nullcontext()
        self._jobs: SimpleQueue[Job[Any] | None] = SimpleQueue()  # None tells a thread to exit
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        # Has one entry for each idle thread. Unlike an int, a deque counts up without the lock.
        self._idle: deque[None] = deque(maxlen=width)
        self._closed = False

    def submit(self, work: Callable[..., R], /, *args: Any) -> Job[R]:
        """Queue the call ``work(*args)``. After `shutdown`, the job is cancelled instead."""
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
                thread = threading.Thread(target=self._run_jobs, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
        return job

    def _run_jobs(self) -> None:
        while job := self._jobs.get():
            with self._turns:
                if self._closed:
                    job.cancel()
                else:
                    job.run()
            del job  # or an idle thread would keep its last result alive
            self._idle.append(None)

    def shutdown(self) -> None:
        """Cancel the jobs that have not started, and give the others a moment to end."""
        with self._lock:
            self._closed = True
        for _ in self._threads:
            self._jobs.put(None)
        join_briefly(self._threads)


def wait_with_progress(job: Job[R] | Future[R], progress: Progress) -> R:
    """Return a job's result and count it as one step. `progress` is redrawn during the wait."""
    while not job.done():
        with contextlib.suppress(TimeoutError):
            job.result(_PROGRESS_POLL_SECONDS)
        progress.advance(0)
    progress.advance(1)
    return job.result()


def in_order(
    work: Callable[[T], R],
    items: Sequence[T],
    width: int,
    title: str | None = None,
    pool: ThreadPool | Executor | None = None,
    starts_narrow: bool = False,
) -> Iterator[R]:
    """Yield ``work(item)`` for each item, in order, computed in parallel (a parallel `map`).

    No more calls are submitted once one has raised or the caller has stopped iterating.

    Args:
        work: The function to call.
        items: Its arguments.
        width: How many calls run at once. Twice as many are submitted, so that no thread idles.
        title: The label of a progress bar, which appears if the work is slow. None shows no bar.
        pool: Where the calls run. By default, a pool of `width` threads is made for them.
        starts_narrow: Whether only a few calls run at once, for as long as their results come about
            as fast as Python can take them.
    """
    if not items:
        return
    with Progress(title, len(items)) as progress:
        yield from _in_pool(work, iter(items), width, progress, pool, starts_narrow)


def in_order_if_waiting(
    work: Callable[[T], R], items: Sequence[T], width: int, title: str | None, expects_waits: bool
) -> Iterator[R]:
    """Do as `in_order`, but in this thread for as long as the calls compute more than they wait.

    Threads that hand each other the GIL take up to twice as long as one. Whether they pay shows
    only by trying: a path may be on a network filesystem, and remote files may be cached.

    Args:
        expects_waits: Whether to begin with threads.
    """
    remaining = deque(items)
    count = _FIRST_TRIAL_ROUNDS * width
    with Progress(title, len(items)) as progress:
        if not expects_waits:
            yield from _until_waiting(work, remaining, progress)
        while remaining:
            started, computed_before = time.monotonic(), time.process_time()
            trial = [remaining.popleft() for _ in range(min(count, len(remaining)))]
            yield from _in_pool(work, iter(trial), width, progress, None)
            count *= 2
            if time.process_time() - computed_before > (time.monotonic() - started) / 2:
                yield from _until_waiting(work, remaining, progress)


def _until_waiting(work: Callable[[T], R], remaining: deque[T], progress: Progress) -> Iterator[R]:
    """Take and work on items in this thread, until that has waited longer than it has computed."""
    started, computed_before = time.monotonic(), time.thread_time()
    while remaining:
        yield work(remaining.popleft())
        progress.advance(1)
        computed = time.thread_time() - computed_before
        waited = time.monotonic() - started - computed
        if waited > computed + _TOLERATED_WAIT_SECONDS:
            return


def _in_pool(
    work: Callable[[T], R],
    unsubmitted: Iterator[T],
    width: int,
    progress: Progress,
    pool: ThreadPool | Executor | None,
    starts_narrow: bool = False,
) -> Iterator[R]:
    with contextlib.ExitStack() as stack:
        if pool is None:
            pool = ThreadPool(width)
            stack.callback(pool.shutdown)
        submitted = (pool.submit(work, item) for item in unsubmitted)
        withheld = max(0, 2 * width - _NARROW_WIDTH) if starts_narrow else 0
        jobs = deque(itertools.islice(submitted, 2 * width - withheld))
        due_time = time.monotonic() + _TOLERATED_WAIT_SECONDS
        while jobs:
            due_time += _SECONDS_OF_A_QUICK_CALL
            if withheld and not _is_done_by(jobs[0], due_time):
                jobs.extend(itertools.islice(submitted, withheld))
                withheld = 0
            result = wait_with_progress(jobs.popleft(), progress)
            jobs.extend(itertools.islice(submitted, 1))
            yield result


def _is_done_by(job: Job[R] | Future[R], due_time: float) -> bool:
    """Wait for a job until a time of `time.monotonic`, and tell whether it is done."""
    with contextlib.suppress(TimeoutError):
        job.result(max(0, due_time - time.monotonic()))
    return job.done()


def made_ahead(items: Iterator[T], count: int) -> Iterator[T]:
    """Yield the items, but pull up to `count` more from the iterator first (a lookahead).

    Where making an item starts background work, that work thus has time to finish. The lookahead
    starts at 0 and grows by one for every two items, so that the first item comes at once.
    """
    waiting: deque[T] = deque()
    for pulled, item in enumerate(items, start=1):
        waiting.append(item)
        lookahead = min(count, pulled // 2)
        if len(waiting) > lookahead:
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()
