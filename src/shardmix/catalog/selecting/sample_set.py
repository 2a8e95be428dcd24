"""Says which of a catalog's samples a subset has: all of them, listed ones, or runs of another set.

A sample has two numbers. Its *stored number* is its place in the catalog, and its plain *number* is
its place in the set. The plan counts in the latter.
"""

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from shardmix.catalog.catalog import Catalog
from shardmix.util.arrays import Bools, Ints, find_runs, places_by_value, starts_of

_ANY_TOTAL = 2**62  # above all numbers
_MOST_COPIED_RUNS = 2**12  # of one set
_AT_ONCE = 2**20  # samples are hashed or listed, which bounds the temporary arrays


@dataclass(frozen=True, eq=False)
class Runs:
    """A set of numbers, as rising runs of consecutive ones. No run is empty or touches the next.

    Attributes:
        firsts: Each run's first number.
        starts: How many numbers the runs before each one have, followed by the total.
    """

    firsts: Ints
    starts: Ints

    @classmethod
    def of(cls, firsts: Ints, stops: Ints) -> "Runs":
        """Make the set of some rising ranges that do not overlap. They may be empty, or touch."""
        is_filled = stops > firsts
        firsts, stops = firsts[is_filled], stops[is_filled]
        is_apart = np.ones(len(firsts) + 1, bool)
        is_apart[1:-1] = firsts[1:] > stops[:-1]
        firsts, stops = firsts[is_apart[:-1]], stops[is_apart[1:]]
        return cls(firsts.astype(np.int64, copy=False), starts_of(stops - firsts))

    @classmethod
    def where(cls, mask: Bools, first: int = 0) -> "Runs":
        """Make the set of the places at which a mask is true, counted from `first`."""
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)) + first
        return cls.of(edges[::2], edges[1::2])

    @classmethod
    def joined(cls, parts: Sequence["Runs"]) -> "Runs":
        """Unite some sets, of which each lies above the one before it."""
        none = np.empty(0, np.int64)
        firsts = np.concatenate([none, *(part.firsts for part in parts)])
        stops = np.concatenate([none, *(part.stops for part in parts)])
        return cls.of(firsts, stops)

    @classmethod
    def united(cls, firsts: Ints, stops: Ints) -> "Runs":
        """Make the set of some ranges, which may be in any order, and overlap."""
        order = np.argsort(firsts, kind="stable")
        reach = np.maximum.accumulate(stops[order])
        firsts = firsts[order]
        firsts[1:] = np.maximum(firsts[1:], reach[:-1])
        return cls.of(firsts, reach)

    @classmethod
    def of_gaps(cls, gaps: Ints, lengths: Ints) -> "Runs":
        """Undo `as_gaps`."""
        stops = np.cumsum(gaps + lengths)
        return cls.of(stops - lengths, stops)

    def as_gaps(self) -> tuple[Ints, Ints]:
        """Return the gap before each run, and its length. Such numbers compress well."""
        return self.firsts - np.append(0, self.stops)[:-1], np.diff(self.starts)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the numbers."""
        return xxh3_64_hexdigest(np.concatenate([self.firsts, self.starts], dtype="<i8").data)

    @property
    def stops(self) -> Ints:
        """The number after each run's last."""
        return self.firsts + np.diff(self.starts)

    @property
    def size(self) -> int:
        """How many numbers all runs have."""
        return int(self.starts[-1])

    def complement(self, total: int) -> "Runs":
        """Return the other numbers from 0 up to `total`."""
        return Runs.of(np.append(0, self.stops), np.append(self.firsts, total))

    def plus(self, *others: "Runs") -> "Runs":
        """Return the numbers that are in this set or in any of the others."""
        firsts = np.concatenate([runs.firsts for runs in (self, *others)])
        return Runs.united(firsts, np.concatenate([runs.stops for runs in (self, *others)]))

    def without(self, other: "Runs") -> "Runs":
        """Return those of the numbers that another set lacks."""
        return self.complement(_ANY_TOTAL).plus(other).complement(_ANY_TOTAL)

    def within(self, other: "Runs") -> "Runs":
        """Return those of the numbers that another set has too."""
        return self.without(other.complement(_ANY_TOTAL))

    def among(self, other: "Runs") -> "Runs":
        """Return the places in another set of those of the numbers that it has too."""
        return Runs.of(other.count_below(self.firsts), other.count_below(self.stops))

    def at(self, places: Ints) -> Ints:
        """Return the numbers at some places of the rising set."""
        run, place_in_run = find_runs(self.starts, places)
        return self.firsts[run] + place_in_run

    def count_below(self, bounds: Ints) -> Ints:
        """Return how many of the numbers lie below each bound."""
        if not self.size:
            return np.zeros_like(bounds)
        run = np.maximum(self.firsts.searchsorted(bounds, "right") - 1, 0)
        before = self.starts[run]
        return np.clip(before + bounds - self.firsts[run], before, self.starts[run + 1])

    def contains(self, numbers: Ints) -> Bools:
        """Tell for each number whether it is in the set."""
        return self.count_below(numbers + 1) > self.count_below(numbers)


