"""A table of draws that is read cyclically, with counting queries that never replay it.

Row r holds the picks, or chosen subsets, of the batches r, r + rows, r + 2 * rows and so on. A
table is filled by systematic sampling: evenly spaced values in [0, 1) are put through the
cumulative shares, and the resulting picks are shuffled.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.plan.randomness import frozen_rng
from shardmix.util.arrays import (
    Floats,
    Ints,
    IntsLike,
    ceil_div,
    find_runs,
    quotient,
    ranges,
    split,
    stable_order,
    starts_of,
)

SMALLEST_SHARE = 5e-6  # 100 picks in a table of 20 million
SMALL_TABLE = 2**16  # picks
LARGE_TABLE = 2**21
EVEN_SPAN = 64  # with one pick in each batch, even draws are spread over this many batches
FEW_SUBSETS = 64  # up to so many are counted row by row, if the rows are at least as wide


class _Rows(NamedTuple):
    """The rows of a table in some order. Each is a stretch of `picks`."""

    picks: NDArray[Any]
    starts: Ints
    widths: Ints

    def take(self, rows: Ints) -> "_Rows":
        return _Rows(self.picks, self.starts[rows], self.widths[rows])

    def end_to_end(self) -> NDArray[Any]:
        return self.picks[ranges(self.starts, self.widths)]


def _counts_by_row(picks: NDArray[Any], widths: Ints, subset_count: int) -> Ints:
    """Return how often each subset is in each row, by subset and then row."""
    cells = np.repeat(np.arange(len(widths)) * subset_count, widths)
    cells += picks
    return np.bincount(cells, minlength=len(widths) * subset_count).reshape(-1, subset_count).T


class _PickIndex:
    """An inverted index of a table's picks, in which counting is one binary search.

    The *rank* of a subset at some place is the number of its picks before that place, plus all
    picks of the subsets before it.
    """

    def __init__(self, picks: NDArray[Any], widths: Ints, totals: Ints) -> None:
        self.totals = totals
        self._row_starts = starts_of(widths)
        self._rows = _Rows(picks, self._row_starts[:-1], widths)
        self._size = len(picks)
        # Each pick as ``subset * size + position``, sorted.
        self._keys = stable_order(picks)
        self._keys += np.repeat(np.arange(len(totals)) * self._size, totals)

    def reordered(self, order: Ints) -> "_PickIndex":
        """Return the index of the same rows in another order."""
        rows = self._rows.take(order)
        return _PickIndex(rows.end_to_end(), rows.widths, self.totals)

    def rank(self, subset: IntsLike, row: IntsLike, within: IntsLike = 0) -> Ints:
        """Return the rank of a subset after the first `within` picks of a row."""
        picks, _, widths = self._rows
        is_by_lane = np.shape(subset)[1:] == (1,) and np.ndim(row) == 1
        if is_by_lane and len(row) > len(widths) and not np.any(within):
            # There are more lanes than rows, so each row is looked up only once.
            return np.searchsorted(self._keys, subset * self._size + self._row_starts)[:, row]
        if np.broadcast(subset, row).size > max(len(self.totals) * len(widths), self._size):
            # A change asks about every subset in every lane. One pass over the table is quicker.
            counts = _counts_by_row(picks, widths, len(self.totals))
            return _RankTable(self._rows, counts).rank(subset, row, within)
        return np.searchsorted(self._keys, subset * self._size + self._row_starts[row] + within)

    def place(self, subset: Ints, rank: Ints) -> tuple[Ints, Ints]:
        """Return the row of a subset's pick with some rank, and its place within that row."""
        return find_runs(self._row_starts, self._keys[rank] - subset * self._size)


