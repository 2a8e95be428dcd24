"""Numbers all shards of a mixture, so that samples of many subsets can be handled together."""

import bisect
import enum
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting.lengths import Lengths
from shardmix.catalog.selecting.sample_set import SampleSetTable
from shardmix.errors import ShardmixError
from shardmix.formats.base import OffsetFormat
from shardmix.mixture.items.expanding import Expander
from shardmix.mixture.mixture import Mixture
from shardmix.plan.plan import Batches, Layout
from shardmix.read.fields import FieldPicker
from shardmix.storage.base import Monitor
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Bools, Ints, IntsLike, find_runs, places_by_value, starts_of

_INDEX_BITS = 32


def sample_ids(shard: IntsLike, index: IntsLike) -> Any:
    """Return one number for each stored sample. The numbers rise in stored order."""
    return shard << _INDEX_BITS | index


def shard_of(ids: IntsLike) -> Any:
    return ids >> _INDEX_BITS


def index_of(ids: IntsLike) -> Any:
    """Return each sample's index in its shard."""
    return ids & (2**_INDEX_BITS - 1)


class Access(enum.IntEnum):
    """The way in which a shard's samples are reached."""

    LOCAL = 0
    """By the index, straight from a local disk."""

    RANGES = 1
    """By the index, with range requests."""

    SEQUENTIAL = 2
    """By a cursor from the shard's start."""

    SECTIONS = 3
    """By a cursor from the nearest entry point, such as the start of a row group."""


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
        """The file's length, or -1 if that is not known."""
        return int(self.catalog.rows["size"][self.number])

    @property
    def offset_format(self) -> OffsetFormat:
        return self.catalog.format.as_offset_format()

    @property
    def description(self) -> str:
        return self.catalog.describe_shard(self.number)


