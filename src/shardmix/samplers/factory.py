"""Builds a loader for a Mixer or a map-style dataset from a few plain arguments."""

import inspect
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
from shardmix.process.transforms import seeded
from shardmix.samplers.base import EpochSampler, Options, size_of
from shardmix.samplers.mixing import MixedBatchSampler, StratifiedSubsetsBatchSampler, coded
from shardmix.samplers.sharded import ShardedSampler
from shardmix.torch.loader import FixedLengthLoader, Loader
from shardmix.torch.mixer import Mixer
from shardmix.torch.ranks import Ranks
from shardmix.util.arrays import ceil_div, stable_order, starts_of
from shardmix.util.text import describe_error, first_few

_SAMPLERS: tuple[type[data.Sampler[Any]], ...] = (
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
    """One of torch's samplers or ours. Case, underscores and the ending ``Sampler`` do not matter."""

    def short(text: object) -> str:
        return str(text).lower().replace("_", "").replace("-", "").removesuffix("sampler")

    for sampler in _SAMPLERS:
        if short(sampler.__name__) == short(name):
            return sampler
    raise ConfigError(
        f"unknown sampler {name!r}. Choose from: {first_few((s.__name__ for s in _SAMPLERS), 20)}"
    )


class _Stretch:
    """Several epochs of a sampler as one, or else a number of its items, however many epochs that takes."""

    def __init__(self, source: Any, epochs: int | None, items: int | None) -> None:
        self._source, self._epochs, self._items, self._next_epoch = source, epochs, items, 0

    def set_epoch(self, epoch: int) -> None:
        self._next_epoch = epoch * (self._epochs or ceil_div(self._items, len(self._source)))

    def __len__(self) -> int:
        return self._items or sum(
            map(self._length, range(self._next_epoch, self._next_epoch + (self._epochs or 1)))
        )

    def _length(self, epoch: int) -> int:
        if hasattr(self._source, "set_epoch"):  # scales may change with the epoch
            self._source.set_epoch(epoch)
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        left = len(self)
        while left:
            if hasattr(
                self._source, "set_epoch"
            ):  # torch's DistributedSampler would repeat its order
                self._source.set_epoch(self._next_epoch)
            self._next_epoch, before = self._next_epoch + 1, left
            for item in itertools.islice(self._source, left):
                left -= 1
                yield item
            if left == before:
                raise ConfigError("the sampler yields nothing")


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
    """A DataLoader that is plain, shuffled, class-balanced by ``dataset.targets``, or run by a given sampler.

    One iteration is one epoch, or `num_epochs` of them, or `num_iters` batches. Under torchrun the data is divided
    among the ranks, unless the sampler is one of torch's that knows nothing of them. Other keywords go to DataLoader.
    """
    if num_epochs is not None and num_iters is not None:
        raise ConfigError("pass num_epochs or num_iters, not both")
    epochs: int | None = checked(Count | None, num_epochs, "num_epochs")
    iters: int | None = checked(Count | None, num_iters, "num_iters")
    choices = {
        "class_balanced": class_balanced,
        "sampler": sampler,
        "sampler_options": sampler_options,
        "replacement": replacement,
        "drop_last": drop_last,
    }
    if isinstance(dataset, Mixer):
        mixture = dataset.core.mixture
        settings = mixture.settings
        shared = {"batch_size": batch_size, "shuffle": shuffle, "seed": seed}
        differing = [
            name for name, value in shared.items() if value not in (None, getattr(settings, name))
        ]
        if wrong := [*differing, *(name for name, value in choices.items() if value)]:
            raise ConfigError(
                f"a Mixer chooses and batches its own samples, so it cannot go with this {first_few(wrong)}"
            )
        if epochs and mixture.spec.stop.endless:
            raise ConfigError("num_epochs cannot go with stop: never. Pass num_iters")
        starts = (dataset.core.epoch_start(epochs_later=number) for number in range(epochs or 0))
        batches = iters or sum(map(dataset.core.epoch_length, starts))
        options: dict[str, Any] = loader_options | {"generator": generator}
        if batches:
            return FixedLengthLoader(dataset, batches, **options)
        return Loader(dataset, **options)

    if isinstance(dataset, data.IterableDataset) or not size_of(dataset, "dataset"):
        raise ConfigError("get_data_loader takes a Mixer, or a map-style dataset that is not empty")
    if class_balanced and (sampler or shuffle is False):
        raise ConfigError(
            "class_balanced chooses the samples at random, so it cannot go with a sampler or shuffle=False"
        )
    if replacement and shuffle is False:
        raise ConfigError("replacement draws at random, so it cannot go with shuffle=False")
    if sampler_options and not sampler:
        raise ConfigError("sampler_options needs a sampler")
    size: int = checked(Count, 1 if batch_size is None else batch_size, "batch_size")
    seed = checked(Whole | None, seed, "seed")
    source: Any
    if sampler:
        known, own = {"batch_size": size, "drop_last": drop_last}, sampler_options or {}
        source = _given(sampler, dataset, dict(known), shuffle, replacement, seed, generator, own)
    elif replacement:
        source = _WithReplacement(dataset, class_balanced, seed, generator)
    elif class_balanced:
        source = StratifiedSubsetsBatchSampler(
            size,
            _targets(dataset),
            stop="total",
            drop_last=drop_last,
            seed=seed,
            generator=generator,
        )
    else:
        source = ShardedSampler(dataset, shuffle=bool(shuffle), seed=seed, generator=generator)
    if type(source) in (*_SAMPLERS, _WithReplacement):
        batched = isinstance(source, _BATCH_SAMPLERS) or bool(
            isinstance(source, ShardedSampler) and source.batch_size
        )
    else:
        with seeded(0):  # a twin is asked, so that neither the sampler nor a generator moves on
            twin = _given(
                sampler,
                dataset,
                known,
                shuffle,
                replacement,
                seed,
                generator and torch.Generator(),
                own,
            )
            batched = _yields_batches(twin)
    if epochs or iters:
        source = _Stretch(source, epochs, iters and iters * (1 if batched else size))
    sampling = (
        {"batch_sampler": source}
        if batched
        else {"sampler": source, "batch_size": size, "drop_last": drop_last}
    )
    try:
        return data.DataLoader(dataset, generator=generator, **sampling, **loader_options)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"get_data_loader: {error}") from None


