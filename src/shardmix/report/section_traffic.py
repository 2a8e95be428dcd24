"""Counts what a `ScanFetcher` reads of Parquet and Arrow shards whose row groups it reads whole.

All shards of a catalog are taken to have the row groups and the footer of its first.
"""

import contextlib
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.measuring import USUAL_PACKING
from shardmix.errors import ShardmixError
from shardmix.formats.cursor import BRIDGED_SHARE
from shardmix.read.budget import Budget
from shardmix.read.merging import column_gap
from shardmix.read.shards import ShardTable, index_of, sample_ids, shard_of
from shardmix.report.dry_run import Traffic
from shardmix.report.examples import by_example
from shardmix.storage.storage import PIECE_BYTES, Storage
from shardmix.util.arrays import Bools, Ints, ceil_div, runs


class Footer(NamedTuple):
    """What opening a shard takes."""

    fetched_bytes: float = 0
    requests: float = 0
    held_bytes: float = 1


def footer_of(shards: ShardTable, number: int) -> Footer:
    catalog = shards.catalogs[number]
    storage = Storage(catalog.storage_options, shards.settings)  # with counters of its own
    shard = catalog.first_shard
    with contextlib.suppress(ShardmixError):  # reading reports it
        opened = catalog.format.open(storage, catalog.url(shard), catalog.summary(shard))
        counts = storage.monitor.take()
        return Footer(counts.get("bytes_fetched", 0), counts.get("requests", 0), opened.nbytes)
    return Footer()


def file_bytes(catalog: Catalog) -> float:
    """Return what a sample takes in its shard's file, which may be compressed."""
    sizes, counts = catalog.rows["size"], catalog.rows["count"]
    known_samples = int(counts @ (sizes >= 0))
    if known_samples:
        return int(sizes.clip(0).sum()) / known_samples
    return catalog.sample_bytes / (1 if catalog.seekable or catalog.piped else USUAL_PACKING)


def _fetched_bytes(catalog: Catalog) -> tuple[float, bool]:
    """Return what is fetched for a row, and whether one request can have several row groups."""
    unit = catalog.decode_unit
    whole = file_bytes(catalog)
    unpicked_bytes = (whole - unit.file_bytes) * unit.samples
    gap = column_gap(catalog)
    if gap and unpicked_bytes <= gap:
        return whole, True
    return unit.file_bytes, whole - unit.file_bytes <= BRIDGED_SHARE * unit.file_bytes


class SectionCounter:
    """The `FetchCounter` for some sources of `Access.SECTIONS`. Its arrays go by catalog."""

    def __init__(self, shards: ShardTable, budget: Budget, is_counted: Bools) -> None:
        self._shards = shards
        catalogs = shards.catalogs
        units = [catalog.decode_unit for catalog in catalogs]
        self._section_rows = np.array([max(1, unit.step or unit.samples) for unit in units])
        self._shard_rows = np.concatenate([catalog.rows["count"] for catalog in catalogs])
        self._sample_bytes = np.array([catalog.sample_bytes for catalog in catalogs])
        self._is_remote = np.array([catalog.remote for catalog in catalogs])
        self._fetched_bytes, merges = np.array(list(map(_fetched_bytes, catalogs))).T
        together = budget.joined_samples(self._sample_bytes) // self._section_rows
        self._most_together = np.where(merges, np.maximum(1, together), 1)
        self._footers = by_example(shards, is_counted & shards.remote, footer_of, Footer())
        self._open_shards = LRUCache[int, float](budget.footer_bytes, float)

    def fetch(self, missing: Ints, is_due: Bools, new_ids: Ints) -> tuple[Ints, Traffic]:
        if not is_due.any():
            return missing[:0], Traffic()
        first, lengths = runs(shard_of(missing))
        section_rows = self._section_rows[self._shards.catalog_numbers(shard_of(missing[first]))]
        sections = sample_ids(shard_of(missing), index_of(missing) // section_rows.repeat(lengths))
        first, lengths = runs(sections)
        is_read = np.logical_or.reduceat(is_due, first)
        read = sections[first[is_read]]
        traffic = self._read(read) + self._open(shard_of(read))
        return np.flatnonzero(is_read.repeat(lengths)), traffic

    def _read(self, sections: Ints) -> Traffic:
        """Count the reads of some sections, which are numbered as the samples of a shard are."""
        first, lengths = runs(sections - np.arange(len(sections)))  # of neighbours
        shard = shard_of(sections[first])
        catalog = self._shards.catalog_numbers(shard)
        section_rows = self._section_rows[catalog]
        rows_left = self._shard_rows[shard] - index_of(sections[first]) * section_rows
        rows = np.minimum(lengths * section_rows, rows_left)
        size = rows * self._fetched_bytes[catalog]
        requests = np.maximum(ceil_div(lengths, self._most_together[catalog]), size / PIECE_BYTES)
        is_remote = self._is_remote[catalog]
        return Traffic(
            shard_bytes=float(size @ is_remote),
            requests=float(requests @ is_remote),
            passed_bytes=float(rows @ self._sample_bytes[catalog]),
        )

    def _open(self, shards: Ints) -> Traffic:
        """Count the footers of those of some rising shards that are not open."""
        shards = shards[runs(shards)[0]]
        size = requests = 0.0
        for shard, catalog in zip(shards.tolist(), self._shards.catalog_numbers(shards).tolist()):
            if not self._open_shards.get(shard):
                footer = self._footers[catalog]
                self._open_shards[shard] = min(footer.held_bytes, self._open_shards.maxsize)
                size += footer.fetched_bytes
                requests += footer.requests
        return Traffic(shard_bytes=size, requests=requests)
