"""Turns the weights of the settings and the overrides into each subset's share of the draws."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, errors_at
from shardmix.mixture.overrides import Overrides
from shardmix.mixture.subsets import MixedSubset
from shardmix.plan.spec import draws_in_pass
from shardmix.plan.weights import Weight, is_zero, missing_weights, probabilities
from shardmix.util.text import printable, suggest

# For each subset of the config: that subset, or else the subsets that its `split_by` makes.
SubsetGroups: TypeAlias = Mapping[str, list[MixedSubset]]


class Shares(NamedTuple):
    """What one stage's weights come to.

    Attributes:
        shares: Each subset's share of the draws.
        weights_by_size: For the subsets that go by their number of batches only while none has a
            weight, the weights that would give the same shares. Their mean is 1.
    """

    shares: dict[str, float]
    weights_by_size: dict[str, float]


def stage_weights(settings: Settings, overrides: Overrides) -> list[dict[str, Weight]]:
    """Return all weights at the start, and after each stage of the schedule.

    Overridden weights take the place of a schedule.
    """
    first: dict[str, Weight] = {name: subset.weight for name, subset in settings.subsets.items()}
    for name, subset in settings.subsets.items():
        first |= {f"{name}/{value}": weight for value, weight in subset.split_weights.items()}
    stages = [first | dict(overrides.weights)]
    if not overrides.weights:
        for stage in settings.schedule:
            stages.append(stages[-1] | stage.weights)

    # These checks show mistakes in weights before any shard is opened.
    splits = tuple(f"{name}/" for name, subset in settings.subsets.items() if subset.split_by)
    names = [name for name in stages[-1] if not name.startswith(splits)]
    check_weight_names(names, settings.subsets)
    for weights in stages:
        probabilities({name: weights[name] for name in settings.subsets})
    return stages


def is_ever_weighted(name: str, stages: list[dict[str, Weight]]) -> bool:
    """Return whether a subset of the config has a weight other than 0 in any stage."""
    return not all(is_zero(weights[name]) for weights in stages)


def check_weight_names(names: list[str], subsets: Mapping[str, object]) -> None:
    """Refuse a weight whose name is not among those of the subsets."""
    for name in names:
        if name not in subsets:
            raise ConfigError(
                f"there is a weight for {printable(name)!r}, but no such subset. "
                f"{suggest(name, subsets)}"
            )


def shares_of(settings: Settings, groups: SubsetGroups, weights: Mapping[str, Weight]) -> Shares:
    """Divide the draws among the config's subsets, and then each share among a split's values."""
    top = _divide(settings, groups, weights, by_batches=settings.per_subset)
    unweighted = settings.per_subset and all(weights[name] is None for name in groups)
    shares: dict[str, float] = {}
    weights_by_size = dict(top.weights_by_size)
    for name, share in top.shares.items():
        if groups[name][0].name == name:  # it is not split, or its values are buckets
            shares[name] = share
        elif share:
            values = {subset.name: [subset] for subset in groups[name]}
            by_batches = unweighted or settings.subsets[name].split_by == "aspect"
            with errors_at(f"the values of subset {printable(name)!r}"):
                within = _divide(settings, values, weights, by_batches)
            shares |= {value: share * part for value, part in within.shares.items()}
            weights_by_size |= within.weights_by_size
    return Shares(shares, weights_by_size)


def _divide(
    settings: Settings, groups: SubsetGroups, weights: Mapping[str, Weight], by_batches: bool
) -> Shares:
    """Divide one whole among some groups by their weights.

    With `by_batches`, they go by their numbers of batches while none has a positive weight and
    there is no temperature.
    """
    given = {name: weights.get(name) for name in groups}
    has_weights = any(weight is not None and not is_zero(weight) for weight in given.values())
    if has_weights or settings.temperature or not by_batches:
        sizes = {name: sum(subset.size for subset in group) for name, group in groups.items()}
        return Shares(probabilities(given, missing_weights(sizes, settings.temperature)), {})
    batches = {
        name: sum(_batches_in_pass(settings, subset) for subset in group)
        for name, group in groups.items()
    }
    mean = sum(batches.values()) / len(batches)
    weights_by_size = {name: batches[name] / mean for name in groups if given[name] is None}
    return Shares(probabilities(given, missing_weights(batches, 1)), weights_by_size)


def _batches_in_pass(settings: Settings, subset: MixedSubset) -> int:
    """Return at least 1, so that the plan gets to refuse a subset that `drop_last` empties."""
    batch_size = subset.batch_size or settings.batch_size
    return max(1, draws_in_pass(subset.size, batch_size, settings.drop_last))