def _yields_batches(sampler: Any) -> bool:
    """Goes by its first item. A tuple may also be one sample's index, with a size or a seed."""
    first = next(iter(sampler), 0)
    if isinstance(first, tuple):
        return (
            isinstance(sampler, _BATCH_SAMPLERS)
            or hasattr(sampler, "batch_size")
            or "batch" in type(sampler).__name__.lower()
        )
    return isinstance(first, list | range | Iterator) or getattr(first, "ndim", 0) > 0


def _targets(dataset: Any) -> Any:
    if isinstance(dataset, data.Subset):
        whole = _targets(dataset.dataset)
        return [whole[index] for index in dataset.indices]
    if isinstance(dataset, data.ConcatDataset):
        return [target for part in dataset.datasets for target in _targets(part)]
    if size_of(getattr(dataset, "targets", ()), "dataset.targets") != len(dataset):
        raise ConfigError("class balance needs dataset.targets, with one label for each sample")
    return dataset.targets


class _WithReplacement(EpochSampler):
    """Draws are independent, so each rank makes its own part of them."""

    def __init__(
        self,
        dataset: Any,
        class_balanced: bool,
        seed: int | None,
        generator: torch.Generator | None,
    ) -> None:
        super().__init__(Options.model_validate({"seed": seed}), generator, Ranks(None, None))
        classes = (
            coded(_targets(dataset))[1] if class_balanced else np.zeros(len(dataset), np.int64)
        )
        self._sizes, self._order = np.bincount(classes), stable_order(classes)

    def _length(self) -> int:
        return ceil_div(len(self._order), self._ranks.world)

    def _items(self, epoch: int) -> Iterator[int]:
        rank, world = self._ranks.get()
        rng = frozen_rng(key_of(self._seed.get(world), epoch, rank))
        classes = rng.randint(len(self._sizes), size=self._length())
        yield from self._order[
            starts_of(self._sizes)[classes] + rng.randint(self._sizes[classes])
        ].tolist()


def _given(
    sampler: Any,
    dataset: Any,
    known: dict[str, Any],
    shuffle: bool | None,
    replacement: bool | None,
    seed: int | None,
    generator: torch.Generator | None,
    options: Mapping[str, Any],
) -> Any:
    """Build a sampler, giving it each argument that it names and that we know."""
    kind = get_sampler_by_name(sampler) if isinstance(sampler, str) else sampler
    if not isinstance(kind, type):
        raise ConfigError(
            "sampler must be a class or a name. Pass a sampler that is already built to DataLoader"
        )
    names = {
        *inspect.signature(kind).parameters,
        *getattr(getattr(kind, "_Options", None), "model_fields", ()),
    }
    if replacement and "replacement" not in names:
        raise ConfigError(f"{kind.__name__} cannot draw with replacement")
    if (
        shuffle is not None
        and "shuffle" not in names
        and shuffle == issubclass(kind, data.SequentialSampler)
    ):
        raise ConfigError(f"{kind.__name__} cannot go with shuffle={shuffle}")
    if seed is not None and "seed" not in names:
        generator = torch.Generator().manual_seed(seed)
    known |= {
        "data_source": dataset,
        "dataset": dataset,
        "replacement": replacement,
        "shuffle": shuffle,
        "seed": seed,
    }
    known |= {"generator": generator, "src_dataset_ls": getattr(dataset, "datasets", None)}
    known |= {"indices": range(len(dataset))} | (
        {"num_samples": len(dataset)} if "weights" in names else {}
    )
    if "subset_name_by_sample_idx" in names - options.keys():
        known["subset_name_by_sample_idx"] = _targets(dataset)
    if "batch_size" not in names:
        del known["drop_last"]  # it is about batches, which DataLoader then makes
    try:
        return kind(
            **{name: value for name, value in known.items() if name in names and value is not None}
            | dict(options)
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"cannot build {kind.__name__} ({describe_error(error)}). Pass what it needs in sampler_options"
        ) from None
