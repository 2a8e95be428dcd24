"""Stop rules: where the global stream of an epoch ends."""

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
    """Where a stream ends: the number of whole batches, and the number of picks in a short one after them."""

    batches: int
    extra: int = 0
    constraining: int | None = None  # the subset that has run out, if one alone decides


@dataclass(frozen=True)
class StopRule:
    """A stop rule: where an epoch ends, and the properties that planning and reading ask about."""

    name: str
    steps: int | None  # for each rank, under the rule `steps`
    coverage: Coverage

    @property
    def continuous(self) -> bool:
        """Whether epochs are stretches of one stream, instead of each starting fresh passes."""
        return self.name in ("total", "steps", "never")

    @property
    def endless(self) -> bool:
        """Whether an epoch has no end, and so no length."""
        return self.name == "never"

    @property
    def each_once(self) -> bool:
        """Whether an epoch holds every sample once, whatever the weights, and then padding for equal steps."""
        return self.name == "once"

    @property
    def down_samples(self) -> bool:
        """Whether an epoch ends before any sample would come again, and so drops an incomplete step."""
        return self.name == "down"

    def end(
        self,
        draws: Draws,
        draws_per_pass: Ints,
        shares: Floats,
        draws_per_batch: int,
        sync: int,
        drop_last: bool,
    ) -> End:
        """Where an epoch that starts at the first of `draws` ends. `sync` ranks in a row share each draw."""
        if self.name == "down":
            end = first_shortage(draws, draws_per_pass)
        elif self.name == "up_down":
            end = coverage_end(draws, draws_per_pass, shares, self.coverage)
        elif self.name == "all_exhausted":
            end = coverage_end(draws, draws_per_pass, shares, None)
        elif self.name == "once":
            end = End(*divmod(int(ceil_div(draws_per_pass, sync).sum()) * sync, draws_per_batch))
        elif self.name == "total":
            end = total_end(draws, draws_per_pass, drop_last)
        elif self.name in ("steps", "never"):  # the draws go on, and `Epochs` counts the steps
            end = End(NEVER)
        else:
            raise NotImplementedError(f"the stop rule {self.name} has no end")
        return end._replace(extra=0) if drop_last else end


def first_true(holds: Callable[[int], bool]) -> int:
    """The first batch count for which a condition holds, given that it never turns false again."""
    high = 1
    while not holds(high) and high < NEVER:
        high *= 2
    return bisect.bisect_left(range(high), True, high // 2, key=holds)


def first_shortage(draws: Draws, draws_per_pass: Ints) -> End:
    """The end under `down`: the first draw from a subset that has nothing left."""
    batch, within = draws.when(np.arange(len(draws_per_pass)), draws_per_pass)
    subset = int(np.lexsort((within, batch))[0])
    return End(int(batch[subset]), int(within[subset]), subset)


def total_end(draws: Draws, draws_per_pass: Ints, drop_last: bool) -> End:
    """The first batch count that holds all samples, or under `drop_last` the last that does not hold more."""
    subsets, spare = np.arange(len(draws_per_pass)), int(drop_last)
    wanted = draws_per_pass.sum() + spare
    return End(first_true(lambda batches: draws.count(subsets, batches).sum() >= wanted) - spare)


def covered(
    rule: Coverage, taken: Ints, draws_per_pass: Ints, shares: Floats, retired: Bools | bool = False
) -> bool:
    """The coverage rule of `up_down`. Subsets without a share are left out, and retired ones count as covered."""
    if not (taken >= draws_per_pass).any():
        return False
    active = shares > 0
    ratios = np.sort(np.where(retired, np.inf, taken / draws_per_pass)[active])[::-1]
    (x1, y1), (x2, y2) = rule.points
    logit1, logit2 = np.log(y1 / (1 - y1)), np.log(y2 / (1 - y2))
    grid = np.arange(1, len(ratios) + 1) / len(ratios)
    curve = (1 + np.tanh((logit1 + (logit2 - logit1) * (grid - x1) / (x2 - x1)) / 2)) / 2
    met = 1 + np.count_nonzero(ratios > curve - rule.margin)  # the grid point 0 asks for nothing
    if met / (len(ratios) + 1) < rule.required_ratio:
        return False
    reached = draws_per_pass[active] / shares[active] <= taken.sum() * (
        1 + 1e-8
    )  # shares are rounded to nine digits
    return bool(reached.mean() >= (rule.min_induced_ratio or 0))


def coverage_end(draws: Draws, draws_per_pass: Ints, shares: Floats, rule: Coverage | None) -> End:
    """The end under `up_down`, or without a `rule` under `all_exhausted`.

    A schedule can take a subset's weight away for good. Such a subset is retired and holds no epoch up.
    """
    subsets = np.arange(len(draws_per_pass))

    def holds(batches: int) -> bool:
        taken = draws.count(subsets, batches)
        retired = draws.when(subsets, taken)[0] >= NEVER // 2
        if rule is None:
            return bool(
                (taken >= draws_per_pass).any()
                and ((taken >= draws_per_pass) | retired | (shares == 0)).all()
            )
        return covered(rule, taken, draws_per_pass, shares, retired)

    return End(first_true(holds))
