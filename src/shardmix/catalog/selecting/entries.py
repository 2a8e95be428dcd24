"""Applies `expand`, which lets each selected sample stand once for each of its entries.

The result is a `SampleSet` in which a stored number repeats. So the plan, the buckets and the
packing all count entries, and the reader finds that they want the same stored sample.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting import prepared
from shardmix.catalog.selecting.measuring import measure_samples
from shardmix.catalog.selecting.sample_set import SampleSet
from shardmix.catalog.selecting.selection import Selection, about_fields, about_lacking
from shardmix.catalog.selecting.values import Measure, Values, keys_of
from shardmix.catalog.selecting.values.entry_counts import entry_count_of
from shardmix.catalog.selecting.where.conditions import LACKS
from shardmix.config.subset import SubsetSettings
from shardmix.errors import ConfigError, DataError, warn
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Ints, ranges, starts_of
from shardmix.util.text import printable

MOST_ENTRIES = 1_000_000  # of one sample. A larger number is more likely a size or an id
MOST_ENTRIES_OF_A_SUBSET = 2**32 - 1

# These stand in place of a count, as does `LACKS`.
_NOT_A_NUMBER, _NEGATIVE, _FRACTIONAL, _TOO_LARGE = range(LACKS - 1, LACKS - 5, -1)
_PROBLEMS = {
    LACKS: "is missing, or is neither a count nor a list",
    _NOT_A_NUMBER: "is neither a count nor a list",
    _NEGATIVE: "is negative",
    _FRACTIONAL: "is not a whole number",
    _TOO_LARGE: f"is above {MOST_ENTRIES:,}, the most entries that a sample may have",
}


@dataclass(frozen=True, eq=False)
class ExpandedSamples(SampleSet):
    """The entries of another set's samples. It takes memory for each sample, not for each entry.

    Attributes:
        base: The other set.
        starts: The number of the first entry of each of its samples, followed by the total.
    """

    base: SampleSet
    starts: NDArray[Any]

    @classmethod
    def of(cls, base: SampleSet, starts: NDArray[Any], with_entries: int) -> "ExpandedSamples":
        """Make the set, given how many of the samples have any entries."""
        counts: Ints = np.diff(starts[starts_of(base.counts)]).astype(np.int64)
        entries_per_sample = int(starts[-1]) / with_entries if with_entries else 1.0
        return cls(counts[counts > 0], base, starts, entries_per_sample=entries_per_sample)

    def stored(self, samples: Ints) -> Ints:
        # Given numbers of a wider type, numpy would copy all of `starts`.
        narrow = samples.astype(self.starts.dtype)
        return self.base.stored(self.starts.searchsorted(narrow, "right") - 1)

    def count_below(self, bounds: Ints) -> Ints:
        return self.starts[self.base.count_below(bounds)].astype(np.int64)

    def in_shards(self, catalog: Catalog, shards: Ints) -> "ExpandedSamples":
        firsts = self.base.count_below(catalog.starts)
        counts = np.diff(self.starts)[ranges(firsts[shards], np.diff(firsts)[shards])]
        base = self.base.in_shards(catalog, shards)
        return ExpandedSamples.of(base, starts_of(counts), int(np.count_nonzero(counts)))

    def hashed_parts(self) -> Iterable[NDArray[Any]]:
        separator = np.array([-2])
        return [*self.base.hashed_parts(), separator, self.starts]

    def lowest(self, count: int) -> Ints:
        """Each sample counts once here, so that the first samples are not all the same."""
        has_entries = self.starts[1:] > self.starts[:-1]
        return self.base.stored(np.flatnonzero(has_entries)[:count])


def expand(
    catalog: Catalog, selection: Selection, settings: SubsetSettings, storage: Storage
) -> Selection:
    """Return the entries of a selection's samples, or the selection if `expand` is not set."""
    if not settings.expand or not catalog.starts[-1]:
        return selection
    counter = _EntryCounter(catalog, settings, storage)
    bases = list(selection.by_value.values())

    def cache_key() -> object:
        return "entries", counter.identity, [(base.size, base.digest) for base in bases]

    count = functools.partial(counter.count, bases)
    facts, all_starts = prepared.once(catalog.with_joins, storage, cache_key, count)

    path = printable(settings.expand)
    if not any(facts["with_entries"]):
        raise ConfigError(
            f"{catalog.description}: expand leaves no samples, since none has an entry in {path}"
            + about_fields(catalog, storage)
        )
    if lacking := facts["lacking"]:
        warn(about_lacking(catalog, path, lacking, sum(base.size for base in bases)))
        lacking += selection.lacking.get(settings.expand, 0)
        selection = replace(selection, lacking=selection.lacking | {settings.expand: lacking})
    parts = np.split(all_starts, starts_of([base.size + 1 for base in bases])[1:-1])
    expanded = map(ExpandedSamples.of, bases, parts, facts["with_entries"])
    return selection.with_values(dict(zip(selection.by_value, expanded)))


