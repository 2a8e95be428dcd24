"""The settings `stop`, `schedule` and `scales`, which shape the plan."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from shardmix.config.model import Model, checked
from shardmix.config.values import Amount, Count, PositiveAmount, Real, Size, Weights, Whole, word
from shardmix.util.text import suggest

Rule = Literal[
    "down", "up_down", "all_exhausted", "once", "total", "never", "steps", "tokens", "samples"
]
COUNTED_RULES = ("steps", "tokens", "samples")  # each is written with its number
StageUnit = Literal["step", "tokens", "samples"]
Share = Annotated[Real, Field(ge=0, le=1)]


class Coverage(Model):
    """The options of the stop rule `up_down`, which say when enough of the subsets was seen."""

    points: tuple[tuple[Share, Share], tuple[Share, Share]] = ((0.25, 0.8), (0.75, 0.05))
    """Two points (x, y) of the target curve. Each says that a share x of the subsets must have
    delivered a share y of their samples."""
    margin: Share = 0.005
    """How far below the curve still counts as on it."""
    required_ratio: Share = 0.75
    """The share of the curve's grid points that must be met."""
    min_induced_ratio: Share | None = None
    """The share of subsets whose induced epoch size, which is size / share, must be reached."""

    @model_validator(mode="after")
    def _check_points(self) -> Self:
        (x1, y1), (x2, y2) = sorted(self.points)
        if x1 == x2:
            raise ValueError(f"points: the two x must differ, got {self.points}")
        if y2 >= y1:
            raise ValueError(f"points: y must fall as x rises, got {self.points}")
        if y2 == 0 or y1 == 1:
            raise ValueError(f"points: y must lie strictly between 0 and 1, got {self.points}")
        return self


class Stop(Model):
    """A stop rule. It is written as its name, or as in ``{steps: N}`` and ``{up_down: {...}}``."""

    rule: Rule
    steps: Count | None = None
    """The batches of an epoch, on each rank."""
    tokens: PositiveAmount | None = None
    """The tokens of the whole run, such as "300B". They are its packed rows times their length."""
    samples: PositiveAmount | None = None
    """The samples of the whole run, on all ranks together."""
    up_down: Coverage = Coverage()

    @property
    def amount(self) -> int | None:
        """The tokens or samples of the whole run, under the rules that go by those."""
        return self.tokens or self.samples

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, cls):
            return value
        if isinstance(value, str):
            value = {value: None}
        if not isinstance(value, Mapping) or len(value) != 1:
            raise ValueError(
                "give one rule: a name such as 'down', or {steps: N}, or {up_down: {...}}"
            )

        [(name, options)] = value.items()
        rule = word(name)
        if rule not in get_args(Rule):
            raise ValueError(f"unknown stop rule {name!r}. {suggest(rule, get_args(Rule))}")
        if rule in COUNTED_RULES and options is None:
            raise ValueError(f"say how many {rule}: {{{rule}: 1000}}")
        if rule in (*COUNTED_RULES, "up_down"):
            return {"rule": rule, rule: options}
        if options:
            raise ValueError(f"the rule {rule!r} has no settings. Write stop: {rule}")
        return {"rule": rule}


class Stage(Model):
    """One entry of `schedule`: a change of weights that is known in advance."""

    step: Whole | None = None
    """The training step at which the change starts, counted across epochs."""
    tokens: Amount | None = None
    """In place of step, the tokens of the run after which the change starts, such as "270B"."""
    samples: Amount | None = None
    """In place of step, the samples of the run after which the change starts."""
    weights: Weights
    """The weights that change. Other subsets keep theirs."""
    ramp: Amount = 0
    """The number of steps, tokens or samples over which the shares move to the new weights."""

    @property
    def unit(self) -> StageUnit:
        """What its start and its ramp are counted in."""
        return self._units_given()[0]

    @property
    def start(self) -> int:
        """Where it starts, in its `unit`."""
        start: int = getattr(self, self.unit)
        return start

    def describe(self) -> str:
        """Say where it starts, as in "step 100" or "2,000 tokens"."""
        return f"step {self.start}" if self.unit == "step" else f"{self.start:,} {self.unit}"

    def _units_given(self) -> list[StageUnit]:
        return [unit for unit in get_args(StageUnit) if getattr(self, unit) is not None]

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if len(self._units_given()) != 1:
            raise ValueError("say where the stage starts by one of step, tokens and samples")
        return self


class ScaleUpdate(Model):
    """New bounds for the scales."""

    epoch: Whole
    """The first epoch with these bounds."""
    min: Size | None = None
    """The new smallest size."""
    max: Size | None = None
    """The new largest size."""


class Scales(Model):
    """Multi-scale batches. Each size is [height, width], or one number for both."""

    base: Size
    """The size at which a batch has `batch_size` samples."""
    min: Size
    """The smallest size."""
    max: Size
    """The largest size."""
    count: Annotated[Count, Field(le=100)] = 5
    """How many evenly spaced scales lie between the bounds."""
    updates: tuple[ScaleUpdate, ...] = ()
    """Other bounds for later epochs."""

    def bounds(self, epoch: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return the smallest and the largest size in an epoch."""
        smallest = self.min
        largest = self.max
        for update in sorted(self.updates, key=lambda update: update.epoch):
            if update.epoch <= epoch:
                smallest = update.min or smallest
                largest = update.max or largest
        return smallest, largest

    def within(self, low: Any, high: Any) -> "Scales":
        """Return these scales with new bounds and no `updates`. A bound that is None stays."""
        settings = {
            "base": self.base,
            "count": self.count,
            "min": low or self.min,
            "max": high or self.max,
        }
        return checked(Scales, settings, "update_scales")

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        first_epochs = [0] + [update.epoch for update in self.updates]
        for epoch in first_epochs:
            smallest, largest = self.bounds(epoch)
            if smallest[0] > largest[0] or smallest[1] > largest[1]:
                raise ValueError(f"min {smallest} is above max {largest} in epoch {epoch}")
        return self
