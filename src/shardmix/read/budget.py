"""Divides `buffer_bytes` among the things that reading holds in memory."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardmix.catalog.catalog import SMALL_UNIT_BYTES
from shardmix.plan.shuffle import STRANDS, shortest_strand
from shardmix.read.shards import Access, ShardTable
from shardmix.storage.storage import PIECE_BYTES
from shardmix.util.arrays import Floats, Ints, IntsLike, ceil_div

CHUNK_SAMPLES = 2**14  # are planned and located together, so that numpy's work outweighs Python's
_SMALLEST_CHUNK = 2**22
_LONGEST_STRETCH = 8
_LONG_SECTION = 1 / 16  # A section is long if it holds more than this part of a shuffle window.
_MANY_SUBSETS = 200  # The reserve for their books grows up to so many.
_SMALLEST_REQUEST = 2**16
_SMALLEST_BLOCK, _LARGEST_BLOCK = 2**18, SMALL_UNIT_BYTES
# Even the smallest buffer allows this much, which then counts as working memory.
_LEAST_SCAN_BYTES, _LEAST_FOOTER_BYTES = 2**25, 2**23
# To close a sequential cursor means to read its shard again from the start. So each such
# site gets the memory of a small cursor on top of the budget.
_SMALL_CURSOR_BYTES = 2**20
_SUBSTITUTE_BYTES = 2**23  # for each share of the budget that substitutes use


@dataclass(frozen=True)
class Budget:
    """The limits of one process.

    Attributes:
        buffered_bytes: For samples that are fetched or on their way. They get three quarters of
            the buffer, and those of the next four and of `file_bytes` that the mix needs share the
            rest.
        index_bytes: For the pages of shards' indexes.
        in_flight_bytes: For ranges that are being fetched, or are not yet cut into samples.
        read_ahead_bytes: For pieces of remote sequential shards that are not yet taken apart.
        scan_bytes: For cursors, running or paused, and for footers.
        footer_bytes: The part of that for footers. It is large if cursors are seldom paused.
        cursor_sites: For each catalog, how many cursors the lanes keep paused between windows.
        sequential_sites: How many of all those are in sequential shards.
        chunk_bytes: What the samples of one chunk should take.
        lookahead_bytes: What the samples of the lookahead may take.
        chunk_samples: The samples of one chunk.
        lookahead_samples: Enough to see the shuffle windows of the process's lanes whole.
        entries: How many times a buffered byte is delivered, on average. A chunk is copied out of
            the buffer, so each entry of a sample counts in its bytes. In the lookahead's, one does.
        reserved_bytes: What is taken from the samples' three quarters for the books of many
            subsets. It shortens the reading ahead, and leaves the lookahead as long as it is.
        file_bytes: For the loose files that rows name, and the batches that wait for them.
    """

    buffered_bytes: int
    index_bytes: int
    in_flight_bytes: int
    read_ahead_bytes: int
    scan_bytes: int
    footer_bytes: int
    cursor_sites: Ints
    sequential_sites: int
    chunk_bytes: int
    lookahead_bytes: int
    chunk_samples: int
    lookahead_samples: int
    entries: float = 1.0
    reserved_bytes: int = 0
    file_bytes: int = 0

    @classmethod
    def of(cls, shards: ShardTable, lanes: int, buffer_bytes: int) -> "Budget":
        """Divide the buffer of a process that reads so many `lanes`."""
        sites = _cursor_sites(shards, lanes)
        needs_files = bool(shards.names_files.any())
        if not shards.is_buffered.any():
            budget = cls(0, buffer_bytes // 2, 0, 0, 0, 0, sites, 0, 0, 0, CHUNK_SAMPLES, 0)
            return replace(budget, file_bytes=buffer_bytes // 2 * needs_files)

        is_sequential = shards.access == Access.SEQUENTIAL
        is_pooled = shards.scans_in_pool[shards.catalog_of]
        needs_index = not shards.is_scanned.all()
        needs_ranges = Access.RANGES in shards.access
        needs_read_ahead = any(is_sequential & shards.remote & ~is_pooled)
        needs_scans = any(shards.is_scanned)
        needs = [needs_index, needs_ranges, needs_read_ahead, needs_scans, needs_files]
        share = buffer_bytes // 4 // sum(needs)
        samples = max(1, buffer_bytes * 3 // 4)

        window_entries = (shards.window * shards.entries).astype(np.int64)
        window_samples = int(window_entries[: len(shards.subsets)].sum())
        delivered_bytes = int(window_entries * shards.is_buffered @ shards.sample_bytes)
        window_bytes = int(shards.window * shards.is_buffered @ shards.sample_bytes)
        chunk = max(1, min(max(window_bytes * lanes // 8, _SMALLEST_CHUNK), samples // 12))
        chunk_samples = max(1, min(CHUNK_SAMPLES, chunk * window_samples // delivered_bytes))
        overhang = _overhang(shards)
        seen_samples = (window_samples + int(overhang @ shards.entries[: len(overhang)])) * lanes
        lookahead_bytes = samples * 7 // 8 - chunk
        # Only half of the overhang is held at a time, since the subsets end their groups in turn.
        unheld_bytes = int(overhang @ shards.sample_bytes[: len(overhang)]) // 2
        has_many_groups = unheld_bytes >= window_bytes / 4
        if (window_bytes + unheld_bytes) * lanes <= lookahead_bytes:
            lookahead_bytes += unheld_bytes * lanes * 3 // 2
        elif has_many_groups:  # all of it is then held at once, in slabs that fragment memory
            lookahead_bytes = lookahead_bytes * 4 // 5
        # Paused cursors need the room, and so does the bookkeeping of a much longer lookahead.
        has_room_for_footers = not (has_many_groups or _may_pause_cursors(shards))
        reserved = samples // 8 * min(len(shards.subsets), _MANY_SUBSETS) // _MANY_SUBSETS
        # Arrow's allocator keeps much beside many small slabs. But a sequential cursor needs room
        # for the whole lookahead, or it must come back for what it has passed.
        if has_many_groups and not is_sequential.any():
            reserved *= 2
        return cls(
            buffered_bytes=samples - reserved,
            index_bytes=share * needs_index,
            in_flight_bytes=share * needs_ranges,
            read_ahead_bytes=share * needs_read_ahead,
            scan_bytes=share * needs_scans,
            footer_bytes=max(_LEAST_FOOTER_BYTES, share // (2 if has_room_for_footers else 8)),
            cursor_sites=sites,
            sequential_sites=int(sites[shards.catalog_access == Access.SEQUENTIAL].sum()),
            chunk_bytes=chunk,
            lookahead_bytes=lookahead_bytes,
            chunk_samples=chunk_samples,
            # A window may start anywhere in a chunk, and a rare subset's lasts longer by chance.
            lookahead_samples=seen_samples * 9 // 8 + chunk_samples,
            entries=delivered_bytes / window_bytes,
            reserved_bytes=reserved,
            file_bytes=share * needs_files,
        )

    def with_longer_lookahead(self, times: float) -> "Budget":
        """Allow for windows that last longer. They hold no more: a scan keeps what it passes."""
        times = min(times, _LONGEST_STRETCH)
        return replace(
            self,
            lookahead_bytes=int(self.lookahead_bytes * times),
            lookahead_samples=int(self.lookahead_samples * times),
        )

    def for_substitutes(self) -> "Budget":
        """Return the small limits of the fetchers that read one substitute at a time."""
        return replace(
            self,
            index_bytes=min(self.index_bytes, _SUBSTITUTE_BYTES),
            in_flight_bytes=min(self.in_flight_bytes, _SUBSTITUTE_BYTES),
            read_ahead_bytes=0,
            scan_bytes=min(self.scan_bytes, _SUBSTITUTE_BYTES),
            footer_bytes=_LEAST_FOOTER_BYTES,
            cursor_sites=np.zeros_like(self.cursor_sites),
            sequential_sites=0,
        )

    def fills_lookahead(self, samples: int, nbytes: float) -> bool:
        """Tell whether chunks with so many samples and bytes are all that may be looked ahead."""
        return samples >= self.lookahead_samples or nbytes >= self.lookahead_bytes

    @property
    def lookahead_chunks(self) -> int:
        by_bytes = ceil_div(int(self.lookahead_bytes * self.entries), self.chunk_bytes)
        return min(by_bytes, ceil_div(self.lookahead_samples, self.chunk_samples))

    @property
    def longest_range(self) -> int:
        """Long range requests are cheap, but many must be in flight at once."""
        return _clip(self.in_flight_bytes // 8, _SMALLEST_REQUEST, PIECE_BYTES)

    @property
    def cursor_bytes(self) -> int:
        """The memory of all cursors, whether they run or are paused."""
        in_budget = max(_LEAST_SCAN_BYTES, self.scan_bytes - self.footer_bytes)
        return in_budget + self.sequential_sites * _SMALL_CURSOR_BYTES

    @property
    def paused_cursor_bytes(self) -> int:
        return self.cursor_bytes - self.scan_bytes // 8

    @property
    def most_paused(self) -> Ints:
        """For each catalog, how many paused cursors are kept. Some will not be needed again."""
        return 2 * self.cursor_sites + 2

    @property
    def block_bytes(self) -> int:
        """How much a cursor decodes at a time."""
        return _clip(self._site_bytes // 4, _SMALLEST_BLOCK, _LARGEST_BLOCK)

    @functools.cached_property
    def whole_section_bytes(self) -> int:
        """The size up to which a section is decoded whole, rather than have a cursor paused in it.

        That is one block, or more where there are too many sites for a cursor to stay at each.
        """
        can_pause = 2 * _LARGEST_BLOCK * self.cursor_sites.sum() <= self.paused_cursor_bytes
        return self.block_bytes if can_pause else _LARGEST_BLOCK

    def is_long_section(
        self, shards: ShardTable, catalog: IntsLike, samples: IntsLike, sample_bytes: IntsLike
    ) -> Any:
        """Tell whether a cursor stops inside a catalog's section of so many samples.

        Otherwise it reads the section whole. Given arrays, this answers for each of their entries.
        """
        is_sequential = shards.catalog_access[catalog] == Access.SEQUENTIAL
        is_large = samples * sample_bytes > self.whole_section_bytes
        return is_sequential | (is_large & (samples > shards.window_span[catalog] * _LONG_SECTION))

    def joined_samples(self, sample_bytes: IntsLike) -> Any:
        """Return up to how many samples short neighbouring sections are read as one."""
        return self.whole_section_bytes // sample_bytes

    def scan_request(self, access: int) -> int:
        """Return the size of the requests of a cursor that may be paused, holding one or more."""
        part = 2 if access == Access.SEQUENTIAL else 8
        largest = min(self._site_bytes // part, self.scan_bytes // 8)
        return _clip(largest, _SMALLEST_REQUEST, PIECE_BYTES)

    @property
    def read_ahead_requests(self) -> int:
        """How many requests may be ahead of the cursors. They get what those leave unused, too."""
        request_bytes = self.scan_request(Access.SEQUENTIAL)
        unused = 0
        if self.read_ahead_bytes and self.sequential_sites == self.cursor_sites.sum():
            unused = max(0, self.scan_bytes - (self.sequential_sites + 1) * request_bytes)
        return (self.read_ahead_bytes + unused) // request_bytes

    @property
    def _site_bytes(self) -> int:
        return self.scan_bytes // max(1, int(self.cursor_sites.sum()))


def strands(shards: ShardTable, slices: Floats) -> Ints:
    """Return for each source at how many places a lane reads a sequential slice of some length."""
    shard_counts = np.array([len(catalog.rows) for catalog in shards.catalogs])[shards.catalog_of]
    shortest = shortest_strand(shards.window, shards.sizes / shard_counts)
    return np.clip(slices // shortest, 1, STRANDS).astype(np.int64)


def _cursor_sites(shards: ShardTable, lanes: int) -> Ints:
    """Count for each catalog the cursors that the lanes move on in turn."""
    in_one_lane = strands(shards, shards.sizes / shards.layout.lanes)
    in_one_lane[len(shards.subsets) :] = STRANDS  # a join is read wherever its subset is
    in_one_lane[shards.access == Access.SECTIONS] = 1
    return np.bincount(shards.catalog_of, in_one_lane * shards.is_scanned * lanes).astype(np.int64)


def _overhang(shards: ShardTable) -> Ints:
    """Return how far the lookahead must see past each subset's window, to fetch row groups once.

    That matters where a group is not much shorter than the window, and is decoded whole.
    """
    group = np.array([subset.catalog.small_unit_samples for subset in shards.subsets])
    group = (group / shards.spread[: len(group)]).astype(np.int64)
    return group * (shards.window[: len(group)] <= 4 * group)


def _may_pause_cursors(shards: ShardTable) -> bool:
    """Tell whether any section is too large to be decoded whole, however many sites there are."""
    units = [catalog.decode_unit.samples * catalog.sample_bytes for catalog in shards.catalogs]
    return Access.SEQUENTIAL in shards.access or max(units) > _LARGEST_BLOCK


def _clip(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))
