"""Batch samplers that mix weighted subsets by the same rules as a `Mixer`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field

from shardmix.config.model import checked
from shardmix.config.order import OrderSettings
from shardmix.config.values import Count, Positive, Weight, Weights, Word, label
from shardmix.errors import ConfigError, warn
from shardmix.mixture.plan_rules import plan_rules
from shardmix.plan.diagnostics import diagnose
from shardmix.plan.epochs import Epochs
from shardmix.plan.plan import Layout, Plan
from shardmix.plan.shuffle import ShuffleSizes
from shardmix.plan.spec import PlanSpec, SubsetSpec, draws_in_pass
from shardmix.plan.weights import missing_weights, probabilities, rounded_shares
from shardmix.samplers.base import EpochSampler, Options, size_of
from shardmix.samplers.labels import encode_labels
from shardmix.torch.ranks import Ranks
from shardmix.util.allocator import keep_freed_memory
from shardmix.util.arrays import Ints, stable_order, starts_of
from shardmix.util.text import suggest

_SAMPLES_PER_CHUNK = 2**17  # that are planned at a time


class _PlannedSampler(EpochSampler):
    """The base of the batch samplers that run the streams' planner. They call `_configure` once."""

    def _configure(
        self,
        order_settings: dict[str, Any],
        subsets: list[SubsetSpec],
        shares: Mapping[str, float],
        subset_starts: Ints,
        indices: Ints | None = None,
    ) -> None:
        """Say what is to be planned.

        Args:
            order_settings: The fields of an `OrderSettings`, except for the seed.
            subsets: The subsets, in any order.
            shares: Each subset's probability, by name. Those with 0 are left out.
            subset_starts: Where each subset starts when all are laid end to end.
            indices: The dataset index at each of those positions. By default it is the position.
        """
        drawn = [number for number, subset in enumerate(subsets) if shares[subset.name]]
        drawn.sort(key=lambda number: subsets[number].name)
        self._order_settings = order_settings
        self._subsets = [subsets[number] for number in drawn]
        self._shares = rounded_shares([shares[subset.name] for subset in self._subsets])
        self._subset_starts = subset_starts[drawn]
        if indices is not None:  # a narrow dtype causes fewer cache misses
            indices = indices.astype(np.min_scalar_type(indices.max()))
        self._indices = indices
        self._epochs_by_world_size: dict[int, Epochs] = {}
        self._length()  # refuses an epoch without steps now, and not at the first iteration

    def _epochs(self, world_size: int) -> Epochs:
        """Return the planner's epochs. The world size may change once a process group is up."""
        if world_size not in self._epochs_by_world_size:
            settings = self._order_settings | {"seed": self._seed.get(world_size)}
            rules = plan_rules(checked(OrderSettings, settings))
            spec = PlanSpec(rules, self._subsets, self._shares)
            self._epochs_by_world_size = {world_size: Epochs(spec, world_size)}
        return self._epochs_by_world_size[world_size]

    @property
    def _same_length_in_any_world(self) -> bool:
        return self._epochs(self._ranks.world).spec.stop.steps is not None

    def _length(self) -> int:
        world_size = self._ranks.world
        epochs = self._epochs(world_size)
        return epochs.steps_left(epochs.first(world_size), world_size)

    def _iter_epoch(self, epoch: int) -> Iterator[list[int]]:
        keep_freed_memory()
        for batches in self._plan(epoch).chunks(_SAMPLES_PER_CHUNK):
            positions = self._subset_starts[batches.subset] + batches.sample
            indices = positions if self._indices is None else self._indices.take(positions)
            for start, stop in itertools.pairwise(batches.bounds.tolist()):
                yield indices[start:stop].tolist()

    def _plan(self, epoch: int) -> Plan:
        """Return the plan of this rank's batches in an epoch."""
        rank, world_size = self._ranks.get()
        epochs = self._epochs(world_size)
        position = epochs.seek_epoch(epoch, world_size)
        end = position.start + self._length() * world_size
        batch_numbers = range(position.start + rank, end, world_size)
        # Map-style data is read at random anyway, so there is one lane and the shuffle is perfect.
        # Data without shards is shuffled whole, and has no use for sizes.
        layout = Layout(1, world_size, dict.fromkeys(epochs.spec.names, ShuffleSizes(1, 1)))
        return Plan(epochs, layout, position, batch_numbers)


