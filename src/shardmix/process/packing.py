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
from shardmix.util.arrays import Ints, ranges, runs, starts_of
from shardmix.util.text import printable

IGNORED = -100  # the label that losses leave out
_KEPT_BYTES = 2**26  # of the ids of split documents, whose other pieces come in the same window


def first_pieces(raw: RawBatch) -> Ints:
    """Where each packed row starts among a batch's samples."""
    assert raw.pieces is not None
    return runs(raw.pieces[:, ROW])[0]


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
                    "A transform must not "
                    "change their number. If the tokenizer or the shard has changed, delete the *.values files of its "
                    "index and the cache folder"
                )
            pieces.append(ids[start : start + length])
        lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
        kept = [
            [own for own, length in row if length]
            for field in (keys, addresses)
            for row in in_rows(raw, list(zip(field, lengths)))
        ]
        first = first_pieces(raw)
        origins = {
            "__key__": kept[: len(first)],
            "__url__": kept[len(first) :],
            "__subset__": [raw.names[own] for own in first],
        }
        return origins | self._arrays(pieces, lengths, raw.pieces[:, ROW], first)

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

    def _arrays(self, pieces: list[Any], lengths: Ints, row: Ints, first: Ints) -> dict[str, torch.Tensor]:
        rows, filled = len(first), np.add.reduceat(lengths, first)
        # Each row's padding is one more piece, so that all arrays are runs that lie end to end.
        after = np.append(first[1:], len(lengths))
        spans = np.insert(lengths, after, self._length - filled)
        earlier = starts_of(lengths > 0)
        numbers = np.insert(earlier[:-1] - earlier[first][row], after, -1)
        padding = np.full(self._length, self._tokenizer.padding)
        for place, missing in zip(after[::-1].tolist(), (self._length - filled)[::-1].tolist()):
            pieces.insert(place, padding[:missing])
        ids = np.concatenate(pieces, dtype=np.int64, casting="unsafe")
        positions, sequences = ranges(0, spans), np.repeat(numbers, spans)
        labels = np.where((positions == 0) | (sequences < 0), IGNORED, ids)
        arrays = {"input_ids": ids, "position_ids": positions, "sequence_ids": sequences, "labels": labels}
        return {name: torch.from_numpy(array.reshape(rows, self._length)) for name, array in arrays.items()}
