"""Plans subsets in which every batch comes from one bucket, while all buckets are read together.

An item of such a subset is a whole batch. Each bucket is cut into batches in stored order, and the
batches of all buckets are sorted by where their last sample is stored. A block of items is then one
range of the shards, with all its buckets, and a pass gives every sample once.

Those batches only decide which samples a shuffle window has. `BucketFiller` reshuffles the samples
of each bucket within the window, so that other samples share a batch in every pass.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.plan.pools import Contents, Filler, Pool, positions_in, random_keys
from shardmix.plan.randomness import derive
from shardmix.plan.scattering import Scattering
from shardmix.plan.shuffle import Order, Shuffle
from shardmix.util.arrays import Hashes, Ints, ceil_div, ranges, runs, stable_order, starts_of
from shardmix.util.bitmap import RankedBitmap

_SAMPLE_ORDER, _BATCH_ORDER, _BUCKET_ORDER = range(3)  # what a key is derived for
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True, eq=False)
class BucketTable:
    """A subset's buckets and batches. Samples are numbered by bucket, then in stored order."""

    starts: Ints  # by bucket: its first sample, followed by the total
    batch_sizes: Ints  # by bucket
    # The other arrays have an entry for each batch.
    bucket: Ints
    first_sample: Ints
    sample_count: Ints  # under drop_last, a bucket's last batch also counts the remainder
    last_stored: Ints  # the number of its last sample in the catalog

    @classmethod
    def build(
        cls, stored: NDArray[Any], starts: Ints, batch_sizes: Ints, drop_last: bool
    ) -> "BucketTable":
        """Cut each bucket into batches, and sort all batches by where they end in the shards.

        Args:
            stored: Each sample's number in the catalog.
            starts: Each bucket's first sample, followed by the total.
            batch_sizes: The batch size of each bucket.
            drop_last: Whether a bucket's short last batch is left out.
        """
        sizes = np.diff(starts)
        batch_counts = sizes // batch_sizes if drop_last else ceil_div(sizes, batch_sizes)
        bucket = np.repeat(np.arange(len(sizes)), batch_counts)
        nth = ranges(0, batch_counts)
        first = starts[bucket] + nth * batch_sizes[bucket]
        is_last = nth + 1 == batch_counts[bucket]
        count = np.where(is_last, starts[bucket + 1] - first, batch_sizes[bucket])
        ends = stored[first + count - 1].astype(np.int64)
        order = np.argsort(ends)
        return cls(starts, batch_sizes, bucket[order], first[order], count[order], ends[order])

    @functools.cached_property
    def batch_counts(self) -> Ints:
        """The number of batches in each bucket."""
        return np.bincount(self.bucket, minlength=len(self.batch_sizes))

    @functools.cached_property
    def delivered(self) -> Ints:
        """The number of samples that a pass gives of each bucket."""
        return np.minimum(np.diff(self.starts), self.batch_counts * self.batch_sizes)

    def bucket_of(self, sample: int) -> int:
        """Return the bucket that a sample is in."""
        return int(self.starts.searchsorted(sample, "right")) - 1

    def batch_with(self, sample: int) -> int:
        """Return the batch that a sample is in."""
        order = self._by_first_sample
        return int(order[self.first_sample.searchsorted(sample, "right", sorter=order) - 1])

    @functools.cached_property
    def _by_first_sample(self) -> Ints:
        return np.argsort(self.first_sample)


def places_per_step(is_sliced: bool, ranks: int) -> int:
    """Return how far one step of so many synced ranks advances the clock that they agree by.

    Each rank of a step draws from a slice of its own, or else all draw from the whole pass.
    """
    return 1 if is_sliced else ranks


