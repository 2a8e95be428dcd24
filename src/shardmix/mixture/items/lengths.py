"""Gathers the lengths of a subset's samples, from which buckets and packed rows are made."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting import prepared
from shardmix.catalog.selecting.lengths import Lengths
from shardmix.catalog.selecting.sample_set import SampleSet
from shardmix.catalog.selecting.shard_loop import each_of
from shardmix.catalog.selecting.values.lookup import key_of
from shardmix.errors import DataError
from shardmix.mixture.items.base import ReportRow
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Floats, Ints, ceil_div
from shardmix.util.processes import cores
from shardmix.util.text import printable

# A shard of documents may have this many nulls, or this share of them if that is more.
_TOLERATED_NULLS = 10
_TOLERATED_NULL_SHARE = 0.05

# The most samples of a `Part`. Groups of packed documents end with it, so this decides the order.
_PART_SAMPLES = 2**18


class LengthTotals(NamedTuple):
    """What came of putting a subset's samples into buckets or rows."""

    samples: int  # how many are in them
    lacking: int  # how many were left out for want of a length
    dropped: int  # how many were left out by `too_long` or `drop_last`
    length: float  # the total length of those that are in them
    delivered: float  # the part of that length which one pass delivers
    fill: float
    padding: float
    # The stored number of the first sample that lacks a length and must not be left out unasked.
    first_lost: int | None
    no_target: int = 0  # how many chats were left out since nothing of them would be trained on

    def added_to(self, row: ReportRow) -> ReportRow:
        """Return a row of the report with these figures."""
        return row | {
            "documents": self.samples,
            "length": self.length,
            "length_per_epoch": self.delivered * row["repeats"],
            "fill": self.fill,
            "padding": self.padding,
            "dropped": self.dropped,
            "no_target": self.no_target,
        }


class LengthRules(NamedTuple):
    """What to do about samples that are too long, or have no length."""

    limit: float  # the capacity of a row or a batch
    limit_setting: str  # the setting that gives it, for messages
    too_long: str
    tolerates_nulls: bool  # whether a few samples of a shard may lack a length


class Part(NamedTuple):
    """Samples of one shard whose lengths are held together, by their numbers in the selection."""

    shard: int
    first: int
    stop: int


class PartLengths(NamedTuple):
    """The lengths of a `Part`."""

    shard: int
    stored: Ints  # the samples' stored numbers
    lengths: Floats  # NaN for a sample that has none


def parts_of(catalog: Catalog, selected: SampleSet, shards: Ints | None = None) -> list[Part]:
    """Divide the selected samples of some shards, or of all, into parts.

    A shard is one part, unless it lists its lengths. It may then be of any size.
    """
    shard_starts = selected.count_below(catalog.starts).tolist()
    parts = []
    for shard in range(len(catalog.rows)) if shards is None else shards.tolist():
        first, stop = shard_starts[shard : shard + 2]
        count = ceil_div(stop - first, _PART_SAMPLES) if catalog.format.lists_lengths else 1
        count = max(1, count)
        edges = [first + (stop - first) * nth // count for nth in range(count + 1)]
        parts += [Part(shard, *bounds) for bounds in itertools.pairwise(edges)]
    return parts


def read_part(selected: SampleSet, lengths: Lengths, part: Part) -> PartLengths:
    """Load the lengths of a part's samples."""
    samples = np.arange(part.first, part.stop)
    stored = selected.stored(samples)
    if not (len(stored) or selected.is_whole):
        return PartLengths(part.shard, stored, np.empty(0))
    return PartLengths(part.shard, stored, lengths.of_selected(selected, samples, part.shard))


class LengthScan:
    """Goes through the lengths of one subset's samples, and caches what is computed from them."""

    def __init__(
        self,
        catalog: Catalog,
        selected: SampleSet,
        lengths: Lengths,
        rules: LengthRules,
        storage: Storage,
    ) -> None:
        self.catalog = catalog
        self.selected = selected
        self.lengths = lengths
        self.rules = rules
        self._storage = storage
        self._lost: list[int] = []  # for each shard with lost samples, the stored number of one

    @property
    def differs_by_entry(self) -> bool:
        """Whether the entries of one sample may have different lengths."""
        return self.selected.entries_per_sample > 1 and self.lengths.source.is_by_entry

    def cached(self, compute: Callable[[], prepared.Result], *purpose: object) -> prepared.Result:
        """Return what `compute` makes of `by_part`. A large result is made once on each machine.

        The facts gain `refused_lacks`, a list with `LengthTotals.first_lost` if there is one.

        Args:
            compute: Returns facts that fit in JSON, and an array.
            purpose: All else that the result depends on, as part of the cache key.
        """

        def cache_key() -> tuple[object, ...]:
            paths = [(join, value.cache_key) for join, value in self.lengths.values.items()]
            size = self.selected.size
            rules = self.rules
            return paths, rules.limit, rules.too_long, size, self.selected.digest, *purpose

        def compute_with_lost() -> prepared.Result:
            facts, array = compute()
            return facts | {"refused_lacks": sorted(self._lost)[:1]}, array

        return prepared.once(self.catalog.with_joins, self._storage, cache_key, compute_with_lost)

    def by_part(self) -> Iterator[PartLengths]:
        """Yield the lengths of the selected samples, a shard or a part of one at a time."""
        title = f"Gathering the lengths of {self.catalog.description}"
        parts = parts_of(self.catalog, self.selected)
        return each_of(self.catalog, self._load, parts, title, cores())

    def _load(self, part: Part) -> PartLengths:
        shard, stored, lengths = read_part(self.selected, self.lengths, part)
        if self.rules.too_long == "error":
            too_long = np.flatnonzero(lengths > self.rules.limit)
            if len(too_long):
                raise self._too_long_error(shard, stored[too_long[0]], lengths[too_long[0]])
        lacking = np.flatnonzero(np.isnan(lengths))
        if len(lacking) and not self._are_nulls(len(lacking), len(lengths), shard):
            self._lost.append(int(stored[lacking[0]]))
        return PartLengths(shard, stored, lengths)

    def _are_nulls(self, lacking: int, selected: int, shard: int) -> bool:
        """Return whether so many of a shard's selected samples may be left out unasked.

        A few rows of a table of texts are often null, and hold no tokens. More than a few mean that
        the text is stored under another name.
        """
        if not self.rules.tolerates_nulls or lacking == self.catalog.rows["count"][shard]:
            return False
        return lacking <= max(_TOLERATED_NULLS, _TOLERATED_NULL_SHARE * selected)

    def _too_long_error(self, shard: int, sample: int, length: float) -> DataError:
        catalog = self.catalog
        key = key_of(catalog, shard, int(sample - catalog.starts[shard]), self._storage)
        return DataError(
            f"{catalog.describe_shard(shard)}, sample {printable(key)!r}: its length is "
            f"{length:g}, above {self.rules.limit_setting} ({self.rules.limit:g}). Raise that, or "
            "set too_long: drop"
        )
