"""Sorts a subset's samples into buckets of similar lengths, for `batching: by_length`.

It is a counting sort. One pass counts how often each length occurs, which gives the buckets and
their sizes, and a second puts each sample in its place. So no step needs all lengths at once.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog.selecting import prepared
from shardmix.mixture.items.lengths import LengthScan
from shardmix.mixture.items.used_samples import entry_ids
from shardmix.util.arrays import Floats, Ints, places_by_value, runs, starts_of

_CANDIDATE_EDGES = 256  # by quantile, and as many again at equal ratios

_Parts = Iterable[tuple[NDArray[Any], Floats]]  # some samples' stored numbers and lengths


class _Histogram(NamedTuple):
    """How often each length occurs."""

    lengths: Floats  # distinct, and rising
    counts: Ints

    def merged(self, other: "_Histogram") -> "_Histogram":
        """Return the histogram of the samples of both."""
        if not len(self.lengths):
            return other
        lengths = np.union1d(self.lengths, other.lengths)
        counts = np.zeros(len(lengths), np.int64)
        for histogram in (self, other):
            counts[lengths.searchsorted(histogram.lengths)] += histogram.counts
        return _Histogram(lengths, counts)


class _Bucket:
    """One bucket, which gets its samples in stored order and sums up their lengths."""

    def __init__(self, longest: float, batch_size: int, size: int, first_place: int) -> None:
        self._longest = longest
        self._batch_size = batch_size
        self._size = size
        self._next_place = first_place
        self._length = 0.0
        self._padded_length = 0.0  # of the batches that are full
        self._in_open_batch = np.empty(0)  # the lengths that are in none of those

    def add(self, stored: NDArray[Any], lengths: Floats, samples: NDArray[Any]) -> None:
        """Write some stored numbers to the bucket's next places in the array of all `samples`."""
        samples[self._next_place : self._next_place + len(stored)] = stored
        self._next_place += len(stored)
        self._length += float(lengths.sum())
        waiting = np.concatenate([self._in_open_batch, lengths])
        in_full_batches = len(waiting) - len(waiting) % self._batch_size
        batches = waiting[:in_full_batches].reshape(-1, self._batch_size)
        self._padded_length += float(batches.max(axis=1).sum()) * self._batch_size
        self._in_open_batch = waiting[in_full_batches:].copy()

    @property
    def padded_length(self) -> float:
        """The total length of its samples, once each batch is padded to its longest."""
        last_batch = self._in_open_batch
        return self._padded_length + float(last_batch.max(initial=0)) * len(last_batch)

    def described(self) -> dict[str, Any]:
        """Return what `plan` shows of it."""
        return {
            "longest": self._longest,
            "batch_size": self._batch_size,
            "samples": self._size,
            "length": self._length,
        }


