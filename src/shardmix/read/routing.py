"""Sends each sample to the reader for its kind of shard."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from shardmix.read.budget import Budget, Buffer
from shardmix.read.local import LocalReader
from shardmix.read.ranges import RangeReader
from shardmix.read.reader import Reader, SampleRequest
from shardmix.read.rows import RowReader
from shardmix.read.sequential import SequentialReader
from shardmix.read.shards import ShardTable
from shardmix.util.arrays import Ints

_LOCAL, _RANGES, _SEQUENTIAL, _ROWS, _NONE = range(5)


class Router:
    """The readers of one `ShardTable`, for a process that reads `lanes`."""

    def __init__(self, shards: ShardTable, budget: Budget, buffer: Buffer, lanes: int) -> None:
        self._shards = shards
        self.url: Callable[[int], str] = functools.lru_cache(2**12)(shards.url)
        self._kinds = np.select(
            [shards.by_rows, shards.sequential, shards.ranged],
            [_ROWS, _SEQUENTIAL, _RANGES],
            _LOCAL,
        )
        # A remote subset may list local shards too.
        self._partly_local = (
            np.array([subset.catalog.local for subset in shards.subsets]) & shards.ranged
        )
        kinds = {*self._kinds.tolist(), *([_LOCAL] if self._partly_local.any() else [])}
        offsets_bytes = budget.offsets // max(1, len(kinds & {_LOCAL, _RANGES}))
        self._readers: dict[int, Reader[Any]] = {}
        if _LOCAL in kinds:
            self._readers[_LOCAL] = LocalReader(shards, offsets_bytes)
        if _RANGES in kinds:
            self._readers[_RANGES] = RangeReader(shards, budget, offsets_bytes, buffer)
        if _ROWS in kinds:  # before the next, whose `prefetch` returns only when it has read
            self._readers[_ROWS] = RowReader(shards, budget, buffer, lanes)
        if subsets := int((self._kinds == _SEQUENTIAL).sum()):
            self._readers[_SEQUENTIAL] = SequentialReader(shards, budget, buffer, subsets * lanes)
        self.readers = list(self._readers.values())

    def locate(
        self, request: SampleRequest, left_out: Ints | None = None
    ) -> dict[Reader[Any], Any]:
        """What each reader's `locate` makes of its share. The samples at the places `left_out` are no one's."""
        subset, shard, kinds = request.subset, request.shard, self._kinds[request.subset]
        for number in np.unique(shard[self._partly_local[subset]]).tolist():
            if self._shards[number].is_local:
                kinds[(shard == number) & (kinds == _RANGES)] = _LOCAL
        if left_out is not None:
            kinds[left_out] = _NONE
        located = {}
        for kind, reader in self._readers.items():
            own = np.flatnonzero(kinds == kind)
            bounds = own.searchsorted(request.bounds)
            located[reader] = reader.locate(
                SampleRequest(subset[own], shard[own], request.index[own], request.row[own], bounds)
            )
        return located
