"""The clock for rows of real size. It times the steady state, so that no loader gets its read-ahead for free.

A loader's stock of fetched samples rises and falls with its shuffle windows. So the first window is the warm-up, and
the timed stretch is a whole number of windows, at both ends of which the stock is the same. A loader that is too slow
to finish a window after the first is timed from before it was built, which can only understate its speed.
"""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks import documents
from benchmarks.compare import timing, usage
from benchmarks.compare.contenders import OURS
from benchmarks.compare.job import DocumentJob, RealJob
from benchmarks.compare.rows import DOWNLOAD_CACHE, SHUFFLE_BUFFER, ZEPHON_CHUNK, DocumentRow, RealRow

WINDOW_BYTES = 256 * 2**20  # shardmix's default
WINDOWS = 3
ENOUGH, LIMIT = 2, 12  # in a job's seconds: when fewer windows will do, and when to give up after the first batch


class Mark(NamedTuple):
    samples: int
    seconds: float
    date: float  # to find the stretch in the server's log

    @classmethod
    def at(cls, samples: int) -> "Mark":
        return cls(samples, time.perf_counter(), time.time())


def streaming(batches: Iterator[dict[str, Any]], job: RealJob | DocumentJob) -> dict[str, float]:
    sample_bytes = job.sample_bytes
    window = _document_window(job.contender) if isinstance(job, DocumentJob) else _window(job.contender, sample_bytes)
    cpu, built = [usage.cpu_seconds()], Mark.at(0)  # the CPU time is also read after the first window
    first = next(batches)
    first_batch = time.perf_counter() - built.seconds
    timing.check(first, job.row)
    samples = _consume(first, job.row)

    ends: list[Mark] = []  # of the windows
    limit = time.perf_counter() + LIMIT * job.seconds
    while not _is_enough(ends, job.seconds) and (time.perf_counter() < limit or len(ends) > 1):
        samples += _consume(next(batches), job.row)
        if samples >= window * (len(ends) + 1):
            ends.append(Mark.at(samples))
            if len(ends) == 1:
                cpu.append(usage.cpu_seconds())

    steady = len(ends) > 1
    start, end = (ends[0], ends[-1]) if steady else (built, Mark.at(samples))
    return {
        "samples": end.samples - start.samples,
        "seconds": end.seconds - start.seconds,
        "cpu": usage.cpu_seconds() - cpu[-1 if steady else 0],
        "memory": usage.memory_bytes(),
        "first_batch": first_batch,
        "steady": steady,
        "delivered_bytes": (end.samples - start.samples) * sample_bytes,
        "from": start.date,
        "to": end.date,
    }


def _consume(batch: dict[str, Any], row: RealRow | DocumentRow) -> int:
    """Does the row's work by this thread's own clock, which stands still while the loader's threads have the GIL."""
    samples = timing.take(batch, row)
    if row.work:
        end = time.thread_time() + samples * row.work
        while time.thread_time() < end:
            for _ in range(500):
                pass
    return samples


def _window(contender: str, sample_bytes: float) -> float:
    """In samples. For a peer, it is the most that it holds: litdata fills its cache, and the others their buffers."""
    if contender in OURS:
        return WINDOW_BYTES / sample_bytes
    return DOWNLOAD_CACHE / sample_bytes if contender == "litdata" else SHUFFLE_BUFFER


def _document_window(contender: str) -> float:
    """The same for documents. litdata holds a file of each subset, and our windows divide a pass over 20 files."""
    if contender in OURS:
        return documents.FILES * documents.ROWS
    return {"litdata": 3 * documents.ROWS, "zephon": ZEPHON_CHUNK}.get(contender, SHUFFLE_BUFFER)


def _is_enough(ends: list[Mark], seconds: float) -> bool:
    timed = ends[-1].seconds - ends[0].seconds if ends else 0
    return timed >= seconds * (1 if len(ends) > WINDOWS else ENOUGH)
