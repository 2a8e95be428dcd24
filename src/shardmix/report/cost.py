"""Estimates what reading costs one process: its memory, and the bytes and requests it fetches.

Range requests and whole row groups are counted by a dry run of the plan. For paused cursors and
for packed rows there are formulas, which take their limits from the reader's `Budget`.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardmix.catalog.catalog import Catalog, Join
from shardmix.catalog.selecting import joins
from shardmix.catalog.selecting.token_views import lacks_documents
from shardmix.formats.cursor import PAGE_COPIES, REQUESTS_OF_A_FETCH, USUAL_PAGE_BYTES
from shardmix.mixture.stream_state import StreamState
from shardmix.plan.shuffle import GROUP_SHARDS
from shardmix.plan.tally import items_delivered
from shardmix.read.batches import PLANNED_BYTES
from shardmix.read.budget import Budget, strands
from shardmix.read.scan_shards import SAMPLE_OVERHEAD
from shardmix.read.shards import Access, ShardTable
from shardmix.report import thinning
from shardmix.report.dry_run import DryRun, Traffic
from shardmix.report.examples import by_example
from shardmix.report.range_traffic import RangeCounter
from shardmix.report.section_traffic import Footer, SectionCounter, file_bytes, footer_of
from shardmix.storage.base import Monitor
from shardmix.storage.storage import PIECE_BYTES
from shardmix.util.arrays import Bools, Floats, Ints, ceil_div

ENDLESS_STEPS = 10_000  # that are described where an epoch has no end
_INDEX_BYTES = 600  # of cached index pages, for each sample of a window
_WORKING_BYTES = 8 * 2**20  # for threads and connections
_SLACK = 9 / 8  # Planned chunks and the allocator's gaps add this to the samples' memory.
_SOURCE_BYTES = 2**15  # of working memory for each subset and join that is read ahead
_REQUESTS_OF_A_SEARCH = 4  # for the documents of some tokens. One look into an .idx takes three
_PARTNER_FILE_BYTES = 200  # where the partners are in the same order


@dataclass(frozen=True)
class Cost:
    """What reading the rest of an epoch takes in one process."""

    memory: int  # bytes of buffers and of working memory
    fetched: Traffic  # from remote storage
    overhead: float  # bytes read, here or remotely, for each stored byte that is delivered


class RestOfEpoch(NamedTuple):
    """How much of each subset lies between a position and the end of its epoch."""

    steps: int
    draws: Ints  # by subset, on all ranks together
    samples: Ints  # the same, without padding and before `repeats`
    left_in_pass: Ints  # the draws that each subset's pass has left at the position


def rest_of_epoch(state: StreamState, world: int) -> RestOfEpoch:
    spec = state.mixture.spec
    position = state.position
    repeats = state.mixture.settings.repeats
    steps = ENDLESS_STEPS if spec.stop.endless else state.steps_left(world)

    count = state.epochs.epoch_draws(position).count
    starts = count(position.next // repeats)
    ends = count(ceil_div(position.next + steps * world, repeats))
    at_start, at_end = items_delivered(spec, position.change, np.array([starts, ends]))
    left_in_pass = spec.draws_per_pass - starts % spec.draws_per_pass
    return RestOfEpoch(steps, ends - starts, at_end - at_start, left_in_pass)


class CostModel:
    """Estimates the costs of the process that reads the global batches `numbers`.

    The argument `samples` of its methods has, for each subset, the samples that all processes
    together deliver. Inside, the arrays count stored samples, however many entries those have under
    `expand`, and have a figure for each source of the `ShardTable`.

    Attributes:
        plan: The process's plan.
        lanes: How many lanes the process reads.
        sharing: How many processes read each of those.
    """

    def __init__(self, state: StreamState, numbers: range) -> None:
        self.shards = ShardTable(state.mixture, state.layout, Monitor())
        self.plan = state.plan(numbers)
        self._state = state
        self._processes = numbers.step
        self.lanes = len(self.plan.owned_lanes)
        self.sharing = max(1.0, self.lanes * numbers.step / state.layout.lanes)
        self.budget = Budget.of(self.shards, self.lanes, self.shards.settings.buffer_bytes)

    def windows(self, samples: Ints) -> int:
        """Return the bytes of the process's share of its lanes' shuffle windows."""
        shards = self.shards
        # Even a window that is shorter than a sample's entries may lie across two samples.
        held = np.maximum(self._window_samples(samples), 2 * (shards.entries > 1))
        in_one_lane = held * shards.is_buffered @ shards.sample_bytes
        return int(in_one_lane * self.lanes / self.sharing)

    def crowding(self, samples: Ints) -> float:
        """Return how many times the lookahead would have to be filled to see those windows."""
        if not self.shards.settings.shuffle:
            return 1.0
        crowding = max(1.0, self.windows(samples) / max(1, self.budget.lookahead_bytes))
        if self.budget.entries == 1:
            return crowding
        # A part f of a window wants 1 - (1 - f)^k of its samples, if each has k entries.
        return 1 / (1 - math.pow(1 - 1 / crowding, 1 / self.budget.entries))

    def factors_of_used(self, samples: Ints) -> Floats:
        """Return how many times as much each source reads, since `after` has left gaps in it."""
        return thinning.read_factors(self._state, self.shards, samples)[self.shards.subset_of]

    def _stored(self, samples: Ints) -> Floats:
        """Return the stored samples that all processes together read of each source."""
        return samples[self.shards.subset_of] / self.shards.entries

    def _slices(self, samples: Ints) -> Floats:
        """Return the samples that one lane reads in one pass."""
        shards = self.shards
        in_one_pass = np.minimum(self._stored(samples), shards.sizes)
        return np.maximum(1, in_one_pass / self._drawing_lanes)

    @functools.cached_property
    def _drawing_lanes(self) -> Floats | int:
        """How many lanes draw from each source."""
        spec, layout = self.shards.mixture.spec, self.shards.layout
        if not spec.rules.draws_by_rank or spec.rules.sync_ranks:
            return layout.lanes
        share_of_ranks = spec.first_shares[self.shards.subset_of] + 1 / layout.group_size
        return layout.lanes * np.minimum(1, share_of_ranks)

    def _window_samples(self, samples: Ints) -> Floats:
        return np.minimum(self.shards.window, self._slices(samples))

    def cost(self, samples: Ints) -> Cost:
        shards = self.shards
        delivered = self._stored(samples) / self._processes
        is_join = np.arange(len(delivered)) >= len(shards.subsets)
        is_streamed = (shards.access == Access.SEQUENTIAL) & ~is_join
        is_direct = ~shards.is_buffered & ~is_join
        # A dry run would need the lengths of packed samples.
        can_dry_run = not any(subset.items.expands_by_reading for subset in shards.subsets)
        by_ranges = (shards.access == Access.RANGES) & can_dry_run
        by_sections = (shards.access == Access.SECTIONS) & can_dry_run & ~self._has_long_sections

        of_used = self.factors_of_used(samples)  # a dry run finds that by itself
        passed = delivered * self._sequential_overhead(samples, of_used) * is_streamed
        streamed = self._streamed_traffic(passed * shards.remote)
        ranged, sectioned = self._dry_run(delivered * shards.entries, by_ranges, by_sections)
        traffic = streamed + ranged + sectioned + self._partner_files(samples)
        traffic += Traffic(passed_bytes=(passed + delivered * is_direct) @ shards.sample_bytes)
        is_counted = is_streamed | is_direct | by_ranges | by_sections
        for source in np.flatnonzero(~is_counted).tolist():
            traffic += self._cost_of_stretches(source, samples, of_used[source])
        traffic += self._footers(delivered, ~is_counted & (shards.access == Access.SECTIONS))

        delivered_bytes = delivered * shards.sample_bytes
        further_entries = delivered * (shards.entries - 1)
        bookkeeping = delivered * self._bookkeeping_bytes + further_entries * PLANNED_BYTES
        held_bytes = delivered_bytes + bookkeeping
        memory = self._memory(samples, int(held_bytes @ shards.is_buffered), streamed, ranged)
        overhead = (traffic.passed_bytes + ranged.index_bytes) / max(1, delivered_bytes.sum())
        return Cost(memory, traffic, round(float(overhead), 2))

    def _dry_run(
        self, delivered: Floats, by_ranges: Bools, by_sections: Bools
    ) -> tuple[Traffic, Traffic]:
        """Return the traffic of the sources that are read by ranges, and by whole sections."""
        if not delivered @ (by_ranges | by_sections):
            return Traffic(), Traffic()
        budget = self.budget.with_longer_lookahead(self.plan.lookahead_windows())
        ranges = RangeCounter(self.shards, self.budget, by_ranges)
        run = DryRun(self.shards, self.plan, budget, ranges.held_bytes + self._bookkeeping_bytes)
        ranged = run.count(ranges, by_ranges, float(delivered @ by_ranges))
        if not by_sections.any():
            return ranged, Traffic()
        sections = SectionCounter(self.shards, self.budget, by_sections)
        return ranged, run.count(sections, by_sections, float(delivered @ by_sections))

    @property
    def _bookkeeping_bytes(self) -> Ints:
        """What the reader counts for a sample of each source, beside its fields."""
        return PLANNED_BYTES + SAMPLE_OVERHEAD * self.shards.is_scanned

    @functools.cached_property
    def _has_long_sections(self) -> Bools:
        """Tell for each source whether its cursors stop inside its usual sections."""
        shards = self.shards
        units = np.array([catalog.decode_unit.samples for catalog in shards.catalogs])
        is_long: Bools = self.budget.is_long_section(
            shards, shards.catalog_of, units[shards.catalog_of], shards.sample_bytes
        )
        return is_long

    def _partner_files(self, samples: Ints) -> Traffic:
        """Return the traffic for the lists of partners, one for each shard that a join meets."""
        shards = self.shards
        requests = 0.0
        for number, subset in enumerate(shards.subsets):
            catalog = subset.catalog
            lists = sum(_has_partner_files(catalog, join) for join in catalog.read_joins)
            if lists:
                delivered = self._stored(samples)[number] / self._processes
                requests += lists * self._shards_met(number, delivered)
        return Traffic(index_bytes=requests * _PARTNER_FILE_BYTES, requests=requests)

    def _footers(self, delivered: Floats, is_counted: Bools) -> Traffic:
        """Return the traffic for opening the remote shards of some sources, each once."""
        shards = self.shards
        is_counted = is_counted & shards.remote
        footers = by_example(shards, is_counted, footer_of, Footer())
        total = Traffic()
        for source in np.flatnonzero(is_counted).tolist():
            footer = footers[shards.catalog_of[source]]
            opened = self._shards_met(shards.subset_of[source], delivered[source])
            total += Traffic(footer.fetched_bytes, requests=footer.requests) * opened
        return total

    def _shards_met(self, subset: int, delivered: float) -> float:
        """Estimate in how many shards the process's samples of a subset lie."""
        shard_count = len(self.shards.subsets[subset].catalog.rows)
        in_a_row = delivered * shard_count / self.shards.sizes[subset] + self.lanes
        if self.shards.access[subset] == Access.SEQUENTIAL or not self.shards.settings.shuffle:
            return min(in_a_row, shard_count)
        # Its blocks fall at random into the groups of shards that its slices touch.
        reachable = min(in_a_row + self.lanes * GROUP_SHARDS, shard_count)
        blocks = delivered / self.shards.block[subset] + self.lanes
        return reachable * -math.expm1(-blocks / reachable)

    def _memory(
        self, samples: Ints, buffered_bytes: int, streamed: Traffic, ranged: Traffic
    ) -> int:
        budget = self.budget
        indexed = int(self._window_samples(samples) @ ~self.shards.is_scanned * self.lanes)
        index_bytes = ranged.index_bytes or indexed * _INDEX_BYTES
        at_once = min(1, self.shards.settings.network.concurrency / max(1, ranged.requests))
        # Answers become samples while others still arrive, so about half are held beside them.
        in_flight_bytes = ranged.shard_bytes * at_once / 2
        return int(
            min(budget.buffered_bytes + budget.reserved_bytes, buffered_bytes) * _SLACK
            + min(budget.scan_bytes, buffered_bytes)
            + min(budget.index_bytes, index_bytes)
            + min(budget.in_flight_bytes, in_flight_bytes)
            + min(budget.read_ahead_bytes, streamed.total_bytes)
            + _WORKING_BYTES * self.shards.is_buffered.any()
            + _SOURCE_BYTES * self.shards.is_buffered.sum()
        )

    def _cost_of_stretches(self, source: int, samples: Ints, of_used: float) -> Traffic:
        """Return what it takes to read a source, by a formula.

        It is read in stretches of neighbouring samples. Each stretch also takes what lies around
        it in the unit that has to be read from its start, such as a row group.
        """
        shards = self.shards
        catalog = shards.catalogs[shards.catalog_of[source]]
        stored = int(catalog.starts[-1])
        delivered = self._stored(samples)[source] / self._processes
        window = self._window_samples(samples)[source]
        spread = max(1, shards.spread[source])
        stretch = self._slices(samples)[source]
        repeats: float = self._processes
        # Blocks that are cut at row groups waste nothing, so only a slice's ends do.
        sizes = shards.layout.sizes[shards.names[shards.subset_of[source]]]
        is_cut = sizes.run > 0 and not catalog.join
        if shards.settings.shuffle:
            if not is_cut:
                stretch = min(shards.block[source], stretch)
            repeats = self.sharing * self.crowding(samples)
        if self._is_scattered_join(source):
            stretch = spread = 1

        decode_unit = catalog.decode_unit
        unit: float = decode_unit.samples
        if shards.access[source] == Access.SEQUENTIAL:
            unit = stored / len(catalog.rows) / 2
        passed = delivered * of_used
        is_long = self._has_long_sections[source]
        if shards.is_scanned[source]:
            # A short section is read again by each window that has a part of it. In a long one,
            # a cursor that could not stay paused starts again, and what it had fetched is lost.
            restarts = unit / window * is_cut
            if is_long:
                lost = unit / 2 + min(unit / 2, self._fetch_bytes / 2 / catalog.sample_bytes)
                restarts = self._closes_cursors * lost / window
            spread *= of_used
            per_sample = spread + unit / stretch + restarts
            passed = delivered * min(per_sample, max(spread, stored / window)) * repeats

        passed_bytes = passed * catalog.sample_bytes
        if not catalog.remote:
            return Traffic(passed_bytes=passed_bytes)
        if shards.access[source] == Access.SECTIONS:
            size = passed * decode_unit.file_bytes
            at_once = unit * decode_unit.file_bytes
            if is_long:
                at_once = min(at_once, self._fetch_bytes)
            requests = size / max(1, at_once) * math.ceil(at_once / PIECE_BYTES)
            if catalog.stretch_tokens:
                requests = _requests_for_stretches(catalog, delivered, stretch)
        else:
            size = passed * file_bytes(catalog)
            requests = delivered / stretch
        return Traffic(size, 0, max(requests, size / PIECE_BYTES), passed_bytes)

    def _is_scattered_join(self, source: int) -> bool:
        catalog = self.shards.catalogs[self.shards.catalog_of[source]]
        joins = self.shards.subsets[self.shards.subset_of[source]].catalog.read_joins
        return any(join.catalog is catalog and join.is_scattered for join in joins)

    @functools.cached_property
    def _fetch_bytes(self) -> int:
        """What a cursor in a long row group fetches at a time."""
        return REQUESTS_OF_A_FETCH * self.budget.scan_request(Access.SECTIONS)

    @functools.cached_property
    def _closes_cursors(self) -> bool:
        """Whether paused cursors do not all fit. They take turns, so hardly any stays open then."""
        budget = self.budget
        shards = self.shards
        places = budget.cursor_sites * (shards.catalog_access == Access.SECTIONS)
        group_bytes = [item.decode_unit.samples * item.sample_bytes for item in shards.catalogs]
        fetched = np.minimum(group_bytes, self._fetch_bytes)
        cursor_bytes = fetched + budget.block_bytes + PAGE_COPIES * USUAL_PAGE_BYTES
        return bool(places @ cursor_bytes > budget.paused_cursor_bytes)

    def _sequential_overhead(self, samples: Ints, of_used: Floats) -> Floats:
        """Return the samples that a sequential scan passes for each one that it delivers.

        It passes those that are not selected or are another process's, and half a shard to reach a
        place. Each further part of a window that does not fit into the buffer takes another cursor
        along the same way. Those that cannot stay paused start again for every window.
        """
        shards = self.shards
        spread = shards.spread * of_used
        if not shards.settings.shuffle:
            return spread * self._processes
        stored = shards.spread * shards.sizes
        shard_counts = np.array([len(catalog.rows) for catalog in shards.catalogs])
        half_a_shard = stored / shard_counts[shards.catalog_of] / 2
        slices = self._slices(samples)
        passing = self._passed_for_each_selected() * of_used * self.sharing
        # Where passes go on across epochs, a lane's strands lie over its slice of a whole pass.
        is_continuous = shards.mixture.spec.stop.continuous
        places = strands(shards, self._slices(shards.sizes) if is_continuous else slices)

        # Lanes that start in one shard share the way there.
        room_before = stored / self.lanes - slices * spread
        skipped = np.minimum(places * half_a_shard, room_before).clip(0) * self.sharing
        way_in = np.minimum(places * half_a_shard, stored / self.lanes) * self.sharing

        further = self.crowding(samples) - 1
        cursors_of_a_place = self.budget.most_paused / np.maximum(1, self.budget.cursor_sites)
        paused = np.minimum(further, cursors_of_a_place[shards.catalog_of] - 1)
        restarts = paused / slices + (further - paused) / self._window_samples(samples)
        return passing + skipped / slices + further * passing + way_in * restarts

    def _passed_for_each_selected(self) -> Floats:
        """Return each source's `spread`, without what follows a shard's last selected sample."""
        shards = self.shards
        passed = shards.spread.copy()
        for number, subset in enumerate(shards.subsets):
            selected = subset.selected
            if shards.access[number] == Access.SEQUENTIAL and not selected.is_whole:
                _, last = subset.catalog.locate(selected.stored(selected.counts.cumsum() - 1))
                passed[number] = (last + 1).sum() / shards.sizes[number]
        return passed

    def _streamed_traffic(self, passed: Floats) -> Traffic:
        """Return the traffic of passing so many samples of remote sequential shards."""
        request_bytes = self.budget.scan_request(Access.SEQUENTIAL)
        total = Traffic()
        for source in np.flatnonzero(passed).tolist():
            catalog = self.shards.catalogs[self.shards.catalog_of[source]]
            size = passed[source] * file_bytes(catalog)
            opened = passed[source] * len(catalog.rows) / catalog.starts[-1]
            requests = opened * math.ceil(size / opened / request_bytes)
            total += Traffic(size, 0, 0 if catalog.piped else requests)
        return total


def _requests_for_stretches(catalog: Catalog, delivered: float, block: float) -> float:
    """Estimate the requests for so many stretches of token files, in blocks of some length."""
    reads = delivered / block + delivered / catalog.decode_unit.least_samples
    return reads * (1 if lacks_documents(catalog) else 1 + _REQUESTS_OF_A_SEARCH)


def _has_partner_files(catalog: Catalog, join: Join) -> bool:
    """Tell whether reading looks up the partners of each shard in a remote index."""
    is_looked_up = join.partners is None and not joins.goes_by_number(catalog, join.catalog)
    return is_looked_up and catalog.remote