@dataclass(frozen=True, eq=False)
class SampleSet(ABC):
    """Samples of one catalog that are mixed as one subset. Their stored numbers never fall.

    Attributes:
        counts: How many each shard has. Unless `is_whole`, shards that have none are left out.
        entries_per_sample: How many times a stored sample stands in the set, on average. Only
            `expand` makes that more than once, and each entry is then a sample of the set.
    """

    counts: Ints
    entries_per_sample: float = field(default=1.0, kw_only=True)

    is_whole = False  # whether they are all of the catalog's, so that both numbers are the same

    @abstractmethod
    def stored(self, samples: Ints) -> Ints:
        """Turn numbers among these samples into stored numbers."""

    @abstractmethod
    def count_below(self, bounds: Ints) -> Ints:
        """Return how many of these samples lie before each of some stored numbers."""

    @abstractmethod
    def in_shards(self, catalog: Catalog, shards: Ints) -> "SampleSet":
        """Return the set that a catalog of only these rising shards would have."""

    @abstractmethod
    def hashed_parts(self) -> Iterable[NDArray[Any]]:
        """Return the integers that tell this set from others. Saved states depend on them."""

    @functools.cached_property
    def digest(self) -> str:
        """A short hash of which samples these are, which states record."""
        hashed = hashlib.blake2b(digest_size=3)
        for numbers in self.hashed_parts():
            for start in range(0, len(numbers), _AT_ONCE):
                hashed.update(np.ascontiguousarray(numbers[start : start + _AT_ONCE], "<i8").data)
        return hashed.hexdigest()

    @functools.cached_property
    def size(self) -> int:
        """How many samples there are."""
        return int(self.counts.sum())

    def counts_in(self, catalog: Catalog) -> Ints:
        """Return how many of these samples each shard of their catalog has, even if none."""
        return np.diff(self.count_below(catalog.starts))

    def of_shard(self, catalog: Catalog, shard: int) -> Ints:
        """Return the stored numbers of these samples in one shard of their catalog."""
        first, stop = self.count_below(catalog.starts[shard : shard + 2]).tolist()
        return self.stored(np.arange(first, stop))

    def lowest(self, count: int) -> Ints:
        """Return the lowest stored numbers, up to so many, in any order."""
        return self.stored(np.arange(min(count, self.size)))

    def as_array(self, catalog: Catalog) -> NDArray[Any]:
        """Return all stored numbers in a narrow type. That takes memory for each sample."""
        array = np.empty(self.size, np.min_scalar_type(catalog.starts[-1]))
        for start in range(0, self.size, _AT_ONCE):
            stop = min(start + _AT_ONCE, self.size)
            array[start:stop] = self.stored(np.arange(start, stop))
        return array

    def within(self, runs: Runs, catalog: Catalog) -> "SampleRuns":
        """Return those of these samples whose stored numbers are in some runs."""
        return SampleRuns.of(self, self._numbers_in(runs), catalog)

    def without(self, runs: Runs, catalog: Catalog) -> "SampleRuns":
        """Return those of these samples whose stored numbers are not in some runs."""
        return SampleRuns.of(self, self._numbers_in(runs).complement(self.size), catalog)

    def _numbers_in(self, runs: Runs) -> Runs:
        """Turn runs of stored numbers into runs of numbers among these samples."""
        if self.size < len(runs.firsts):  # as for each of thousands of values of a `split_by`
            return Runs.where(runs.contains(self.stored(np.arange(self.size))))
        return Runs.of(self.count_below(runs.firsts), self.count_below(runs.stops))


@dataclass(frozen=True, eq=False)
class AllSamples(SampleSet):
    """Every sample of a catalog."""

    is_whole = True

    def stored(self, samples: Ints) -> Ints:
        return samples

    def count_below(self, bounds: Ints) -> Ints:
        return bounds

    def in_shards(self, catalog: Catalog, shards: Ints) -> "AllSamples":
        return AllSamples(self.counts[shards])

    def hashed_parts(self) -> Iterable[NDArray[Any]]:
        return [self.counts]


