"""Puts the start of a plan through the reader's lookahead, and counts in place of fetching.

No sample is read. A `FetchCounter` stands in for each fetcher: range_traffic.py has the one for
range requests, and section_traffic.py the one for row groups.
"""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from shardmix.catalog.catalog import Join
from shardmix.plan.plan import Batches, Plan
from shardmix.read.budget import Budget
from shardmix.read.lookahead_size import LookaheadSize
from shardmix.read.shards import ShardTable, sample_ids
from shardmix.util.arrays import Bools, Floats, Ints, places_by_value

# So much of the plan is gone through, in chunks. The rest of the epoch is taken to be like it.
_LOOKAHEADS = 3
_FEWEST_CHUNKS = 96  # unless they have more than `_PLANNED_AT_ONCE` samples
_PLANNED_AT_ONCE = 2**18
_MOST_CHUNKS_OF_ENTRIES = 128  # in a lookahead. Under `expand` the reader's may have thousands


@dataclass(frozen=True)
class Traffic:
    """What reading takes.

    Attributes:
        shard_bytes: What is fetched from remote shards.
        index_bytes: The same from their indexes.
        requests: The requests for both.
        passed_bytes: The stored size of all samples that are gone through, here or remotely.
    """

    shard_bytes: float = 0
    index_bytes: float = 0
    requests: float = 0
    passed_bytes: float = 0

    @property
    def total_bytes(self) -> float:
        return self.shard_bytes + self.index_bytes

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*map(sum, zip(astuple(self), astuple(other))))

    def __mul__(self, factor: float) -> "Traffic":
        return Traffic(*(figure * factor for figure in astuple(self)))


class FetchCounter(Protocol):
    """Chooses what a fetcher would fetch, and says what that takes."""

    def fetch(self, missing: Ints, is_due: Bools, new_ids: Ints) -> tuple[Ints, Traffic]:
        """Return the positions of the missing samples that come with the due ones, and the cost.

        Args:
            missing: The rising ids of the lookahead's samples that have not been fetched.
            is_due: Which of them the due chunk needs.
            new_ids: The samples that the due chunk was the first to want, in rising order.
        """


class _Chunk(NamedTuple):
    """The stored samples that a chunk needs, with their partners."""

    source: Ints
    ids: Ints
    planned_samples: int  # without the partners


