"""Tokenizes a batch's documents, and fills the rows that the plan has packed them into."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardmix.catalog.selecting.lengths import RAW
from shardmix.catalog.selecting.tokens.stored import LabelledIds
from shardmix.errors import BadSample, DataError
from shardmix.formats.base import DOCUMENTS
from shardmix.mixture.mixture import Mixture
from shardmix.plan.packing import DOCUMENT_LENGTH, LENGTH, START
from shardmix.process import piece_marks
from shardmix.process.assembly import RowAssembler, in_rows, row_bounds
from shardmix.process.collate import Sample
from shardmix.process.decoding import describe_sample, origin_of
from shardmix.process.documents import Documents
from shardmix.process.row_arrays import fill_rows, fill_segments, joined
from shardmix.process.sample_steps import SampleSteps
from shardmix.process.tokenizing import PendingIds, Tokenizing
from shardmix.read.raw_batch import Division, JoinedRows, RawBatch
from shardmix.util.arrays import Ints, starts_of
from shardmix.util.text import printable
from shardmix.util.threads import made_ahead


class _Pieces(NamedTuple):
    """The pieces of a batch. Each list but `bounds` has an entry for each piece."""

    ids: list[Any]
    origins: dict[str, list[Any]]  # the fields that say where it comes from, such as __key__
    bounds: list[int]  # each row's first piece, followed by the end

    def without_empty_ones(self) -> "_Pieces":
        is_kept = [len(ids) > 0 for ids in self.ids]
        return _Pieces(
            ids=list(itertools.compress(self.ids, is_kept)),
            origins={
                name: list(itertools.compress(values, is_kept))
                for name, values in self.origins.items()
            },
            bounds=starts_of(is_kept)[self.bounds].tolist(),
        )


class TokenRowAssembler(RowAssembler):
    """Makes batches in which each entry is a row of tokens.

    One batch has too few texts to keep all cores busy, so later ones are tokenized meanwhile. That
    is not done where samples are decoded or transformed, since each batch seeds the user's code.
    """

    def __init__(self, mixture: Mixture, steps: SampleSteps, collated: bool) -> None:
        super().__init__(mixture, steps, collated)
        settings = mixture.settings
        assert settings.pack is not None
        self._row_length = settings.pack.length
        # These lists have an entry for each subset.
        names = [subset.catalog.name for subset in mixture.subsets]
        self._tokenizers = list(filter(None, map(mixture.tokenizer_of, mixture.subsets)))
        self._documents = [Documents(settings, name) for name in names]
        self._forms = [documents.form for documents in self._documents]
        self._has_one_form = len(set(self._forms)) == 1
        splits = [settings.too_long_of(name) == "split" for name in names]
        self._tokenizing = Tokenizing(self._tokenizers, splits)
        self.batches_ahead = 0 if mixture.changes_samples else self._tokenizing.batches_ahead
        self._started: dict[int, PendingIds] = {}  # by the number of the batch
        self._paddings = np.array([tokenizer.padding for tokenizer in self._tokenizers])
        sizes = [tokenizer.vocabulary_size for tokenizer in self._tokenizers]
        self._least_vocabulary = min(filter(None, sizes), default=None)
        packs = filter(None, map(settings.pack_of, names))
        self._multiples = np.array([pack.multiple for pack in packs])
        self._without_documents = piece_marks.FilesWithoutDocuments(mixture)
        # Raw counts from an index may allow for a start or end token that a document has already.
        self._may_be_shorter = [
            subset.items.lengths_edition == RAW and not tokenizer.is_raw
            for subset, tokenizer in zip(mixture.subsets, self._tokenizers)
        ]

    def started_ahead(self, raw_batches: Iterator[RawBatch]) -> Iterator[RawBatch]:
        if not self.batches_ahead:
            return raw_batches
        self._started.clear()  # those of a plan that has been changed

        def start(raw: RawBatch) -> RawBatch:
            if not raw.joined:
                self._started[raw.number] = self._start_tokenizing(raw)
            return raw

        return made_ahead(map(start, raw_batches), self.batches_ahead)

    def assemble(self, raw: RawBatch) -> Any:
        bounds = row_bounds(raw)
        first_samples = bounds[:-1]
        subsets = raw.subset[first_samples]
        tokens = raw.joined or self._joined_rows(raw, bounds)
        if self._without_documents.are_in_mix:
            marked = self._without_documents.marked(tokens.pieces, tokens.ids, subsets)
            tokens = tokens._replace(pieces=marked)
        pieces = tokens.pieces
        self._check_vocabulary(tokens.ids, pieces, subsets)
        batch: dict[str, Any] = {
            **{name: in_rows(pieces.bounds, values) for name, values in pieces.origins.items()},
            "__subset__": [raw.names[first] for first in first_samples],
            **self._arrays(tokens, subsets),
        }
        if self._steps.pads:
            batch["__pad__"] = torch.from_numpy(raw.pad[first_samples])
        elif self._settings.tolerant:
            substituted = in_rows(bounds, self._steps.flags(raw)["__substituted__"])
            batch["__substituted__"] = torch.tensor(list(map(any, substituted)))

        collate = self._settings.collate
        if self._collated and not collate:
            return batch
        rows = [dict(zip(batch, row)) for row in zip(*batch.values())]
        return collate(rows) if self._collated and collate else rows

    def close(self) -> None:
        self._tokenizing.close()

    def _joined_rows(self, raw: RawBatch, bounds: list[int]) -> JoinedRows:
        """Cut the planned parts out of the samples. A part of a stretch may have several pieces."""
        wait_for_ids = self._started.pop(raw.number, None) or self._start_tokenizing(raw)
        parts = self._cut_pieces(raw, wait_for_ids(), bounds)
        lengths = np.fromiter(map(len, parts.ids), np.int64, len(parts.ids))
        pieces = Division(lengths, parts.origins, parts.bounds)
        if DOCUMENTS in pieces.origins:
            pieces = piece_marks.by_documents(pieces)
        return JoinedRows(*_joined_with_labels(parts.ids), pieces)

    def _arrays(self, rows: JoinedRows, subsets: Ints) -> dict[str, torch.Tensor]:
        ids, labels, pieces = rows
        if pieces.numbers is not None and len(ids) == len(subsets) * self._row_length:
            return fill_segments(ids, pieces.lengths, pieces.numbers, self._row_length, labels)
        return fill_rows(
            ids,
            pieces.lengths,
            np.array(pieces.bounds),
            self._row_length,
            self._paddings[subsets],
            labels,
            self._multiples[subsets],
        )

    def _start_tokenizing(self, raw: RawBatch) -> PendingIds:
        if self._mixture.changes_samples:
            documents = self._transformed_documents(raw)
        else:  # no dict is made for each sample then
            documents = self._stored_documents(raw)
        return self._tokenizing.start(raw, documents)

    def _stored_documents(self, raw: RawBatch) -> list[Any]:
        columns = self._steps.decoder.undecoded(raw)
        if self._has_one_form:
            return self._documents[0].in_columns(raw, columns)
        subsets = raw.subset.tolist()
        readers = {self._forms[subset]: self._documents[subset] for subset in subsets}
        by_form = {form: reader.in_columns(raw, columns) for form, reader in readers.items()}
        return [by_form[self._forms[subset]][number] for number, subset in enumerate(subsets)]

    def _transformed_documents(self, raw: RawBatch) -> list[Any]:
        """Decode and transform the samples. Return their documents, with None for a failure."""
        documents: list[Any] = [None] * len(raw.keys)
        samples = self._steps.decoded(raw)
        for row, (subset, sample) in enumerate(zip(raw.subset.tolist(), samples)):
            if row in raw.failures:
                continue
            try:
                documents[row] = self._documents[subset].of_sample(self._transform(subset, sample))
            except BadSample as error:
                raw.failures[row] = error
        return documents

    def _transform(self, subset: int, sample: Sample) -> Sample:
        return self._steps.transformed(subset, self._documents[subset].before_transform(sample))

    def _cut_pieces(self, raw: RawBatch, documents: list[Any], bounds: list[int]) -> _Pieces:
        """Cut each planned piece out of its document's ids, or out of a substitute's."""
        origins = {"__key__": raw.keys.copy(), "__url__": raw.urls.copy()}
        if marks := piece_marks.marks_in(raw):
            origins[DOCUMENTS] = marks
        if raw.entries is not None:
            origins["__entry__"] = raw.entries.copy()
        pieces = _Pieces([], origins, bounds)
        piece_ids = pieces.ids
        may_have_empty_ones = False
        planned = raw.pieces[:, [START, LENGTH, DOCUMENT_LENGTH]].tolist()
        for number, (ids, (start, length, counted)) in enumerate(zip(documents, planned)):
            if isinstance(ids, DataError) and number not in raw.failures:
                origin = describe_sample(origin_of(raw, number))
                field = printable(self._documents[raw.subset[number]].field)
                raw.failures[number] = DataError(f"{origin}, {field}: {ids}")
            if number in raw.failures:
                substitute, ids = self._substitute(raw, number)
                for name, values in origins.items():
                    values[number] = substitute.get(name)
                start = 0
                if self._steps.pads:  # an evaluation must not count the substitute's tokens twice
                    length = 0
                may_have_empty_ones = True
            elif len(ids) != counted:
                if len(ids) > counted or not self._may_be_shorter[raw.subset[number]]:
                    raise self._miscount_error(raw, number, len(ids), counted)
                may_have_empty_ones = True
            piece_ids.append(ids[start : start + length])
        return pieces.without_empty_ones() if may_have_empty_ones else pieces

    def _substitute(self, raw: RawBatch, number: int) -> tuple[Sample, Any]:
        """Return another sample that has tokens, and its ids."""
        subset = int(raw.subset[number])

        def tokenize(sample: Sample) -> tuple[Sample, Any]:
            sample = self._transform(subset, sample)
            [ids] = self._tokenizers[subset].ids([self._documents[subset].of_sample(sample)])
            if isinstance(ids, DataError) or not len(ids):
                raise BadSample("it has no tokens")
            return sample, ids

        return self._steps.substitution.substitute(raw, number, tokenize)

    def _miscount_error(self, raw: RawBatch, number: int, tokens: int, counted: int) -> DataError:
        if self._mixture.subsets[raw.subset[number]].sample_settings.transform:
            cure = (
                "A transform must not change their number or their attention_mask, since they are "
                "counted without it"
            )
        else:
            cure = (
                "If the tokenizer or the shard has changed, delete the *.values files of its index "
                "and the cache folder"
            )
        origin = describe_sample(origin_of(raw, number))
        return DataError(f"{origin} has {tokens} tokens, but {counted} were counted. {cure}")

    def _check_vocabulary(self, ids: NDArray[Any], pieces: Division, subsets: Ints) -> None:
        """Refuse a stored id that its tokenizer lacks, given all the ids of the pieces.

        No substitute is taken, since the usual causes spoil all samples of a file.
        """
        if self._least_vocabulary is None or not len(ids):
            return
        if ids.max() < self._least_vocabulary and (ids.dtype.kind == "u" or ids.min() >= 0):
            return
        by_piece = np.split(ids, pieces.lengths.cumsum()[:-1])
        for number, subset in enumerate(subsets.repeat(np.diff(pieces.bounds)).tolist()):
            if problem := self._tokenizers[subset].problem_with(by_piece[number]):
                origin = {name: values[number] for name, values in pieces.origins.items()}
                origin["__subset__"] = self._mixture.subsets[subset].catalog.name
                raise DataError(f"{describe_sample(origin)}: {problem}")


def _joined_with_labels(parts: list[Any]) -> tuple[Any, Any]:
    """Return the ids of some pieces end to end, and their labels if any has its own."""
    if LabelledIds not in map(type, parts):
        return joined(parts), None
    ids = [part.ids if type(part) is LabelledIds else part for part in parts]
    labels = [part.labels if type(part) is LabelledIds else part for part in parts]
    return joined(ids), joined(labels)
