"""Puts a batch's documents, or its whole samples, into the rows that the plan has packed them into."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from shardmix.config.lengths import IGNORED_LABEL
from shardmix.errors import BadSample, DataError
from shardmix.mixture.mixture import Mixture
from shardmix.plan.packing import LENGTH, START, WHOLE
from shardmix.process.collate import Sample, collate
from shardmix.process.decoding import describe_sample, origin_of
from shardmix.process.tokenizing import Tokenizing
from shardmix.read.reader import RawBatch
from shardmix.util.arrays import starts_of
from shardmix.util.text import printable

T = TypeVar("T")
_ARRAYS = ("input_ids", "position_ids", "sequence_ids", "labels")


def in_rows(bounds: list[int], values: list[T]) -> list[list[T]]:
    """Something of each sample, as a list for each row. `bounds` are as in `RawBatch.row_bounds`."""
    return [values[start:stop] for start, stop in itertools.pairwise(bounds)]


def collate_rows(rows: list[list[Sample]]) -> dict[str, list[Any]]:
    """The default collation of rows of whole samples: each field has an entry for each row, collated as a batch's."""
    each = list(map(collate, rows))
    return {name: [row.get(name) for row in each] for name in dict.fromkeys(itertools.chain(*each))}


class TokenRows:
    """Tokenizes a batch's documents, and fills its rows with their pieces."""

    def __init__(self, mixture: Mixture) -> None:
        pack, tokenizer = mixture.settings.token_pack, mixture.opener.tokenizer
        assert pack and tokenizer
        self._tokenizer, self._length, self.field = tokenizer, pack.length, pack.document_field
        self._positions = np.arange(pack.length)
        self._evaluates = mixture.spec.stop.each_once
        tokenizing = Tokenizing(tokenizer, splits=mixture.settings.too_long == "split")
        self.tokenize, self.batches_ahead, self.close = tokenizing.start, tokenizing.batches_ahead, tokenizing.close

    def batch(self, raw: RawBatch, substitute: Callable[[int, Callable[[Sample], Any]], Any]) -> dict[str, Any]:
        """Of a batch that has its `token_ids`. `substitute` finds another sample that passes a check."""
        assert raw.pieces is not None and raw.token_ids is not None
        pieces, keys, addresses = [], raw.keys.copy(), raw.urls.copy()
        places = raw.pieces[:, [START, LENGTH, WHOLE]].tolist()
        for number, (ids, (start, length, whole)) in enumerate(zip(raw.token_ids(), places)):
            if isinstance(ids, DataError) and number not in raw.failures:
                raw.failures[number] = DataError(
                    f"{describe_sample(origin_of(raw, number))}, {printable(self.field)}: {ids}"
                )
            if number in raw.failures:
                other, ids = substitute(number, self._with_ids)
                keys[number], addresses[number] = other["__key__"], other["__url__"]
                start, length = 0, length * (not self._evaluates)  # an evaluation must not count another twice
            elif len(ids) != whole:
                raise DataError(
                    f"{describe_sample(origin_of(raw, number))} has {len(ids)} tokens, but {whole} were counted. "
                    "If the tokenizer or the shard has changed, delete the *.values files of its index and the cache "
                    "folder. A transform must not change their number, since they are counted without it"
                )
            pieces.append(ids[start : start + length])
        bounds, names = raw.row_bounds, [raw.names[first] for first in raw.row_bounds[:-1]]
        if raw.failures:  # their places may have stayed empty
            kept = [len(piece) > 0 for piece in pieces]
            pieces, keys, addresses = (list(itertools.compress(own, kept)) for own in (pieces, keys, addresses))
            bounds = starts_of(kept)[bounds].tolist()
        origins = {"__key__": in_rows(bounds, keys), "__url__": in_rows(bounds, addresses), "__subset__": names}
        return origins | self._arrays(in_rows(bounds, pieces))

    def _with_ids(self, sample: Sample) -> tuple[Sample, Any]:
        [ids] = self._tokenizer.ids([sample.get(self.field)])
        if isinstance(ids, DataError) or not len(ids):
            raise BadSample("it has no tokens")
        return sample, ids

    def _arrays(self, rows: list[list[Any]]) -> dict[str, torch.Tensor]:
        """From the ids of each row's pieces. A row's padding has positions of its own, as one more piece would."""
        arrays = {name: np.empty((len(rows), self._length), np.int64) for name in _ARRAYS}
        for pieces, ids, positions, sequences, labels in zip(rows, *arrays.values()):
            starts = [0, *itertools.accumulate(map(len, pieces))]
            for number, (piece, start, stop) in enumerate(zip(pieces, starts, starts[1:])):
                ids[start:stop], sequences[start:stop] = piece, number
                positions[start:stop] = self._positions[: stop - start]
            filled = starts.pop()
            ids[filled:], sequences[filled:] = self._tokenizer.padding, -1
            positions[filled:] = self._positions[: self._length - filled]
            labels[:filled], labels[filled:] = ids[:filled], IGNORED_LABEL
            for start in starts:
                labels[start] = IGNORED_LABEL
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
