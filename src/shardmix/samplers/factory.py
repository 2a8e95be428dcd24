"""`get_data_loader`, which builds a loader for a Mixer or a map-style dataset."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import data

from shardmix.config.model import checked
from shardmix.config.values import Count, Whole
from shardmix.errors import ConfigError
from shardmix.plan.randomness import frozen_rng, key_of
from shardmix.samplers.base import EpochSampler, Options, size_of
from shardmix.samplers.construction import SamplerArguments, build_sampler
from shardmix.samplers.labels import encode_labels, targets_of
from shardmix.samplers.mixing import StratifiedSubsetsBatchSampler
from shardmix.samplers.sharded import ShardedSampler
from shardmix.torch.loader import FixedLengthLoader, Loader
from shardmix.torch.mixer import Mixer
from shardmix.torch.ranks import Ranks
from shardmix.util.arrays import ceil_div, stable_order, starts_of
from shardmix.util.text import first_few


def get_data_loader(
    dataset: Any,
    batch_size: int | None = None,
    *,
    shuffle: bool | None = None,
    class_balanced: bool = False,
    sampler: str | type[data.Sampler[Any]] | None = None,
    sampler_options: Mapping[str, Any] | None = None,
    replacement: bool | None = None,
    num_epochs: int | None = None,
    num_iters: int | None = None,
    drop_last: bool = False,
    seed: int | None = None,
    generator: torch.Generator | None = None,
    **loader_options: Any,
) -> data.DataLoader[Any]:
    """Build a DataLoader that is sequential, shuffled, class-balanced, or run by a given sampler.

    Under torchrun the ranks divide the data, unless `sampler` is one that knows nothing of ranks.

    Args:
        dataset: A map-style dataset, or a `Mixer`. A Mixer gets a `Loader`. It chooses and batches
            its own samples, so only `num_epochs`, `num_iters` and `loader_options` apply to it.
        batch_size: The samples in a batch, on each rank. By default it is 1.
        shuffle: Whether to shuffle. By default the order is sequential, or what the sampler gives.
        class_balanced: Give equal shares to the labels in ``dataset.targets``.
        sampler: A sampler's class, or a name that `get_sampler_by_name` knows. It gets those of
            these arguments that its constructor names.
        sampler_options: Further arguments for that constructor.
        replacement: Draw each sample independently, instead of in passes through the data.
        num_epochs: Make one iteration of the loader this many epochs long.
        num_iters: Make one iteration this many batches long, however many epochs that takes.
        drop_last: Drop a short last batch.
        seed: Decides every shuffle. It must be the same on all ranks.
        generator: The source of the seed, in place of `seed`. DataLoader gets it too.
        **loader_options: Passed on to DataLoader, such as `num_workers`.

    Example:
        >>> loader = get_data_loader(dataset, 64, class_balanced=True, num_iters=1000)
    """
    if num_epochs is not None and num_iters is not None:
        raise ConfigError("pass num_epochs or num_iters, not both")
    num_epochs = checked(Count | None, num_epochs, "num_epochs")
    num_iters = checked(Count | None, num_iters, "num_iters")

    if isinstance(dataset, Mixer):
        _refuse_sampling_arguments(
            dataset,
            must_match={"batch_size": batch_size, "shuffle": shuffle, "seed": seed},
            must_be_unset={
                "class_balanced": class_balanced,
                "sampler": sampler,
                "sampler_options": sampler_options,
                "replacement": replacement,
                "drop_last": drop_last,
            },
        )
        return _mixer_loader(dataset, num_epochs, num_iters, generator=generator, **loader_options)

    if isinstance(dataset, data.IterableDataset) or not size_of(dataset, "dataset"):
        raise ConfigError("get_data_loader takes a Mixer, or a map-style dataset that is not empty")
    if class_balanced and sampler:
        raise ConfigError("class_balanced chooses the samples, so it cannot go with a sampler")
    if class_balanced and shuffle is False:
        raise ConfigError("class_balanced draws at random, so it cannot go with shuffle=False")
    if replacement and shuffle is False:
        raise ConfigError("replacement draws at random, so it cannot go with shuffle=False")
    if sampler_options and not sampler:
        raise ConfigError("sampler_options needs a sampler")
    arguments = SamplerArguments(
        dataset=dataset,
        batch_size=checked(Count, 1 if batch_size is None else batch_size, "batch_size"),
        drop_last=drop_last,
        shuffle=shuffle,
        replacement=replacement,
        seed=checked(Whole | None, seed, "seed"),
        generator=generator,
        sampler_options=sampler_options or {},
    )
    if sampler:
        source, yields_batches = build_sampler(sampler, arguments)
    else:
        source, yields_batches = _default_sampler(arguments, class_balanced)

    if num_epochs:
        source = _MultiEpochSampler(source, epochs=num_epochs)
    elif num_iters:
        items_per_batch = 1 if yields_batches else arguments.batch_size
        source = _MultiEpochSampler(source, items=num_iters * items_per_batch)

    if yields_batches:
        sampling = {"batch_sampler": source}
    else:
        sampling = {"sampler": source, "batch_size": arguments.batch_size, "drop_last": drop_last}
    try:
        return data.DataLoader(dataset, generator=generator, **sampling, **loader_options)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"get_data_loader: {error}") from None


def _refuse_sampling_arguments(
    mix: Mixer, must_match: dict[str, Any], must_be_unset: dict[str, Any]
) -> None:
    """Refuse the arguments that contradict a Mixer's settings, or that it has no use for."""
    settings = mix.core.mixture.settings
    refused = [
        name for name, value in must_match.items() if value not in (None, getattr(settings, name))
    ]
    refused += [name for name, value in must_be_unset.items() if value]
    if refused:
        raise ConfigError(
            "a Mixer chooses and batches its own samples. "
            f"Leave out these arguments of get_data_loader: {first_few(refused)}"
        )


