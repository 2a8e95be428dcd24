"""Gathers the lengths of a subset's samples, from which buckets and packed rows are made."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting import prepared
from shardmix.catalog.selecting.lengths import Lengths
from shardmix.catalog.selecting.sample_set import SampleSet
from shardmix.catalog.selecting.shard_loop import each_shard
from shardmix.catalog.selecting.values import keys_of
from shardmix.errors import DataError
from shardmix.mixture.items.base import ReportRow
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Floats, Ints
from shardmix.util.processes import cores
from shardmix.util.text import printable

# A shard of documents may have this many nulls, or this share of them if that is more.
_TOLERATED_NULLS = 10
_TOLERATED_NULL_SHARE = 0.05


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

    def added_to(self, row: ReportRow) -> ReportRow:
        """Return a row of the report with these figures."""
        return row | {
            "documents": self.samples,
            "length": self.length,
            "length_per_epoch": self.delivered * row["repeats"],
            "fill": self.fill,
            "padding": self.padding,
            "dropped": self.dropped,
        }


class LengthRules(NamedTuple):
    """What to do about samples that are too long, or have no length."""

    limit: float  # the capacity of a row or a batch
    limit_setting: str  # the setting that gives it, for messages
    too_long: str
    tolerates_nulls: bool  # whether a few samples of a shard may lack a length


def selected_lengths(
    catalog: Catalog, selected: SampleSet, lengths: Lengths, shard: int
) -> tuple[Ints, Floats]:
    """Return the stored numbers and the lengths of a shard's selected samples."""
    stored = selected.of_shard(catalog, shard)
    if selected.is_whole:
        return stored, lengths.of_shard(shard)
    if not len(stored):
        return stored, np.empty(0)
    return stored, lengths.of_shard(shard)[stored - catalog.starts[shard]]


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

    def cached(self, compute: Callable[[], prepared.Result], *purpose: object) -> prepared.Result:
        """Return what `compute` makes of `by_shard`. A large result is made once on each machine.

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

    def by_shard(self) -> Iterator[tuple[Ints, Floats]]:
        """Yield the `selected_lengths` of each shard. A missing length is NaN."""
        title = f"Gathering the lengths of {self.catalog.description}"
        return each_shard(self.catalog, self._load, title, cores())

    def _load(self, shard: int) -> tuple[Ints, Floats]:
        stored, lengths = selected_lengths(self.catalog, self.selected, self.lengths, shard)
        if self.rules.too_long == "error":
            too_long = np.flatnonzero(lengths > self.rules.limit)
            if len(too_long):
                raise self._too_long_error(shard, stored[too_long[0]], lengths[too_long[0]])
        lacking = np.flatnonzero(np.isnan(lengths))
        if len(lacking) and not self._are_nulls(len(lacking), len(lengths), shard):
            self._lost.append(int(stored[lacking[0]]))
        return stored, lengths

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
        key = keys_of(catalog, shard, self._storage)[sample - catalog.starts[shard]]
        return DataError(
            f"{catalog.describe_shard(shard)}, sample {printable(key)!r}: its length is "
            f"{length:g}, above {self.rules.limit_setting} ({self.rules.limit:g}). Raise that, or "
            "set too_long: drop"
        )
