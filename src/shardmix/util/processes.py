"""A process pool for indexing and for the user's functions. Both hold the GIL."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.sharedctypes import Synchronized
from typing import Any, TypeVar

from shardmix.util.threads import in_order

T = TypeVar("T")
R = TypeVar("R")
_MIN_REMOTE_WORKERS = 8
_POLL_SECONDS = 0.2
_assignment: dict[str, Any] = {}  # in a worker: the work, and all jobs


def cores() -> int:
    """Return the number of CPU cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def in_processes(
    work: Callable[[T], R], jobs: Sequence[T], workers: int | None, title: str, remote: bool
) -> Iterator[R]:
    """Yield ``work(job)`` for each job, in order, computed in several processes.

    Args:
        work: The function to call. Unless `can_fork`, it and the jobs must be picklable.
        jobs: Its arguments.
        workers: The number of processes. By default there is one for each core.
        title: The label of the progress bar.
        remote: Whether the jobs mostly wait for the network, so that more should run by default.
    """
    if not workers:
        workers = max(cores(), _MIN_REMOTE_WORKERS) if remote else cores()
    workers = min(workers, len(jobs))
    if workers < 2:
        yield from in_order(work, jobs, 1, title)
        return
    yield from in_child_processes(work, jobs, workers, title)


def can_fork() -> bool:
    """Tell whether this process can have children that start as copies of it."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def in_child_processes(
    work: Callable[[T], R], jobs: Sequence[T], workers: int, title: str
) -> Iterator[R]:
    """Do as `in_processes`, but never in this process, however few the jobs or `workers` are."""
    if not jobs:
        return
    workers = min(workers, len(jobs))
    with _ProcessPool(workers, work, jobs) as pool:
        yield from in_order(_do_job, range(len(jobs)), workers, title, pool)


class _ProcessPool(ProcessPoolExecutor):
    """A pool whose processes exit, even in mid-job, when it is shut down or their parent dies.

    They get the work and all jobs as they start, so that forked ones need none of it pickled.
    """

    def __init__(self, workers: int, work: Callable[[Any], Any], jobs: Sequence[Any]) -> None:
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self._shut_down = context.Value("b", False, lock=False)
        super().__init__(workers, context, _start_worker, (self._shut_down, work, jobs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        self._shut_down.value = True
        super().shutdown(wait, cancel_futures=cancel_futures)


def _start_worker(
    shut_down: "Synchronized[Any]", work: Callable[[Any], Any], jobs: Sequence[Any]
) -> None:
    _assignment.update(work=work, jobs=jobs)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its threads did not survive the fork, and it would wait for them
    _start_watchdog(shut_down)


def _do_job(number: int) -> Any:
    return _assignment["work"](_assignment["jobs"][number])


def _start_watchdog(shut_down: "Synchronized[Any]") -> None:
    """Make this worker exit on Ctrl-C, once `shut_down` is set, or when its parent dies."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent and not shut_down.value:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()
