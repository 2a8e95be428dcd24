"""What `reweight`, `set_weights`, `update_indices` and `update_scales` have changed in a mix."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from shardmix.catalog.selecting.selection import SampleList
from shardmix.config.model import checked
from shardmix.config.settings import Settings
from shardmix.config.values import Weights
from shardmix.errors import ConfigError
from shardmix.plan.scales import Size
from shardmix.plan.weights import Weight
from shardmix.util.text import printable, suggest


class MovedStage(NamedTuple):
    """A stage of the schedule that `adapt` has moved, because the size of a step has changed."""

    configured_step: int
    configured_ramp: int
    step: int  # below 0 if its place would lie before the start of the run
    ramp: int


@dataclass(frozen=True)
class Overrides:
    """The user's changes to a mix since it was built. They take the place of the settings.

    Attributes:
        weights: The changed weights, by subset.
        samples: The lists of `update_indices`, by subset.
        bounds: The smallest and the largest size of the scales.
        paused: The subsets that stay in the mixture at weight 0, so that they keep their pass.
        together: By subset, whether the values of its split must share their reads or stay apart,
            because a running or a saved pass depends on that.
        moved_stages: One for each stage of the schedule, or none if no stage has moved.
    """

    weights: Mapping[str, Weight] = field(default_factory=dict)
    samples: Mapping[str, SampleList] = field(default_factory=dict)
    bounds: tuple[Size, Size] | None = None
    paused: frozenset[str] = frozenset()
    together: Mapping[str, bool] = field(default_factory=dict)
    moved_stages: tuple[MovedStage, ...] = ()

    def stage_times(self, settings: Settings) -> list[tuple[int, int]]:
        """Return the start and the ramp of each stage of the schedule.

        A stage that the user has edited since it was moved lies where the settings say.
        """
        times = [(stage.start, stage.ramp) for stage in settings.schedule]
        for number, moved in enumerate(self.moved_stages[: len(times)]):
            if times[number] == (moved.configured_step, moved.configured_ramp):
                times[number] = moved.step, moved.ramp
        return times

    def with_weights(self, weights: Mapping[str, Any], caller: str) -> "Overrides":
        """Add some weights. `caller` is the method that the user has called, for messages."""
        given: dict[str, Any] = checked(Weights, weights, caller)
        rounded = {name: _rounded(weight) for name, weight in given.items()}
        return replace(self, weights={**self.weights, **rounded})

    def with_samples(
        self, settings: Settings, subset: str, samples: SampleList | None
    ) -> "Overrides":
        """Set the list of a subset's samples. None removes it."""
        if subset not in settings.subsets:
            hint = suggest(subset, settings.subsets)
            raise ConfigError(f"update_indices: no subset {printable(subset)!r}. {hint}")
        others = {name: listed for name, listed in self.samples.items() if name != subset}
        return replace(self, samples=others if samples is None else others | {subset: samples})

    def with_bounds(self, settings: Settings, min_size: Any, max_size: Any) -> "Overrides":
        """Set the bounds of the scales. One that is None stays as it is."""
        if settings.scales is None:
            raise ConfigError("update_scales needs a mix with scales")
        earlier = self.bounds or (None, None)
        scales = settings.scales.within(*earlier).within(min_size, max_size)
        return replace(self, bounds=(scales.min, scales.max))


def _rounded(weight: float | str) -> float | str:
    """Round a weight to 9 digits, which keeps a saved state short."""
    return weight if isinstance(weight, str) else float(f"{weight:.9g}")


def sample_list(samples: Any) -> SampleList:
    """Return the keys or the indices that were passed to `update_indices`, as a set."""
    if hasattr(samples, "tolist"):
        samples = samples.tolist()
    if isinstance(samples, str) or not isinstance(samples, Iterable):
        raise ConfigError(
            f"update_indices takes a list of keys or indices, not a {type(samples).__name__}"
        )
    listed = list(samples)
    if not listed:
        raise ConfigError(
            "update_indices takes a list that is not empty. To leave a subset out, give it weight 0"
        )
    if all(isinstance(item, str) for item in listed):
        return frozenset(listed)
    if all(hasattr(item, "__index__") and not isinstance(item, bool) for item in listed):
        return frozenset(map(int, listed))
    raise ConfigError("update_indices takes a list of either keys or integer indices")
