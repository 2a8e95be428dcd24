"""Turns the documents of packed batches into token ids, ahead of need where the tokenizer can run beside Python."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from cachetools import LRUCache

from shardmix.catalog.selecting.tokens.tokenizer import Tokenizer
from shardmix.plan.packing import LENGTH, WHOLE
from shardmix.read.raw_batch import RawBatch
from shardmix.read.shards import sample_ids
from shardmix.util.caches import sized_lru
from shardmix.util.threads import Job, ThreadPool

_THREADS = 4  # one call keeps few cores busy, since it waits for its longest text
_KEPT_TOKENS = 2**22  # of split documents, whose other pieces come in the same window


@dataclass
class _SplitDocument:
    """One whose pieces are in several rows."""

    text: str | bytes
    ids: Job[list[Any]]  # a list with its ids alone
    tokens: int
    unused: int  # the tokens of the pieces that have not come yet


class Tokenizing:
    """Tokenizes batch after batch. Where it `splits`, a document is tokenized once for all pieces that come here."""

    def __init__(self, tokenizer: Tokenizer, splits: bool) -> None:
        self._tokenizer, self._splits = tokenizer, splits and tokenizer.takes_text
        threads = _THREADS if tokenizer.runs_in_parallel else 0
        self.batches_ahead = 2 * threads  # that are worth starting before they are due
        self._pool = ThreadPool(threads, "shardmix-tokenize")
        # A thread that is inside the tokenizer when the interpreter ends may take the process down.
        self.close = weakref.finalize(self, self._pool.shutdown)
        self._split: LRUCache[int, _SplitDocument] = sized_lru(_KEPT_TOKENS, lambda own: own.tokens)

    def start(self, raw: RawBatch, documents: list[Any]) -> Callable[[], list[Any]]:
        """Begin on each sample's document. The result waits for what `Tokenizer.ids` makes of them."""
        split = self._start_split_documents(raw, documents) if self._splits else {}
        if not split:
            return self._pool.submit(self._ids, documents).result
        others = self._pool.submit(
            self._ids, [own for number, own in enumerate(documents) if number not in split]
        )

        def wait() -> list[Any]:
            following = iter(others.result())
            return [
                split[own].result()[0] if own in split else next(following)
                for own in range(len(documents))
            ]

        return wait

    def _start_split_documents(
        self, raw: RawBatch, documents: list[Any]
    ) -> dict[int, Job[list[Any]]]:
        """The jobs of those samples that are only a piece of their document, by their numbers in the batch."""
        assert raw.pieces is not None
        jobs, names = {}, sample_ids(raw.shard, raw.index).tolist()
        for number, (text, (length, whole)) in enumerate(
            zip(documents, raw.pieces[:, [LENGTH, WHOLE]].tolist())
        ):
            if length == whole or not isinstance(text, str | bytes) or number in raw.failures:
                continue
            document = self._split.pop(names[number], None)
            if document is None or document.text != text:  # a transform may give each piece another
                document = _SplitDocument(text, self._pool.submit(self._ids, [text]), whole, whole)
            document.unused -= length
            if document.unused > 0:
                self._split[names[number]] = document
            jobs[number] = document.ids
        return jobs

    def _ids(self, documents: list[Any]) -> list[Any]:
        found = self._tokenizer.ids(documents)
        if not self._tokenizer.takes_text:
            return found
        return [np.array(ids, np.int64) if type(ids) is list else ids for ids in found]
