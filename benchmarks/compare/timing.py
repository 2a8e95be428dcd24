"""The consumer, and the clock for the small rows. Both are the same for every contender."""

import io
import tarfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.compare import usage
from benchmarks.compare.contenders import OURS
from benchmarks.compare.job import Job
from benchmarks.compare.rows import BATCH_SIZE, SIDE, AnyRow

WARM_UP_SECONDS = 0.5, 1.5  # at least, at most
WARM_UP_SAMPLES = 5000  # per worker. A shuffle buffer of 1,000 is then full even for the 20% subset
LONGER = 4
ONE_PASS = 0.9  # of the samples, so that random draws take no subset into a second, cached pass


def streaming(batches: Iterator[dict[str, Any]], job: Job) -> dict[str, float]:
    """Timed after a warm-up, except where that would read much of the data for free.

    That is so with a cold cache, and with shardmix's sequential window of tens of thousands of samples. Those are timed
    from before the loader is built, and for longer, to thin out the cost of what is read and never delivered.
    """
    row = job.row
    from_start = row.cold or (row.sequential and job.contender in OURS)
    cpu, start = usage.cpu_seconds(), time.perf_counter()
    first = next(batches)
    first_batch = time.perf_counter() - start
    check(first, row)
    samples = take(first, row)

    if not from_start:
        least, most = (time.perf_counter() + seconds for seconds in WARM_UP_SECONDS)
        enough = WARM_UP_SAMPLES * max(row.workers, 1)
        while time.perf_counter() < (most if samples < enough else least):
            samples += take(next(batches), row)
        samples, cpu, start = 0, usage.cpu_seconds(), time.perf_counter()

    end = start + job.seconds * (LONGER if from_start else 1)
    limit = job.samples * ONE_PASS if row.cold else float("inf")
    while not samples or (time.perf_counter() < end and samples < limit):
        for _ in range(max(row.workers, 1)):  # workers tend to finish together, so stop only after a whole turn
            samples += take(next(batches), row)
    return {**_result(samples, start, cpu), "first_batch": first_batch}


def indexing(build_index: Callable[[Path, int], int], job: Job, scratch: Path) -> dict[str, float]:
    """Timed after the same work on tiny shards, which leaves the tool's imports off the clock."""
    _write_tiny_shards(scratch / "tiny", job.row.workers)
    build_index(scratch / "tiny", job.row.workers)
    for subset in job.subsets:
        subset.link_into(scratch / "shards")
    cpu, start = usage.cpu_seconds(), time.perf_counter()
    samples = build_index(scratch / "shards", job.row.workers)
    if samples != job.samples:
        raise ValueError(f"indexed {samples} samples of {job.samples}")
    return _result(samples, start, cpu)


def _write_tiny_shards(folder: Path, count: int) -> None:
    folder.mkdir()
    for number in range(count):
        with tarfile.open(folder / f"{number}.tar", "w") as tar:
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = 1
            tar.addfile(member, io.BytesIO(b"a"))


def _result(samples: int, start: float, cpu: float) -> dict[str, float]:
    seconds = time.perf_counter() - start
    return {"samples": samples, "seconds": seconds, "cpu": usage.cpu_seconds() - cpu, "memory": usage.memory_bytes()}


def take(batch: dict[str, Any], row: AnyRow) -> int:
    """Consumes a batch, and returns its number of samples."""
    payload, *extras = (batch[field] for field in row.fields)
    if any(len(extra) != len(payload) for extra in extras) or not (row.decode or all(payload)):
        raise ValueError("a batch has missing or empty fields")
    return len(payload)


def check(batch: dict[str, Any], row: AnyRow) -> None:
    """Refuses views and lazy objects, whose cost would fall outside the measurement."""
    payload, *extras = (batch[field] for field in row.fields)
    if row.decode:
        good = str(payload.dtype) == "torch.uint8" and payload.shape == (BATCH_SIZE, 3, SIDE, SIDE)
        good = good and all(str(extra.dtype) == "torch.int64" for extra in extras)
    else:
        good = len(payload) == BATCH_SIZE and all(type(value) in (bytes, str) and len(value) > 900 for value in payload)
        good = good and all(type(value) in (bytes, str, dict, int) for extra in extras for value in extra)
    if not good:
        raise ValueError(f"the first batch is not what the row asks for: {str(batch)[:300]}")
