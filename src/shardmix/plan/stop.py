"""Stop rules: where the global stream of an epoch ends."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardmix.config.rules import Coverage
from shardmix.plan.draws import NEVER, Draws
from shardmix.util.arrays import Bools, Floats, Ints


class End(NamedTuple):
    """The number of whole batches, and the number of picks in a short one after them."""

    batches: int
    extra: int = 0


def first_true(holds: Callable[[int], bool]) -> int:
    """The first batch count for which a condition holds, given that it never turns false again."""
    high = 1
    while not holds(high) and high < NEVER:
        high *= 2
    return bisect.bisect_left(range(high), True, high // 2, key=holds)


def first_shortage(draws: Draws, units: Ints) -> tuple[End, int]:
    """The first draw from a subset that has nothing left, and that subset."""
    batch, within = draws.when(np.arange(len(units)), units)
    subset = int(np.lexsort((within, batch))[0])
    return End(int(batch[subset]), int(within[subset])), subset


def covered(rule: Coverage, taken: Ints, units: Ints, shares: Floats, retired: Bools | bool = False) -> bool:
    """The coverage rule of `up_down`. Subsets without a share are left out, and retired ones count as covered."""
    if not (taken >= units).any():
        return False
    active = shares > 0
    ratios = np.sort(np.where(retired, np.inf, taken / units)[active])[::-1]
    (x1, y1), (x2, y2) = rule.points
    logit1, logit2 = np.log(y1 / (1 - y1)), np.log(y2 / (1 - y2))
    grid = np.arange(1, len(ratios) + 1) / len(ratios)
    curve = (1 + np.tanh((logit1 + (logit2 - logit1) * (grid - x1) / (x2 - x1)) / 2)) / 2
    met = 1 + np.count_nonzero(ratios > curve - rule.margin)  # the grid point 0 asks for nothing
    if met / (len(ratios) + 1) < rule.required_ratio:
        return False
    reached = units[active] / shares[active] <= taken.sum() * (1 + 1e-8)  # shares are rounded to nine digits
    return bool(reached.mean() >= (rule.min_induced_ratio or 0))


def coverage_end(draws: Draws, units: Ints, shares: Floats, rule: Coverage | None) -> End:
    """The end under `up_down`, or without a `rule` under `all_exhausted`.

    A schedule can take a subset's weight away for good. Such a subset is retired and holds no epoch up.
    """
    subsets = np.arange(len(units))

    def holds(batches: int) -> bool:
        taken = draws.count(subsets, batches)
        retired = draws.when(subsets, taken)[0] >= NEVER // 2
        if rule is None:
            return bool((taken >= units).any() and ((taken >= units) | retired | (shares == 0)).all())
        return covered(rule, taken, units, shares, retired)

    return End(first_true(holds))
