"""Counts what each subset has given in the whole run, on all ranks.

A `Position` holds the `Tally` of all that came before its draws began, which is at the start of its
stream or at the latest change. `Epochs.given_at` adds the draws since then, so no step keeps count.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardmix.errors import StateError
from shardmix.plan.passes import Change
from shardmix.plan.spec import PlanSpec
from shardmix.util.arrays import Floats, Ints, IntsLike


class Given(NamedTuple):
    """What one subset has given. A number that is not known is None.

    Attributes:
        samples: Its samples in all batches, with the copies of `repeats` and without padding. A
            packed row or a bucket's batch counts as the mean one, so this may have a fraction.
        tokens: Its packed rows times their length.
        passes: The parts of passes that it has used, added up. Copies count once.
    """

    samples: float | None
    tokens: float | None
    passes: float | None


_NOTHING = Given(0.0, 0.0, 0.0)


@dataclass(frozen=True, eq=False)
class Tally:
    """What some subsets have given. Any other subset has given nothing.

    It keeps the subsets that have left the mix, since they may come back.

    Attributes:
        names: The subsets.
        table: A row for each, with the columns of `Given`. NaN is a number that is not known.
    """

    names: Sequence[str] = ()
    table: Floats = field(default_factory=lambda: np.zeros((0, len(Given._fields))))

    @classmethod
    def of(cls, given: Mapping[str, Sequence[float | None]]) -> "Tally":
        """Return the tally that has these numbers, in the order of `Given`, for each subset."""
        table = np.array(list(given.values()), np.float64)
        return cls(list(given), table.reshape(len(given), len(Given._fields)))

    @classmethod
    def unknown(cls, names: Iterable[str]) -> "Tally":
        """Return the tally of a saved run that does not say what its subsets have given."""
        return cls.of(dict.fromkeys(names, Given(None, None, None)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tally):
            return NotImplemented
        return self is other or self._of_those_that_gave() == other._of_those_that_gave()

    def _of_those_that_gave(self) -> dict[str, Given]:
        return {name: given for name, given in self.by_name().items() if given != _NOTHING}

    def by_name(self) -> dict[str, Given]:
        """Return the numbers of each subset, sorted by name."""
        return {
            name: Given._make(None if math.isnan(number) else number for number in row)
            for name, row in sorted(zip(self.names, self.table.tolist()))
        }

    def listed(self, spec: PlanSpec) -> dict[str, Given]:
        """Return `by_name` for all subsets of a plan, and for others that have given anything."""
        return dict(
            sorted((dict.fromkeys(spec.names, _NOTHING) | self._of_those_that_gave()).items())
        )

    def total(self, unit: str) -> int:
        """Return the "tokens" or "samples" of all subsets together."""
        total = self.table[:, Given._fields.index(unit)].sum()
        if math.isnan(total):
            raise StateError(
                f"stop and schedule cannot go by {unit}, because the run went on from a state of "
                "an earlier release, which does not say how many it had. Write them in steps"
            )
        return round(total)

    def passes_of(self, spec: PlanSpec) -> Floats:
        """Return the passes of each subset of a plan."""
        _, _, passes = self._starting_with(spec.names).table[: len(spec.names)].T
        return passes

    def plus(self, spec: PlanSpec, delivered: IntsLike = 0, used: IntsLike = 0) -> "Tally":
        """Return the tally with some more items of each subset of a plan.

        Args:
            spec: The subsets.
            delivered: The items that batches have held.
            used: The items by which the passes have moved on. See `items_used`.
        """
        tally = self._starting_with(spec.names)
        table = tally.table.copy()
        samples, tokens, passes = table[: len(spec.names)].T
        samples[:] = _plus_items(samples, delivered, spec.samples_in_pass, spec.sizes)
        tokens += delivered * spec.row_lengths
        passes[:] = _plus_items(passes, used, 1, spec.sizes)
        return Tally(tally.names, table)

    def without_passes(self, taken: "Tally", names: Iterable[str]) -> "Tally":
        """Return the tally in which some subsets have fewer passes, by those of `taken`."""
        given = self.by_name()
        parts = taken.by_name()
        for name in given.keys() & parts.keys() & set(names):
            passes, part = given[name].passes, parts[name].passes
            if passes and part:
                given[name] = given[name]._replace(passes=max(0, passes - part))
        return Tally.of(given)

    def _starting_with(self, names: list[str]) -> "Tally":
        """Return the same numbers, with the rows of these subsets first and in this order."""
        if self.names[: len(names)] == names:
            return self
        rows = dict.fromkeys(names, _NOTHING) | dict(zip(self.names, self.table.tolist()))
        return Tally.of(rows)


def _plus_items(amounts: Floats, items: IntsLike, per_pass: IntsLike, sizes: Ints) -> Floats:
    """Add some items to amounts that grow by `per_pass` for every `sizes` items.

    The sum is taken in items, so that rounding errors do not add up over the epochs.
    """
    earlier_items = as_whole_if_near(amounts * (sizes / per_pass))
    return np.maximum(earlier_items + items, 0) * per_pass / sizes


def as_whole_if_near(numbers: Floats) -> Floats:
    """Round the numbers that differ from a whole one only by the errors of floating point."""
    whole = np.rint(numbers)
    return np.where(np.abs(numbers - whole) <= 1e-13 * whole, whole, numbers)


def items_used(spec: PlanSpec, change: Change | None, draws: Ints) -> Ints:
    """Return how many items of its passes each subset has used, once it has had so many draws.

    The remainder that `drop_last` leaves out counts as used when its pass ends.
    """
    number, in_pass = np.divmod(draws, spec.draws_per_pass)
    used = number * spec.sizes + in_pass * spec.items_per_draw
    if change is None:
        return used
    # A carried pass may have begun with another batch size, and so has a short batch of its own.
    is_carried = number == change.progress(spec).carried_pass
    return used + (spec.sizes - change.apparent_sizes(spec)) * is_carried


def items_delivered(spec: PlanSpec, change: Change | None, draws: Ints) -> Ints:
    """Return how many items so many draws of each subset have put into batches.

    After a change, only the difference between two results has a meaning.
    """
    if spec.rules.drop_last:
        return draws * spec.items_per_draw
    return items_used(spec, change, draws)


def items_used_before(spec: PlanSpec, change: Change | None) -> Ints:
    """Return the `items_used` with which the draws of a stream, or those after a change, begin."""
    if change is None:
        return np.zeros_like(spec.sizes)
    return items_used(spec, change, change.progress(spec).draws)
