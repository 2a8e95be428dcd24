"""Holds the used tokens of a subset whose rows are cut from token files by their sizes."""

import functools
from collections.abc import Sequence

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting import token_views
from shardmix.catalog.selecting.sample_set import Runs
from shardmix.errors import StateError
from shardmix.formats.tokens.format import TokenFormat
from shardmix.formats.tokens.summaries import tokens_in
from shardmix.mixture.items.used_samples import (
    START_ANEW,
    Shard,
    UsedSamples,
    find_again,
    shards_of,
)
from shardmix.storage.storage import Storage
from shardmix.util.arrays import overlaps, starts_of
from shardmix.util.bitmap import Bitmap

_FLAGS_AT_ONCE = 2**24


def token_shards_of(catalog: Catalog) -> list[Shard]:
    """Describe each token file of a catalog, with its tokens for samples."""
    counts = tokens_in(catalog.rows).tolist()
    return [shard._replace(samples=count) for shard, count in zip(shards_of(catalog), counts)]


class UsedTokens:
    """Some token files, and which of their tokens a pass has used.

    Attributes:
        shards: The files. Their counts are of tokens.
        runs: The used tokens, which are numbered through all files in a row.
        starts: Each file's first token, followed by the total.
    """

    def __init__(self, shards: Sequence[Shard], runs: Runs) -> None:
        self.shards = shards
        self.runs = runs
        self.starts = starts_of([shard.samples for shard in shards])

    def in_catalog(self, catalog: Catalog) -> "UsedTokens":
        """Return the same tokens under a catalog's numbers, as `UsedSamples.in_catalog` does."""
        used_counts = np.diff(self.runs.count_below(self.starts))
        present = token_shards_of(catalog)
        shards, saved_of = find_again(catalog, self.shards, present, used_counts.__getitem__)
        new_starts = np.zeros(len(self.shards), np.int64)
        starts = starts_of([shard.samples for shard in shards])
        new_starts[list(saved_of.values())] = starts[list(saved_of)]
        parts = overlaps(self.starts, self.runs.firsts, self.runs.stops)
        firsts = new_starts[parts.runs] + parts.offsets
        return UsedTokens(shards, Runs.united(firsts, firsts + parts.lengths))

    def as_documents(
        self, documents: Catalog, expand: str | None, storage: Storage
    ) -> tuple[UsedSamples, int]:
        """Return the documents of which any token is used, and how many of their tokens are not.

        Args:
            documents: The subset's catalog.
            expand: The subset's setting of that name.
            storage: Has the subset's options.
        """
        if not isinstance(documents.format, TokenFormat):
            raise StateError(f"{documents.description} had token files, and has none. {START_ANEW}")
        tokens = self.in_catalog(documents)
        found, left_out = token_views.documents_with(tokens.runs, documents, storage)
        removed = _in_another_unit(tokens.shards[len(documents.rows) :])
        used = UsedSamples([*shards_of(documents), *removed], expand, bytes(found.packed))
        used.bitmap.add(found.size + np.arange(len(removed)))
        return used, left_out

    @classmethod
    def of_documents(
        cls, used: UsedSamples, documents: Catalog, stretches: Catalog, storage: Storage
    ) -> "UsedTokens":
        """Return the tokens of the used documents, which have the numbers of `documents`."""
        total = int(documents.starts[-1])
        flags = functools.partial(_runs_in, used.bitmap, total)
        chosen = Runs.joined(list(map(flags, range(0, total, _FLAGS_AT_ONCE))))
        tokens = token_views.tokens_of(chosen, documents, stretches, storage)
        removed = _in_another_unit(used.shards[len(documents.rows) :])
        end = token_views.token_starts_of(stretches)[-1:]
        runs = Runs.joined([tokens, Runs.of(end, end + len(removed))])
        return cls([*token_shards_of(stretches), *removed], runs)


def _runs_in(bitmap: Bitmap, total: int, first: int) -> Runs:
    return Runs.where(bitmap.flags(first, min(first + _FLAGS_AT_ONCE, total)), first)


def _in_another_unit(removed: Sequence[Shard]) -> list[Shard]:
    """Give each file that is gone one sample, since what was used of it cannot be translated.

    A later run that has such a file again then refuses it, and does not repeat it.
    """
    return [shard._replace(samples=1) for shard in removed]
