"""All shards of a mix under one numbering, so that readers can handle samples of many subsets together."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.errors import ShardmixError
from shardmix.mixture.mixture import Blend
from shardmix.plan.plan import Batches, Layout
from shardmix.read.fields import Picker
from shardmix.storage.base import Monitor
from shardmix.storage.store import Storage
from shardmix.util.arrays import Ints, runs, stable_order, starts_of


class Dataset(NamedTuple):
    """One subset of the config, ready to be read."""

    catalog: Catalog
    storage: Storage
    picker: Picker


class Shards:
    """What the readers of one run share. Its arrays have an entry for each of the blend's parts."""

    def __init__(self, blend: Blend, layout: Layout, monitor: Monitor) -> None:
        self.blend, self.layout, self.monitor = blend, layout, monitor
        self.settings, self.parts = blend.settings, blend.parts
        self.tolerant = self.settings.on_error == "substitute"
        catalogs = {part.catalog.name: part.catalog for part in blend.parts}
        self.datasets = [
            Dataset(
                catalog,
                Storage(catalog.options, self.settings, monitor),
                Picker(self.settings.for_samples_of(name).fields),
            )
            for name, catalog in catalogs.items()
        ]
        numbers = {name: number for number, name in enumerate(catalogs)}
        self.dataset_of = np.array([numbers[part.catalog.name] for part in blend.parts])
        self.names = np.array([part.name for part in blend.parts], object)
        self.sequential = np.array([layout.is_sequential(pool) for pool in blend.spec.subsets])
        self.remote = np.array([part.catalog.remote for part in blend.parts])
        self.sample_bytes = np.array([part.catalog.sample_bytes for part in blend.parts])
        self.window, self.block = np.array([layout.sizes[part.name] for part in blend.parts]).T
        # Stored samples for each selected one.
        self.spread = np.array([part.catalog.starts[-1] for part in blend.parts]) / blend.spec.sizes
        self._first = starts_of([len(catalog.rows) for catalog in catalogs.values()])
        self._selected = any(part.group.samples is not None for part in blend.parts)

    def number_of(self, shard: int) -> int:
        """The number of a shard's dataset."""
        return int(self._first.searchsorted(shard, "right")) - 1

    def find(self, shard: int) -> tuple[Dataset, int]:
        """A shard's dataset, and its number there."""
        number = self.number_of(shard)
        return self.datasets[number], shard - int(self._first[number])

    def url(self, shard: int) -> str:
        dataset, number = self.find(shard)
        return dataset.catalog.url(number)

    def placed(self, shard: int, error: ShardmixError) -> ShardmixError:
        """The error with the names of the shard and its subset."""
        dataset, number = self.find(shard)
        return type(error)(f"{dataset.catalog.place(number)}: {error}")

    def places(self, batches: Batches) -> tuple[Ints, Ints]:
        """Each planned sample's shard, and its index there."""
        sample = batches.sample
        if self._selected:
            sample = sample.copy()
            for part, rows in groups(batches.subset):
                if (chosen := self.parts[part].group.samples) is not None:
                    sample[rows] = chosen[sample[rows]]
        shard, index = np.empty_like(sample), np.empty_like(sample)
        for number, rows in groups(self.dataset_of[batches.subset]):
            starts, own = self.datasets[number].catalog.starts, sample[rows]
            found = starts.searchsorted(own, "right") - 1
            shard[rows], index[rows] = found + self._first[number], own - starts[found]
        return shard, index


def groups(values: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct value, with the places where it stands."""
    order = stable_order(values)
    first, lengths = runs(values[order])
    for value, start, stop in zip(values[order[first]].tolist(), first.tolist(), (first + lengths).tolist()):
        yield value, order[start:stop]
