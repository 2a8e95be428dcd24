"""Work on many shards at once, with a progress bar on standard error."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

from shardmix.storage import urls

T = TypeVar("T")
R = TypeVar("R")


def in_order(work: Callable[[T], R], items: Iterable[T], width: int, pool: Executor | None = None) -> Iterator[R]:
    """`map` with `width` calls running, which stops soon after an error or when the caller does."""
    pool, left = pool or ThreadPoolExecutor(width, "shardmix"), iter(items)
    try:
        running = deque(pool.submit(work, item) for item in itertools.islice(left, 2 * width))
        while running:
            result = running.popleft().result()
            running.extend(pool.submit(work, item) for item in itertools.islice(left, 1))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)


def with_progress(results: Iterable[T], total: int, title: str) -> Iterator[T]:
    """Shows a bar on each machine's first rank. Where standard error is a log, only slow work leaves a line."""
    if not total or os.environ.get("LOCAL_RANK", "0") != "0":
        yield from results
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
    task, drawn = bar.add_task(title, total=total), time.monotonic()
    if console.is_terminal:
        bar.start()
    try:
        for done, result in enumerate(results, 1):
            bar.advance(task)
            if time.monotonic() - drawn > (0.1 if console.is_terminal else 10):
                drawn = time.monotonic()
                bar.refresh() if console.is_terminal else console.out(f"{title}: {done}/{total} shards")
            yield result
    finally:
        if console.is_terminal:
            bar.stop()


def in_processes(work: Callable[[Any], R], jobs: Sequence[Any], workers: int | None, title: str) -> Iterator[R]:
    """For the commands, since walking headers is Python's work. Jobs whose `url` is remote mostly wait, so more run."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(workers or (cores if all(urls.is_local(job.url) for job in jobs) else max(cores, 8)), len(jobs))
    if workers < 2:
        return with_progress(map(work, jobs), len(jobs), title)
    method = "fork" if sys.platform == "linux" else "spawn"
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context(method), _end_with_parent)
    return with_progress(in_order(work, jobs, workers, pool), len(jobs), title)


def _end_with_parent() -> None:
    """A pool's processes would otherwise wait for ever after their parent is killed."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()
