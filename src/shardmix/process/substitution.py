"""Under `on_error: substitute`, other samples take the place of damaged ones."""

import contextlib
from collections.abc import Callable

import numpy as np

from shardmix.errors import BadSample, DataError
from shardmix.plan import packing
from shardmix.plan.plan import Batches
from shardmix.plan.randomness import key_of
from shardmix.process.collate import Sample
from shardmix.process.decoding import BatchDecoder
from shardmix.read.batches import BatchReader
from shardmix.read.packed_rows import RowContents
from shardmix.read.raw_batch import RawBatch
from shardmix.read.shards import Access, ShardTable
from shardmix.util.arrays import find_runs, starts_of

_TRIES = 200  # to find a whole sample
_NEAR_THE_START = 256  # samples of a sequential shard, which are cheap to reach


class Substitution:
    """Finds substitutes through the stream's `reader`. `stream_key` tells this epoch's randomness from all others."""

    def __init__(
        self,
        shards: ShardTable,
        reader: BatchReader,
        decoding: BatchDecoder,
        stream_key: tuple[int, ...],
    ) -> None:
        self._shards, self._decoding, self._stream_key = shards, decoding, stream_key
        self._reader = reader
        self._rows: RowContents | None = None  # the reader's own is used by another thread

    def substitute(self, raw: RawBatch, row: int, finish: Callable[[Sample], Sample]) -> Sample:
        """Another sample of its subset for a row that has failed, or else the failure if it cannot be read past.

        The position alone decides which, so a resume picks the same. `finish` gets it, and may raise `BadSample`.
        """
        self._shards.tolerate(int(raw.shard[row]), raw.failures[row])
        subset = int(raw.subset[row])
        for attempt in range(_TRIES):
            key = key_of(*self._stream_key, raw.number, row, attempt)
            sample = self._candidate(subset, key, int(raw.sample[row]))
            if self._is_too_long(raw, row, sample):
                continue
            alone = Batches(
                numbers=np.array([raw.number]),
                bounds=np.array([0, 1]),
                scales=[raw.scale],
                subset=np.array([subset]),
                sample=np.array([sample]),
                pad=np.ones(1, bool),  # so that it is not counted
                pieces=None if raw.pieces is None else raw.pieces[row : row + 1],
            )
            [other] = self._reader.read_now(alone)
            self._decoding.find_missing_fields(other)
            [found] = self._decoding.samples(other, key)
            if not other.failures:
                with contextlib.suppress(BadSample):
                    return finish(found)
            elif not isinstance(other.failures[0], DataError):
                raise other.failures[0]
        cause = (
            "were damaged too"
            if raw.pieces is None
            else "were damaged too, or did not fit its place in the row"
        )
        raise DataError(
            f"{raw.failures[row]}. No substitute was found: {_TRIES} other samples {cause}"
        )

    def _candidate(self, subset: int, key: int, damaged: int) -> int:
        in_use, sequential = (
            self._shards.subsets[subset],
            self._shards.access[subset] == Access.SEQUENTIAL,
        )
        if in_use.batches:  # one of the same bucket
            start, stop = in_use.batches.starts[in_use.batches.bucket_of(damaged) :][:2].tolist()
            return start + key % (
                min(stop - start, _NEAR_THE_START) if sequential else stop - start
            )
        counts = in_use.selected.counts
        sample = key % int(counts.sum())
        if not sequential:
            return sample
        shard, index = find_runs(starts_of(counts), sample)
        return sample - int(index) + (key >> 32) % min(_NEAR_THE_START, int(counts[shard]))

    def _is_too_long(self, raw: RawBatch, row: int, candidate: int) -> bool:
        """A whole sample must fit the room that the damaged one had in its packed row. Tokens are cut to fit."""
        if raw.pieces is None or self._shards.settings.token_pack:
            return False
        self._rows = self._rows or RowContents(self._shards)
        return (
            not 0
            < self._rows.length_of(int(raw.subset[row]), candidate)
            <= raw.pieces[row, packing.LENGTH]
        )


def check_substitutions(count: float, limit: int, latest: object = None) -> None:
    """Refuse to go on past `max_substitutions`."""
    if count > limit:
        detail = f" The latest: {latest}" if latest else ""
        raise DataError(
            f"{count:.0f} samples were substituted in this epoch, above max_substitutions ({limit}).{detail}"
        )
