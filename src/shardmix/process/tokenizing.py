"""Turns the documents of packed batches into token ids, in threads if the tokenizer allows."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from cachetools import LRUCache

from shardmix.catalog.selecting.tokens.tokenizer import Tokenizer
from shardmix.plan.packing import DOCUMENT_LENGTH, LENGTH
from shardmix.read.raw_batch import RawBatch
from shardmix.read.shards import sample_ids
from shardmix.util.arrays import Ints, places_by_value
from shardmix.util.caches import sized_lru
from shardmix.util.threads import Job, ThreadPool

_THREADS = 4  # one call keeps few cores busy, since it waits for its longest text
_CACHED_TOKENS = 2**22  # of split documents, whose other pieces come in the same window

# Waits for what `Tokenizer.ids` makes of a batch's documents.
PendingIds: TypeAlias = Callable[[], list[Any]]


@dataclass
class _SplitDocument:
    """A document whose pieces are in several rows."""

    text: str | bytes
    job: Job[list[Any]]  # gives a list with its ids alone
    tokens: int
    tokens_left: int  # in the pieces that have not come yet


class Tokenizing:
    """Tokenizes one batch after another.

    A text that is split is tokenized only once for all of its pieces that come to this process.

    Args:
        tokenizers: That of each subset, by its number in the mixture.
        splits: For each subset, whether its long documents are split.

    Attributes:
        batches_ahead: How many batches are worth starting before they are due.
    """

    def __init__(self, tokenizers: list[Tokenizer], splits: list[bool]) -> None:
        self._distinct = list(dict.fromkeys(tokenizers))
        self._tokenizer_of = np.array(list(map(self._distinct.index, tokenizers)))
        self._splits_texts = np.array([tokenizer.takes_text for tokenizer in tokenizers]) & splits
        self._any_splits_texts = bool(self._splits_texts.any())
        is_parallel = any(tokenizer.runs_in_parallel for tokenizer in self._distinct)
        threads = _THREADS if is_parallel else 0
        self.batches_ahead = 2 * threads
        self._pool = ThreadPool(threads, "shardmix-tokenize")
        # A thread that is inside the tokenizer when the interpreter ends may crash the process.
        self.close = weakref.finalize(self, self._pool.shutdown)
        self._split_documents: LRUCache[int, _SplitDocument]  # by sample id
        self._split_documents = sized_lru(_CACHED_TOKENS, lambda document: document.tokens)

    def start(self, raw: RawBatch, documents: list[Any]) -> PendingIds:
        """Start tokenizing the document of each of a batch's samples."""
        split_jobs = self._start_split_documents(raw, documents) if self._any_splits_texts else {}
        if not split_jobs:
            return self._pool.submit(self._ids, raw.subset, documents).result
        others = [document for number, document in enumerate(documents) if number not in split_jobs]
        others_job = self._pool.submit(self._ids, np.delete(raw.subset, list(split_jobs)), others)

        def wait() -> list[Any]:
            other_ids = iter(others_job.result())
            return [
                split_jobs[number].result()[0] if number in split_jobs else next(other_ids)
                for number in range(len(documents))
            ]

        return wait

    def _start_split_documents(
        self, raw: RawBatch, documents: list[Any]
    ) -> dict[int, Job[list[Any]]]:
        """Return a job for each sample that gives only a piece, by its number in the batch."""
        jobs = {}
        ids = sample_ids(raw.shard, raw.index).tolist()
        lengths, document_lengths = raw.pieces[:, LENGTH], raw.pieces[:, DOCUMENT_LENGTH]
        is_split = (lengths < document_lengths) & self._splits_texts[raw.subset]
        for number in np.flatnonzero(is_split).tolist():
            text = documents[number]
            if not isinstance(text, str | bytes) or number in raw.failures:
                continue
            length, tokens = int(lengths[number]), int(document_lengths[number])
            document = self._split_documents.pop(ids[number], None)
            # A transform may give each piece another text.
            if document is None or document.text != text:
                job = self._pool.submit(self._ids, raw.subset[number : number + 1], [text])
                document = _SplitDocument(text, job, tokens, tokens_left=tokens)
            document.tokens_left -= length
            if document.tokens_left > 0:
                self._split_documents[ids[number]] = document
            jobs[number] = document.job
        return jobs

    def _ids(self, subsets: Ints, documents: list[Any]) -> list[Any]:
        """Return the ids of some documents, each by the tokenizer of its subset."""
        if len(self._distinct) == 1:
            return _ids_by(self._distinct[0], documents)
        found = [None] * len(documents)
        for tokenizer, places in places_by_value(self._tokenizer_of[subsets]):
            numbers = places.tolist()
            of_tokenizer = [documents[number] for number in numbers]
            for number, ids in zip(numbers, _ids_by(self._distinct[tokenizer], of_tokenizer)):
                found[number] = ids
        return found


def _ids_by(tokenizer: Tokenizer, documents: list[Any]) -> list[Any]:
    found = tokenizer.ids(documents)
    if not tokenizer.takes_text:
        return found
    return [np.array(ids, np.int64) if type(ids) is list else ids for ids in found]
