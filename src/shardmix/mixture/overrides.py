"""What `set_weights`, `update_indices` and `update_scales` have changed in a mix."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shardmix.catalog.selection import Chosen
from shardmix.config.model import checked
from shardmix.config.settings import Settings
from shardmix.config.values import Weights, label
from shardmix.errors import ConfigError
from shardmix.plan.weights import Weight
from shardmix.util.text import printable, suggest

Size = tuple[int, int]


@dataclass(frozen=True)
class Edits:
    weights: Mapping[str, Weight] = field(default_factory=dict)
    chosen: Mapping[str, Chosen] = field(default_factory=dict)
    bounds: tuple[Size, Size] | None = None

    def with_weights(self, weights: Mapping[str, Any]) -> "Edits":
        given: dict[str, Any] = checked(Weights, weights, "set_weights")
        short = {name: w if isinstance(w, str) else float(f"{w:.9g}") for name, w in given.items()}  # for the state
        return replace(self, weights={**self.weights, **short})

    def with_samples(self, settings: Settings, subset: str, samples: Any) -> "Edits":
        subset = label(subset)
        if subset not in settings.subsets:
            raise ConfigError(f"update_indices: no subset {printable(subset)!r}. {suggest(subset, settings.subsets)}")
        chosen = {name: kept for name, kept in self.chosen.items() if name != subset}
        if samples is None:
            return replace(self, chosen=chosen)
        samples = samples.tolist() if hasattr(samples, "tolist") else samples
        listed = list(samples) if isinstance(samples, Iterable) and not isinstance(samples, str) else []
        if listed and all(isinstance(item, str) for item in listed):
            return replace(self, chosen=chosen | {subset: frozenset(listed)})
        if listed and all(hasattr(item, "__index__") and not isinstance(item, bool) for item in listed):
            return replace(self, chosen=chosen | {subset: frozenset(map(int, listed))})
        raise ConfigError("update_indices takes a list that is not empty, of either keys or integer indices")

    def with_bounds(self, settings: Settings, low: Any, high: Any) -> "Edits":
        if settings.scales is None:
            raise ConfigError("update_scales needs a mix with scales")
        scales = settings.scales.within(*self.bounds or (None, None)).within(low, high)
        return replace(self, bounds=(scales.min, scales.max))
