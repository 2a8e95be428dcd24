"""Builds any sampler from its name or class, and finds out whether it yields batches."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils import data

from shardmix.errors import ConfigError
from shardmix.process.transforms import seeded
from shardmix.samplers.base import EpochSampler
from shardmix.samplers.labels import targets_of
from shardmix.samplers.mixing import MixedBatchSampler, StratifiedSubsetsBatchSampler
from shardmix.samplers.sharded import ShardedSampler
from shardmix.util.text import describe_error

_KNOWN_SAMPLERS: tuple[type[data.Sampler[Any]], ...] = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.BatchSampler,
    data.DistributedSampler,
    StratifiedSubsetsBatchSampler,
    MixedBatchSampler,
    ShardedSampler,
)
_BATCH_SAMPLERS = (data.BatchSampler, StratifiedSubsetsBatchSampler, MixedBatchSampler)


def get_sampler_by_name(name: str) -> type[data.Sampler[Any]]:
    """Return the class of one of torch's samplers, or of one of shardmix's.

    Args:
        name: The class's name. Case, underscores, dashes and the ending ``Sampler`` do not matter.

    Example:
        >>> get_sampler_by_name("weighted_random") is torch.utils.data.WeightedRandomSampler
        True
    """
    for sampler in _KNOWN_SAMPLERS:
        if _normalized(sampler.__name__) == _normalized(name):
            return sampler
    choices = ", ".join(sampler.__name__ for sampler in _KNOWN_SAMPLERS)
    raise ConfigError(f"unknown sampler {name!r}. Choose from: {choices}")


def _normalized(name: object) -> str:
    return str(name).lower().replace("_", "").replace("-", "").removesuffix("sampler")


@dataclass(frozen=True)
class SamplerArguments:
    """The arguments of `get_data_loader` that a sampler may take. None means not given."""

    dataset: Any
    batch_size: int
    drop_last: bool
    shuffle: bool | None
    replacement: bool | None
    seed: int | None
    generator: torch.Generator | None
    sampler_options: Mapping[str, Any]


def build_sampler(name_or_class: Any, arguments: SamplerArguments) -> tuple[Any, bool]:
    """Build the sampler that the user has chosen. Return it, and whether it yields batches."""
    sampler_class = name_or_class
    if isinstance(name_or_class, str):
        sampler_class = get_sampler_by_name(name_or_class)
    if not isinstance(sampler_class, type):
        raise ConfigError(
            "sampler must be a class or a name. Pass a sampler that is already built to DataLoader"
        )
    sampler = _instantiate(sampler_class, arguments)
    if sampler_class is ShardedSampler:
        return sampler, sampler.batch_size is not None
    if sampler_class in _KNOWN_SAMPLERS:
        return sampler, isinstance(sampler, _BATCH_SAMPLERS)

    # Only its first item tells what an unknown sampler yields. That is taken from a second
    # instance, so that neither the real sampler nor any random generator advances.
    if arguments.generator is not None:
        arguments = replace(arguments, generator=torch.Generator())
    with seeded(0):
        return sampler, _first_item_is_batch(_instantiate(sampler_class, arguments))


def _first_item_is_batch(sampler: Any) -> bool:
    first = next(iter(sampler), 0)
    if isinstance(first, tuple):  # this may also be one sample's index, with a size or a seed
        return (
            isinstance(sampler, _BATCH_SAMPLERS)
            or hasattr(sampler, "batch_size")
            or "batch" in type(sampler).__name__.lower()
        )
    return isinstance(first, list | range | Iterator) or getattr(first, "ndim", 0) > 0


def _instantiate(sampler_class: type, arguments: SamplerArguments) -> Any:
    """Call a sampler's constructor with each argument that it names and whose value is known."""
    name = sampler_class.__name__
    parameters = _parameters_of(sampler_class)
    if arguments.replacement and "replacement" not in parameters:
        raise ConfigError(f"{name} cannot draw with replacement")
    if arguments.shuffle is not None and "shuffle" not in parameters:
        shuffles = not issubclass(sampler_class, data.SequentialSampler)
        if arguments.shuffle != shuffles:
            raise ConfigError(f"{name} cannot go with shuffle={arguments.shuffle}")
    keywords = _known_keywords(parameters, arguments)
    try:
        return sampler_class(**keywords | dict(arguments.sampler_options))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"cannot build {name} ({describe_error(error)}). Pass what it needs in sampler_options"
        ) from None


def _parameters_of(sampler_class: type) -> set[str]:
    """Return the keywords that a sampler takes, including those that ours take as `**settings`."""
    parameters = set(inspect.signature(sampler_class).parameters)
    if issubclass(sampler_class, EpochSampler):
        parameters.update(sampler_class.options_model.model_fields)
    return parameters


def _known_keywords(parameters: set[str], arguments: SamplerArguments) -> dict[str, Any]:
    """Return the values for those of a sampler's `parameters` that have a usual meaning."""
    dataset = arguments.dataset
    values = {
        "data_source": dataset,
        "dataset": dataset,
        "src_dataset_ls": getattr(dataset, "datasets", None),
        "indices": range(len(dataset)),
        "batch_size": arguments.batch_size,
        "shuffle": arguments.shuffle,
        "replacement": arguments.replacement,
        "seed": arguments.seed,
        "generator": arguments.generator,
    }
    if arguments.seed is not None and "seed" not in parameters:
        values["generator"] = torch.Generator().manual_seed(arguments.seed)
    if "batch_size" in parameters:  # otherwise DataLoader makes the batches, and drops the last
        values["drop_last"] = arguments.drop_last
    if "weights" in parameters:
        values["num_samples"] = len(dataset)
    if "subset_name_by_sample_idx" in parameters - arguments.sampler_options.keys():
        values["subset_name_by_sample_idx"] = targets_of(dataset)
    return {name: values[name] for name in parameters if values.get(name) is not None}