class _EntryCounter:
    """Counts the entries of a catalog's samples, and checks the counts of the selected ones.

    Attributes:
        identity: Says which value is counted, alike in every process.
    """

    def __init__(self, catalog: Catalog, settings: SubsetSettings, storage: Storage) -> None:
        self._catalog = catalog
        self._storage = storage
        self._path = printable(settings.expand)
        self._join_name, value = entry_count_of(settings)
        self._measure = Measure((value,), _as_counts)
        self.identity = self._join_name, value.cache_key

    def count(self, bases: list[SampleSet]) -> prepared.Result:
        """Return facts, and the `ExpandedSamples.starts` of each set, one after the other."""
        catalog = self._catalog
        title = f"Counting the entries of {catalog.description}"
        all_counts = measure_samples(catalog, self._join_name, self._measure, self._storage, title)
        parts = []
        with_entries = []
        lacking = total = 0
        for base in bases:
            counts = all_counts if base.is_whole else all_counts[base.as_array(catalog)]
            self._refuse_unusable(base, counts)
            lacking += int(np.count_nonzero(counts == LACKS))
            counts = np.maximum(counts, 0)
            total += int(counts.sum(dtype=np.int64))
            with_entries.append(int(np.count_nonzero(counts)))
            parts += [np.zeros(1, np.uint32), counts.cumsum(dtype=np.uint32)]
        if total > MOST_ENTRIES_OF_A_SUBSET:
            raise ConfigError(
                f"{catalog.description}: expand gives it {total:,} entries, above the limit "
                f"of {MOST_ENTRIES_OF_A_SUBSET:,}. Check that {self._path} is a count, or divide "
                "the shards among several subsets"
            )
        return {"lacking": lacking, "with_entries": with_entries}, np.concatenate(parts)

    def _refuse_unusable(self, base: SampleSet, counts: NDArray[np.int32]) -> None:
        """Under `on_error: substitute` a lacking value may be a corrupt one, and is let pass."""
        unusable = np.flatnonzero(counts < (LACKS if self._storage.config.tolerant else 0))
        if not len(unusable):
            return
        catalog = self._catalog
        [shard], [index] = catalog.locate(base.stored(unusable[:1]))
        key = keys_of(catalog, int(shard), self._storage)[index]
        problem = f"its {self._path} {_PROBLEMS[int(counts[unusable[0]])]}"
        if len(unusable) > 1:
            problem += f", and {len(unusable) - 1:,} more samples have no usable count either"
        raise DataError(
            f"{catalog.describe_shard(int(shard))}, sample {printable(key)!r}: expand cannot count "
            f"its entries, since {problem}. Correct the data, or leave such samples out by where"
        )


def _as_counts(values: Values) -> NDArray[np.int32]:
    """Return each value as a count, or else the code for what is wrong with it."""
    numbers = values.numbers()
    is_lacking = values.map_distinct(lambda entries: np.array([e is None for e in entries], bool))
    problems = {
        LACKS: is_lacking,
        _NOT_A_NUMBER: np.isnan(numbers),
        _NEGATIVE: numbers < 0,
        _TOO_LARGE: numbers > MOST_ENTRIES,
        _FRACTIONAL: numbers != np.floor(numbers),
    }
    return np.select(list(problems.values()), list(problems), numbers).astype(np.int32)
