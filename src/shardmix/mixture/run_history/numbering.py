"""The numbers that a run's steps go by in questions and answers."""

from typing import Annotated, NamedTuple

from pydantic import Field

from shardmix.util.arrays import ceil_div

_Number = Annotated[int, Field(gt=-(2**51), lt=2**51)]
_Steps = Annotated[int, Field(ge=1, lt=2**51)]


class Numbering(NamedTuple):
    """Numbers the steps of a span. By default each keeps the number that a `Mark` counts.

    The Trainer gives all steps of an update its `global_step`. Its epochs have one length, and the
    last update of each may be short.

    Attributes:
        step: A step with which such an epoch begins.
        number: The number of that step.
        update_steps: How many steps share a number.
        epoch_steps: The length of an epoch.
        first: The number that the run began with.
    """

    step: _Number = 0
    number: _Number = 0
    update_steps: _Steps = 1
    epoch_steps: _Steps = 1
    first: _Number = 0

    @property
    def _updates_in_epoch(self) -> int:
        return ceil_div(self.epoch_steps, self.update_steps)

    def number_of(self, step: int) -> int:
        """Return the number that a step goes by."""
        epochs, steps = divmod(step - self.step, self.epoch_steps)
        return self.number + epochs * self._updates_in_epoch + steps // self.update_steps

    def numbers_of(self, steps: range) -> range:
        """Return the numbers of some consecutive steps."""
        return range(self.number_of(steps.start), self.number_of(steps.stop - 1) + 1)

    def first_step_of(self, number: int) -> int:
        """Return the first step that has a number."""
        epochs, updates = divmod(number - self.number, self._updates_in_epoch)
        return self.step + epochs * self.epoch_steps + updates * self.update_steps

    def agrees_with(self, other: "Numbering") -> bool:
        """Tell whether both give each step the same number."""
        begins_an_epoch = (other.step - self.step) % self.epoch_steps == 0
        moved = self._replace(step=other.step, number=self.number_of(other.step))
        return begins_an_epoch and moved == other
