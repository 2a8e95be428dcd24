"""A table of picks that is read cyclically, with counting queries that never replay it.

Row r holds the picks of the batches r, r + rows, r + 2 rows and so on. A place in the stream is a batch and the
number of that batch's picks already made. A table is filled from evenly spaced u values, which are put through the
cumulative intervals of the shares and then shuffled.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.plan.randomness import frozen_rng
from shardmix.util.arrays import (
    Floats,
    Ints,
    IntsLike,
    ceil_div,
    quotient,
    ranges,
    split,
    stable_order,
    starts_of,
)

SMALLEST_SHARE = 5e-6  # 100 picks in a table of 20 million
SMALL_TABLE, LARGE_TABLE = 2**16, 2**21
EVEN_SPAN = 64  # with one pick per batch, even draws are spread over this many batches


class _Tally:
    """Each subset's positions in a sequence of picks, sorted, so that counting is one binary search."""

    def __init__(self, picks: NDArray[Any], widths: Ints, totals: Ints) -> None:
        self.row_start = starts_of(widths)
        self.stride = len(picks)
        self.keys = stable_order(picks)
        self.keys += np.repeat(np.arange(len(totals)) * self.stride, totals)

    def rank(self, subset: IntsLike, row: IntsLike, within: IntsLike = 0) -> Ints:
        """Picks of `subset` before this place, plus all picks of the subsets before it."""
        return np.searchsorted(self.keys, subset * self.stride + self.row_start[row] + within)