class ShardTable:
    """Numbers the shards of all catalogs in a row, those of joins included.

    A source is a subset together with one catalog that it reads. The first sources are the subsets
    with their own catalogs, under the subsets' numbers. One source for each join of each subset
    follows. The subsets that `split_by` makes share their catalogs.

    Attributes:
        catalogs: The distinct catalogs. `storages`, `pickers` and the next three have an entry for
            each.
        alike: The first catalog that has the same format and picks the same fields.
        picks_fields: Whether the setting `fields` applies to it.
        scans_in_pool: Whether a pool of threads moves its cursors, and not the fetcher's own.
        join_sources: For the first join of every subset, then the second and so on, an array with
            each subset's source, or -1.
        subset_of: Each source's subset. The following arrays have an entry for each source too.
        catalog_of: Its catalog.
        access: Its `Access`.
        names_files: Whether its rows name loose files.
        sample_bytes: What one of its samples is expected to take in memory.
        entries: How many times a pass delivers each of its samples. That is 1 without `expand`.
        sizes: How many stored samples it has selected.
        spread: How many stored samples there are for each selected one.
        window: The stored samples in one of its shuffle windows.
        block: The same in one of its blocks.
        has_gaps: Whether unwanted samples lie between those that are read together.
        window_span: For each catalog, the most stored samples that a window is spread over.
    """

    def __init__(self, mixture: Mixture, layout: Layout, monitor: Monitor) -> None:
        self.mixture = mixture
        self.layout = layout
        self.monitor = monitor
        self.settings = mixture.settings
        self.subsets = mixture.subsets
        self.names = np.array([subset.name for subset in self.subsets], object)
        source_catalogs = self._list_sources()
        self._number_catalogs(source_catalogs)
        self._describe_sources(source_catalogs)
        self._has_joint_values = any(len(subset.shown) > 1 for subset in self.subsets)
        self._selected = SampleSetTable([subset.selected for subset in self.subsets])
        self.reports_entries = any(subset.expand for subset in self.settings.subsets.values())

    def _list_sources(self) -> list[Catalog]:
        """Number the sources, and return the catalog of each."""
        catalogs = [subset.catalog for subset in self.subsets]
        subset_of = list(range(len(self.subsets)))
        most_joins = max(len(catalog.read_joins) for catalog in catalogs)
        self.join_sources = [np.full(len(self.subsets), -1) for _ in range(most_joins)]
        for number, subset in enumerate(self.subsets):
            for sources, join in zip(self.join_sources, subset.catalog.read_joins):
                sources[number] = len(catalogs)
                catalogs.append(join.catalog)
                subset_of.append(number)
        self.subset_of = np.array(subset_of)
        return catalogs

    def _number_catalogs(self, source_catalogs: list[Catalog]) -> None:
        self.catalogs = list(dict.fromkeys(source_catalogs))
        numbers = {catalog: number for number, catalog in enumerate(self.catalogs)}
        self.catalog_of = np.array([numbers[catalog] for catalog in source_catalogs])
        self._first_shards = starts_of([len(catalog.rows) for catalog in self.catalogs])
        self._first_shard_list: list[int] = self._first_shards.tolist()
        self.storages: list[Storage] = []
        self.pickers: list[FieldPicker] = []
        first_alike: dict[object, int] = {}
        alike = []
        for number, catalog in enumerate(self.catalogs):
            picker = FieldPicker(self.settings, catalog.name, catalog.join, catalog.format)
            self.pickers.append(picker)
            self.storages.append(Storage(catalog.storage_options, self.settings, self.monitor))
            alike.append(first_alike.setdefault((catalog.format, picker.identity), number))
        self.alike = np.array(alike)
        self.picks_fields = np.array([bool(picker.choices) for picker in self.pickers])
        formats = [catalog.format for catalog in self.catalogs]
        self.scans_in_pool = np.array([found.decodes_in_parallel for found in formats])

    def _describe_sources(self, catalogs: list[Catalog]) -> None:
        subsets = [self.subsets[number] for number in self.subset_of.tolist()]
        access = np.zeros(len(catalogs), np.int64)
        for source, (subset, catalog) in enumerate(zip(subsets, catalogs)):
            is_sequential = (
                catalog.sequential if catalog.join else self.layout.is_sequential(subset)
            )
            access[source] = _access(catalog, is_sequential)
        self.catalog_access = self.most_by_catalog(access)
        self.access = self.catalog_access[self.catalog_of]
        self.remote = np.array([catalog.remote for catalog in catalogs])
        self.names_files = np.array([bool(catalog.file_folders) for catalog in catalogs])
        self.sample_bytes = np.array([catalog.sample_bytes for catalog in catalogs])
        self.entries = np.array([subset.selected.entries_per_sample for subset in subsets])
        sizes = np.array([subset.selected.size for subset in subsets]) / self.entries
        self.sizes = np.maximum(1, sizes.round()).astype(np.int64)
        self.spread = np.array([catalog.starts[-1] for catalog in catalogs]) / self.sizes
        # The layout counts the plan's items, and a packed row or a batch has several samples.
        samples_per_item = self.mixture.spec.samples_per_item[self.subset_of]
        item_sizes = np.array([self.layout.sizes[subset.name][:2] for subset in subsets]).T
        stored_sizes = item_sizes * samples_per_item / self.entries
        self.window, self.block = np.ceil(stored_sizes).astype(np.int64)
        leaves_out_used = np.array([subset.unused is not None for subset in subsets])
        self.has_gaps = (self.spread > 1) | (samples_per_item > 1) | leaves_out_used
        self.window_span = self.most_by_catalog(self.window * self.spread)

    @property
    def is_buffered(self) -> Bools:
        """Tell for each source whether its samples are read ahead into the `ReadBuffer`."""
        return self.access != Access.LOCAL

    @property
    def is_scanned(self) -> Bools:
        """Tell for each source whether it is read by cursors."""
        return self.access >= Access.SEQUENTIAL

    @property
    def buffers_entries(self) -> bool:
        """Whether samples wait in the buffer for their other entries.

        A sample stays only while a planned chunk wants it, so the lookahead must never be short.
        """
        return bool((self.is_buffered & (self.entries > 1)).any())

    @property
    def can_hurry(self) -> bool:
        """Whether the first chunk may be fetched alone, before the lookahead is full.

        A scan passes a whole window on its way to the first batch, and must know what to keep.
        """
        return not (self.is_scanned.any() or self.buffers_entries)

    def most_by_catalog(self, values: Any) -> Any:
        """Given a value for each source, return the largest among each catalog's sources."""
        largest = np.zeros(len(self.catalogs), values.dtype)
        np.maximum.at(largest, self.catalog_of, values)
        return largest

    def catalog_number(self, shard: int) -> int:
        return bisect.bisect_right(self._first_shard_list, shard) - 1

    def catalog_numbers(self, shards: Ints) -> Ints:
        return find_runs(self._first_shards, shards)[0]

    def first_shard_of(self, catalog: int) -> int:
        return self._first_shard_list[catalog]

    def __getitem__(self, shard: int) -> Shard:
        catalog = self.catalog_number(shard)
        number = shard - self.first_shard_of(catalog)
        return Shard(self.catalogs[catalog], number, self.storages[catalog], self.pickers[catalog])

    def url(self, shard: int) -> str:
        """Return a shard's `__url__`."""
        found = self[shard]
        return found.catalog.folder or found.url

    def key_prefix(self, shard: int) -> str:
        found = self[shard]
        return found.catalog.key_prefix(found.number)

    def open_expander(self) -> Expander:
        """Return a new expander of the plan's items, for use by one thread."""
        storages = dict(zip(self.catalogs, self.storages))

        def lengths_of(catalog: Catalog) -> Lengths | None:
            return self.mixture.opener.lengths_of(catalog, storages[catalog])

        return Expander([subset.items for subset in self.subsets], lengths_of)

    def locate(self, batches: Batches) -> tuple[Ints, Ints]:
        """Return each planned sample's shard, and its index there."""
        stored = self._selected.stored(batches.subset, batches.sample)
        return self.locate_stored(batches.subset, stored)

    def locate_stored(self, source: Ints, sample: Ints) -> tuple[Ints, Ints]:
        """Do the same for samples that are given by their numbers in their sources' catalogs."""
        starts = self._shard_starts
        return find_runs(starts, starts[self._first_shards[self.catalog_of[source]]] + sample)

    @functools.cached_property
    def _shard_starts(self) -> Ints:
        """Where each shard starts, if the samples of all catalogs are numbered in a row."""
        if len(self.catalogs) == 1:  # forked workers share that array
            return self.catalogs[0].starts
        return starts_of(np.concatenate([np.diff(catalog.starts) for catalog in self.catalogs]))

    def names_in(self, batches: Batches) -> list[str]:
        """Return each planned sample's subset, as the user knows it."""
        names = self.names[batches.subset]
        if self._has_joint_values:
            for start, stop in itertools.pairwise(batches.bounds.tolist()):
                subset = self.subsets[batches.subset[start]]
                names[start:stop] = subset.shown_as(batches.sample[start]).name
        return names.tolist()

    def entries_in(self, batches: Batches) -> list[int] | None:
        """Return which entry of its sample each planned one is, or None if no subset expands."""
        if not self.reports_entries:
            return None
        entries = np.zeros(len(batches.sample), np.int64)
        expanded = np.flatnonzero(self.entries[batches.subset] > 1)
        for subset, positions in places_by_value(batches.subset[expanded]):
            rows = expanded[positions]
            entries[rows] = self.subsets[subset].items.entries_of(batches.sample[rows])
        return entries.tolist()

    def with_shard_name(self, shard: int, error: ShardmixError) -> ShardmixError:
        """Return the error with the names of the shard and its subset."""
        return type(error)(f"{self[shard].description}: {error}")

    def warn(self, topic: str, message: str) -> None:
        """Warn once of each topic in this mix, however many epochs and workers come across it."""
        self.monitor.warn(f"{self.mixture.opener.id} {topic}", message)

    def tolerate(self, shard: int, error: ShardmixError) -> None:
        """Raise an error about a shard, unless `on_error` reads past it. Then warn once."""
        self.settings.tolerate(error)
        self.monitor.damaged(self[shard].description, error)

    def tolerate_whole(self, shard: int, fault: ShardmixError) -> None:
        """Do the same for a fault of a whole shard. Counting may have warned of it already."""
        self.settings.tolerate(fault)
        found = self[shard]
        if found.number not in found.catalog.damaged:
            self.tolerate(shard, self.with_shard_name(shard, fault))


def _access(catalog: Catalog, is_sequential: bool) -> Access:
    if catalog.is_always_scanned:
        return Access.SECTIONS
    if is_sequential and not catalog.is_indexed_on_the_way:
        return Access.SEQUENTIAL
    return Access.RANGES if catalog.remote else Access.LOCAL
