"""Sends each sample of a chunk the way that its shard is read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardmix.read.budget import Budget
from shardmix.read.buffer import ReadBuffer
from shardmix.read.chunks import NO_SLOT, Chunk, SampleList
from shardmix.read.fetcher import Fetcher, Turn
from shardmix.read.local import LocalReader
from shardmix.read.ranges import RangeFetcher
from shardmix.read.scans import ScanFetcher
from shardmix.read.shards import Access, ShardTable, shard_of
from shardmix.util.arrays import Bools, Ints


class Router:
    """Has the fetchers and the local reader that a mix needs."""

    def __init__(self, shards: ShardTable, buffer: ReadBuffer, budget: Budget) -> None:
        self._shards = shards
        self._buffer = buffer
        is_ranged = shards.access == Access.RANGES
        # A remote subset may list some local shards too.
        has_local = np.array([catalog.local for catalog in shards.catalogs])[shards.catalog_of]
        self._is_partly_local = is_ranged & has_local
        reads_locally = Access.LOCAL in shards.access or self._is_partly_local.any()
        if reads_locally and is_ranged.any():
            budget = replace(budget, index_bytes=budget.index_bytes // 2)

        self.local = LocalReader(shards, budget.index_bytes) if reads_locally else None
        # Each fetcher, with a flag for each catalog that it serves. Range requests come first,
        # since a scan may return only when it has read.
        self._fetchers: list[tuple[Fetcher[Any], Bools]] = []
        if is_ranged.any():
            fetcher = RangeFetcher(shards, buffer, budget)
            self._fetchers.append((fetcher, shards.most_by_catalog(is_ranged)))
        if shards.is_scanned.any():
            is_scanned = shards.most_by_catalog(shards.is_scanned)
            self._fetchers.append((ScanFetcher(shards, buffer, budget), is_scanned))

    def want(self, samples: SampleList) -> Ints:
        """Give a list its slots in the buffer, and return the ids that are newly wanted."""
        samples.slots = np.full(len(samples.shard), NO_SLOT)
        if not self._fetchers:
            return samples.slots[:0]
        is_buffered = self._shards.is_buffered[samples.source]
        for number in np.unique(samples.shard[self._is_partly_local[samples.source]]).tolist():
            if self._shards[number].is_local:
                is_buffered[samples.shard == number] = False
        samples.slots[is_buffered], new_ids = self._buffer.want(samples.ids[is_buffered])
        return new_ids

    def look_up(self, ids: Ints) -> list[Any]:
        """Start each fetcher's lookup of its share of some rising ids."""
        return [fetcher.look_up(self._share(ids, serves)) for fetcher, serves in self._fetchers]

    def finish_lookups(self, chunk: Chunk) -> None:
        for (fetcher, _), lookup in zip(self._fetchers, chunk.lookups):
            fetcher.finish_lookup(lookup)

    def fetch(self, lookahead: Sequence[Chunk]) -> None:
        """Fetch what the first chunk lacks, and take along what lies near it for the others."""
        due = lookahead[0]
        turn = Turn(due.number, lookahead[-1].number)
        for position, (fetcher, serves) in enumerate(self._fetchers):
            due_ids = self._share(self._buffer.missing_among(due.slots()), serves)
            if len(due_ids):
                # The halves of a chunk share its lookups.
                lookups = {id(chunk.lookups): chunk.lookups[position] for chunk in lookahead}
                fetcher.fetch(due_ids, turn, list(lookups.values()))
        if self.local:
            for samples in due.lists:
                self.local.look_up(samples)

    def _share(self, ids: Ints, serves: Bools) -> Ints:
        if len(self._fetchers) == 1:
            return ids
        return ids[serves[self._shards.catalog_numbers(shard_of(ids))]]

    def close(self) -> None:
        for fetcher, _ in self._fetchers:
            fetcher.close()
        if self.local:
            self.local.close()
