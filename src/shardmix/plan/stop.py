"""The stop rules, which say where an epoch's draws end."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardmix.plan.draws import NEVER, Draws
from shardmix.util.arrays import Bools, Floats, Ints, ceil_div


class Coverage(NamedTuple):
    """When `up_down` has seen enough of the subsets. docs/mixing.md explains each number."""

    points: tuple[tuple[float, float], tuple[float, float]]
    margin: float
    required_ratio: float
    min_induced_ratio: float | None


class End(NamedTuple):
    """Where a stream of draws ends."""

    batches: int  # the number of whole batches
    extra: int = 0  # the number of draws in a short batch after those
    constraining: int | None = None  # the subset that has run out, if one alone decides

    @property
    def all_batches(self) -> int:
        """The number of batches, with the short one."""
        return self.batches + bool(self.extra)


@dataclass(frozen=True)
class StopRule:
    """A stop rule: where an epoch ends, and the properties that planning and reading ask about."""

    name: str
    steps: int | None  # for each rank, under the rule `steps`
    amount: int | None  # of the whole run, which is one epoch. The rule's name is its unit
    coverage: Coverage

    @property
    def continuous(self) -> bool:
        """Whether passes go on from one epoch to the next, and do not start afresh in each."""
        return self.name in ("total", "steps", "never", "tokens", "samples")

    @property
    def endless(self) -> bool:
        """Whether an epoch has no end, and so no length."""
        return self.name == "never"

    @property
    def each_once(self) -> bool:
        """Whether an epoch has every sample once, whatever the weights, and then padding."""
        return self.name == "once"

    @property
    def down_samples(self) -> bool:
        """Whether an epoch ends before any sample repeats, and so drops an incomplete step."""
        return self.name == "down"

    def describe(self) -> str:
        """Return the setting as messages name it."""
        return f"stop: {{{self.name}: {self.amount:_}}}" if self.amount else f"stop: {self.name}"

    def end(
        self,
        draws: Draws,
        draws_per_pass: Ints,
        shares: Floats,
        draws_per_batch: int,
        synced_ranks: int,
        drop_last: bool,
    ) -> End:
        """Return where an epoch ends that starts at the first of `draws`.

        Args:
            draws: The sequence of draws.
            draws_per_pass: By subset, the draws that use all of it once.
            shares: The probability of drawing each subset.
            draws_per_batch: The number of draws in a batch.
            synced_ranks: How many consecutive batches draw the same subset.
            drop_last: Whether a short last batch is left out.
        """
        if self.name == "down":
            end = _first_shortage(draws, draws_per_pass)
        elif self.name == "up_down":
            end = _coverage_end(draws, draws_per_pass, shares, self.coverage)
        elif self.name == "all_exhausted":
            end = _coverage_end(draws, draws_per_pass, shares, None)
        elif self.name == "once":
            padded_draws = int(ceil_div(draws_per_pass, synced_ranks).sum()) * synced_ranks
            end = End(*divmod(padded_draws, draws_per_batch))
        elif self.name == "total":
            end = _total_end(draws, draws_per_pass, drop_last)
        elif self.continuous:  # the draws go on, and `Epochs` counts the steps or the amount
            end = End(NEVER)
        else:
            raise NotImplementedError(f"the stop rule {self.name} has no end")
        return end._replace(extra=0) if drop_last else end


def first_true(condition: Callable[[int], bool]) -> int:
    """Return the first number for which a condition is true, by exponential search.

    The condition must never turn false again.
    """
    high = 1
    while not condition(high) and high < NEVER:
        high *= 2
    return bisect.bisect_left(range(high), True, high // 2, key=condition)


def _first_shortage(draws: Draws, draws_per_pass: Ints) -> End:
    """Return the end under `down`: the first draw from a subset that has nothing left."""
    batch, within = draws.when(np.arange(len(draws_per_pass)), draws_per_pass)
    subset = int(np.lexsort((within, batch))[0])
    return End(int(batch[subset]), int(within[subset]), subset)


def _total_end(draws: Draws, draws_per_pass: Ints, drop_last: bool) -> End:
    """Return the end under `total`: as many draws as one pass of every subset takes.

    That is rounded up to whole batches, or down under `drop_last`.
    """
    subsets = np.arange(len(draws_per_pass))
    total = draws_per_pass.sum()
    if drop_last:
        return End(first_true(lambda batches: draws.count(subsets, batches).sum() > total) - 1)
    return End(first_true(lambda batches: draws.count(subsets, batches).sum() >= total))


def covered(
    rule: Coverage, taken: Ints, draws_per_pass: Ints, shares: Floats, retired: Bools | bool = False
) -> bool:
    """Return whether `up_down` has seen enough of the subsets.

    Args:
        rule: The rule's settings.
        taken: The draws so far from each subset.
        draws_per_pass: By subset, the draws that use all of it once.
        shares: The probability of drawing each subset. Those at 0 are left out.
        retired: The subsets that will never be drawn again. They count as covered.
    """
    if not (taken >= draws_per_pass).any():
        return False
    active = shares > 0
    used = np.sort(np.where(retired, np.inf, taken / draws_per_pass)[active])[::-1]

    # The used fractions, the largest first, are compared with a logistic curve through two points.
    (x1, y1), (x2, y2) = rule.points
    logit1 = np.log(y1 / (1 - y1))
    logit2 = np.log(y2 / (1 - y2))
    grid = np.arange(1, len(used) + 1) / len(used)
    curve = (1 + np.tanh((logit1 + (logit2 - logit1) * (grid - x1) / (x2 - x1)) / 2)) / 2
    met = 1 + np.count_nonzero(used > curve - rule.margin)  # the grid point 0 asks for nothing
    if met / (len(used) + 1) < rule.required_ratio:
        return False

    total_draws = taken.sum() * (1 + 1e-8)  # allows for shares that are rounded to nine digits
    expected_to_be_used = draws_per_pass[active] / shares[active] <= total_draws
    return bool(expected_to_be_used.mean() >= (rule.min_induced_ratio or 0))


def _coverage_end(draws: Draws, draws_per_pass: Ints, shares: Floats, rule: Coverage | None) -> End:
    """Return the end under `up_down`, or without a `rule` under `all_exhausted`.

    A schedule can take a subset's weight away for good. No epoch waits for such a retired subset.
    """
    subsets = np.arange(len(draws_per_pass))

    def is_covered(batches: int) -> bool:
        taken = draws.count(subsets, batches)
        retired = draws.when(subsets, taken)[0] >= NEVER // 2
        if rule is not None:
            return covered(rule, taken, draws_per_pass, shares, retired)
        exhausted = taken >= draws_per_pass
        return bool(exhausted.any() and (exhausted | retired | (shares == 0)).all())

    return End(first_true(is_covered))
