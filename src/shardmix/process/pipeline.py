"""Plans, reads and assembles one process's share of an epoch."""

import contextlib
import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmix.mixture.items.base import Entry
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.stream_state import StreamState
from shardmix.plan.randomness import key_of
from shardmix.process.assembly import Assembler, SampleAssembler, SampleRowAssembler
from shardmix.process.collate import Allocator
from shardmix.process.sample_steps import SampleSteps
from shardmix.process.substitution import check_substitutions
from shardmix.process.token_rows import TokenRowAssembler
from shardmix.process.transforms import seeded
from shardmix.read.batches import BatchReader
from shardmix.read.raw_batch import RawBatch
from shardmix.read.shards import ShardTable
from shardmix.storage.base import Monitor

_ASSEMBLERS: dict[Entry, type[Assembler]] = {
    Entry.SAMPLE: SampleAssembler,
    Entry.ROW_OF_SAMPLES: SampleRowAssembler,
    Entry.ROW_OF_TOKENS: TokenRowAssembler,
}


class BatchReport(NamedTuple):
    """What happened since the last batch. It goes with a batch to the main process's totals."""

    delivered: list[str]  # the subset of each entry that is not padding
    counts: dict[str, float]
    warnings: list[tuple[str, str]]  # each has a topic and a message
    photos: Collection[str]  # the fields that were decoded as `rgb` or `video`

    def joined(self, dropped: Sequence["BatchReport"]) -> "BatchReport":
        """Add the work and the warnings of some batches that were made, but never delivered."""
        counts = Counter(self.counts)
        for report in dropped:
            work = {name: count for name, count in report.counts.items() if name != "substitutions"}
            counts.update(work)
        warnings = [warning for report in [*dropped, self] for warning in report.warnings]
        return BatchReport(self.delivered, dict(counts), warnings, self.photos)


def stream(
    state: StreamState,
    numbers: range,
    collated: bool = True,
    collate_fn: Callable[[Any], Any] | None = None,
    stopped: threading.Event | None = None,
    changes: deque[tuple[StreamState, range]] | None = None,
    lead: int = 0,
    allocate: Allocator = np.empty,
) -> Generator[tuple[Any, BatchReport], None, None]:
    """Yield some batches, each with its report. Closing the generator releases all that it holds.

    Args:
        state: The mixture, and a position in the epoch.
        numbers: The global batches that this process makes.
        collated: If False, a batch is a list of its entries.
        collate_fn: The Loader's function, which gets each finished batch.
        stopped: Another thread may set this, to make the stream fail instead of waiting for
            storage.
        changes: Between two batches the caller may append another state and other numbers, of the
            same epoch and the same samples. The stream then goes on with those.
        lead: How many of the latest batches such a change may want the samples of again.
        allocate: Gives the memory for a batch's pictures. The caller may reuse it once it is done
            with the batch.
    """
    settings = state.mixture.settings
    plan = state.plan(numbers)
    warnings: deque[tuple[str, str]] = deque()  # other threads append to it
    monitor = Monitor(lambda topic, message: warnings.append((topic, message)), stopped)
    shards = ShardTable(state.mixture, state.layout, monitor)
    with (
        contextlib.closing(
            BatchReader(shards, len(plan.owned_lanes), settings.buffer_bytes)
        ) as reader,
        contextlib.closing(
            Pipeline(state, shards, reader, collated, collate_fn, allocate)
        ) as pipeline,
        contextlib.closing(reader.stream(plan, lead + pipeline.batches_ahead)) as raw_batches,
    ):
        substituted = 0
        asked_at = time.perf_counter()
        due = pipeline.started_ahead(raw_batches, len(numbers))
        while raw := next(due, None):
            read_at = time.perf_counter()
            batch = pipeline.process(raw)
            counts = monitor.take()
            counts["seconds_reading"] = read_at - asked_at
            counts["seconds_decoding"] = time.perf_counter() - read_at
            if raw.failures:
                counts["substitutions"] = len(raw.failures)
                substituted += len(raw.failures)
                latest = raw.failures[max(raw.failures)]
                check_substitutions(substituted, settings.max_substitutions, latest)
            new_warnings = [warnings.popleft() for _ in range(len(warnings))]
            photos = pipeline.take_photos()
            yield batch, BatchReport(pipeline.delivered(raw), counts, new_warnings, photos)

            asked_at = time.perf_counter()
            if changes:
                state, numbers = changes.pop()
                reader.change_plan(state.plan(numbers))
                due = pipeline.started_ahead(raw_batches, len(numbers))


class Pipeline:
    """Turns raw batches into what the user gets, with the random generators seeded for each.

    It picks the `Assembler` for the mix's entries, which does the rest. `stream` explains the
    arguments.
    """

    def __init__(
        self,
        state: StreamState,
        shards: ShardTable,
        reader: BatchReader,
        collated: bool,
        collate_fn: Callable[[Any], Any] | None,
        allocate: Allocator,
    ) -> None:
        mixture = state.mixture
        self._shards = shards
        self._collate_fn = collate_fn
        self._runs_user_code = collate_fn is not None or _has_user_code(mixture)
        self._stream_key = (mixture.settings.seed, state.position.generation, state.position.epoch)
        if self._runs_user_code:  # which may keep a picture, so its memory must not be reused
            allocate = np.empty
        self._steps = SampleSteps(shards, reader, self._stream_key, allocate)
        self._assembler = _ASSEMBLERS[mixture.entry](mixture, self._steps, collated)
        self.batches_ahead = self._assembler.batches_ahead

    def started_ahead(self, raw_batches: Iterator[RawBatch], count: int) -> Iterator[RawBatch]:
        """Return the next `count` raw batches, with work on the later ones going on meanwhile.

        No batch beyond those is asked for. That would end the reader's stream, which a substitute
        or a changed plan may still need.
        """
        return self._assembler.started_ahead(itertools.islice(raw_batches, count))

    def process(self, raw: RawBatch) -> Any:
        """Return the finished batch."""
        self._steps.decoder.find_missing_fields(raw)
        if not self._runs_user_code:
            return self._assembler.assemble(raw)
        with self._seeded(key_of(*self._stream_key, raw.number)):
            batch = self._assembler.assemble(raw)
            return self._collate_fn(batch) if self._collate_fn else batch

    def delivered(self, raw: RawBatch) -> list[str]:
        """Return the subset of each entry of a batch that is not padding."""
        return self._assembler.delivered(raw)

    def take_photos(self) -> Collection[str]:
        """Return the fields that were decoded as `rgb` or `video` since the last call."""
        photos = tuple(self._steps.decoder.photos)
        self._steps.decoder.photos.clear()
        return photos

    def _seeded(self, key: int) -> contextlib.AbstractContextManager[None]:
        """Seed the global generators, but only in the main thread, whose draws they also serve."""
        if threading.current_thread() is threading.main_thread():
            return seeded(key)
        self._shards.warn(
            "thread",
            "this mix is iterated in a thread other than the main one, with no workers. The global "
            "random generators are not seeded there, because that would rewind those of the "
            "training loop, so random transforms will not repeat after a resume. To have them "
            "seeded, set num_workers to 1 or more",
        )
        return contextlib.nullcontext()

    def close(self) -> None:
        self._assembler.close()


def _has_user_code(mixture: Mixture) -> bool:
    """Return whether the settings name a function of the user's, which may draw random numbers."""
    for subset in mixture.subsets:
        kinds = (subset.sample_settings.decode or {}).values()
        if subset.sample_settings.transform or any(kind.function or kind.read for kind in kinds):
            return True
    return bool(mixture.settings.collate)
