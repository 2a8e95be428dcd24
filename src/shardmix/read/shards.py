"""All shards of a mixture under one numbering, so that readers can handle samples of many subsets together."""

import bisect
import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.errors import ShardmixError
from shardmix.formats.base import OffsetFormat
from shardmix.mixture.mixture import Mixture
from shardmix.plan.plan import Batches, Layout
from shardmix.read.fields import FieldPicker
from shardmix.storage.base import Monitor
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Ints, places_by_value, starts_of


class Shard(NamedTuple):
    """One shard, with all that it takes to read it."""

    catalog: Catalog
    number: int  # in the catalog
    storage: Storage
    picker: FieldPicker

    @property
    def url(self) -> str:
        return self.catalog.url(self.number)

    @property
    def is_local(self) -> bool:
        return self.catalog.is_local(self.number)

    @property
    def samples(self) -> int:
        return int(self.catalog.rows["count"][self.number])

    @property
    def size(self) -> int:
        """Of the file, or -1 if that is not known."""
        return int(self.catalog.rows["size"][self.number])

    @property
    def offset_format(self) -> OffsetFormat:
        assert isinstance(self.catalog.format, OffsetFormat)
        return self.catalog.format

    @property
    def description(self) -> str:
        return self.catalog.describe_shard(self.number)


class ShardTable:
    """Numbers the shards of all catalogs in a row, for the readers of one stream.

    `storages` and `pickers` have an entry for each catalog, and the arrays have one for each subset. Several subsets
    have the same catalog if `split_by` made them.

    The shards of joins have tables of their own, in `joins`: one for the first join of every subset that has one, and
    so on. Given such a `join` number, the subsets are those that have it, with its catalog in place of theirs.
    """

    def __init__(
        self, mixture: Mixture, layout: Layout, monitor: Monitor, join: int | None = None
    ) -> None:
        self.mixture, self.layout, self.monitor, self.settings = (
            mixture,
            layout,
            monitor,
            mixture.settings,
        )
        joins = np.array([len(subset.catalog.read_joins) for subset in mixture.subsets])
        self.table_count = 1 + int(
            joins.max()
        )  # of the stream: the main one, and those of its joins
        self.owners = (
            np.arange(len(joins)) if join is None else np.flatnonzero(joins > join)
        )  # in the mixture
        self.subsets = subsets = [mixture.subsets[number] for number in self.owners]
        if join is not None:
            self.subsets = subsets = [
                replace(own, catalog=own.catalog.read_joins[join].catalog) for own in subsets
            ]
        self.joins = [
            ShardTable(mixture, layout, monitor, own) for own in range(joins.max()) if join is None
        ]
        self.catalogs = catalogs = list(dict.fromkeys(subset.catalog for subset in subsets))
        self.storages = [
            Storage(catalog.storage_options, self.settings, monitor) for catalog in catalogs
        ]
        self.pickers = [
            FieldPicker(self.settings, own.name, own.join, own.format) for own in catalogs
        ]
        numbers = {catalog: number for number, catalog in enumerate(catalogs)}
        self.catalog_of = np.array([numbers[subset.catalog] for subset in subsets])
        self.names = np.array([subset.name for subset in subsets], object)
        # How the samples are reached: by row groups, by scans, by range requests, or else on demand on a local disk.
        self.grouped = np.array([subset.catalog.groups is not None for subset in subsets])
        scanned = [
            layout.is_sequential(own) if join is None else own.catalog.sequential for own in subsets
        ]
        self.sequential = np.array(scanned) & ~self.grouped
        self.remote = np.array([subset.catalog.remote for subset in subsets])
        self.ranged = self.remote & ~(self.grouped | self.sequential)
        self.by_rows = self.grouped | (
            self.sequential & [subset.catalog.format.has_rows for subset in subsets]
        )
        self.buffered = self.grouped | self.sequential | self.ranged
        self.sample_bytes = np.array([subset.catalog.sample_bytes for subset in subsets])
        # These count stored samples, of which a packed row or a batch in the plan `holds` several.
        holds = mixture.spec.holds[self.owners]
        self.sizes = np.array([subset.selected.counts.sum() for subset in subsets])
        sizes = np.array([layout.sizes[subset.name] for subset in subsets]).T
        self.window, self.block = np.ceil(sizes * holds).astype(np.int64)
        # Stored samples for each selected one.
        self.spread = np.array([subset.catalog.starts[-1] for subset in subsets]) / self.sizes
        self.has_gaps = (self.spread > 1) | (
            holds > 1
        )  # between the samples that are read together
        self._first: list[int] = starts_of([len(catalog.rows) for catalog in catalogs]).tolist()
        self._has_buckets = any(len(subset.shown) > 1 for subset in subsets)
        self._selected = any(subset.selected.samples is not None for subset in subsets)

    @property
    def with_joins(self) -> list["ShardTable"]:
        return [self, *self.joins]

    def catalog_number(self, shard: int) -> int:
        return bisect.bisect_right(self._first, shard) - 1

    def first_shard_of(self, catalog: int) -> int:
        return self._first[catalog]

    def __getitem__(self, shard: int) -> Shard:
        catalog = self.catalog_number(shard)
        number = shard - self._first[catalog]
        return Shard(self.catalogs[catalog], number, self.storages[catalog], self.pickers[catalog])

    def url(self, shard: int) -> str:
        return self[shard].url

    def key_prefix(self, shard: int) -> str:
        found = self[shard]
        return found.catalog.key_prefix(found.number)

    def locate(self, batches: Batches) -> tuple[Ints, Ints]:
        """Each planned sample's shard, and its index there."""
        sample = batches.sample
        if self._selected:
            sample = sample.copy()
            for subset, rows in places_by_value(batches.subset):
                sample[rows] = self.subsets[subset].stored(sample[rows])
        return self.locate_stored(batches.subset, sample)

    def locate_stored(self, subset: Ints, sample: Ints) -> tuple[Ints, Ints]:
        """The same for samples that are given by their numbers in their catalogs."""
        shard, index = np.empty_like(sample), np.empty_like(sample)
        for catalog, rows in places_by_value(self.catalog_of[subset]):
            number, index[rows] = self.catalogs[catalog].locate(sample[rows])
            shard[rows] = self._first[catalog] + number
        return shard, index

    def names_in(self, batches: Batches) -> list[str]:
        """Each planned sample's subset, as the user knows it."""
        names = self.names[batches.subset]
        for start, stop in itertools.pairwise(batches.bounds.tolist()) if self._has_buckets else ():
            names[start:stop] = (
                self.subsets[batches.subset[start]].shown_as(batches.sample[start]).name
            )
        return names.tolist()

    def with_shard_name(self, shard: int, error: ShardmixError) -> ShardmixError:
        """The error with the names of the shard and its subset."""
        return type(error)(f"{self[shard].description}: {error}")

    def warn(self, topic: str, message: str) -> None:
        """Warn once of each topic in this mix, however many epochs and workers come across it."""
        self.monitor.warn(f"{self.mixture.opener.id} {topic}", message)

    def tolerate(self, shard: int, error: ShardmixError) -> None:
        """Raise an error about a shard, unless it is damage that is read past. Then warn, once for each shard."""
        self.settings.tolerate(error)
        self.monitor.damaged(self[shard].description, error)

    def tolerate_whole(self, shard: int, fault: ShardmixError) -> None:
        """The same for a fault of the whole shard that has no names yet, and that counting may have warned of."""
        self.settings.tolerate(fault)
        own = self[shard]
        if own.number not in own.catalog.damaged:
            self.tolerate(shard, self.with_shard_name(shard, fault))
