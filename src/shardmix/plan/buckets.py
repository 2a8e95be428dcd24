"""Subsets whose every batch is from one bucket, and whose buckets are read together.

The plan takes such a subset's batches for its samples. Each bucket is cut into batches in stored order, and all batches
are lined up by where they end. A block of that line is then one stretch of the shards, with all its buckets, and a pass
gives every sample once. What a batch really holds is dealt anew in each shuffle window, from all of its bucket there.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from shardmix.plan.randomness import derive
from shardmix.plan.shuffle import Shuffle, Stretch, window_of
from shardmix.plan.spec import SubsetSpec
from shardmix.util.arrays import Ints, ceil_div, ranges, runs, stable_order, starts_of

_OF_SAMPLES, _OF_BATCHES, _OF_WISHES = range(3)  # what the keys of a window are for
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True, eq=False)
class BucketedBatches:
    """A subset's batches. Its samples are numbered bucket by bucket, and within each in stored order."""

    starts: Ints  # each bucket's first sample, and then the total
    batch_sizes: Ints  # by bucket
    bucket: Ints  # by batch, as are the next two
    first: Ints
    held: Ints  # its samples. Under drop_last, the last batch of a bucket holds those too that do not fit
    ends: Ints  # the stored number of its last sample

    @classmethod
    def of(
        cls, stored: NDArray[Any], starts: Ints, batch_sizes: Ints, drop_last: bool
    ) -> "BucketedBatches":
        """`stored` has each sample's number in stored order."""
        sizes = np.diff(starts)
        batches = sizes // batch_sizes if drop_last else ceil_div(sizes, batch_sizes)
        bucket, nth = np.repeat(np.arange(len(sizes)), batches), ranges(0, batches)
        first = starts[bucket] + nth * batch_sizes[bucket]
        held = np.where(nth + 1 == batches[bucket], starts[bucket + 1] - first, batch_sizes[bucket])
        ends = stored[first + held - 1].astype(np.int64)
        order = np.argsort(ends)
        return cls(starts, batch_sizes, bucket[order], first[order], held[order], ends[order])

    @functools.cached_property
    def batches_in_buckets(self) -> Ints:
        return np.bincount(self.bucket, minlength=len(self.batch_sizes))

    @functools.cached_property
    def delivered(self) -> Ints:
        """The samples that a pass gives of each bucket."""
        return np.minimum(np.diff(self.starts), self.batches_in_buckets * self.batch_sizes)

    def bucket_of(self, sample: int) -> int:
        return int(self.starts.searchsorted(sample, "right")) - 1

    def samples_in(self, batch: int) -> Ints:
        """Without a shuffle."""
        return self.first[batch] + np.arange(
            min(self.held[batch], self.batch_sizes[self.bucket[batch]])
        )


class Spot(NamedTuple):
    """Where a draw falls in the order of its pass. All but `place` is the same for a whole stretch of a slice."""

    key: int  # of the pass
    window: int  # 0 if the pass is not sliced, and so is one window
    block: int
    sequential: bool
    start: int  # of the stretch in the pass
    length: int
    phase: int  # a clock at the stretch's start, on which the ranks of a step agree
    stride: int  # the places that one step takes of the stretch, or 0 if the ranks share no draws
    place: int

    @classmethod
    def unsliced(cls, key: int, size: int, phase: int, stride: int, place: int) -> "Spot":
        return cls(key, 0, 1, False, 0, size, phase, stride, place)