class _RankTable:
    """Answers as a `_PickIndex` does, from the rank of every subset at the start of every row.

    For a few subsets in wide rows that is far smaller, and several times quicker to build.
    """

    def __init__(self, rows: _Rows, counts: Ints) -> None:
        self.totals = counts.sum(axis=1)
        self._rows = rows
        self._counts = counts
        self._ranks = starts_of(counts.ravel())

    def reordered(self, order: Ints) -> "_RankTable":
        return _RankTable(self._rows.take(order), self._counts[:, order])

    def rank(self, subset: IntsLike, row: IntsLike, within: IntsLike = 0) -> Ints:
        cell = subset * len(self._rows.widths) + row
        if not np.any(within):
            return self._ranks[cell + within]  # which has the shape of all three
        subset, row, cell, within = np.broadcast_arrays(subset, row, cell, within)
        is_inside = within > 0
        heads = self._rows.take(row[is_inside])._replace(widths=within[is_inside])
        is_match = heads.end_to_end() == subset[is_inside].repeat(heads.widths)
        ranks = np.array(self._ranks[cell])
        ranks[is_inside] += np.diff(starts_of(is_match)[starts_of(heads.widths)])
        return ranks

    def place(self, subset: Ints, rank: Ints) -> tuple[Ints, Ints]:
        cell, nth_in_row = find_runs(self._ranks, rank)
        row = cell - subset * len(self._rows.widths)
        rows = self._rows.take(row)
        matches = np.flatnonzero(rows.end_to_end() == subset.repeat(rows.widths))
        first_match = starts_of(self._counts[subset, row])[:-1]
        return row, matches[first_match + nth_in_row] - starts_of(rows.widths)[:-1]


class DrawTable:
    """The picks of some batches, which repeat for ever.

    Args:
        picks: The subset of each draw, for one row after the other.
        widths: The number of draws in each row.
        subset_count: The number of subsets.
        scales: The number of each row's scale, if there are scales.

    Attributes:
        totals: How often each subset is in the table.
    """

    def __init__(
        self, picks: NDArray[Any], widths: Ints, subset_count: int, scales: Ints | None = None
    ) -> None:
        self.rows = len(widths)
        self._rows = _Rows(picks, starts_of(widths)[:-1], widths)
        self._scales = scales
        self._index: _PickIndex | _RankTable
        if subset_count <= min(FEW_SUBSETS, widths.min()):
            self._index = _RankTable(self._rows, _counts_by_row(picks, widths, subset_count))
        else:
            self._index = _PickIndex(picks, widths, np.bincount(picks, minlength=subset_count))
        self.totals = self._index.totals
        self._first_rank = starts_of(self.totals)
        self._index_by_lanes = {1: self._index}

    def take(self, batches: Ints) -> tuple[Ints, NDArray[Any]]:
        """Return the number of draws in each of these batches, and all their picks."""
        rows = self._rows.take(batches % self.rows)
        return rows.widths, rows.end_to_end()

    def scales_of(self, batches: Ints) -> Ints:
        """Return the number of each batch's scale."""
        if self._scales is None:
            return np.zeros_like(batches)
        return self._scales[batches % self.rows]

    def when(self, subset: Ints, draw: Ints) -> tuple[Ints, Ints]:
        """Answer `Draws.when`, for subsets that are in the table."""
        cycles, nth = np.divmod(draw, self.totals[subset])
        row, within = self._index.place(subset, self._first_rank[subset] + nth)
        return cycles * self.rows + row, within

    def count(
        self, subset: IntsLike, batch: IntsLike, within: IntsLike, lane: IntsLike, lanes: int
    ) -> Ints:
        """Answer `Draws.count`.

        A lane steps through the rows by `lanes`, which splits them into gcd(rows, lanes) orbits.
        All lanes of one orbit read the same cycle of rows from different starts. So one copy of the
        table, with its rows sorted by orbit and then in that cycle, answers for every lane.
        """
        orbit_count = math.gcd(self.rows, lanes)
        period = self.rows // orbit_count
        index = self._index_for(lanes)

        # The lane's batches before `batch`, and whether `batch` itself is the lane's.
        lane_batches, remainder = split(batch - lane + lanes - 1, lanes)
        within = within * (remainder == lanes - 1)

        # Where the lane starts in its orbit's cycle, by the modular inverse of the step.
        nth_in_orbit, orbit = split(lane, orbit_count)
        start = nth_in_orbit * pow(lanes // orbit_count, -1, period) % period
        first_row = orbit * period
        cycles = quotient(start + lane_batches, period)
        end = start + lane_batches - cycles * period

        if orbit_count == 1:
            per_cycle = self.totals[subset]
        else:
            per_cycle = index.rank(subset, first_row + period) - index.rank(subset, first_row)
        at_start = self._first_rank[subset] if lanes == 1 else index.rank(subset, first_row + start)
        at_end = index.rank(subset, first_row + end, within)
        return cycles * per_cycle + at_end - at_start

    def _index_for(self, lanes: int) -> _PickIndex | _RankTable:
        """Return the index of the rows in the order that `count` needs. The latest is kept."""
        if lanes not in self._index_by_lanes:
            orbit_count = math.gcd(self.rows, lanes)
            cycle = np.arange(self.rows // orbit_count) * lanes
            order = (np.arange(orbit_count)[:, None] + cycle).ravel() % self.rows
            self._index_by_lanes = {1: self._index, lanes: self._index.reordered(order)}
        return self._index_by_lanes[lanes]


def next_prime(floor: int) -> int:
    """Return the smallest prime that is at least `floor`."""

    def is_prime(number: int) -> bool:
        return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))

    return next(filter(is_prime, itertools.count(max(floor, 2))))


