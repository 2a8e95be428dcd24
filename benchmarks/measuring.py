"""What the benchmarks share: their folder, timing and memory readings."""

import contextlib
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")
MIB = 2**20
ROOT = Path(__file__).resolve().parents[1]  # of the repository
FOLDER = Path(os.environ.get("SHARDMIX_BENCH") or ROOT / ".bench").resolve()
DATA = FOLDER / "data"
os.environ["SHARDMIX_BENCH"] = str(FOLDER)  # absolute, for processes that start elsewhere
os.environ.setdefault("SHARDMIX_CACHE", str(FOLDER / "cache"))


def timed(action: Callable[[], T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = action()
    return time.perf_counter() - started, result


def apart(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in a forked process, so that it starts with no caches and leaves no memory behind."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def speed_over(batches: Iterator[float], seconds: float) -> float:
    """Tokens per second over so long, given each batch's number of tokens."""
    tokens, start = 0.0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        tokens += next(batches)
    return tokens / elapsed


def speed_after_warm_up(batches: Iterator[float], warm_up_seconds: float, seconds: float) -> float:
    """The warm-up fills buffers. Reading ahead would otherwise be charged to the few tokens that came."""
    next(batches)
    speed_over(batches, warm_up_seconds)
    return speed_over(batches, seconds)


def private_memory(pid: int | None = None) -> int:
    """Resident bytes that no file backs."""
    info = psutil.Process(pid).memory_info()
    return info.rss - info.shared


@contextlib.contextmanager
def memory_growth() -> Iterator[Callable[[], int]]:
    """Gives a function for the most that private memory has risen since the block began, sampled every 20 ms.

    It adds what child processes hold when it is called, such as the one that decrypts HTTPS.
    """
    base = peak = private_memory()
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.02):
            peak = max(peak, private_memory())

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield lambda: peak - base + sum(private_memory(child.pid) for child in psutil.Process().children())
    finally:
        done.set()
