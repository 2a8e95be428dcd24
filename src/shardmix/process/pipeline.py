"""One process's share of an epoch: plans it, reads it, and puts each batch through the steps of this folder."""

import contextlib
import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shardmix.errors import BadSample
from shardmix.mixture.stream_state import StreamState
from shardmix.plan.randomness import key_of
from shardmix.process.collate import PictureRows, Sample, collate_columns
from shardmix.process.decoding import BatchDecoder
from shardmix.process.documents import Documents
from shardmix.process.packing import TokenRows, collate_rows, in_rows
from shardmix.process.padding import pad
from shardmix.process.substitution import Substitution, check_substitutions
from shardmix.process.transforms import seeded, transformed
from shardmix.read.batches import BatchReader
from shardmix.read.raw_batch import RawBatch
from shardmix.read.shards import ShardTable
from shardmix.storage.base import Monitor
from shardmix.util.threads import made_ahead


class BatchReport(NamedTuple):
    """What happened since the last batch. It travels with the batch, so that the main process can keep the totals."""

    delivered: list[str]  # the subset of each sample that is not padding
    counts: dict[str, float]
    warnings: list[tuple[str, str]]  # topic and message

    def joined(self, dropped: Sequence["BatchReport"]) -> "BatchReport":
        """With the work and the warnings of some batches that were made, but never delivered."""
        counts = Counter(self.counts)
        for other in dropped:
            counts.update(
                {name: amount for name, amount in other.counts.items() if name != "substitutions"}
            )
        warnings = [warning for other in [*dropped, self] for warning in other.warnings]
        return BatchReport(self.delivered, dict(counts), warnings)


def stream(
    state: StreamState,
    numbers: range,
    collated: bool = True,
    collate_fn: Callable[[Any], Any] | None = None,
    stopped: threading.Event | None = None,
    changes: deque[tuple[StreamState, range]] | None = None,
    lead: int = 0,
) -> Generator[tuple[Any, BatchReport], None, None]:
    """The global batches `numbers`, each with its report. Closing the generator releases all it holds.

    A batch that is not `collated` is a list of samples. `collate_fn` is the Loader's, and gets each finished batch.
    Another thread may set `stopped`, which makes the stream fail instead of waiting for storage.

    Between two batches the caller may put another state and other numbers into `changes`, of the same epoch and the
    same samples, and the stream goes on with those. They may want the samples of its last `lead` batches again.
    """
    settings, plan = state.mixture.settings, state.plan(numbers)
    warnings: deque[tuple[str, str]] = deque()
    monitor = Monitor(lambda topic, message: warnings.append((topic, message)), stopped)
    shards = ShardTable(state.mixture, state.layout, monitor)
    with (
        contextlib.closing(BatchReader(shards, len(plan.owned), settings.buffer_bytes)) as reader,
        contextlib.closing(Pipeline(state, shards, reader, collated, collate_fn)) as pipeline,
        contextlib.closing(reader.stream(plan, lead + pipeline.batches_ahead)) as raw_batches,
    ):
        started, substituted = time.perf_counter(), 0
        due = pipeline.started_ahead(raw_batches, len(numbers))
        while raw := next(due, None):
            read = time.perf_counter()
            batch = pipeline.process(raw)
            counts = monitor.take()
            counts["seconds_reading"], counts["seconds_decoding"] = (
                read - started,
                time.perf_counter() - read,
            )
            if raw.failures:
                counts["substitutions"] = len(raw.failures)
                substituted += len(raw.failures)
                check_substitutions(
                    substituted, settings.max_substitutions, raw.failures[max(raw.failures)]
                )
            delivered = pipeline.delivered(raw)
            yield (
                batch,
                BatchReport(delivered, counts, [warnings.popleft() for _ in range(len(warnings))]),
            )
            started = time.perf_counter()
            if changes:
                state, numbers = changes.pop()
                reader.change_plan(state.plan(numbers))
                due = pipeline.started_ahead(raw_batches, len(numbers))