class DryRun:
    """The first chunks of a plan, and how far the lookahead reaches as each is due.

    Args:
        shards: The mix.
        plan: The process's plan.
        budget: Its limits.
        held_bytes: What a sample of each source takes in the buffer.
    """

    def __init__(self, shards: ShardTable, plan: Plan, budget: Budget, held_bytes: Floats) -> None:
        self._chunks: list[_Chunk] = []
        # For each chunk whose lookahead is known: the last chunk in it.
        self._last_chunks: list[int] = []
        if shards.can_hurry:
            self._last_chunks.append(0)
        if shards.buffers_entries:
            fewest = budget.lookahead_chunks * budget.chunk_samples // _MOST_CHUNKS_OF_ENTRIES
            budget = replace(budget, chunk_samples=max(budget.chunk_samples, fewest))
        ahead = LookaheadSize()
        planned = 0
        for number, chunk in enumerate(_chunks_of(shards, plan, budget)):
            self._chunks.append(chunk)
            planned += chunk.planned_samples
            if number >= len(self._last_chunks):  # which a hurried first chunk is not
                sizes = held_bytes[chunk.source]
                is_shared = shards.entries[chunk.source] > 1
                shared = chunk.ids[is_shared], sizes[is_shared].astype(np.int64)
                ahead.append(chunk.planned_samples, float(sizes.sum()), *shared)
            while ahead and budget.fills_lookahead(ahead.samples, ahead.nbytes):
                self._last_chunks.append(number)
                ahead.drop_first()
            if self._is_long_enough(planned):
                return
        self._last_chunks += [len(self._chunks) - 1] * (len(self._chunks) - len(self._last_chunks))

    @property
    def _first_lookahead(self) -> int:
        """The chunks up to the end of the first full lookahead."""
        return max(self._last_chunks[:2]) + 1

    def _is_long_enough(self, samples: int) -> bool:
        if len(self._last_chunks) < 2 or len(self._chunks) < _LOOKAHEADS * self._first_lookahead:
            return False
        return len(self._chunks) >= _FEWEST_CHUNKS or samples >= _PLANNED_AT_ONCE

    def count(self, counter: FetchCounter, is_counted: Bools, samples: float) -> Traffic:
        """Return what it takes to deliver so many `samples` of the sources that are counted."""
        by_chunk = [chunk.ids[is_counted[chunk.source]] for chunk in self._chunks]
        planned = np.concatenate(by_chunk)
        if not len(planned):
            return Traffic()
        bounds = np.cumsum([0, *map(len, by_chunk)])
        chunk_of = np.repeat(np.arange(len(by_chunk)), np.diff(bounds))
        in_stored_order = np.argsort(planned, kind="stable")
        wanted = in_stored_order[self._is_new(planned[in_stored_order], chunk_of[in_stored_order])]
        is_new = np.zeros(len(planned), bool)
        is_new[wanted] = True

        ids = planned[wanted]
        never = len(self._chunks)  # is when a sample is due once it has been fetched
        due_chunk = chunk_of[wanted].astype(np.min_scalar_type(never))
        turns: list[tuple[int, Traffic]] = []
        for chunk, last_chunk in enumerate(self._last_chunks):
            missing = np.flatnonzero(due_chunk <= last_chunk)
            rows = slice(bounds[chunk], bounds[chunk + 1])
            new_ids = np.sort(planned[rows][is_new[rows]])
            is_due = due_chunk[missing] <= chunk
            fetched, traffic = counter.fetch(ids[missing], is_due, new_ids)
            turns.append((len(fetched), traffic))
            due_chunk[missing[fetched]] = never

        # The first lookahead has no earlier chunks to share samples with, so it is not typical.
        first_typical = bounds[self._first_lookahead]
        new_share = is_new[first_typical:].mean() if first_typical < len(planned) else is_new.mean()
        unplanned = max(0, samples - len(planned)) * new_share
        return self._with_the_rest(turns, np.count_nonzero(due_chunk < never) + unplanned)

    def _is_new(self, ids: Ints, chunks: Ints) -> Bools:
        """Tell which of some sorted samples are not in the buffer already, for an earlier chunk."""
        reach = np.full(len(self._chunks), len(self._chunks))
        reach[: len(self._last_chunks)] = self._last_chunks
        is_held = (ids[1:] == ids[:-1]) & (chunks[1:] <= reach[chunks[:-1]])
        return np.append(True, ~is_held)

    def _with_the_rest(self, turns: list[tuple[int, Traffic]], unfetched: float) -> Traffic:
        """Add up the turns, and let so many more samples cost what those of the later turns did.

        This goes by the samples that were fetched, since a window's come in one burst.
        """
        later = turns[self._first_lookahead // 2 + 1 :]
        if not any(fetched for fetched, _ in later):
            later = turns
        total, typical = (sum((turn[1] for turn in part), Traffic()) for part in (turns, later))
        return total + typical * (unfetched / max(1, sum(fetched for fetched, _ in later)))


def _chunks_of(shards: ShardTable, plan: Plan, budget: Budget) -> Iterator[_Chunk]:
    expander = shards.open_expander()
    at_once = max(1, min(_PLANNED_AT_ONCE // budget.chunk_samples, _FEWEST_CHUNKS))
    for batches in plan.chunks(budget.chunk_samples, 1, at_once):
        yield _with_partners(shards, expander.expand(batches))


def _with_partners(shards: ShardTable, batches: Batches) -> _Chunk:
    shard, index = shards.locate(batches)
    sources = [batches.subset]
    ids = [sample_ids(shard, index)]
    for number, source_of_subset in enumerate(shards.join_sources):
        for subset, rows in places_by_value(batches.subset):
            joined = source_of_subset[subset]
            if joined < 0:
                continue
            catalog = shards.subsets[subset].catalog
            in_catalog = shard[rows] - shards.first_shard_of(shards.catalog_of[subset])
            join = catalog.read_joins[number]
            partners = _likely_partners(join, catalog.starts, in_catalog, index[rows])
            sources.append(np.full(len(partners), joined))
            ids.append(sample_ids(*shards.locate_stored(sources[-1], partners)))
    return _Chunk(np.concatenate(sources), np.concatenate(ids), len(shard))


def _likely_partners(join: Join, starts: Ints, shard: Ints, index: Ints) -> Ints:
    """Return the partners of some samples. Where they are not known, assume the same order."""
    if join.partners is not None:
        partners = join.partners[starts[shard] + index].astype(np.int64)
        return partners[partners >= 0]
    assert join.partner_shards is not None
    their_shard = join.partner_shards[shard]
    their_counts = join.catalog.rows["count"][their_shard]
    their_index = index * their_counts // (starts[shard + 1] - starts[shard])
    return (join.catalog.starts[their_shard] + their_index)[their_counts > 0]
