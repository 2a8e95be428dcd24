"""Processes for the commands, since walking headers is Python's work."""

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
_REMOTE_WORKERS = 8


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_processes(
    work: Callable[[T], R], jobs: Sequence[T], workers: int | None, title: str, remote: bool
) -> Iterator[R]:
    """`map` in several processes, with its progress shown. `remote` jobs mostly wait, so by default more run."""
    workers = min(workers or (max(cores(), _REMOTE_WORKERS) if remote else cores()), len(jobs))
    if workers < 2:
        yield from in_order(work, jobs, 1, title)
        return
    with _ProcessPool(workers) as pool:
        yield from in_order(work, jobs, workers, title, pool)


class _ProcessPool(ProcessPoolExecutor):
    """A pool whose processes end when it is shut down or its owner is killed, even in the middle of a job."""

    def __init__(self, workers: int) -> None:
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self._abandoned = context.Value("b", False, lock=False)
        super().__init__(workers, context, _end_when_abandoned, (self._abandoned,))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        self._abandoned.value = True
        super().shutdown(wait, cancel_futures=cancel_futures)


def _end_when_abandoned(abandoned: "Synchronized[Any]") -> None:
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent and not abandoned.value:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()
