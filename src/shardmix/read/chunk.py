"""Planned samples with their places in the shards, and the raw batches that are read for them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardmix.arrays import Bools, Ints, runs, stable_order, starts_of
from shardmix.config.settings import Settings
from shardmix.errors import ShardmixError
from shardmix.mix.blend import Blend
from shardmix.plan.plan import Batches
from shardmix.plan.scales import Scale
from shardmix.read.picking import Column, Picker
from shardmix.shards.catalog import Catalog
from shardmix.storage.base import Monitor
from shardmix.storage.store import Storage


class Dataset(NamedTuple):
    """One subset of the config, ready to be read."""

    catalog: Catalog
    storage: Storage
    picker: Picker


class Shards:
    """All shards of a blend under one numbering, so that a chunk's rows can be handled together."""

    def __init__(self, blend: Blend, monitor: Monitor) -> None:
        self.settings: Settings = blend.settings
        self.parts, self.monitor = blend.parts, monitor
        self.tolerant = self.settings.on_error == "substitute"
        catalogs = {part.catalog.name: part.catalog for part in blend.parts}
        self.datasets = [
            Dataset(
                catalog, Storage(catalog.options, self.settings, monitor), Picker(self.settings.handling(name).fields)
            )
            for name, catalog in catalogs.items()
        ]
        numbers = {name: number for number, name in enumerate(catalogs)}
        self.dataset_of = np.array([numbers[part.catalog.name] for part in blend.parts])
        self.names = np.array([part.name for part in blend.parts], object)
        self._first = starts_of([len(catalog.rows) for catalog in catalogs.values()])
        self._selected = any(part.group.samples is not None for part in blend.parts)

    def number_of(self, shard: int) -> int:
        """The number of a shard's dataset."""
        return int(self._first.searchsorted(shard, "right")) - 1

    def find(self, shard: int) -> tuple[Dataset, int]:
        """A shard's dataset, and its number there."""
        number = self.number_of(shard)
        return self.datasets[number], shard - int(self._first[number])

    def placed(self, shard: int, error: ShardmixError) -> ShardmixError:
        dataset, number = self.find(shard)
        return type(error)(f"{dataset.catalog.place(number)}: {error}")

    def chunk(self, batches: Batches) -> "Chunk":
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
        return Chunk(batches, shard, index)


def groups(values: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct value, with the places where it stands."""
    order = stable_order(values)
    first, lengths = runs(values[order])
    for value, start, stop in zip(values[order[first]].tolist(), first.tolist(), (first + lengths).tolist()):
        yield value, order[start:stop]


class Chunk:
    """A few batches' samples. Readers fill in what they learn, and keep their own notes in `notes`."""

    def __init__(self, batches: Batches, shard: Ints, index: Ints) -> None:
        self.batches, self.shard, self.index = batches, shard, index
        self.keys = np.empty(len(shard), object)
        self.urls = np.empty(len(shard), object)
        self.failures: dict[int, ShardmixError] = {}
        self.notes: dict[object, Any] = {}
        self.cost = 0  # bytes that it holds once it is fetched


@dataclass
class Raw:
    """One batch as bytes. A row in `failures` has no usable values."""

    number: int
    scale: Scale | None
    subset: Ints
    shard: Ints
    pad: Bools
    keys: list[str]
    urls: list[str]
    names: list[str]  # of the subsets
    columns: dict[Column, list[Any]] = field(default_factory=dict)
    failures: dict[int, ShardmixError] = field(default_factory=dict)

    def column(self, column: Column) -> list[Any]:
        return self.columns.get(column) or self.columns.setdefault(column, [None] * len(self.keys))

    def put(self, column: Column, rows: Sequence[int], values: list[bytes]) -> None:
        if len(values) == len(self.keys):
            self.columns[column] = values
            return
        target = self.column(column)
        for row, value in zip(rows, values):
            target[row] = value