class _StratifiedOptions(Options):
    """The settings of a `StratifiedSubsetsBatchSampler`."""

    batch_size: Count
    """Samples per batch, per rank."""
    subsets_weighting: Weights = Field({})
    """Weights by subset, such as {a: 25%, b: 2}. A subset without one has weight 1."""
    stop: Any = "up_down"
    """When an epoch ends: down, up_down, all_exhausted, total, {steps: N} or {up_down: {...}}."""
    draws: Annotated[Literal["random", "even"], Word] = "random"
    """random or even."""
    temperature: Positive | None = None
    """A subset without a weight gets size^(1/temperature)."""


class StratifiedSubsetsBatchSampler(_PlannedSampler):
    """Yields batches that mix the subsets of one dataset by weight, like ``batching: mixed``.

    Any labels can name the subsets, so a dataset's targets give class-balanced batches.

    Args:
        batch_size: The samples in a batch, on each rank.
        subset_name_by_sample_idx: Each sample's subset, as a list, array or tensor, or as a mapping
            from dataset indices.
        subsets_weighting: Weights by subset, as numbers or as percentages such as ``"25%"``. A
            subset without one has weight 1.
        generator: The source of the seed, in place of `seed`.
        rank: This process's rank. By default it comes from the process group or the environment.
        world_size: The number of ranks. Pass it together with `rank`.
        **settings: `stop`, `draws`, `temperature`, `shuffle`, `drop_last` and `seed`, as for a
            `Mixer`. `stop` is ``up_down`` by default, and cannot be ``once`` or ``never``.

    Attributes:
        probabilities: Each subset's share of the samples.
        expected_epoch_size: The expected number of samples in an epoch under ``stop: down``.
        most_constraining: The subset that is expected to end such an epoch.
        constraining_factors: Each subset's chance to have run out after `expected_epoch_size`.
        batch_constraining_factors: Each subset's chance to have run out after the first batch.

    Example:
        >>> sampler = StratifiedSubsetsBatchSampler(64, dataset.targets, {"cat": "50%"})
        >>> loader = DataLoader(dataset, batch_sampler=sampler)
    """

    options_model = _StratifiedOptions

    def __init__(
        self,
        batch_size: int,
        subset_name_by_sample_idx: Sequence[Any] | Mapping[int, Any] | Any,
        subsets_weighting: Mapping[Any, float | str] | None = None,
        *,
        generator: torch.Generator | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        **settings: Any,
    ) -> None:
        given = {"batch_size": batch_size, "subsets_weighting": subsets_weighting, **settings}
        options: _StratifiedOptions = checked(_StratifiedOptions, given)
        super().__init__(options, generator, Ranks(rank, world_size))
        self.batch_size = options.batch_size
        order_settings = options.model_dump(
            include={"batch_size", "stop", "draws", "shuffle", "drop_last"}
        )
        stop = plan_rules(checked(OrderSettings, order_settings)).stop
        if stop.amount:
            raise ConfigError(f"stop: {stop.name} is for streams. Use stop: {{steps: N}}")
        if stop.each_once or stop.endless:
            raise ConfigError(
                f"stop: {stop.name} is for streams. "
                "For evaluation use ShardedSampler(evaluation=True)"
            )

        labels = encode_labels(subset_name_by_sample_idx)
        label_of_name = {label(value): value for value in labels.distinct}
        names = list(label_of_name)
        sizes = np.bincount(labels.codes)
        shares = _stratified_shares(options, dict(zip(names, sizes.tolist())))
        subsets = [SubsetSpec(name, size) for name, size in zip(names, sizes[:, None])]
        indices_by_subset = labels.indices[stable_order(labels.codes)]
        self._configure(order_settings, subsets, shares, starts_of(sizes), indices_by_subset)

        def by_label(by_name: Mapping[str, float]) -> dict[Any, float]:
            return {label_of_name[name]: value for name, value in by_name.items()}

        spec = self._epochs(self._ranks.world).spec
        diagnosis = diagnose(spec.names, spec.draws_per_pass, self._shares, spec.draws_per_batch)
        self.probabilities = by_label(shares)
        self.expected_epoch_size: float = diagnosis.expected_epoch_size
        self.most_constraining: Any = label_of_name[diagnosis.most_constraining]
        self.constraining_factors = by_label(diagnosis.factors_at_expected)
        self.batch_constraining_factors = by_label(diagnosis.factors_at_batch)
        if stop.down_samples and diagnosis.warnings and self._ranks.rank == 0:
            warn(" ".join(["stop: down.", *diagnosis.warnings]))


