"""One process's share of an epoch: plans it, reads it, and puts each batch through the steps of this folder."""

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from shardmix.mixture.stream_state import StreamState
from shardmix.plan.randomness import key_of
from shardmix.process.collate import collate, collate_columns
from shardmix.process.decoding import Decoding, Sample
from shardmix.process.substitution import Substitution, check_substitutions
from shardmix.process.transforms import seeded, transformed
from shardmix.read.batches import BatchReader
from shardmix.read.reader import RawBatch
from shardmix.read.shards import ShardTable
from shardmix.storage.base import Monitor


class BatchReport(NamedTuple):
    """What happened since the last batch. It travels with the batch, so that the main process can keep the totals."""

    delivered: list[str]  # the subset of each sample that is not padding
    counts: dict[str, float]
    warnings: list[tuple[str, str]]  # topic and message


def stream(
    state: StreamState,
    numbers: range,
    collated: bool = True,
    collate_fn: Callable[[Any], Any] | None = None,
    stopped: threading.Event | None = None,
) -> Generator[tuple[Any, BatchReport], None, None]:
    """The global batches `numbers`, each with its report. Closing the generator releases all it holds.

    A batch that is not `collated` is a list of samples. `collate_fn` is the Loader's, and gets each finished batch.
    Another thread may set `stopped`, which makes the stream fail instead of waiting for storage.
    """
    settings, plan = state.mixture.settings, state.plan(numbers)
    warnings: deque[tuple[str, str]] = deque()
    monitor = Monitor(lambda topic, message: warnings.append((topic, message)), stopped)
    shards = ShardTable(state.mixture, state.layout, monitor)
    with (
        contextlib.closing(BatchReader(shards, len(plan.owned), settings.buffer_bytes)) as reader,
        contextlib.closing(Pipeline(state, shards, collated, collate_fn)) as pipeline,
        contextlib.closing(reader.stream(plan)) as raw_batches,
    ):
        started, substituted = time.perf_counter(), 0
        for raw in raw_batches:
            read = time.perf_counter()
            batch = pipeline.process(raw)
            counts = monitor.take()
            counts["seconds_reading"], counts["seconds_decoding"] = read - started, time.perf_counter() - read
            if raw.failures:
                counts["substitutions"] = len(raw.failures)
                substituted += len(raw.failures)
                check_substitutions(substituted, settings.max_substitutions, raw.failures[max(raw.failures)])
            delivered = list(itertools.compress(raw.names, ~raw.pad)) if pipeline.pads else raw.names.copy()
            yield batch, BatchReport(delivered, counts, [warnings.popleft() for _ in range(len(warnings))])
            started = time.perf_counter()


class Pipeline:
    """Turns a raw batch into what the user gets: decoding, substitution, transforms and collation, in that order."""

    def __init__(
        self, state: StreamState, shards: ShardTable, collated: bool, collate_fn: Callable[[Any], Any] | None
    ) -> None:
        mixture, settings = state.mixture, state.mixture.settings
        self._settings, self._collated, self._collate_fn = settings, collated, collate_fn
        self.pads = mixture.spec.stop.each_once
        self._stream_key = settings.seed, state.position.generation, state.position.epoch
        self._decoding = Decoding(mixture)
        self._substitution = Substitution(shards, self._decoding, self._stream_key)
        self._transforms = [subset.sample_settings.transform for subset in mixture.subsets]
        self._runs_user_code = bool(any(self._transforms) or settings.collate or collate_fn)
        self._stays_bytes = collated and mixture.delivers_bytes

    def process(self, raw: RawBatch) -> Any:
        if not self._runs_user_code:
            return self._batch(raw)
        with seeded(key_of(*self._stream_key, raw.number)):
            batch = self._batch(raw)
            return self._collate_fn(batch) if self._collate_fn else batch

    def _batch(self, raw: RawBatch) -> Any:
        if self._stays_bytes and not raw.failures:
            return collate_columns(self._decoding.undecoded(raw) | self._flags(raw))
        samples = self._decoding.samples(raw)
        self._substitution.repair(raw, samples)
        samples = self._transformed(raw, samples)
        return (self._settings.collate or collate)(samples) if self._collated else samples

    def _transformed(self, raw: RawBatch, samples: list[Sample]) -> list[Sample]:
        """The samples with their flags, put through their subsets' transforms."""
        flags = self._flags(raw)
        for row, subset in enumerate(raw.subset.tolist()):
            own = {name: values[row] for name, values in flags.items()}
            samples[row] |= own
            if transform := self._transforms[subset]:
                samples[row] = transformed(transform, samples[row], own)
        return samples

    def _flags(self, raw: RawBatch) -> dict[str, list[Any]]:
        """The fields that say something about each row, and that no shard holds."""
        flags: dict[str, list[Any]] = {"__scale__": [raw.scale.size] * len(raw.keys)} if raw.scale else {}
        if self.pads:
            flags["__pad__"] = [pad or row in raw.failures for row, pad in enumerate(raw.pad.tolist())]
        elif self._settings.tolerant:
            flags["__substituted__"] = [row in raw.failures for row in range(len(raw.keys))]
        return flags

    def close(self) -> None:
        self._substitution.close()
