"""Puts a batch's documents, or its whole samples, into the rows that the plan has packed them into."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from shardmix.catalog.selecting.lengths import RAW
from shardmix.catalog.selecting.tokens.stored import LabelledIds
from shardmix.config.lengths import IGNORED_LABEL
from shardmix.errors import BadSample, DataError
from shardmix.mixture.mixture import Mixture
from shardmix.plan.packing import LENGTH, START, WHOLE
from shardmix.process.collate import Sample, collate
from shardmix.process.decoding import describe_sample, origin_of
from shardmix.process.documents import Documents
from shardmix.process.tokenizing import Tokenizing
from shardmix.read.raw_batch import RawBatch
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
        self.documents = Documents(mixture)
        # Raw counts from an index may leave room for a start or an end token that a document has already.
        editions = [
            subset.selected.rows and subset.selected.rows.edition for subset in mixture.subsets
        ]
        self._may_be_shorter = [edition == RAW and not tokenizer.is_raw for edition in editions]
        self._transforms = [subset.sample_settings.transform for subset in mixture.subsets]
        self._positions = np.arange(pack.length)
        self._evaluates = mixture.spec.stop.each_once
        tokenizing = Tokenizing(tokenizer, splits=mixture.settings.too_long == "split")
        self.tokenize, self.batches_ahead, self.close = (
            tokenizing.start,
            tokenizing.batches_ahead,
            tokenizing.close,
        )

    def batch(
        self, raw: RawBatch, substitute: Callable[[int, Callable[[Sample], Any]], Any]
    ) -> dict[str, Any]:
        """Of a batch that has its `token_ids`. `substitute` finds another sample that passes a check."""
        assert raw.pieces is not None and raw.token_ids is not None
        pieces, keys, addresses = [], raw.keys.copy(), raw.urls.copy()
        has_gaps = False  # whether a place in a row may stay empty
        places = raw.pieces[:, [START, LENGTH, WHOLE]].tolist()
        for number, (ids, (start, length, whole)) in enumerate(zip(raw.token_ids(), places)):
            if isinstance(ids, DataError) and number not in raw.failures:
                raw.failures[number] = DataError(
                    f"{describe_sample(origin_of(raw, number))}, {printable(self.field)}: {ids}"
                )
            if number in raw.failures:
                other, ids = substitute(
                    number, functools.partial(self._with_ids, int(raw.subset[number]))
                )
                keys[number], addresses[number] = other["__key__"], other["__url__"]
                start, length = (
                    0,
                    length * (not self._evaluates),
                )  # an evaluation must not count another twice
                has_gaps = True
            elif len(ids) != whole:
                if len(ids) > whole or not self._may_be_shorter[raw.subset[number]]:
                    raise self._miscounted(raw, number, len(ids), whole)
                has_gaps = True
            pieces.append(ids[start : start + length])
        bounds, names = raw.row_bounds, [raw.names[first] for first in raw.row_bounds[:-1]]
        if has_gaps:
            kept = [len(piece) > 0 for piece in pieces]
            pieces, keys, addresses = (
                list(itertools.compress(own, kept)) for own in (pieces, keys, addresses)
            )
            bounds = starts_of(kept)[bounds].tolist()
        origins = {
            "__key__": in_rows(bounds, keys),
            "__url__": in_rows(bounds, addresses),
            "__subset__": names,
        }
        return origins | self._arrays(in_rows(bounds, pieces))

    def _miscounted(self, raw: RawBatch, number: int, tokens: int, counted: int) -> DataError:
        cause = "If the tokenizer or the shard has changed, delete the *.values files of its index and the cache folder"
        if self._transforms[raw.subset[number]]:
            cause = "A transform must not change their number or their attention_mask, since they are counted without it"
        return DataError(
            f"{describe_sample(origin_of(raw, number))} has {tokens} tokens, but {counted} were counted. {cause}"
        )

    def _with_ids(self, subset: int, sample: Sample) -> tuple[Sample, Any]:
        [ids] = self._tokenizer.ids([self.documents.of_sample(subset, sample)])
        if isinstance(ids, DataError) or not len(ids):
            raise BadSample("it has no tokens")
        return sample, ids

    def _arrays(self, rows: list[list[Any]]) -> dict[str, torch.Tensor]:
        """From the ids of each row's pieces. A row's padding has positions of its own, as one more piece would."""
        arrays = {name: np.empty((len(rows), self._length), np.int64) for name in _ARRAYS}
        for pieces, ids, positions, sequences, labels in zip(rows, *arrays.values()):
            starts, labelled = [0, *itertools.accumulate(map(len, pieces))], []
            for number, (piece, start, stop) in enumerate(zip(pieces, starts, starts[1:])):
                if type(piece) is LabelledIds:
                    labelled.append((start, piece.labels))
                    piece = piece.ids
                ids[start:stop], sequences[start:stop] = piece, number
                positions[start:stop] = self._positions[: stop - start]
            filled = starts.pop()
            ids[filled:], sequences[filled:] = self._tokenizer.padding, -1
            positions[filled:] = self._positions[: self._length - filled]
            labels[:filled], labels[filled:] = ids[:filled], IGNORED_LABEL
            for start, stored in labelled:
                labels[start : start + len(stored)] = stored
            for start in starts:
                labels[start] = IGNORED_LABEL
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
