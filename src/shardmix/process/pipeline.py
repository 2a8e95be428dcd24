"""One process's share of an epoch, as batches with a report each."""

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from shardmix.errors import DataError
from shardmix.mixture.cursor import Mix, Run
from shardmix.process.finishing import Finisher
from shardmix.read.batches import BatchReader
from shardmix.read.shards import Shards
from shardmix.storage.base import Monitor


class Report(NamedTuple):
    """What happened since the last batch. It travels with the batch, so the main process can keep the books."""

    delivered: list[str]  # the subset of each sample that is not padding
    counts: dict[str, float]
    warnings: list[tuple[str, str]]  # topic and message


def check_substitutions(count: float, limit: int, latest: object = None) -> None:
    if count > limit:
        detail = f" The latest: {latest}" if latest else ""
        raise DataError(
            f"{count:.0f} samples were substituted in this epoch, above max_substitutions ({limit}).{detail}"
        )


def stream(
    mix: Mix,
    run: Run,
    numbers: range,
    collated: bool = True,
    after: Callable[[Any], Any] | None = None,
    stopped: threading.Event | None = None,
) -> Generator[tuple[Any, Report], None, None]:
    """The global batches `numbers`, each put through `after`. Closing the generator releases all it holds.

    Another thread may set `stopped`, which makes the stream fail instead of waiting for storage.
    """
    blend, position, settings = mix.blend(run.edits), run.position, mix.settings
    plan, warnings, substituted = mix.plan(run, numbers), deque[tuple[str, str]](), 0
    monitor = Monitor(lambda topic, message: warnings.append((topic, message)), stopped)
    with contextlib.ExitStack() as stack:
        shards = Shards(blend, run.layout, monitor)
        reader = stack.enter_context(contextlib.closing(BatchReader(shards, len(plan.owned), settings.buffer_bytes)))
        key = settings.seed, position.generation, position.epoch
        finisher = stack.enter_context(contextlib.closing(Finisher(blend, shards, key, after)))
        padded, started = settings.stop.rule == "once", time.perf_counter()
        for raw in stack.enter_context(contextlib.closing(reader.stream(plan))):
            read = time.perf_counter()
            batch, replaced = finisher.finish(raw, collated)
            counts = monitor.take()
            counts["seconds_reading"], counts["seconds_decoding"] = read - started, time.perf_counter() - read
            if replaced:
                counts["substitutions"] = replaced
                substituted += replaced
                check_substitutions(substituted, settings.max_substitutions, raw.failures[max(raw.failures)])
            delivered = list(itertools.compress(raw.names, ~raw.pad)) if padded else raw.names.copy()
            yield (
                batch,
                Report(delivered, counts, [warnings.popleft() for _ in range(len(warnings))] if warnings else []),
            )
            started = time.perf_counter()
