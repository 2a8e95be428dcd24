"""Coalesces neighbouring byte ranges into few requests. There is no I/O here.

When a sample is due, its request takes along all its neighbours in the lookahead, whenever those
are due. If the lookahead has a whole shuffle window, that is the window's block, fetched once.
With a shorter lookahead the requests are smaller, and the order of the samples is the same.

The command `shardmix plan` counts its requests with these same functions.
"""

from typing import NamedTuple

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.formats.base import OFFSET, SIZE
from shardmix.read.shards import ShardTable, shard_of
from shardmix.util.arrays import Bools, Floats, Ints, runs, starts_of

# The unwanted bytes that a request reads through: headers, and small fields that are not picked.
FIELD_GAP = 2**14
# The same between the samples of a selection. A request costs about as much as these bytes.
SELECTION_GAP = 2**18


class SampleSpans(NamedTuple):
    """Where some samples lie in their shards. Each array has an entry for each sample."""

    ids: Ints
    start: Ints
    end: Ints
    gap: Ints  # how many unwanted bytes may lie before it in a request

    def take(self, positions: Ints | Bools) -> "SampleSpans":
        return SampleSpans._make(column[positions] for column in self)

    @classmethod
    def concatenate(cls, parts: list["SampleSpans"]) -> "SampleSpans":
        return cls._make(map(np.concatenate, zip(*parts)))


class Requests(NamedTuple):
    """Range requests. Request i has the members `order[bounds[i]:bounds[i + 1]]`."""

    order: Ints
    bounds: Ints
    start: Ints
    end: Ints


def allowed_gaps(shards: ShardTable, picked_bytes: Floats) -> Ints:
    """Return each catalog's gap, given the bytes of the fields that are read of a sample.

    A selection reads through the samples that it leaves out, unless `fields` leaves out much of
    every sample.
    """
    unpicked_bytes = shards.most_by_catalog(shards.sample_bytes) - picked_bytes
    skips_much = shards.picks_fields & (unpicked_bytes > FIELD_GAP)
    return np.where(shards.most_by_catalog(shards.has_gaps) & ~skips_much, SELECTION_GAP, FIELD_GAP)


def column_gap(catalog: Catalog) -> int:
    """Return the bytes of unwanted columns that a cursor's request reads through.

    A join's columns are small beside the samples that they go with, and requests are not.
    """
    return SELECTION_GAP if catalog.join else 0


def due_with_neighbours(spans: SampleSpans, is_due: Bools, longest: int) -> tuple[Ints, Ints]:
    """Choose the samples to fetch now: the due ones, and those that lie in one run with them.

    Returns:
        Their positions in `spans`, in stored order, and the number of each one's run.
    """
    order = np.argsort(spans.ids, kind="stable")
    ids, start, end, gap = spans.take(order)
    first, lengths = _runs_of_neighbours(shard_of(ids), start, end, gap, longest)
    is_needed = np.logical_or.reduceat(is_due[order], first)
    needed_lengths = lengths[is_needed]
    run_numbers = np.repeat(np.arange(len(needed_lengths)), needed_lengths)
    return order[np.repeat(is_needed, lengths)], run_numbers


def requests_for(members: Ints, run: Ints, gap: Ints, longest: int) -> Requests:
    """Return the requests for some members, given the run and the gap of each.

    A run is usually one request. It takes several if `fields` leaves out large members.
    """
    order = np.lexsort((members[:, OFFSET], run))
    start = members[order, OFFSET]
    end = start + members[order, SIZE]
    first, lengths = _runs_of_neighbours(run[order], start, end, gap[order], 2 * longest)
    return Requests(order, starts_of(lengths), start[first], np.maximum.reduceat(end, first))


def _runs_of_neighbours(
    group: Ints, start: Ints, end: Ints, gap: Ints, longest: int
) -> tuple[Ints, Ints]:
    """Cut sorted ranges where their group changes, at wide gaps, and every `longest` bytes."""
    after_gap = np.zeros(len(start), bool)
    after_gap[1:] = start[1:] - end[:-1] > gap[1:]
    stretch = np.cumsum(after_gap)
    first, lengths = runs(group, stretch)
    distance = end - np.repeat(end[first], lengths)
    return runs(group, stretch, distance // longest)