class Pipeline:
    """Turns a raw batch into what the user gets: decoding, substitution, transforms, any packing, and collation."""

    def __init__(
        self,
        state: StreamState,
        shards: ShardTable,
        reader: BatchReader,
        collated: bool,
        collate_fn: Callable[[Any], Any] | None,
    ) -> None:
        mixture, settings = state.mixture, state.mixture.settings
        self._shards, self._settings, self._collated, self._collate_fn = (
            shards,
            settings,
            collated,
            collate_fn,
        )
        self.pads = mixture.spec.stop.each_once
        self._stream_key = settings.seed, state.position.generation, state.position.epoch
        self._decoding = BatchDecoder(shards)
        self._substitution = Substitution(shards, reader, self._decoding, self._stream_key)
        each = [subset.sample_settings for subset in mixture.subsets]
        self._transforms = [own.transform for own in each]
        decodes_by_function = any(
            kind.function or kind.read for own in each for kind in (own.decode or {}).values()
        )
        self._runs_user_code = bool(
            any(self._transforms) or decodes_by_function or settings.collate or collate_fn
        )
        self._changes_samples, self._stays_bytes = (
            mixture.changes_samples,
            collated and mixture.delivers_bytes,
        )
        self._token_rows = TokenRows(mixture) if settings.token_pack else None
        self.batches_ahead = (
            self._token_rows.batches_ahead if self._token_rows and not self._changes_samples else 0
        )

    def started_ahead(self, raw_batches: Iterator[RawBatch], count: int) -> Iterator[RawBatch]:
        """The next `count` batches, with later ones being tokenized meanwhile. None is asked for beyond those.

        Asking past the last would close the reader, while a substitute or a changed plan may still need it.
        """
        wanted = itertools.islice(raw_batches, count)
        return (
            made_ahead(map(self._tokenized, wanted), self.batches_ahead)
            if self.batches_ahead
            else wanted
        )

    def delivered(self, raw: RawBatch) -> list[str]:
        """The subset of each sample, or of each packed row, that is not padding."""
        if raw.pieces is not None:
            return [raw.names[first] for first in raw.row_bounds[:-1] if not raw.pad[first]]
        return list(itertools.compress(raw.names, ~raw.pad)) if self.pads else raw.names.copy()

    def process(self, raw: RawBatch) -> Any:
        if not self._runs_user_code:
            return self._batch(raw)
        with self._seeded(key_of(*self._stream_key, raw.number)):
            batch = self._batch(raw)
            return self._collate_fn(batch) if self._collate_fn else batch

    def _seeded(self, key: int) -> contextlib.AbstractContextManager[None]:
        """The generators are global, so a thread that seeded them would rewind the draws of the main one."""
        if threading.current_thread() is threading.main_thread():
            return seeded(key)
        self._shards.warn(
            "thread",
            "this mix is iterated in a thread other than the main one, with no workers. The global random generators "
            "are not seeded there, because that would rewind those of the training loop, so random transforms will not "
            "repeat after a resume. To have them seeded, set num_workers to 1 or more",
        )
        return contextlib.nullcontext()

    def _batch(self, raw: RawBatch) -> Any:
        self._decoding.find_missing_fields(raw)
        if self._token_rows:
            return self._packed_tokens(raw, self._token_rows)
        if raw.pieces is not None:
            return self._packed_samples(raw)
        if self._stays_bytes and not raw.failures:
            return collate_columns(self._decoding.undecoded(raw) | self._flags(raw))
        rows = PictureRows(len(raw.keys)) if self._collated else None
        samples = self._samples(raw, rows)
        if rows is None:
            return samples
        if self._settings.pad:
            pad(
                samples,
                self._settings.fills,
                rows.stills,
                self._shards.subsets[raw.subset[0]].sample_settings.length,
            )
        return (self._settings.collate or rows.collate)(samples)

    def _decoded(self, raw: RawBatch, rows: PictureRows | None = None) -> list[Sample]:
        return self._decoding.samples(raw, key_of(*self._stream_key, raw.number, "geometry"), rows)

    def _samples(self, raw: RawBatch, rows: PictureRows | None = None) -> list[Sample]:
        decoded, flags = self._decoded(raw, rows), self._flags(raw)
        return [
            self._finished(raw, row, sample, {name: values[row] for name, values in flags.items()})
            for row, sample in enumerate(decoded)
        ]

    def _packed_samples(self, raw: RawBatch) -> Any:
        pictures = PictureRows(len(raw.keys)) if self._collated and self._settings.pad else None
        rows = in_rows(raw.row_bounds, self._samples(raw, pictures))
        if pictures:
            for samples in rows:
                pad(samples, self._settings.fills, pictures.stills)
        return (self._settings.collate or collate_rows)(rows) if self._collated else rows

    def _transformed(self, raw: RawBatch, row: int, sample: Sample) -> Sample:
        transform = self._transforms[raw.subset[row]]
        return transformed(transform, sample) if transform else sample

    def _tokenized(self, raw: RawBatch) -> RawBatch:
        """The batch with its `token_ids` on their way."""
        assert self._token_rows is not None
        raw.token_ids = raw.token_ids or self._token_rows.tokenize(
            raw, self._documents(raw, self._token_rows.documents)
        )
        return raw

    def _documents(self, raw: RawBatch, documents: Documents) -> list[Any]:
        """The document of each sample, or None for one that has failed."""
        if not self._changes_samples:
            return documents.in_columns(raw, self._decoding.undecoded(raw))
        found: list[Any] = [None] * len(raw.keys)
        for row, (subset, sample) in enumerate(zip(raw.subset.tolist(), self._decoded(raw))):
            if row in raw.failures:
                continue
            try:
                sample = self._transformed(raw, row, documents.before_transform(subset, sample))
                found[row] = documents.of_sample(subset, sample)
            except BadSample as error:
                raw.failures[row] = error
        return found

    def _packed_tokens(self, raw: RawBatch, token_rows: TokenRows) -> Any:
        def substitute(row: int, check: Callable[[Sample], Any]) -> Any:
            def finish(sample: Sample) -> Any:
                sample = token_rows.documents.before_transform(int(raw.subset[row]), sample)
                return check(self._transformed(raw, row, sample))

            return self._substitution.substitute(raw, row, finish)

        batch = token_rows.batch(self._tokenized(raw), substitute)
        if self.pads:
            batch["__pad__"] = torch.from_numpy(raw.pad[raw.row_bounds[:-1]])
        elif self._settings.tolerant:
            substituted = in_rows(raw.row_bounds, self._flags(raw)["__substituted__"])
            batch["__substituted__"] = torch.tensor(list(map(any, substituted)))
        if self._collated and not self._settings.collate:
            return batch
        rows = [dict(zip(batch, row)) for row in zip(*batch.values())]
        return self._settings.collate(rows) if self._collated and self._settings.collate else rows

    def _finished(self, raw: RawBatch, row: int, sample: Sample, flags: Sample) -> Sample:
        """A row's sample or its substitute, with its flags, and put through its subset's transform."""

        def finish(own: Sample) -> Sample:
            return self._transformed(raw, row, own | flags)

        if row not in raw.failures:
            try:
                return finish(sample)
            except BadSample as error:
                raw.failures[row] = error
                flags = {name: values[row] for name, values in self._flags(raw).items()}
        return self._substitution.substitute(raw, row, finish)

    def _flags(self, raw: RawBatch) -> dict[str, list[Any]]:
        """The fields that say something about each row, and that no shard holds."""
        flags: dict[str, list[Any]] = (
            {"__scale__": [raw.scale.size] * len(raw.keys)} if raw.scale else {}
        )
        if self.pads:
            flags["__pad__"] = [
                padding or row in raw.failures for row, padding in enumerate(raw.pad.tolist())
            ]
        elif self._settings.tolerant:
            flags["__substituted__"] = [row in raw.failures for row in range(len(raw.keys))]
        return flags

    def close(self) -> None:
        if self._token_rows:
            self._token_rows.close()
