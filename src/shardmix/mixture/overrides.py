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
    """A stage of the schedule that `adapt` has moved, to keep its place in a run with steps of another size."""

    configured_step: int
    configured_ramp: int
    step: int  # below 0 if its place would lie before the start of the run
    ramp: int


@dataclass(frozen=True)
class Overrides:
    """The user's changes to a mix since it was built. They take the place of the settings."""

    weights: Mapping[str, Weight] = field(default_factory=dict)
    samples: Mapping[str, SampleList] = field(default_factory=dict)  # by subset
    bounds: tuple[Size, Size] | None = None  # of the scales
    paused: frozenset[str] = (
        frozenset()
    )  # subsets that stay in the mixture at weight 0, so that they keep their pass
    together: Mapping[str, bool] = field(
        default_factory=dict
    )  # whether a split shares its reads, as a state had it
    moved_stages: tuple[MovedStage, ...] = ()  # one for each stage of the schedule, or none

    def stage_times(self, settings: Settings) -> list[tuple[int, int]]:
        """The step and the ramp of each stage of the schedule. A stage that was edited since it was moved stays put."""
        times = [(stage.step, stage.ramp) for stage in settings.schedule]
        for number, moved in enumerate(self.moved_stages[: len(times)]):
            if times[number] == (moved.configured_step, moved.configured_ramp):
                times[number] = moved.step, moved.ramp
        return times

    def with_weights(self, weights: Mapping[str, Any], caller: str) -> "Overrides":
        given: dict[str, Any] = checked(Weights, weights, caller)
        short = {
            name: w if isinstance(w, str) else float(f"{w:.9g}") for name, w in given.items()
        }  # for the state
        return replace(self, weights={**self.weights, **short})

    def with_samples(
        self, settings: Settings, subset: str, samples: SampleList | None
    ) -> "Overrides":
        if subset not in settings.subsets:
            raise ConfigError(
                f"update_indices: no subset {printable(subset)!r}. {suggest(subset, settings.subsets)}"
            )
        others = {name: listed for name, listed in self.samples.items() if name != subset}
        return replace(self, samples=others if samples is None else others | {subset: samples})

    def with_bounds(self, settings: Settings, low: Any, high: Any) -> "Overrides":
        if settings.scales is None:
            raise ConfigError("update_scales needs a mix with scales")
        scales = settings.scales.within(*self.bounds or (None, None)).within(low, high)
        return replace(self, bounds=(scales.min, scales.max))


def sample_list(samples: Any) -> SampleList:
    """The keys or the indices that were passed to `update_indices`."""
    samples = samples.tolist() if hasattr(samples, "tolist") else samples
    listed = list(samples) if isinstance(samples, Iterable) and not isinstance(samples, str) else []
    if listed and all(isinstance(item, str) for item in listed):
        return frozenset(listed)
    if listed and all(hasattr(item, "__index__") and not isinstance(item, bool) for item in listed):
        return frozenset(map(int, listed))
    raise ConfigError(
        "update_indices takes a list that is not empty, of either keys or integer indices"
    )
