"""Under `on_error: substitute`, puts other samples in the place of corrupt ones."""

import contextlib
import functools
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from shardmix.errors import BadSample, DataError
from shardmix.mixture.items.expanding import Expander
from shardmix.plan.plan import Batches
from shardmix.plan.randomness import key_of
from shardmix.process.collate import PictureRows, Sample
from shardmix.process.decoding import BatchDecoder
from shardmix.read.batches import BatchReader
from shardmix.read.raw_batch import RawBatch
from shardmix.read.shards import ShardTable

T = TypeVar("T")
_ATTEMPTS = 200  # to find a usable substitute


class Substitution:
    """Finds substitutes by rejection sampling.

    Args:
        shards: The stream's shards.
        reader: The stream's reader, which fetches the candidates.
        decoder: Decodes them.
        stream_key: Tells this epoch's randomness from that of all others.
    """

    def __init__(
        self,
        shards: ShardTable,
        reader: BatchReader,
        decoder: BatchDecoder,
        stream_key: tuple[int, ...],
    ) -> None:
        self._shards = shards
        self._reader = reader
        self._decoder = decoder
        self._stream_key = stream_key

    @functools.cached_property
    def _expander(self) -> Expander:
        """An expander for this thread, since another one uses the reader's."""
        return self._shards.open_expander()

    def substitute(
        self,
        raw: RawBatch,
        row: int,
        finish: Callable[[Sample], T],
        pictures: PictureRows | None = None,
    ) -> T:
        """Return another sample of the same subset, or raise a failure that may not be read past.

        The position in the stream alone decides which sample that is, so a resume picks the same.

        Args:
            raw: The batch.
            row: The sample that has failed, which is in `raw.failures`.
            finish: Makes the result of a decoded candidate, or rejects it with `BadSample`.
            pictures: Those of the batch, which are told what fields a candidate has.
        """
        self._shards.tolerate(int(raw.shard[row]), raw.failures[row])
        subset = int(raw.subset[row])
        items = self._shards.subsets[subset].items
        sequential = self._shards.layout.is_sequential(self._shards.subsets[subset])
        for attempt in range(_ATTEMPTS):
            key = key_of(*self._stream_key, raw.number, row, attempt)
            candidate = items.substitute(key, int(raw.sample[row]), sequential)
            if not self._expander.can_replace(subset, candidate, raw.pieces[row]):
                continue
            fetched = self._read(raw, row, candidate)
            self._decoder.find_missing_fields(fetched)
            alone = PictureRows(1) if pictures else None
            [sample] = self._decoder.samples(fetched, key, alone)
            if not fetched.failures:
                if pictures and alone:
                    pictures.note_fields_of(alone)
                with contextlib.suppress(BadSample):
                    return finish(sample)
            elif not isinstance(fetched.failures[0], DataError):
                raise fetched.failures[0]
        raise DataError(
            f"{raw.failures[row]}. No substitute was found: {_ATTEMPTS} other samples "
            f"{items.why_no_substitute}"
        )

    def _read(self, raw: RawBatch, row: int, candidate: int) -> RawBatch:
        """Read a candidate for a row, as a batch of its own."""
        alone = Batches(
            numbers=np.array([raw.number]),
            bounds=np.array([0, 1]),
            scales=[raw.scale],
            subset=raw.subset[row : row + 1],
            sample=np.array([candidate]),
            pad=np.ones(1, bool),  # so that stats() does not count its missing fields
            pieces=raw.pieces[row : row + 1],
        )
        [fetched] = self._reader.read_now(alone)
        return fetched


def check_substitutions(count: float, limit: int, latest: object = None) -> None:
    """Refuse to go on past `max_substitutions`. `latest` is the last failure, for the message."""
    if count > limit:
        detail = f" The latest: {latest}" if latest else ""
        raise DataError(
            f"{count:.0f} samples were substituted in this epoch, above max_substitutions "
            f"({limit}).{detail}"
        )
