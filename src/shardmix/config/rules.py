"""Settings that shape the plan: stop rules, weight stages and scales."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from shardmix.config.model import Model, checked
from shardmix.config.values import Count, Real, Size, Weights, Whole, word
from shardmix.util.text import suggest

Rule = Literal["down", "up_down", "all_exhausted", "once", "total", "never", "steps"]
Share = Annotated[Real, Field(ge=0, le=1)]


class Coverage(Model):
    """When `up_down` has seen enough of the subsets."""

    points: tuple[tuple[Share, Share], tuple[Share, Share]] = ((0.25, 0.8), (0.75, 0.05))
    """Two points (x, y): a share x of the subsets has given a share y of its data."""
    margin: Share = 0.005
    """How far below the curve still counts as on it."""
    required_ratio: Share = 0.75
    """The share of the curve's grid points that must be met."""
    min_induced_ratio: Share | None = None
    """The share of subsets whose induced epoch size must have been reached."""

    @model_validator(mode="after")
    def _falling(self) -> Self:
        (x1, y1), (x2, y2) = sorted(self.points)
        if not (x1 < x2 and 0 < y2 < y1 < 1):
            raise ValueError(
                f"points: y must fall as x rises and lie strictly between 0 and 1, got {self.points}"
            )
        return self


class Stop(Model):
    """A stop rule. Written as its name, as ``{steps: N}`` or as ``{up_down: {...}}``."""

    rule: Rule
    steps: Count | None = None
    up_down: Coverage = Coverage()

    @classmethod
    def longhand(cls, value: Any) -> Any:
        if isinstance(value, Mapping) and len(value) == 1:
            [(name, detail)] = value.items()
        elif isinstance(value, str):
            name, detail = value, None
        elif isinstance(value, cls):
            return value
        else:
            raise ValueError(
                "give one rule: a name such as 'down', or {steps: N}, or {up_down: {...}}"
            )
        rule = word(name)
        if rule not in get_args(Rule):
            raise ValueError(f"unknown stop rule {name!r}. {suggest(rule, get_args(Rule))}")
        if rule == "steps" and detail is None:
            raise ValueError("say how many steps: {steps: 1000}")
        if rule not in ("steps", "up_down") and detail:
            raise ValueError(f"the rule {rule!r} has no settings")
        return {"rule": rule, rule: detail} if rule in ("steps", "up_down") else {"rule": rule}


class Stage(Model):
    """A change of weights, known in advance."""

    step: Whole
    """The training step at which the change starts, counted across epochs."""
    weights: Weights
    """The weights that change. Other subsets keep theirs."""
    ramp: Whole = 0
    """The number of steps over which the shares move to the new weights."""


class ScaleUpdate(Model):
    """New bounds for the scales."""

    epoch: Whole
    """The first epoch with these bounds."""
    min: Size | None = None
    max: Size | None = None


class Scales(Model):
    """Multi-scale batches. Each size is [height, width], or one number for both."""

    base: Size
    """The size at which a batch has `batch_size` samples."""
    min: Size
    max: Size
    count: Annotated[Count, Field(le=100)] = 5
    """How many evenly spaced scales lie between the bounds."""
    updates: tuple[ScaleUpdate, ...] = ()
    """Epochs from which other bounds hold."""

    def bounds(self, epoch: int) -> tuple[tuple[int, int], tuple[int, int]]:
        low, high = self.min, self.max
        for update in sorted(self.updates, key=lambda update: update.epoch):
            if update.epoch <= epoch:
                low, high = update.min or low, update.max or high
        return low, high

    def within(self, low: Any, high: Any) -> "Scales":
        """These scales with other bounds, where given, and no listed updates."""
        given = {
            "base": self.base,
            "count": self.count,
            "min": low or self.min,
            "max": high or self.max,
        }
        return checked(Scales, given, "update_scales")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        for epoch in (0, *(update.epoch for update in self.updates)):
            low, high = self.bounds(epoch)
            if low[0] > high[0] or low[1] > high[1]:
                raise ValueError(f"min {low} is above max {high} in epoch {epoch}")
        return self