class Dealer:
    """Deals the samples of one subset's windows to their batches. It keeps the `windows` that it has last dealt."""

    def __init__(self, subset: SubsetSpec, batches: BucketedBatches, windows: int) -> None:
        self._subset, self.batches = subset, batches
        self._dealt: LRUCache[tuple[Spot, int], list[Ints]] = LRUCache(windows)
        self._shuffles: LRUCache[tuple[int, int, bool], Shuffle] = LRUCache(2)

    def samples_at(self, spot: Spot) -> Ints:
        first, size = map(int, window_of(spot.place, spot.length, spot.window or spot.length))
        name = spot._replace(place=first), size
        if name not in self._dealt:
            self._dealt[name] = self._deal(*name)
        return self._dealt[name][spot.place - first]

    def _deal(self, spot: Spot, size: int) -> list[Ints]:
        """The batches of the window that starts at `spot`, in their order."""
        own, keys = self.batches, derive(np.array([spot.key], np.uint64), spot.start + spot.place)
        batches = self._batches_in(spot, size)
        batches = batches[
            np.lexsort((derive(derive(keys, _OF_BATCHES), batches), own.bucket[batches]))
        ]
        bucket, held = own.bucket[batches], own.held[batches]
        samples = ranges(own.first[batches], held)
        samples = samples[
            np.lexsort((derive(derive(keys, _OF_SAMPLES), samples), np.repeat(bucket, held)))
        ]
        starts = starts_of(held)[:-1]
        stops = starts + np.minimum(held, own.batch_sizes[bucket])
        if spot.stride:
            order = _granted(bucket, self._wished(spot, bucket))
        else:
            order = np.argsort(derive(derive(keys, _OF_WISHES), batches))
        return [
            samples[start:stop]
            for start, stop in zip(starts[order].tolist(), stops[order].tolist())
        ]

    def _batches_in(self, spot: Spot, size: int) -> Ints:
        if not spot.window:
            return np.arange(size)
        if (sizes := (spot.window, spot.block, spot.sequential)) not in self._shuffles:
            self._shuffles[sizes] = Shuffle(
                [self._subset], [sizes[:2]], np.array([spot.sequential])
            )
        shuffle, subset, keys = (
            self._shuffles[sizes],
            np.zeros(size, np.int64),
            np.full(size, spot.key, np.uint64),
        )
        stretch = Stretch(
            np.full(size, spot.start), np.full(size, spot.length), spot.place + np.arange(size)
        )
        return shuffle.samples(subset, keys, stretch)

    def _wished(self, spot: Spot, bucket: Ints) -> Ints:
        """For each place of a window, the bucket that the other ranks of its step wish for too."""
        steps = (spot.phase + spot.place + np.arange(len(bucket))) // spot.stride
        keys = derive(np.array([spot.key], np.uint64), _OF_WISHES)
        if spot.window:  # each rank sees only its own window, so all follow one even sequence
            shares = self.batches.batches_in_buckets.cumsum() / len(self.batches.bucket)
            return shares[:-1].searchsorted(
                (int(keys[0]) / 2**64 + steps * _GOLDEN_RATIO) % 1, "right"
            )
        # All see the same window. Whole steps go to the buckets that can fill them, and the rest to neighbours.
        first, lengths = runs(steps)
        counts = np.bincount(bucket)
        whole = np.repeat(np.arange(len(counts)), counts // spot.stride * spot.stride)
        wishes = np.concatenate([whole, np.repeat(np.arange(len(counts)), counts % spot.stride)])
        order = np.lexsort((derive(keys, steps[first]), lengths < spot.stride))
        wished = np.empty_like(wishes)
        wished[ranges(first[order], lengths[order])] = wishes
        return wished


def _granted(bucket: Ints, wished: Ints) -> Ints:
    """For each place, a batch of the bucket that it wishes for, or of a near one. The batches are sorted by bucket."""
    places = stable_order(wished)
    buckets = max(bucket[-1], wished.max()) + 1
    have, want = np.bincount(bucket, minlength=buckets), np.bincount(wished, minlength=buckets)
    met = np.minimum(have, want)
    given, served = ranges(starts_of(have)[:-1], met), ranges(starts_of(want)[:-1], met)
    order = np.empty_like(places)
    order[places[served]] = given
    order[np.delete(places, served)] = np.delete(np.arange(len(bucket)), given)
    return order