def _mixer_loader(
    mix: Mixer, num_epochs: int | None, num_iters: int | None, **loader_options: Any
) -> Loader:
    if num_iters:
        return FixedLengthLoader(mix, num_iters, **loader_options)
    if not num_epochs:
        return Loader(mix, **loader_options)
    if mix.core.mixture.spec.stop.endless:
        raise ConfigError("num_epochs cannot go with stop: never. Pass num_iters")
    epoch_starts = (mix.core.epoch_start(epochs_later=number) for number in range(num_epochs))
    batches = sum(mix.core.epoch_length(start) for start in epoch_starts)
    return FixedLengthLoader(mix, batches, **loader_options)


def _default_sampler(arguments: SamplerArguments, class_balanced: bool) -> tuple[Any, bool]:
    """Build a sampler where the user has chosen none. Return it, and whether it yields batches."""
    if arguments.replacement:
        return _ReplacementSampler(arguments, class_balanced), False
    seeding: dict[str, Any] = {"seed": arguments.seed, "generator": arguments.generator}
    if not class_balanced:
        return ShardedSampler(arguments.dataset, shuffle=bool(arguments.shuffle), **seeding), False
    targets = targets_of(arguments.dataset)
    sampler = StratifiedSubsetsBatchSampler(
        arguments.batch_size, targets, stop="total", drop_last=arguments.drop_last, **seeding
    )
    return sampler, True


class _ReplacementSampler(EpochSampler):
    """Draws a class, and then one of its samples. Without class balance, all are one class.

    The draws are independent, so each rank makes its own.
    """

    def __init__(self, arguments: SamplerArguments, class_balanced: bool) -> None:
        options = Options.model_validate({"seed": arguments.seed})
        super().__init__(options, arguments.generator, Ranks(None, None))
        if class_balanced:
            classes = encode_labels(targets_of(arguments.dataset)).codes
        else:
            classes = np.zeros(len(arguments.dataset), np.int64)
        self._class_sizes = np.bincount(classes)
        self._indices_by_class = stable_order(classes)

    def _length(self) -> int:
        return ceil_div(len(self._indices_by_class), self._ranks.world)

    def _iter_epoch(self, epoch: int) -> Iterator[int]:
        rank, world_size = self._ranks.get()
        rng = frozen_rng(key_of(self._seed.get(world_size), epoch, rank))
        classes = rng.randint(len(self._class_sizes), size=self._length())
        within_class = rng.randint(self._class_sizes[classes])
        positions = starts_of(self._class_sizes)[classes] + within_class
        yield from self._indices_by_class[positions].tolist()


class _MultiEpochSampler:
    """Chains the epochs of another sampler into longer or shorter ones.

    Args:
        sampler: Any sampler or batch sampler.
        epochs: How many of its epochs make one iteration.
        items: In place of `epochs`, how many of its items do, however many epochs that takes.
    """

    def __init__(self, sampler: Any, epochs: int = 0, items: int = 0) -> None:
        self._sampler = sampler
        self._epochs = epochs
        self._items = items
        self._next_inner_epoch = 0

    def set_epoch(self, epoch: int) -> None:
        inner_epochs_per_iteration = self._epochs or ceil_div(self._items, len(self._sampler))
        self._next_inner_epoch = epoch * inner_epochs_per_iteration

    def __len__(self) -> int:
        if self._items:
            return self._items
        length = 0
        for epoch in range(self._next_inner_epoch, self._next_inner_epoch + self._epochs):
            self._set_inner_epoch(epoch)  # with multi-scale batches, the length depends on it
            length += len(self._sampler)
        return length

    def __iter__(self) -> Iterator[Any]:
        remaining = len(self)
        while remaining:
            # Without this, torch's DistributedSampler would repeat its order.
            self._set_inner_epoch(self._next_inner_epoch)
            self._next_inner_epoch += 1
            remaining_before = remaining
            for item in itertools.islice(self._sampler, remaining):
                remaining -= 1
                yield item
            if remaining == remaining_before:
                raise ConfigError("the sampler yields nothing, so the loader cannot be filled")

    def _set_inner_epoch(self, epoch: int) -> None:
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)
