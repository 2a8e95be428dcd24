"""Puts a batch's documents, or its whole samples, into the rows that the plan has packed them into."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache

from shardmix.errors import BadSample, DataError
from shardmix.plan.packing import LENGTH, ROW, START, WHOLE
from shardmix.process.collate import Sample, collate
from shardmix.process.decoding import describe_sample, origin_of
from shardmix.read.reader import RawBatch, sample_ids
from shardmix.read.shards import ShardTable
from shardmix.util.arrays import Ints
from shardmix.util.text import printable

IGNORED = -100  # the label that losses leave out
_ARRAYS = ("input_ids", "position_ids", "sequence_ids", "labels")
_KEPT_BYTES = 2**26  # of the ids of split documents, whose other pieces come in the same window


def first_pieces(raw: RawBatch) -> Ints:
    """Where each packed row starts among a batch's samples."""
    assert raw.pieces is not None
    rows = raw.pieces[:, ROW]
    return rows.searchsorted(np.arange(rows[-1] + 1))


def in_rows(raw: RawBatch, values: list[Any]) -> list[list[Any]]:
    """Something of each sample, as a list for each row."""
    return [values[start:stop] for start, stop in itertools.pairwise([*first_pieces(raw).tolist(), len(values)])]


def collate_rows(rows: list[list[Sample]]) -> dict[str, list[Any]]:
    """The default collation of rows of whole samples: each field has an entry for each row, collated as a batch's."""
    each = list(map(collate, rows))
    return {name: [row.get(name) for row in each] for name in dict.fromkeys(itertools.chain(*each))}


class TokenRows:
    """Tokenizes a batch's documents, and fills its rows with their pieces."""

    def __init__(self, shards: ShardTable) -> None:
        pack, tokenizer = shards.settings.pack, shards.mixture.opener.tokenizer
        assert pack and tokenizer
        self._tokenizer, self._length, self.field = tokenizer, pack.length, pack.document_field
        self._splits = shards.settings.too_long == "split" and tokenizer.takes_text
        self._positions = np.arange(pack.length)
        self._evaluates = shards.mixture.spec.stop.each_once
        # By sample: the ids, and how many of them have not been used yet.
        self._split = LRUCache[int, list[Any]](_KEPT_BYTES, lambda own: min(_KEPT_BYTES, own[0].nbytes))

    def batch(
        self, raw: RawBatch, documents: list[Any], substitute: Callable[[int, Callable[[Sample], Any]], Any]
    ) -> dict[str, Any]:
        """`documents` has each sample's field. `substitute` finds another that passes a check."""
        assert raw.pieces is not None
        all_ids, pieces, keys, addresses = self._ids(raw, documents), [], raw.keys.copy(), raw.urls.copy()
        for number, (ids, (start, length, whole)) in enumerate(
            zip(all_ids, raw.pieces[:, [START, LENGTH, WHOLE]].tolist())
        ):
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
                    "folder. If there is a transform, it must not change their number"
                )
            pieces.append(ids[start : start + length])
        bounds = [*first_pieces(raw).tolist(), len(pieces)]
        rows = [[own for own in range(*row) if len(pieces[own])] for row in itertools.pairwise(bounds)]
        origins = {
            "__key__": [[keys[own] for own in row] for row in rows],
            "__url__": [[addresses[own] for own in row] for row in rows],
            "__subset__": [raw.names[first] for first in bounds[:-1]],
        }
        return origins | self._arrays([[pieces[own] for own in row] for row in rows])

    def _with_ids(self, sample: Sample) -> tuple[Sample, Any]:
        [ids] = self._tokenizer.ids([sample.get(self.field)])
        if isinstance(ids, DataError) or not len(ids):
            raise BadSample("it has no tokens")
        return sample, ids

    def _ids(self, raw: RawBatch, documents: list[Any]) -> list[Any]:
        """A document that is split is tokenized only for the first of its pieces that comes here."""
        assert raw.pieces is not None
        if not self._splits:
            return self._tokenizer.ids(documents)
        names, split = sample_ids(raw.shard, raw.index).tolist(), self._split
        known = {name: split[name] for name in names if name in split}
        new = {name: document for name, document in zip(names, documents) if name not in known}
        found = dict(zip(new, self._tokenizer.ids(list(new.values())))) | {name: own[0] for name, own in known.items()}
        for number in np.flatnonzero(raw.pieces[:, WHOLE] > self._length).tolist():
            name, ids = names[number], found[names[number]]
            if not isinstance(ids, DataError):
                entry = split.pop(name, None) or [np.asarray(ids, np.uint32), len(ids)]
                entry[1] -= raw.pieces[number, LENGTH]
                if entry[1] > 0:
                    split[name] = entry
        return [found[name] for name in names]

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
            labels[:filled], labels[filled:] = ids[:filled], IGNORED
            for start in starts:
                labels[start] = IGNORED
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