class BucketFiller(Filler):
    """Fills the batches of a subset in buckets. Each shuffle window is a pool.

    Args:
        table: The buckets and their batches.
        scattering: Scatters those.
        kept: If the table has only some of the subset's samples, their numbers there.
    """

    def __init__(
        self, table: BucketTable, scattering: Scattering, kept: RankedBitmap | None = None
    ) -> None:
        self._table = table
        self._scattering = scattering
        self._kept = kept

    def _contents(self, counts: Ints, samples: Ints) -> Contents:
        """Return batches of so many samples each, given the samples' numbers in the table."""
        return Contents.of_whole_samples(counts, self._kept.at(samples) if self._kept else samples)

    def as_stored(self, items: Ints) -> Contents:
        table = self._table
        counts = np.minimum(table.sample_count[items], table.batch_sizes[table.bucket[items]])
        return self._contents(counts, ranges(table.first_sample[items], counts))

    def items_with(self, samples: Ints, order: Order, key: int) -> Ints:
        table = self._table
        is_scattered = _is_scattered(order)
        if self._kept:
            samples = self._kept.count_below(samples[self._kept.bitmap.contains(samples)])
        items = []
        for place in samples.tolist():
            if is_scattered:
                place = self._scattering.place_of(place, key, order.sizes.run)
            item = table.batch_with(place)
            if is_scattered:
                item = self._scattering.item_of(item, key, order.sizes.run)
            items.append(item)
        return np.unique(np.array(items, np.int64))

    def fill(self, shuffle: Shuffle, pools: Sequence[Pool]) -> Contents:
        return Contents.joined([self._fill_window(shuffle, window) for window in pools])

    def _fill_window(self, shuffle: Shuffle, window: Pool) -> Contents:
        """Return the samples of each batch of a window, in the order of delivery."""
        table = self._table
        window_key = random_keys([window])
        order = shuffle.orders[window.order]
        run = order.sizes.run
        is_scattered = _is_scattered(order)
        batches = shuffle.items_at(positions_in([window]))
        if is_scattered:
            batches = self._scattering.batches_at(batches, window.key, run)
        batches = _shuffle_within(table.bucket[batches], batches, derive(window_key, _BATCH_ORDER))
        buckets = table.bucket[batches]
        counts = table.sample_count[batches]

        samples = ranges(table.first_sample[batches], counts)
        if is_scattered:
            samples = self._scattering.samples_at(samples, window.key, run)
        sample_buckets = np.repeat(buckets, counts)
        samples = _shuffle_within(sample_buckets, samples, derive(window_key, _SAMPLE_ORDER))
        starts = starts_of(counts)[:-1]
        sizes = np.minimum(counts, table.batch_sizes[buckets])

        if order.places_per_step:
            delivery = _assign_batches(buckets, self._preferred_buckets(order, window, buckets))
        else:
            delivery = np.argsort(derive(derive(window_key, _BUCKET_ORDER), batches))
        sizes = sizes[delivery]
        return self._contents(sizes, samples[ranges(starts[delivery], sizes)])

    def _preferred_buckets(self, order: Order, window: Pool, buckets: Ints) -> Ints:
        """Return a bucket for each place of a window, the same on all ranks of that place's step.

        Ranks whose batches are from one bucket take about equally long for the step.
        """
        steps = (window.clock + np.arange(window.size)) // order.places_per_step
        key = derive(np.array([window.key], np.uint64), _BUCKET_ORDER)
        if not order.sliced:
            return _buckets_by_whole_steps(buckets, steps, order.places_per_step, key)
        # Each rank sees only its own window, so all follow one low-discrepancy sequence: the
        # multiples of the golden ratio, put through the buckets' cumulative shares.
        cumulative = self._table.batch_counts.cumsum() / len(self._table.bucket)
        quantiles = (int(key[0]) / 2**64 + steps * _GOLDEN_RATIO) % 1
        return cumulative[:-1].searchsorted(quantiles, "right")


def _is_scattered(order: Order) -> bool:
    return order.sizes.run > 0 and order.sliced and not order.sequential


def _shuffle_within(buckets: Ints, values: Ints, key: Hashes) -> Ints:
    """Sort distinct values by their buckets, and randomly within each bucket."""
    return values[np.lexsort((derive(key, values), buckets))]


def _buckets_by_whole_steps(buckets: Ints, steps: Ints, ranks: int, key: Hashes) -> Ints:
    """Return a bucket for each place of a window that all ranks see alike.

    Each bucket gets as many whole steps as it can fill. The remainders of neighbouring buckets
    share the other steps.
    """
    counts = np.bincount(buckets)
    in_whole_steps = np.repeat(np.arange(len(counts)), counts // ranks * ranks)
    remainders = np.repeat(np.arange(len(counts)), counts % ranks)
    # The steps get those in a random order, but a step that the window has only in part comes last.
    first, lengths = runs(steps)
    order = np.lexsort((derive(key, steps[first]), lengths < ranks))
    preferred = np.empty(len(buckets), np.int64)
    preferred[ranges(first[order], lengths[order])] = np.concatenate([in_whole_steps, remainders])
    return preferred


def _assign_batches(buckets: Ints, preferred: Ints) -> Ints:
    """Return a batch for each place: one of its preferred bucket, or else of a near one.

    Args:
        buckets: The bucket of each batch, sorted.
        preferred: The bucket that each place prefers.
    """
    bucket_count = max(buckets[-1], preferred.max()) + 1
    supply = np.bincount(buckets, minlength=bucket_count)
    demand = np.bincount(preferred, minlength=bucket_count)
    matches = np.minimum(supply, demand)
    places = stable_order(preferred)
    matched_batches = ranges(starts_of(supply)[:-1], matches)
    matched_places = ranges(starts_of(demand)[:-1], matches)

    assigned = np.empty_like(places)
    assigned[places[matched_places]] = matched_batches
    # The others are paired in the order of their buckets.
    unmatched_batches = np.delete(np.arange(len(buckets)), matched_batches)
    assigned[np.delete(places, matched_places)] = unmatched_batches
    return assigned
