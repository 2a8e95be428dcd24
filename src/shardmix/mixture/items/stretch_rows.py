"""Items that are rows cut from token files, of which only the sizes are known.

The catalog's samples are stretches of a row's length (formats/tokens/stretches.py). If a subset has
all tokens, each row is just one of them. Otherwise it has runs of tokens, which are laid end to
end, and a row has parts of two or more stretches.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting.sample_set import AllSamples, Runs
from shardmix.catalog.selecting.token_views import token_starts_of
from shardmix.config.lengths import Pack
from shardmix.mixture.items.base import FillerTools, ItemShape, ReportRow
from shardmix.mixture.items.cut_rows import CutFiller, CutRows
from shardmix.plan import packing
from shardmix.plan.pools import Contents, Filler
from shardmix.plan.shuffle import Order, ShuffleSizes
from shardmix.util.arrays import Ints, ceil_div, find_runs, overlaps, ranges, starts_of
from shardmix.util.compact import pack_columns

# These decide the order. A block has at least the one or the other.
_SMALLEST_BLOCK_ROWS = 8
_SMALLEST_BLOCK_TOKENS = 2**16


class StretchRows(CutRows):
    """The rows of some of a catalog's tokens.

    Args:
        catalog: Its samples are stretches of `pack.length`.
        pack: The settings.
        tokens: Those that the rows have, numbered through all shards.
    """

    why_no_substitute = "were corrupt too, or had tokens from the other side of the holdout"

    def __init__(self, catalog: Catalog, pack: Pack, tokens: Runs) -> None:
        self.tokens = tokens
        self._pack = pack
        self._token_starts = token_starts_of(catalog)
        shard_tokens = np.diff(tokens.count_below(self._token_starts))
        super().__init__(catalog, AllSamples(np.diff(catalog.starts)), shard_tokens, pack)

    def leave_out(self, used: Runs) -> None:
        """Set `unused`, if any of its tokens is among some that an earlier run has used."""
        unused = self.tokens.without(used)
        if unused.size < self.tokens.size:
            self.unused = StretchRows(self.catalog, self._pack, unused)

    def _shape(self) -> ItemShape:
        # Past a gap, each row has parts of two stretches, and its neighbours have the other parts.
        has_gaps = self.tokens.size < self._token_starts[-1] or self.unused is not None
        span = 2 if has_gaps else 1
        return ItemShape(self.line.counts, item_span=span, row_length=self.line.row_length)

    def with_blocks_near(self, window: int, block: float) -> ShuffleSizes:
        """A block takes a search in the index, and may share a stretch with each neighbour."""
        min_rows = min(_SMALLEST_BLOCK_ROWS, ceil_div(_SMALLEST_BLOCK_TOKENS, self.line.row_length))
        return ShuffleSizes(window, max(min_rows, int(block)))

    def open_filler(self, tools: FillerTools) -> Filler:
        return _StretchFiller(self, self.tokens)

    def filler_for(self, sought: Runs, order: Order) -> Filler:
        """Return the filler of an order that traces some tokens, and not their whole stretches."""
        rows = self.of_order(order)
        assert isinstance(rows, StretchRows)
        return _StretchFiller(rows, sought)

    def stretches_with(self, tokens: Runs) -> Ints:
        """Return the stretches that have any of those tokens which the rows have too."""
        tokens = tokens.within(self.tokens)
        first, _ = self.stretches_at(tokens.firsts)
        last, _ = self.stretches_at(tokens.stops - 1)
        return np.unique(ranges(first, last + 1 - first))

    def stretches_at(self, tokens: Ints) -> tuple[Ints, Ints]:
        """Return the stretch that has each of some tokens, and the token's place in it."""
        shards, in_shard = find_runs(self._token_starts, tokens)
        index, place = np.divmod(in_shard, self.line.row_length)
        return self.catalog.starts[shards] + index, place

    def bounds_of(self, stretches: Ints) -> tuple[Ints, Ints]:
        """Return the first token of each of some stretches, and the one after its last."""
        shards, index = self.catalog.locate(stretches)
        starts = self._token_starts[shards] + index * self.line.row_length
        return starts, np.minimum(starts + self.line.row_length, self._token_starts[shards + 1])

    def tokens_of(self, rows: Contents) -> Runs:
        """Return the tokens that some rows have."""
        starts = self.bounds_of(rows.samples)[0] + rows.pieces[:, packing.START]
        return Runs.united(starts, starts + rows.pieces[:, packing.LENGTH])

    def substitute(self, key: int, failed: int, sequential: bool) -> int:
        [stretch], _ = self.stretches_at(self.tokens.at(np.array([key % self.tokens.size])))
        return int(stretch)

    def can_replace(self, sample: int, piece: Ints, tools: FillerTools) -> bool:
        """A substitute gives its first tokens, all of which must be among the subset's."""
        [start], [stop] = self.bounds_of(np.array([sample]))
        stop = min(stop, start + piece[packing.LENGTH])
        before, up_to_stop = self.tokens.count_below(np.array([start, stop]))
        return bool(up_to_stop - before == stop - start)

    def describe(self, row: ReportRow) -> list[ReportRow]:
        totals = self._totals_of(documents=0)
        # The documents are not counted.
        return [totals.added_to(row) | {"documents": None, "split": None, "truncated": 0}]

    def fingerprint(self, shards: Ints | None = None) -> str:
        if shards is None:
            return self._fingerprint
        starts, stops = self._token_starts[shards], self._token_starts[shards + 1]
        return _hash_of(stops - starts, self.tokens.among(Runs.of(starts, stops)))

    @functools.cached_property
    def _fingerprint(self) -> str:
        return _hash_of(np.diff(self._token_starts), self.tokens)

    @property
    def kept_digest(self) -> str:
        return self._fingerprint

    def recorded(self) -> dict[str, Any]:
        record = {"tokens": _packed(self.tokens)}
        if isinstance(self.unused, StretchRows):
            record["unused_tokens"] = _packed(self.unused.tokens)
        return record

    def saved_settings(self) -> dict[str, str]:
        return {"pack": f"{self.line.row_length} split", "fit": "cut"}

    def describe_change(self, is_saved: Callable[[str], bool]) -> str:
        return "has another holdout or selection, or files with other numbers of tokens"