def sort_into_buckets(
    scan: LengthScan, buckets: int | Sequence[float], max_batch_size: int, drop_last: bool
) -> prepared.Result:
    """Return facts about the buckets, and the stored numbers of their samples in bucket order.

    If lengths differ between a sample's entries, the numbers are `entry_ids`. `LengthBatches`
    explains the arguments.
    """
    catalog = scan.catalog
    budget = scan.rules.limit
    shard_starts = entry_ids(catalog.starts, 0) if scan.differs_by_entry else catalog.starts
    narrow = np.dtype(np.int64) if scan.differs_by_entry else np.min_scalar_type(shard_starts[-1])
    parts = _repeatable_parts(scan, narrow)

    histogram = _Histogram(np.empty(0), np.empty(0, np.int64))
    lacking = 0
    for _, lengths in parts():
        lacking += int(np.isnan(lengths).sum())
        fitting = np.unique(lengths[lengths <= budget], return_counts=True)
        histogram = histogram.merged(_Histogram(*fitting))
    edges = _optimal_edges(histogram, buckets) if isinstance(buckets, int) else np.array(buckets)

    kept: dict[int, _Bucket] = {}  # by their numbers among all that the edges make
    sample_count = 0
    bucket_of = edges.searchsorted(histogram.lengths)
    for first, distinct in zip(*runs(bucket_of)):
        longest = float(histogram.lengths[first + distinct - 1])
        size = int(histogram.counts[first : first + distinct].sum())
        batch_size = min(max_batch_size, int(budget // longest)) if longest else max_batch_size
        if size >= batch_size or not drop_last:
            kept[int(bucket_of[first])] = _Bucket(longest, batch_size, size, sample_count)
            sample_count += size

    samples = prepared.empty_array(sample_count, narrow)
    counts = np.zeros(len(catalog.rows), np.int64)
    for stored, lengths in parts():
        fits = lengths <= budget
        stored = stored[fits]
        lengths = lengths[fits]
        for number, rows in places_by_value(edges.searchsorted(lengths)):
            if number in kept:
                kept[number].add(stored[rows], lengths[rows], samples)
                counts += np.diff(stored[rows].searchsorted(shard_starts))

    descriptions = [bucket.described() for bucket in kept.values()]
    length = sum(bucket["length"] for bucket in descriptions)
    padded_length = sum(bucket.padded_length for bucket in kept.values())
    facts = {
        "lacking": lacking,
        "dropped": scan.selected.size - lacking - sample_count,
        "padding": 1 - length / padded_length if padded_length else 0.0,
        "buckets": descriptions,
        "counts": counts.tolist(),
    }
    return facts, samples


def _repeatable_parts(scan: LengthScan, narrow: np.dtype[Any]) -> Callable[[], _Parts]:
    """Return a function that goes through all samples. It holds them, unless shards list them."""

    def numbers_of(stored: Ints) -> Ints:
        if not scan.differs_by_entry:
            return stored
        return entry_ids(stored, np.arange(len(stored)) - stored.searchsorted(stored))

    def read() -> _Parts:
        return ((numbers_of(part.stored).astype(narrow), part.lengths) for part in scan.by_part())

    if scan.catalog.format.lists_lengths:
        return read
    stored, lengths = map(np.concatenate, zip(*read()))
    return lambda: [(stored, lengths)]


def _optimal_edges(histogram: _Histogram, bucket_count: int) -> Floats:
    """Return the upper edges of up to `bucket_count` buckets that leave the least padding.

    Each sample counts as padded to its bucket's edge. This is a one-dimensional optimal partition,
    by dynamic programming over a few hundred candidate edges.
    """
    lengths = histogram.lengths
    if not len(lengths) or not lengths[-1]:
        return np.zeros(1)
    shorter = starts_of(histogram.counts)  # than each length, and then all samples
    ranks = np.arange(1, _CANDIDATE_EDGES + 1) * shorter[-1] // _CANDIDATE_EDGES - 1
    by_quantile = lengths[shorter.searchsorted(ranks % shorter[-1], "right") - 1]
    # Few quantiles fall into the long tail, so it gets candidates of its own.
    ratios = np.cumprod(np.full(_CANDIDATE_EDGES, 0.97))
    by_ratio = lengths[lengths.searchsorted(lengths[-1] * ratios)]
    edges = np.unique([*by_quantile, *by_ratio])

    # cost[i, j] is the padded length of one bucket from above edge i - 1 up to edge j.
    samples_below = np.append(0, shorter[lengths.searchsorted(edges, "right")])
    bucket_sizes = samples_below[1:] - samples_below[:, None]
    cost = np.where(bucket_sizes >= 0, bucket_sizes * edges, np.inf)
    # best[j] is the least cost of the samples up to edge j, with one more bucket in each round.
    best = cost[0]
    last_bucket_starts = []
    for _ in range(bucket_count - 1):
        totals = np.append(0, best)[:, None] + cost
        best = totals.min(axis=0)
        last_bucket_starts.append(totals.argmin(axis=0))

    chosen = [len(edges) - 1]
    for starts in reversed(last_bucket_starts):
        previous_edge = starts[chosen[-1]] - 1
        if previous_edge < 0:
            break
        chosen.append(previous_edge)
    return edges[np.unique(chosen)]
