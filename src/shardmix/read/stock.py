"""Keeps what was fetched ahead when the plan changes, since the new plan wants nearly the same samples next."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardmix.read.budget import Budget, Buffer
from shardmix.read.fields import Column
from shardmix.read.locating import put_values
from shardmix.read.reader import OVERHEAD, Fetched, RawBatch
from shardmix.read.shards import ShardTable
from shardmix.util.arrays import Ints

_LIFETIME = 8  # views. A sample that no plan has wanted while so many were delivered is dropped


class _Stocked(NamedTuple):
    sample: Fetched
    size: int
    since: int  # the samples that had been delivered when it came


class Found(NamedTuple):
    """The samples of a chunk that are in stock."""

    places: Ints  # among the chunk's
    stocked: list[_Stocked]
    held_bytes: int


class Stock:
    """Samples by their ids, within the room of `buffer`. `find` may run in another thread than `take`."""

    def __init__(self, shards: ShardTable, budget: Budget, buffer: Buffer) -> None:
        self._shards, self._budget, self._buffer = shards, budget, buffer
        self._wanted: dict[int, _Stocked] = {}  # by a chunk of the present plan
        self._spare: dict[int, _Stocked] = {}
        self._misses = 0  # samples that were looked for since the last that was there

    def refill(self, samples: Iterable[Fetched], delivered: int) -> int:
        """Take in more samples at a change of the plan, and return the bytes of the whole stock."""
        oldest = delivered - _LIFETIME * self._budget.view_samples
        spare = {number: own for number, own in self._spare.items() if own.since >= oldest} | self._wanted
        for sample in samples:
            size = sum(map(len, sample.fields.values())) + OVERHEAD * (1 + len(sample.fields))
            spare[sample.id] = _Stocked(sample, size, delivered)
        self._spare, self._wanted, self._misses = spare, {}, 0
        return sum(own.size for own in spare.values())

    def find(self, ids: Ints) -> Found | None:
        """Set aside those of a chunk's samples that are here."""
        if not self._spare and not self._wanted:
            return None
        places, stocked = [], []
        for place, number in enumerate(ids.tolist()):
            if own := self._spare.pop(number, None):
                self._wanted[number] = own
            if own := own or self._wanted.get(number):
                places.append(place)
                stocked.append(own)
        self._misses = 0 if places else self._misses + len(ids)
        if self._misses >= self._budget.chunk_samples:  # the plan has gone elsewhere, and needs the room
            self._buffer.release(sum(own.size for own in self._spare.values()))
            self._spare = {}
        return Found(np.array(places), stocked, sum(own.size for own in stocked)) if places else None

    def take(self, found: Found, start: int, raw: RawBatch) -> None:
        """Fill in those rows of a batch that were found. `start` is the batch's first place in its chunk."""
        first, stop = found.places.searchsorted([start, start + len(raw.keys)]).tolist()
        columns: defaultdict[Column, dict[int, bytes]] = defaultdict(dict)
        released = 0
        for row, (sample, size, _) in zip((found.places[first:stop] - start).tolist(), found.stocked[first:stop]):
            raw.keys[row] = sample.key
            for column, value in sample.fields.items():
                columns[column][row] = value
            released += size if self._wanted.pop(sample.id, None) else 0
        for column, values in columns.items():
            put_values(self._shards, raw, column, list(values), list(values.values()), faulty=False)
        self._buffer.release(released)

    def close(self) -> None:
        self._wanted, self._spare = {}, {}