def _hash_of(shard_tokens: Ints, tokens: Runs) -> str:
    return xxh3_64_hexdigest(shard_tokens.astype("<i8").data) + tokens.digest


def _packed(runs: Runs) -> str:
    return pack_columns(*runs.as_gaps())


class _StretchFiller(CutFiller):
    """Finds the parts of stretches that some rows have. It reads nothing.

    Args:
        rows: The rows.
        sought: `items_with` finds only the rows that have any of these tokens. Most stretches
            have several documents, of which just one is traced.
    """

    def __init__(self, rows: StretchRows, sought: Runs) -> None:
        self._rows = rows
        self._sought = sought

    def as_stored(self, items: Ints) -> Contents:
        rows = self._rows
        in_runs = overlaps(rows.tokens.starts, *rows.line.bounds_of(items))
        stretches, starts = rows.stretches_at(rows.tokens.firsts[in_runs.runs] + in_runs.offsets)
        # No part is longer than a stretch, so it lies in one or two.
        stops = starts + in_runs.lengths
        counts = 1 + (stops > rows.line.row_length)
        nth = ranges(0, counts)
        stretches = stretches.repeat(counts) + nth
        first_tokens, end_tokens = rows.bounds_of(stretches)
        sizes = end_tokens - first_tokens
        starts = starts.repeat(counts) * (nth == 0)
        stops = np.minimum(stops.repeat(counts) - nth * rows.line.row_length, sizes)
        pieces = np.column_stack([starts, stops - starts, sizes])
        return Contents(starts_of(counts)[in_runs.starts], stretches, pieces)

    def items_with(self, samples: Ints, order: Order, key: int) -> Ints:
        rows = self._rows
        tokens = Runs.united(*rows.bounds_of(samples)).within(self._sought)
        on_line = rows.tokens.count_below
        return rows.line.rows_with(on_line(tokens.firsts), on_line(tokens.stops))
