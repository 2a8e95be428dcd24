"""Estimates what reading costs one process: its buffers, and the bytes and requests that it fetches."""

import math
from dataclasses import dataclass

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.counting import USUAL_PACKING
from shardmix.mixture.cursor import Mix, Run
from shardmix.plan.shuffle import STRANDS
from shardmix.read.budget import Budget
from shardmix.read.sequential import piece_bytes
from shardmix.read.shards import Shards
from shardmix.report.dry_run import Traffic, rehearse
from shardmix.storage.base import Monitor
from shardmix.util import urls
from shardmix.util.arrays import Floats, Ints

_EXCERPT_BYTES = 200  # for each sample
_SPARE_CURSORS = 2  # that the sequential reader keeps in a shard, beyond one for each stream


@dataclass(frozen=True)
class Cost:
    memory: int  # bytes of buffers
    fetched: Traffic  # from remote storage
    overhead: float  # bytes read, here or remotely, for each stored byte that is delivered


class Process:
    """The process that reads the global batches `numbers` of a run."""

    def __init__(self, mix: Mix, run: Run, numbers: range) -> None:
        self.shards = shards = Shards(mix.blend(run.edits), run.layout, Monitor())
        self._plan, self._processes = mix.plan(run, numbers), numbers.step
        self.lanes = len(self._plan.owned)
        self.sharing = max(1.0, self.lanes * numbers.step / run.layout.lanes)  # processes that read each lane
        self.budget = Budget.of(shards, self.lanes, mix.settings.buffer_bytes)
        self.fetches = shards.sequential | shards.remote

    def windows(self, samples: Ints) -> int:
        """The bytes of its share of its lanes' shuffle windows, if all processes together read `samples`."""
        return int(self._held(samples) * self.fetches @ self.shards.sample_bytes * self.lanes / self.sharing)

    def crowding(self, samples: Ints) -> float:
        """How many times the buffer would have to be filled to see those windows whole."""
        return max(1.0, self.windows(samples) / max(1, self.budget.view)) if self.shards.settings.shuffle else 1.0

    def _slices(self, samples: Ints) -> Floats:
        return np.maximum(1, np.minimum(samples, self.shards.blend.spec.sizes) / self.shards.layout.lanes)

    def _held(self, samples: Ints) -> Floats:
        return np.minimum(self.shards.window, self._slices(samples))

    def cost(self, samples: Ints) -> Cost:
        """`samples` are those of each subset, for all processes together."""
        shards, own = self.shards, samples / self._processes
        delivered = own * shards.sample_bytes
        passed = own * self._sequential_overhead(samples) * shards.sequential
        streamed = self._streamed(passed * shards.remote)
        ranged = ~shards.sequential & shards.remote
        traffic, spared = rehearse(shards, self._plan, self.budget, float(own @ ranged))
        read = passed @ shards.sample_bytes + delivered @ ~self.fetches + traffic.total_bytes + spared

        excerpts = int(self._held(samples) @ ~shards.sequential * self.lanes * _EXCERPT_BYTES)
        in_view = min(self.budget.held, int(delivered @ self.fetches))
        memory = min(self.budget.offsets, 3 * excerpts) + min(self.budget.pieces, int(streamed.total_bytes)) + in_view
        return Cost(memory, traffic + streamed, round(float(read / max(1, delivered.sum())), 2))

    def _sequential_overhead(self, samples: Ints) -> Floats:
        """The samples that a sequential reader passes for each one that it delivers.

        It passes over those that are not selected or are another process's, and over half a shard to reach a place.
        Each further part of a window that does not fit into its buffer takes another cursor along the same way. Those
        that the reader cannot keep open go back to the shard's start for every window.
        """
        shards = self.shards
        if not shards.settings.shuffle:
            return shards.spread * self._processes
        stored = shards.spread * shards.blend.spec.sizes
        shard = stored / [len(part.catalog.rows) for part in shards.parts]
        slices, passing = self._slices(samples), shards.spread * self.sharing
        # Where passes go on across epochs, a lane's strands are laid over its slice of a whole pass.
        whole = self._slices(shards.blend.spec.sizes) if shards.blend.spec.stop.continuous else slices
        strands = np.clip(whole // np.maximum(shards.window, 4 * shard / shards.spread), 1, STRANDS)
        # Lanes that start in one shard share the way there.
        skipped = np.minimum(strands * shard / 2, stored / self.lanes - slices * shards.spread).clip(0) * self.sharing
        way_in = np.minimum(strands * shard / 2, stored / self.lanes) * self.sharing
        further = self.crowding(samples) - 1
        kept = min(further, int(shards.sequential.sum()) * self.lanes + _SPARE_CURSORS - 1)
        again = further * passing + way_in * (kept / slices + (further - kept) / self._held(samples))
        return passing + skipped / slices + again

    def _streamed(self, passed: Floats) -> Traffic:
        """The traffic of passing so many samples of remote sequential shards."""
        shards, total = self.shards, Traffic()
        piece = piece_bytes(self.budget, int(shards.sequential.sum()) * self.lanes)
        for number in np.flatnonzero(passed).tolist():
            catalog = shards.parts[number].catalog
            size = passed[number] * _file_bytes(catalog)
            opened = passed[number] * len(catalog.rows) / catalog.starts[-1]
            requests = opened * math.ceil(size / opened / piece)
            total += Traffic(size, 0, 0 if urls.is_pipe(catalog.url(0)) else requests)
        return total


def _file_bytes(catalog: Catalog) -> float:
    """What a sample takes in its shard's file, which is less than in the tar if that is compressed."""
    known = catalog.rows[catalog.rows["size"] >= 0]
    if known["count"].any():
        return known["size"].sum() / known["count"].sum()
    return catalog.sample_bytes / (1 if catalog.seekable or urls.is_pipe(catalog.url(0)) else USUAL_PACKING)