@dataclass(frozen=True, eq=False)
class ListedSamples(SampleSet):
    """Samples with an array of their stored numbers.

    Batches from buckets list theirs bucket by bucket. They then rise only within a bucket, and
    `count_below` does not hold, nor any method that goes by shards or runs.

    Attributes:
        numbers: The stored numbers, in a type that also holds the catalog's total.
        entries: Which entry of its sample each is, if a sample's entries lie in several buckets.
    """

    numbers: NDArray[Any]
    entries: NDArray[Any] | None = field(default=None, kw_only=True)

    @classmethod
    def of(cls, numbers: NDArray[Any], catalog: Catalog) -> "ListedSamples":
        """Make the set of some rising stored numbers."""
        counts = np.diff(_count_below(numbers, catalog.starts))
        return cls(counts[counts > 0], numbers)

    def stored(self, samples: Ints) -> Ints:
        return self.numbers[samples].astype(np.int64)

    def count_below(self, bounds: Ints) -> Ints:
        return _count_below(self.numbers, bounds)

    def in_shards(self, catalog: Catalog, shards: Ints) -> "ListedSamples":
        shard, index = find_runs(catalog.starts, self.numbers)
        new_starts = np.full(len(catalog.rows), -1)
        new_starts[shards] = starts_of(catalog.rows["count"][shards])[:-1]
        numbers = (new_starts[shard] + index)[new_starts[shard] >= 0]
        counts = self.counts_in(catalog)[shards]
        return ListedSamples(counts[counts > 0], numbers)

    def hashed_parts(self) -> Iterable[NDArray[Any]]:
        return [self.numbers] if self.entries is None else [self.numbers, self.entries]

    def lowest(self, count: int) -> Ints:
        lowest = self.numbers if self.size <= count else np.partition(self.numbers, count)[:count]
        return lowest.astype(np.int64)

    def as_array(self, catalog: Catalog) -> NDArray[Any]:
        return self.numbers


def _count_below(numbers: NDArray[Any], bounds: Ints) -> Ints:
    """Search in a narrow array. Given bounds of a wider type, numpy would copy all of it."""
    return numbers.searchsorted(bounds.astype(numbers.dtype))


@dataclass(frozen=True, eq=False)
class SampleRuns(SampleSet):
    """Some runs of another set's samples. It takes memory for each run, and none for each sample.

    Attributes:
        base: The other set.
        runs: The numbers that these samples have there.
    """

    base: SampleSet
    runs: Runs

    @classmethod
    def of(cls, base: SampleSet, runs: Runs, catalog: Catalog) -> "SampleRuns":
        """Make the set of the samples that have these numbers in `base`."""
        counts = np.diff(runs.count_below(base.count_below(catalog.starts)))
        return cls(counts[counts > 0], base, runs)

    def stored(self, samples: Ints) -> Ints:
        return self.base.stored(self.runs.at(samples))

    def count_below(self, bounds: Ints) -> Ints:
        return self.runs.count_below(self.base.count_below(bounds))

    def in_shards(self, catalog: Catalog, shards: Ints) -> "SampleRuns":
        shard_starts = self.base.count_below(catalog.starts)
        kept = Runs.of(shard_starts[shards], shard_starts[shards + 1])
        runs = self.runs.among(kept)
        counts = self.counts_in(catalog)[shards]
        return SampleRuns(counts[counts > 0], self.base.in_shards(catalog, shards), runs)

    def hashed_parts(self) -> Iterable[NDArray[Any]]:
        separator = np.array([-1])
        return [*self.base.hashed_parts(), separator, self.runs.firsts, self.runs.starts]


class SampleSetTable:
    """Does `SampleSet.stored` for the samples of many sets at once.

    The runs of all sets are searched together, so that hundreds of subsets with a hold-out cost
    about as much as one. A set with very many runs keeps its own, which workers share.
    """

    def __init__(self, sets: Sequence[SampleSet]) -> None:
        self._bases: list[SampleSet] = []  # what is left to do for each set after the runs
        all_runs = []
        for samples in sets:
            if isinstance(samples, SampleRuns) and len(samples.runs.firsts) <= _MOST_COPIED_RUNS:
                self._bases.append(samples.base)
                all_runs.append(samples.runs)
            else:
                self._bases.append(samples)
                all_runs.append(Runs(np.zeros(1, np.int64), np.array([0, samples.size])))
        self._has_runs = any(base is not samples for base, samples in zip(self._bases, sets))
        self._has_partial_base = np.array([not base.is_whole for base in self._bases])
        self._set_starts = starts_of([runs.size for runs in all_runs])
        self._run_starts = starts_of(np.concatenate([np.diff(runs.starts) for runs in all_runs]))
        self._run_firsts = np.concatenate([runs.firsts for runs in all_runs])

    def stored(self, set_numbers: Ints, samples: Ints) -> Ints:
        """Return the stored numbers of some samples, given the set that each is numbered in."""
        if self._has_runs:
            run, place = find_runs(self._run_starts, self._set_starts[set_numbers] + samples)
            samples = self._run_firsts[run] + place
        if not self._has_partial_base.any():
            return samples
        samples = samples.copy()
        partial = np.flatnonzero(self._has_partial_base[set_numbers])
        for number, positions in places_by_value(set_numbers[partial]):
            rows = partial[positions]
            samples[rows] = self._bases[number].stored(samples[rows])
        return samples