def _stratified_shares(options: _StratifiedOptions, sizes: dict[str, int]) -> dict[str, float]:
    """Return each subset's probability, from its weight or else from its size."""
    for name in options.subsets_weighting:
        if name not in sizes:
            raise ConfigError(
                f"there is a weight for {name!r}, but no such subset. {suggest(name, sizes)}"
            )
    weights = {name: options.subsets_weighting.get(name) for name in sizes}
    return probabilities(weights, missing_weights(sizes, options.temperature))


class _MixedOptions(Options):
    """The settings of a `MixedBatchSampler`."""

    batch_size: Any
    """Samples per batch, or a list with one size for each dataset."""
    prob: tuple[Weight, ...] | None = None
    """Each dataset's weight, such as [3, 1]. By default its share of all batches."""
    sync_ranks: bool = False
    """Give all ranks the same dataset in a step."""


class MixedBatchSampler(_PlannedSampler):
    """Yields batches that each come from one of several datasets, chosen by weight.

    It works like a `Mixer` with ``batching: per_subset`` and ``stop: total``. The indices address
    ``ConcatDataset(src_dataset_ls)``.

    Args:
        src_dataset_ls: The datasets, or their lengths.
        batch_size: The samples in a batch, on each rank. A list gives each dataset its own.
        drop_last: Drop each dataset's short last batch.
        shuffle: Shuffle each pass through a dataset.
        prob: Each dataset's weight, which decides its share of the batches. By default it is the
            number of batches in the dataset.
        generator: The source of the seed, in place of `seed`.
        rank: This process's rank. By default it comes from the process group or the environment.
        world_size: The number of ranks. Pass it together with `rank`.
        **settings: `seed`, and `sync_ranks`, which gives all ranks the same dataset in a step.

    Example:
        >>> sampler = MixedBatchSampler([photos, drawings], batch_size=[32, 64], prob=[3, 1])
        >>> loader = DataLoader(ConcatDataset([photos, drawings]), batch_sampler=sampler)
    """

    options_model = _MixedOptions

    def __init__(
        self,
        src_dataset_ls: Sequence[Any],
        batch_size: int | Sequence[int],
        drop_last: bool = False,
        shuffle: bool = True,
        prob: Sequence[float | str] | Any = None,
        generator: torch.Generator | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        **settings: Any,
    ) -> None:
        prob = prob.tolist() if hasattr(prob, "tolist") else prob
        given = {
            "batch_size": batch_size,
            "drop_last": drop_last,
            "shuffle": shuffle,
            "prob": prob,
            **settings,
        }
        options: _MixedOptions = checked(_MixedOptions, given)
        super().__init__(options, generator, Ranks(rank, world_size))
        if not isinstance(src_dataset_ls, Sequence) or not src_dataset_ls:
            raise ConfigError("src_dataset_ls must be a list of datasets")
        sizes = np.array([size_of(dataset, "each of src_dataset_ls") for dataset in src_dataset_ls])
        batch_sizes: Any = batch_size
        if not isinstance(batch_sizes, list | tuple):
            batch_sizes = [batch_size] * len(sizes)
        for name, values in (("batch_size", batch_sizes), ("prob", options.prob)):
            if values is not None and len(values) != len(sizes):
                raise ConfigError(f"{name} has {len(values)} entries for {len(sizes)} datasets")

        subsets = []
        weights: dict[str, Weight] = {}
        for number, given_batch_size in enumerate(batch_sizes):
            name = f"dataset {number}"
            subset_batch_size: int = checked(Count, given_batch_size, "batch_size")
            subset = SubsetSpec(name, sizes[number : number + 1], subset_batch_size)
            subsets.append(subset)
            if options.prob:
                weights[name] = options.prob[number]
            else:  # at least 1, so that the planner refuses a dataset that has no batch
                batches = draws_in_pass(subset.size, subset_batch_size, options.drop_last)
                weights[name] = float(max(1, batches))
        order_settings = options.model_dump(include={"shuffle", "drop_last", "sync_ranks"})
        order_settings["batching"] = "per_subset"
        self._configure(order_settings, subsets, probabilities(weights), starts_of(sizes))
