"""A chunk is a few consecutive batches, which are planned, located and fetched together."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardmix.errors import ShardmixError
from shardmix.plan.plan import Batches
from shardmix.read.locating import IndexLookup
from shardmix.read.shards import sample_ids
from shardmix.util.arrays import Ints, ceil_div, ranges

NO_SLOT = -1  # of a sample that is read straight from a local disk


@dataclass(eq=False)
class SampleList:
    """The stored samples that some batches need, in the order of delivery.

    A chunk has one list of its batches' own samples, and one of their partners in each join.

    Attributes:
        bounds: Batch i needs the samples from bounds[i] up to bounds[i + 1].
        source: Each sample's source in the `ShardTable`.
        shard: Its shard there.
        index: Its index in the shard.
        owner_row: The row of its batch that it belongs to.
        unmatched: For a join, by batch number and row: the samples that have no partner, with the
            error that kept them from being matched, if there was one.
        slots: Each sample's slot in the `ReadBuffer`, or `NO_SLOT`.
        local_lookup: The positions of the samples without a slot in stored order, and where they
            lie. It is started when the chunk is due.
    """

    bounds: Ints
    source: Ints
    shard: Ints
    index: Ints
    owner_row: Ints
    unmatched: dict[int, dict[int, ShardmixError | None]] = field(default_factory=dict)
    slots: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    local_lookup: tuple[Ints, IndexLookup] | None = None

    @property
    def ids(self) -> Ints:
        return sample_ids(self.shard, self.index)

    @property
    def rows(self) -> Ints:
        """Each sample's position among those of its batch in this list."""
        return ranges(0, np.diff(self.bounds))

    def of_batches(self, first: int, stop: int) -> "SampleList":
        part = slice(self.bounds[first], self.bounds[stop])
        return replace(
            self,
            bounds=self.bounds[first : stop + 1] - part.start,
            source=self.source[part],
            shard=self.shard[part],
            index=self.index[part],
            owner_row=self.owner_row[part],
            slots=self.slots[part],
        )


@dataclass(eq=False)
class Chunk:
    """A few batches, with the samples that they need.

    Attributes:
        batches: What the plan says.
        lists: The batches' own samples, and then their partners in each join.
        lookups: What each fetcher is finding out about the samples that were newly wanted.
        nbytes: What the samples will take in memory. It is known once the lookups are finished.
        number: Counts the chunks as they enter the lookahead.
    """

    batches: Batches
    lists: list[SampleList]
    lookups: list[Any]
    nbytes: int = 0
    number: int = 0

    def __len__(self) -> int:
        return len(self.batches.numbers)

    @property
    def samples(self) -> int:
        return len(self.batches.sample)

    def slots(self, first_batch: int = 0, stop_batch: int | None = None) -> Ints:
        """Return the buffer's slots for all that the batches need, or some of the batches."""
        stop_batch = len(self) if stop_batch is None else stop_batch
        slots = np.concatenate(
            [samples.of_batches(first_batch, stop_batch).slots for samples in self.lists]
        )
        return slots[slots != NO_SLOT]

    def halves(self) -> Iterator["Chunk"]:
        first = 0
        for batches in self.batches.split(ceil_div(len(self), 2)):
            stop = first + len(batches.numbers)
            lists = [samples.of_batches(first, stop) for samples in self.lists]
            yield Chunk(batches, lists, self.lookups)
            first = stop