class DrawTable:
    """The picks of some batches, which repeat for ever. `widths` has each row's number of picks."""

    def __init__(
        self, picks: NDArray[Any], widths: Ints, subsets: int, scales: Ints | None = None
    ) -> None:
        self.picks, self.widths, self.rows = picks, widths, len(widths)
        self.scales = scales
        self.totals = np.bincount(picks, minlength=subsets)
        self._first = starts_of(self.totals)
        self._tally = _Tally(picks, widths, self.totals)
        self._by_lanes = {1: self._tally}

    def take(self, batches: Ints) -> tuple[Ints, NDArray[Any]]:
        """The widths of these batches, and their picks joined."""
        rows = batches % self.rows
        return self.widths[rows], self.picks[ranges(self._tally.row_start[rows], self.widths[rows])]

    def when(self, subset: Ints, draw: Ints) -> tuple[Ints, Ints]:
        """The place of each subset's `draw`-th pick. The subsets must occur in the table."""
        cycles, nth = np.divmod(draw, self.totals[subset])
        position = self._tally.keys[self._first[subset] + nth] - subset * self._tally.stride
        row = np.searchsorted(self._tally.row_start, position, side="right") - 1
        return cycles * self.rows + row, position - self._tally.row_start[row]

    def count(
        self, subset: IntsLike, batch: IntsLike, within: IntsLike, lane: IntsLike, lanes: int
    ) -> Ints:
        """Picks of `subset` before a place, in the batches that are `lane` modulo `lanes`.

        Stepping through the rows by `lanes` splits them into gcd(rows, lanes) orbits. All lanes of one orbit read
        the same cycle of rows from different starts, so one reordered table answers for every lane.
        """
        orbits = math.gcd(self.rows, lanes)
        period = self.rows // orbits
        tally = self.tally(lanes)
        done, turn = split(batch - lane + lanes - 1, lanes)
        nth, orbit = split(lane, orbits)
        start = nth * pow(lanes // orbits, -1, period) % period
        cycles = quotient(start + done, period)
        top = orbit * period
        per_cycle = (
            self.totals[subset]
            if orbits == 1
            else tally.rank(subset, top + period) - tally.rank(subset, top)
        )
        base = self._first[subset] if lanes == 1 else tally.rank(subset, top + start)
        here = tally.rank(
            subset, top + start + done - cycles * period, within * (turn == lanes - 1)
        )
        return cycles * per_cycle + here - base

    def tally(self, lanes: int) -> _Tally:
        if lanes not in self._by_lanes:
            orbits = math.gcd(self.rows, lanes)
            rows = (np.arange(orbits)[:, None] + np.arange(self.rows // orbits) * lanes).ravel()
            widths, picks = self.take(rows)
            self._by_lanes = {1: self._tally, lanes: _Tally(picks, widths, self.totals)}
        return self._by_lanes[lanes]


def next_prime(floor: int) -> int:
    return next(
        n for n in itertools.count(max(floor, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1))
    )


def table_size(draws_per_pass: int, smallest_share: float) -> int:
    """Picks enough to look independent over an epoch, and to hold the smallest share within 1% of itself."""
    return max(
        min(max(8 * draws_per_pass, SMALL_TABLE), LARGE_TABLE), math.ceil(100 / smallest_share)
    )


def _picks(u: Floats, shares: Floats) -> NDArray[Any]:
    """Subset i for c[i-1] <= u < c[i]."""
    last = np.flatnonzero(shares)[-1]
    edges = np.cumsum(shares[:last]) / shares.sum()
    return np.searchsorted(edges, u, side="right").astype(np.min_scalar_type(len(shares)))


def _shuffled(counts: Ints, rng: np.random.RandomState) -> NDArray[Any]:
    picks = np.repeat(np.arange(len(counts)), counts)
    rng.shuffle(picks)  # fastest on 8-byte items
    return picks.astype(np.min_scalar_type(len(counts)))


def _random(shares: Floats, size: int, rng: np.random.RandomState) -> NDArray[Any]:
    """The picks of u = (j + phase) / size, counted per interval without making the u values."""
    cumulative = np.cumsum(shares)
    below = np.ceil(cumulative / cumulative[-1] * size - rng.random_sample()).astype(np.int64)
    return _shuffled(np.diff(below, prepend=0), rng)


def _even(shares: Floats, widths: Ints, rng: np.random.RandomState) -> NDArray[Any]:
    """Each row gets u = (j + phase) / width, and the rows' phases are evenly spaced too."""
    starts = starts_of(widths)
    picks = np.empty(starts[-1], np.min_scalar_type(len(shares)))
    for width in np.unique(widths).tolist():
        rows = np.flatnonzero(widths == width)
        phases = (rng.permutation(len(rows)) + rng.random_sample()) / len(rows)
        block = _picks((np.arange(width) + phases[:, None]) / width, shares)
        order = np.argsort(rng.randint(0, 2**16, block.shape, np.uint16), axis=1, kind="stable")
        picks[ranges(starts[rows], widths[rows])] = np.take_along_axis(block, order, axis=1).ravel()
    return picks


def scale_draws(steps: int, scales: int, rng: np.random.RandomState) -> Ints:
    """A scale for each step, with all scales equally often."""
    return (
        (rng.permutation(steps) + rng.randint(scales)) % scales
        if scales > 1
        else np.zeros(steps, np.int64)
    )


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
    """A table of about `size` picks, or just enough for `batches` if that is less.

    With several `widths` each step draws one uniformly, and `group_size` rows in a row make a step. The number of steps
    is prime, so that no lane or rank falls into step with the table.
    """
    rng = frozen_rng(key)
    span = EVEN_SPAN if even and max(widths) == 1 else 1
    group_size = group_size if len(widths) > 1 else 1
    per_step = sum(widths) * span * group_size / len(widths)
    steps = next_prime(
        max(math.ceil(size / per_step), min(101, 2**24 // int(per_step)), len(widths))
    )
    if batches is not None:
        steps = min(steps, ceil_div(batches, group_size * span))
    scales = np.repeat(scale_draws(steps, len(widths), rng), group_size * span)
    rows = np.asarray(widths)[scales]
    picks = (
        _even(shares, rows[::span] * span, rng) if even else _random(shares, int(rows.sum()), rng)
    )
    return DrawTable(picks, rows, len(shares), scales)


def exact_tables(draws_per_pass: Ints, width: int, key: int) -> list[tuple[DrawTable, int]]:
    """Tables, each with the batches it lasts, whose first picks hold each subset exactly `draws_per_pass` times.

    The last table goes on for ever, and its later picks are padding.
    """
    rng = frozen_rng(key)
    tables = []
    cycles = int(draws_per_pass.sum()) // LARGE_TABLE
    if cycles > 1:
        each = draws_per_pass // cycles
        picks = _shuffled(each, rng)[: int(each.sum()) // width * width]
        tables.append(
            (
                DrawTable(picks, np.full(len(picks) // width, width), len(draws_per_pass)),
                len(picks) // width * cycles,
            )
        )
        draws_per_pass = draws_per_pass - cycles * tables[0][0].totals
    rest = _shuffled(draws_per_pass, rng)
    if len(rest):
        rows = ceil_div(len(rest), width)
        tables.append(
            (
                DrawTable(np.resize(rest, rows * width), np.full(rows, width), len(draws_per_pass)),
                rows,
            )
        )
    return tables
