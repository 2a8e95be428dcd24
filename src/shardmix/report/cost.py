"""Estimates what reading costs one process: its buffers, and the bytes and requests that it fetches."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.measuring import USUAL_PACKING
from shardmix.mixture.stream_state import StreamState
from shardmix.plan.shuffle import STRANDS
from shardmix.read.budget import Budget
from shardmix.read.sequential import piece_bytes
from shardmix.read.shards import ShardTable
from shardmix.report.dry_run import Traffic, dry_run
from shardmix.storage.base import Monitor
from shardmix.storage.storage import PIECE_BYTES
from shardmix.util.arrays import Floats, Ints, ceil_div

ENDLESS_STEPS = 10_000  # that are described where an epoch has no end
_EXCERPT_BYTES = 200  # for each sample
_SPARE_SCANS = 2  # that the sequential reader keeps in a shard, beyond one for each stream


@dataclass(frozen=True)
class Cost:
    """What reading the rest of an epoch takes in one process."""

    memory: int  # bytes of buffers
    fetched: Traffic  # from remote storage
    overhead: float  # bytes read, here or remotely, for each stored byte that is delivered


class RestOfEpoch(NamedTuple):
    """How much of each subset lies between a position and the end of its epoch."""

    steps: int
    draws: Ints  # by subset, on all ranks together
    samples: Ints  # the same, without padding and before `repeats`
    left_in_pass: Ints  # the draws that each subset's pass has left at the position


def rest_of_epoch(state: StreamState, world: int) -> RestOfEpoch:
    spec, position, repeats = state.mixture.spec, state.position, state.mixture.settings.repeats
    epoch_draws = state.epochs.epoch_draws(position)
    draws, end = epoch_draws.draws, epoch_draws.end
    steps = ENDLESS_STEPS if spec.stop.endless else state.steps_left(world)

    everyone = np.arange(len(spec.names))
    first, last = position.next // repeats, ceil_div(position.next + steps * world, repeats)
    ends_short = end.extra and last > end.batches
    ends = (
        draws.count(everyone, end.batches, end.extra) if ends_short else draws.count(everyone, last)
    )
    if spec.stop.each_once:
        ends = np.minimum(ends, spec.draws_per_pass)
    starts = np.minimum(ends, draws.count(everyone, first))

    def samples_in(drawn: Ints) -> Ints:
        passes, rest = np.divmod(drawn, spec.draws_per_pass)
        per_pass = np.minimum(spec.sizes, spec.draws_per_pass * spec.samples_per_draw)
        return passes * per_pass + rest * spec.samples_per_draw

    samples = samples_in(ends) - samples_in(starts)
    if (
        position.change and not spec.rules.drop_last
    ):  # a carried pass ends in a short batch of its own size
        carried = position.change.progress(spec)[1]
        ends_here = (starts // spec.draws_per_pass == carried) & (
            ends // spec.draws_per_pass > carried
        )
        samples += (position.change.apparent_sizes(spec) - spec.sizes) * ends_here
    return RestOfEpoch(
        steps, ends - starts, samples, spec.draws_per_pass - starts % spec.draws_per_pass
    )


class CostModel:
    """Estimates the costs of the process that reads the global batches `numbers`. It counts stored samples."""

    def __init__(self, state: StreamState, numbers: range) -> None:
        self.shards = shards = ShardTable(state.mixture, state.layout, Monitor())
        self._plan, self._processes = state.plan(numbers), numbers.step
        self.lanes = len(self._plan.owned)
        self.sharing = max(
            1.0, self.lanes * numbers.step / state.layout.lanes
        )  # processes that read each lane
        self.budget = Budget.of(shards, self.lanes, shards.settings.buffer_bytes)

    def windows(self, samples: Ints) -> int:
        """The bytes of its share of its lanes' shuffle windows, if all processes together read `samples`."""
        held = self._held(samples)
        in_one_lane = sum(
            held[own.owners] * own.buffered @ own.sample_bytes for own in self.shards.with_joins
        )
        return int(in_one_lane * self.lanes / self.sharing)

    def crowding(self, samples: Ints) -> float:
        """How many times the buffer would have to be filled to see those windows whole."""
        return (
            max(1.0, self.windows(samples) / max(1, self.budget.view))
            if self.shards.settings.shuffle
            else 1.0
        )

    def _slices(self, samples: Ints) -> Floats:
        return np.maximum(1, np.minimum(samples, self.shards.sizes) / self.shards.layout.lanes)

    def _held(self, samples: Ints) -> Floats:
        return np.minimum(self.shards.window, self._slices(samples))

    def cost(self, samples: Ints) -> Cost:
        """`samples` are those of each subset, for all processes together."""
        shards, own = self.shards, samples / self._processes
        delivered = own * shards.sample_bytes
        passed = own * self._sequential_overhead(samples) * shards.sequential
        streamed = self._streamed(passed * shards.remote)
        ranged = (
            0 if shards.settings.pack else float(own @ shards.ranged)
        )  # a dry run would need the lengths
        traffic, spared = dry_run(shards, self._plan, self.budget, ranged)
        read = (
            passed @ shards.sample_bytes
            + delivered @ ~shards.buffered
            + traffic.total_bytes
            + spared
        )

        excerpts = int(self._held(samples) @ ~shards.sequential * self.lanes * _EXCERPT_BYTES)
        total, buffered = delivered.sum(), delivered @ shards.buffered
        for number, table in enumerate(shards.with_joins):
            decoded, fetched = self._by_stretches(table, number - 1, samples)
            read, traffic = read + decoded, traffic + fetched
            if table is not shards:
                joined = own[table.owners] * table.sample_bytes
                total, buffered = total + joined.sum(), buffered + joined @ table.buffered
        in_view = min(self.budget.held, int(buffered)) + min(self.budget.decoding, int(buffered))
        memory = (
            min(self.budget.offsets, 3 * excerpts)
            + min(self.budget.pieces, int(streamed.total_bytes))
            + in_view
        )
        return Cost(memory, traffic + streamed, round(float(read / max(1, total)), 2))

    def _by_stretches(self, table: ShardTable, join: int, samples: Ints) -> tuple[float, Traffic]:
        """The bytes that are read of row groups, or of any shards in the table of a `join`, and the traffic.

        Each stretch of neighbouring samples also takes what lies around it in the unit that has to be read whole.
        """
        shuffled, read, traffic = self.shards.settings.shuffle, 0.0, Traffic()
        slices, held = self._slices(samples), self._held(samples)
        again = self.sharing * self.crowding(samples) if shuffled else self._processes
        for number in np.flatnonzero(
            table.grouped | (join >= 0) | (table.ranged & bool(table.settings.pack))
        ).tolist():
            catalog, owner, spread = (
                table.subsets[number].catalog,
                table.owners[number],
                max(1, table.spread[number]),
            )
            stored, groups = int(catalog.starts[-1]), catalog.groups
            unit = (
                groups.samples
                if groups
                else stored / len(catalog.rows) / 2
                if table.sequential[number]
                else 0
            )
            stretch = min(table.block[number], slices[owner]) if shuffled else slices[owner]
            if join >= 0 and self.shards.subsets[owner].catalog.read_joins[join].is_scattered:
                stretch, spread = 1, 1
            own = samples[owner] / self._processes
            passed = own * (
                min(spread + unit / stretch, max(spread, stored / held[owner])) * again
                if unit
                else 1
            )
            read += passed * catalog.sample_bytes
            if catalog.remote:
                size = passed * (groups.file_bytes if groups else _file_bytes(catalog))
                traffic += Traffic(
                    size,
                    0,
                    max(passed / groups.samples if groups else own / stretch, size / PIECE_BYTES),
                )
        return read, traffic

    def _sequential_overhead(self, samples: Ints) -> Floats:
        """The samples that a sequential reader passes for each one that it delivers.

        It passes over those that are not selected or are another process's, and over half a shard to reach a place.
        Each further part of a window that does not fit into its buffer takes another scan along the same way. Those
        that the reader cannot keep open go back to the shard's start for every window.
        """
        shards = self.shards
        if not shards.settings.shuffle:
            return shards.spread * self._processes
        stored = shards.spread * shards.sizes
        shard = stored / [len(subset.catalog.rows) for subset in shards.subsets]
        slices, passing = self._slices(samples), shards.spread * self.sharing
        # Where passes go on across epochs, a lane's strands are laid over its slice of a whole pass.
        whole = self._slices(shards.sizes) if shards.mixture.spec.stop.continuous else slices
        strands = np.clip(whole // np.maximum(shards.window, 4 * shard / shards.spread), 1, STRANDS)
        # Lanes that start in one shard share the way there.
        skipped = (
            np.minimum(strands * shard / 2, stored / self.lanes - slices * shards.spread).clip(0)
            * self.sharing
        )
        way_in = np.minimum(strands * shard / 2, stored / self.lanes) * self.sharing
        further = self.crowding(samples) - 1
        kept = min(further, int(shards.sequential.sum()) * self.lanes + _SPARE_SCANS - 1)
        again = further * passing + way_in * (
            kept / slices + (further - kept) / self._held(samples)
        )
        return passing + skipped / slices + again

    def _streamed(self, passed: Floats) -> Traffic:
        """The traffic of passing so many samples of remote sequential shards."""
        shards, total = self.shards, Traffic()
        piece = piece_bytes(self.budget, int(shards.sequential.sum()) * self.lanes)
        for number in np.flatnonzero(passed).tolist():
            catalog = shards.subsets[number].catalog
            size = passed[number] * _file_bytes(catalog)
            opened = passed[number] * len(catalog.rows) / catalog.starts[-1]
            requests = opened * math.ceil(size / opened / piece)
            total += Traffic(size, 0, 0 if catalog.piped else requests)
        return total


def _file_bytes(catalog: Catalog) -> float:
    """What a sample takes in its shard's file, which is less than inside it if that is compressed."""
    known = catalog.rows[catalog.rows["size"] >= 0]
    if known["count"].any():
        return known["size"].sum() / known["count"].sum()
    return catalog.sample_bytes / (1 if catalog.seekable or catalog.piped else USUAL_PACKING)
