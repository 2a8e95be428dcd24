"""A table of picks that is read cyclically, with counting queries that never replay it.

Row r holds the picks of the batches r, r + rows, r + 2 rows and so on. A place in the stream is a batch and the
number of that batch's picks already made.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.arrays import Ints, IntsLike, quotient, ranges, split, stable_order, starts_of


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


class Table:
    def __init__(self, picks: NDArray[Any], widths: Ints, subsets: int, scales: Ints | None = None) -> None:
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

    def count(self, subset: IntsLike, batch: IntsLike, within: IntsLike, lane: IntsLike, lanes: int) -> Ints:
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
        per_cycle = self.totals[subset] if orbits == 1 else tally.rank(subset, top + period) - tally.rank(subset, top)
        base = self._first[subset] if lanes == 1 else tally.rank(subset, top + start)
        here = tally.rank(subset, top + start + done - cycles * period, within * (turn == lanes - 1))
        return cycles * per_cycle + here - base

    def tally(self, lanes: int) -> _Tally:
        if lanes not in self._by_lanes:
            orbits = math.gcd(self.rows, lanes)
            rows = (np.arange(orbits)[:, None] + np.arange(self.rows // orbits) * lanes).ravel()
            widths, picks = self.take(rows)
            self._by_lanes = {1: self._tally, lanes: _Tally(picks, widths, self.totals)}
        return self._by_lanes[lanes]
