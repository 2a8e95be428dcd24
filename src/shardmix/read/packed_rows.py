"""Replaces the packed rows of a plan by their documents, which the readers then fetch like any samples."""

from dataclasses import replace

import numpy as np
from cachetools import LRUCache

from shardmix.catalog.catalog import SHARDS_AT_ONCE
from shardmix.catalog.selecting.by_length import whole_lengths
from shardmix.catalog.selecting.lengths import Lengths
from shardmix.errors import DataError
from shardmix.plan import packing
from shardmix.plan.plan import Batches
from shardmix.read.shards import ShardTable
from shardmix.util.arrays import Ints, find_runs, places_by_value, ranges, stable_order, starts_of
from shardmix.util.caches import sized_lru
from shardmix.util.threads import in_order

_KEPT_BYTES = 2**26  # of groups that were packed


class RowContents:
    """Says which pieces of which documents a row holds, by packing its group again. Call it from one thread."""

    def __init__(self, shards: ShardTable) -> None:
        assert shards.settings.pack is not None
        self._shards, self._pack = shards, shards.settings.pack
        opener = shards.mixture.opener
        editions = {
            subset.catalog: subset.selected.rows.edition
            for subset in shards.subsets
            if subset.selected.rows
        }
        self._lengths: list[
            Lengths | None
        ] = []  # by catalog, in the edition that its rows were planned with
        for catalog, storage in zip(shards.catalogs, shards.storages):
            lengths = opener.lengths_of(catalog, storage) if catalog in editions else None
            self._lengths.append(
                lengths and lengths.with_source(lengths.source.in_edition(editions[catalog]))
            )
        # By subset and group: the pieces, and where each row's start.
        self._groups: LRUCache[tuple[int, int], tuple[Ints, Ints]] = sized_lru(
            _KEPT_BYTES, lambda own: own[0].nbytes
        )

    def documents(self, batches: Batches) -> Batches:
        """The same batches with a sample for each piece. In their `pieces`, ROW is the row within the batch."""
        tables, owners = [], []
        for subset, places in places_by_value(batches.subset):
            rows = self._shards.subsets[subset].selected.rows
            assert rows is not None
            groups, within = find_runs(rows.rows, batches.sample[places])
            self._load_lengths(
                subset,
                {
                    rows.shards[own]
                    for own in set(groups.tolist())
                    if (subset, own) not in self._groups
                },
            )
            for group, own in places_by_value(groups):
                pieces, starts = self._group(subset, group)
                counts = starts[within[own] + 1] - starts[within[own]]
                tables.append(pieces[ranges(starts[within[own]], counts)])
                owners.append(np.repeat(places[own], counts))
        owner = np.concatenate(owners)
        order = stable_order(owner)
        owner, pieces = owner[order], np.concatenate(tables)[order]
        pieces[:, packing.ROW] = ranges(0, np.diff(batches.bounds))[owner]
        return replace(
            batches,
            bounds=owner.searchsorted(batches.bounds),
            subset=batches.subset[owner],
            sample=pieces[:, packing.DOCUMENT],
            pad=batches.pad[owner],
            pieces=pieces,
        )

    def length_of(self, subset: int, document: int) -> int:
        rows = self._shards.subsets[subset].selected.rows
        assert rows is not None
        group, within = find_runs(rows.documents, document)
        return int(self._lengths_of_group(subset, int(group))[within])

    def _load_lengths(self, subset: int, shards: set[int]) -> None:
        lengths = self._lengths[self._shards.catalog_of[subset]]
        if lengths and len(shards) > 1 and self._shards.remote[subset]:
            list(
                in_order(lambda shard: len(lengths.of_shard(shard)), sorted(shards), SHARDS_AT_ONCE)
            )

    def _lengths_of_group(self, subset: int, group: int) -> Ints:
        own, lengths = self._shards.subsets[subset], self._lengths[self._shards.catalog_of[subset]]
        rows = own.selected.rows
        assert rows is not None and lengths is not None
        shard, (first, stop) = int(rows.shards[group]), rows.documents[group : group + 2]
        indexes = own.stored(np.arange(first, stop)) - own.catalog.starts[shard]
        return whole_lengths(lengths.of_shard(shard)[indexes], self._pack)

    def _group(self, subset: int, group: int) -> tuple[Ints, Ints]:
        if (subset, group) not in self._groups:
            own = self._shards.subsets[subset]
            rows = own.selected.rows
            assert rows is not None
            pieces = packing.packed(
                self._lengths_of_group(subset, group),
                self._pack.length,
                self._shards.settings.too_long,
            )
            pieces[:, packing.DOCUMENT] += rows.documents[group]
            starts = starts_of(np.bincount(pieces[:, packing.ROW]))
            if len(starts) - 1 != rows.rows[group + 1] - rows.rows[group]:
                raise DataError(
                    f"{own.catalog.describe_shard(rows.shards[group])}: its lengths have changed meanwhile"
                )
            self._groups[subset, group] = pieces, starts
        return self._groups[subset, group]