def table_size(draws_per_pass: int, smallest_share: float) -> int:
    """Return how many picks a table needs.

    They must look independent over an epoch, and hold the smallest share to within 1% of itself.
    """
    for_an_epoch = min(max(8 * draws_per_pass, SMALL_TABLE), LARGE_TABLE)
    return max(for_an_epoch, math.ceil(100 / smallest_share))


def _inverse_cdf(quantiles: Floats, shares: Floats) -> NDArray[Any]:
    """Return the subset whose interval of the cumulative shares holds each quantile."""
    last = np.flatnonzero(shares)[-1]
    edges = np.cumsum(shares[:last]) / shares.sum()
    return np.searchsorted(edges, quantiles, side="right").astype(np.min_scalar_type(len(shares)))


def _shuffled_picks(counts: Ints, rng: np.random.RandomState) -> NDArray[Any]:
    """Return `counts[subset]` picks of each subset, in a random order."""
    picks = np.repeat(np.arange(len(counts)), counts)
    rng.shuffle(picks)  # this is fastest on 8-byte integers, so they are narrowed afterwards
    return picks.astype(np.min_scalar_type(len(counts)))


def _random_picks(shares: Floats, widths: Ints, rng: np.random.RandomState) -> NDArray[Any]:
    """Sample the whole table systematically, by counting the quantiles in each subset's share."""
    size = int(widths.sum())
    cumulative = np.cumsum(shares)
    below = np.ceil(cumulative / cumulative[-1] * size - rng.random_sample()).astype(np.int64)
    return _shuffled_picks(np.diff(below, prepend=0), rng)


def _even_picks(shares: Floats, widths: Ints, rng: np.random.RandomState) -> NDArray[Any]:
    """Sample each row systematically, from random starts that are evenly spaced too."""
    starts = starts_of(widths)
    picks = np.empty(starts[-1], np.min_scalar_type(len(shares)))
    for width in np.unique(widths).tolist():
        rows = np.flatnonzero(widths == width)
        phases = (rng.permutation(len(rows)) + rng.random_sample()) / len(rows)
        in_order = _inverse_cdf((np.arange(width) + phases[:, None]) / width, shares)
        sort_keys = rng.randint(0, 2**16, in_order.shape, np.uint16)
        shuffled = np.take_along_axis(in_order, np.argsort(sort_keys, 1, kind="stable"), axis=1)
        picks[ranges(starts[rows], widths[rows])] = shuffled.ravel()
    return picks


def scale_draws(steps: int, scale_count: int, rng: np.random.RandomState) -> Ints:
    """Return a random scale for each step, with all scales equally often."""
    if scale_count <= 1:
        return np.zeros(steps, np.int64)
    return (rng.permutation(steps) + rng.randint(scale_count)) % scale_count


