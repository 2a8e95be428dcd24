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

    Args:
        tokenizer: The mix's tokenizer.
        splits: Whether long documents are split. Each is then tokenized only once for all of its
            pieces that come to this process.

    Attributes:
        batches_ahead: How many batches are worth starting before they are due.
    """

    def __init__(self, tokenizer: Tokenizer, splits: bool) -> None:
        self._tokenizer = tokenizer
        self._caches_split_texts = splits and tokenizer.takes_text
        threads = _THREADS if tokenizer.runs_in_parallel else 0
        self.batches_ahead = 2 * threads
        self._pool = ThreadPool(threads, "shardmix-tokenize")
        # A thread that is inside the tokenizer when the interpreter ends may crash the process.
        self.close = weakref.finalize(self, self._pool.shutdown)
        self._split_documents: LRUCache[int, _SplitDocument]  # by sample id
        self._split_documents = sized_lru(_CACHED_TOKENS, lambda document: document.tokens)

    def start(self, raw: RawBatch, documents: list[Any]) -> PendingIds:
        """Start tokenizing the document of each of a batch's samples."""
        split_jobs = self._start_split_documents(raw, documents) if self._caches_split_texts else {}
        if not split_jobs:
            return self._pool.submit(self._ids, documents).result
        others = [document for number, document in enumerate(documents) if number not in split_jobs]
        others_job = self._pool.submit(self._ids, others)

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
        lengths = raw.pieces[:, [LENGTH, DOCUMENT_LENGTH]].tolist()
        for number, (text, (length, tokens)) in enumerate(zip(documents, lengths)):
            if length == tokens or not isinstance(text, str | bytes) or number in raw.failures:
                continue
            document = self._split_documents.pop(ids[number], None)
            # A transform may give each piece another text.
            if document is None or document.text != text:
                job = self._pool.submit(self._ids, [text])
                document = _SplitDocument(text, job, tokens, tokens_left=tokens)
            document.tokens_left -= length
            if document.tokens_left > 0:
                self._split_documents[ids[number]] = document
            jobs[number] = document.job
        return jobs

    def _ids(self, documents: list[Any]) -> list[Any]:
        found = self._tokenizer.ids(documents)
        if not self._tokenizer.takes_text:
            return found
        return [np.array(ids, np.int64) if type(ids) is list else ids for ids in found]