def weighted_table(
    shares: Floats,
    widths: Sequence[int],
    *,
    size: int,
    even: bool,
    group_size: int,
    batches: int | None,
    key: int,
) -> DrawTable:
    """Return a table that draws the subsets by their shares.

    Its number of steps is prime, so that no lane or rank sees only a few of its rows.

    Args:
        shares: The probability of each subset.
        widths: The number of draws in a batch, for each scale. Each step draws a scale uniformly.
        size: About how many picks the table should have.
        even: Whether each batch holds the shares as exactly as it can.
        group_size: How many consecutive batches make a step, and so have the same scale.
        batches: If given, the table is no longer than it must be for this many batches.
        key: The seed.
    """
    rng = frozen_rng(key)
    span = EVEN_SPAN if even and max(widths) == 1 else 1
    if len(widths) == 1:
        group_size = 1
    picks_per_step = sum(widths) * span * group_size / len(widths)
    min_steps = max(min(101, 2**24 // int(picks_per_step)), len(widths))
    steps = next_prime(max(math.ceil(size / picks_per_step), min_steps))
    if batches is not None:
        steps = min(steps, ceil_div(batches, group_size * span))

    scales = np.repeat(scale_draws(steps, len(widths), rng), group_size * span)
    row_widths = np.asarray(widths)[scales]
    span_widths = row_widths[::span] * span
    sample_picks = _even_picks if even else _random_picks
    return DrawTable(sample_picks(shares, span_widths, rng), row_widths, len(shares), scales)


def counted_table(
    counts: Ints, widths: Ints, scales: Ints | None, even: bool, rng: np.random.RandomState
) -> DrawTable:
    """Return a table with exactly `counts[subset]` picks of each subset.

    Args:
        counts: They must add up to the sum of the `widths`.
        widths: The number of draws in each row.
        scales: As in `DrawTable`.
        even: Whether the picks of each subset are spread over the rows as evenly as they can be.
        rng: The source of the order.
    """
    if not even:
        return DrawTable(_shuffled_picks(counts, rng), widths, len(counts), scales)
    # The sorted picks are dealt in turn to the rows, or to spans of them if those have one pick.
    picks = np.repeat(np.arange(len(counts), dtype=np.min_scalar_type(len(counts))), counts)
    hands = ceil_div(len(widths), EVEN_SPAN) if widths.max() == 1 else len(widths)
    hand = rng.permutation(hands)[np.arange(len(picks)) % hands]
    order = np.lexsort((rng.random_sample(len(picks)), hand))
    return DrawTable(picks[order], widths, len(counts), scales)


def _grouped_by_rank(
    picks: NDArray[Any], width: int, ranks: int, rng: np.random.RandomState
) -> NDArray[Any]:
    """Cut the sorted picks into a stretch for each rank, and shuffle that into the rank's rows."""
    if ranks == 1:
        return picks
    places = rng.permutation(len(picks))
    places = places[stable_order(places // width % ranks)]
    grouped = np.empty_like(picks)
    grouped[places] = np.sort(picks)
    return grouped


def exact_tables(counts: Ints, width: int, ranks: int, key: int) -> list[tuple[DrawTable, int]]:
    """Return tables that draw each subset exactly `counts[subset]` times, for `stop: once`.

    Each comes with the number of batches that it lasts. Large counts get a table that is read many
    times, and a second for the remainder. The last table goes on for ever, as padding.

    With several `ranks`, which take the rows in turn, each gets as few subsets as it can.
    """
    rng = frozen_rng(key)
    tables = []
    cycles = int(counts.sum()) // max(LARGE_TABLE, 2 * ranks * width)
    if cycles > 1:
        picks = _shuffled_picks(counts // cycles, rng)
        rows = len(picks) // (width * ranks) * ranks
        picks = _grouped_by_rank(picks[: rows * width], width, ranks, rng)
        repeated = DrawTable(picks, np.full(rows, width), len(counts))
        tables.append((repeated, rows * cycles))
        counts = counts - cycles * repeated.totals
    picks = _grouped_by_rank(_shuffled_picks(counts, rng), width, ranks, rng)
    if len(picks):
        rows = ceil_div(len(picks), width)
        remainder = DrawTable(np.resize(picks, rows * width), np.full(rows, width), len(counts))
        tables.append((remainder, rows))
    return tables
