"""Batch samplers that mix subsets by the streams' rules."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field

from shardmix.config.model import checked
from shardmix.config.settings import OrderSettings
from shardmix.config.values import Count, Positive, Weight, Weights, Word, label
from shardmix.errors import ConfigError, warn
from shardmix.mixture.plan_rules import plan_rules
from shardmix.plan.diagnostics import diagnose
from shardmix.plan.epochs import Epochs
from shardmix.plan.plan import Layout, Plan
from shardmix.plan.spec import PlanSpec, SubsetSpec, draws_in_pass
from shardmix.plan.weights import missing_weights, probabilities, rounded_shares
from shardmix.samplers.base import EpochSampler, Options, size_of
from shardmix.torch.ranks import Ranks
from shardmix.util.allocator import keep_freed_memory
from shardmix.util.arrays import Ints, stable_order, starts_of
from shardmix.util.text import suggest

_CHUNK = 2**17


class _PlannedSampler(EpochSampler):
    """Subset i's samples are the dataset indices order[first[i] :], or first[i] and onwards without an `order`."""

    def _plan_with(
        self,
        rules: dict[str, Any],
        subsets: list[SubsetSpec],
        shares: Mapping[str, float],
        first: Ints,
        order: Ints | None = None,
    ) -> None:
        kept = sorted(
            (i for i, subset in enumerate(subsets) if shares[subset.name]),
            key=lambda i: subsets[i].name,
        )
        self._rules, self._subsets = rules, [subsets[i] for i in kept]
        self._shares = rounded_shares([shares[subset.name] for subset in self._subsets])
        self._first = first[kept]
        self._order = (
            None if order is None else order.astype(np.min_scalar_type(order.max()))
        )  # fewer cache misses
        self._known: tuple[int, Epochs] | None = None
        self._length()  # refuses an epoch of no steps now

    def _epochs(self, world: int) -> Epochs:
        if self._known is None or self._known[0] != world:
            rules = plan_rules(
                checked(OrderSettings, self._rules | {"seed": self._seed.get(world)})
            )
            self._known = world, Epochs(PlanSpec(rules, self._subsets, self._shares), world)
        return self._known[1]

    @property
    def _same_length_in_any_world(self) -> bool:
        return self._epochs(self._ranks.world).spec.stop.steps is not None

    def _length(self) -> int:
        world = self._ranks.world
        return self._epochs(world).steps_left(self._epochs(world).first(world), world)

    def _items(self, epoch: int) -> Iterator[list[int]]:
        rank, world = self._ranks.get()
        keep_freed_memory()
        epochs = self._epochs(world)
        position = epochs.seek_epoch(epoch, world)
        numbers = range(position.start + rank, position.start + self._length() * world, world)
        layout = Layout(1, world, epochs.spec.shuffle_sizes(1, 1))
        for batches in Plan(epochs, layout, position, numbers).chunks(_CHUNK):
            places = self._first[batches.subset] + batches.sample
            indices = places if self._order is None else self._order.take(places)
            for start, stop in itertools.pairwise(batches.bounds.tolist()):
                yield indices[start:stop].tolist()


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
    """Batches that mix subsets of one dataset by weight, as a Mixer's `mixed` batching does.

    `subset_name_by_sample_idx` names the subset of each sample. Names may be any labels, so a dataset's targets give
    class-balanced batches. The other settings are a Mixer's: `stop`, `draws`, `temperature`, `shuffle`, `drop_last`
    and `seed`.

    >>> DataLoader(dataset, batch_sampler=StratifiedSubsetsBatchSampler(64, dataset.targets, {"cat": "50%"}))
    """

    _Options = _StratifiedOptions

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
        rules = options.model_dump(include={"batch_size", "stop", "draws", "shuffle", "drop_last"})
        stop = plan_rules(checked(OrderSettings, rules)).stop
        if stop.each_once or stop.endless:
            raise ConfigError(
                f"stop: {stop.name} is for streams. For evaluation use ShardedSampler(evaluation=True)"
            )
        labels, codes, indices = coded(subset_name_by_sample_idx)
        names = list(map(label, labels))
        for name in options.subsets_weighting.keys() - set(names):
            raise ConfigError(
                f"there is a weight for {name!r}, but no such subset. {suggest(name, names)}"
            )
        sizes = np.bincount(codes)
        defaults = missing_weights(dict(zip(names, sizes.tolist())), options.temperature)
        shares = probabilities(
            {name: options.subsets_weighting.get(name) for name in names}, defaults
        )
        subsets = [SubsetSpec(name, size) for name, size in zip(names, sizes[:, None])]
        self._plan_with(rules, subsets, shares, starts_of(sizes), indices[stable_order(codes)])

        spec = self._epochs(self._ranks.world).spec
        found = diagnose(spec.names, spec.draws_per_pass, self._shares, spec.draws_per_batch)
        own = dict(zip(names, labels))
        self.batch_size = options.batch_size
        self.probabilities: dict[Any, float] = {own[name]: share for name, share in shares.items()}
        #: Under ``down``: the expected number of samples in an epoch, and the subset that ends it.
        self.expected_epoch_size: float = found.expected_epoch_size
        self.most_constraining: Any = own[found.most_constraining]
        #: Each subset's chance to have run out after the expected epoch, and after the first batch.
        self.constraining_factors: dict[Any, float] = {
            own[n]: f for n, f in found.factors_at_expected.items()
        }
        self.batch_constraining_factors: dict[Any, float] = {
            own[n]: f for n, f in found.factors_at_batch.items()
        }
        if stop.down_samples and found.warnings and self._ranks.rank == 0:
            warn(" ".join(["stop: down.", *found.warnings]))


def coded(subsets: Any) -> tuple[list[Any], Ints, Ints]:
    """The distinct labels, each sample's number among them, and each sample's index."""
    if (
        isinstance(subsets, str)
        or not size_of(subsets, "subset_name_by_sample_idx")
        or not hasattr(subsets, "__iter__")
    ):
        raise ConfigError("subset_name_by_sample_idx must name a subset for each sample")
    known: dict[Any, int] = {}
    try:
        indices = (
            np.fromiter(subsets, np.int64)
            if isinstance(subsets, Mapping)
            else np.arange(len(subsets))
        )
        values = (
            subsets.values()
            if isinstance(subsets, Mapping)
            else subsets.tolist()
            if hasattr(subsets, "tolist")
            else subsets
        )
        codes = np.array([known.setdefault(value, len(known)) for value in values])
        # Equal labels may still be different objects, as tensors are.
        labels = {
            label(value): value.item() if hasattr(value, "item") else value for value in known
        }
    except (TypeError, ValueError, RuntimeError):
        raise ConfigError(
            "subset_name_by_sample_idx must hold one text or number for each integer index"
        ) from None
    numbers = {name: number for number, name in enumerate(labels)}
    return (
        list(labels.values()),
        np.array([numbers[label(value)] for value in known])[codes],
        indices,
    )


class _MixedOptions(Options):
    """The settings of a `MixedBatchSampler`."""

    batch_size: Any
    """Samples per batch, or a list with one size for each dataset."""
    prob: tuple[Weight, ...] | None = None
    """Each dataset's weight, such as [3, 1]. By default its share of all batches."""
    sync_ranks: bool = False
    """Give all ranks the same dataset in a step."""


class MixedBatchSampler(_PlannedSampler):
    """Batches that each come from one dataset, as a Mixer's `per_subset` batching with ``stop: total`` does.

    The indices address ``ConcatDataset(src_dataset_ls)``. `prob` are shares of the batches. It also takes `seed` and
    `sync_ranks`.
    """

    _Options = _MixedOptions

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
        each = batch_size if isinstance(batch_size, list | tuple) else [batch_size] * len(sizes)
        for name, values in (("batch_size", each), ("prob", options.prob)):
            if values is not None and len(values) != len(sizes):
                raise ConfigError(f"{name} has {len(values)} entries for {len(sizes)} datasets")
        subsets = [
            SubsetSpec(f"dataset {i}", sizes[i : i + 1], checked(Count, own, "batch_size"))
            for i, own in enumerate(each)
        ]
        batches = [
            float(max(1, draws_in_pass(subset.size, subset.batch_size or 1, options.drop_last)))
            for subset in subsets
        ]
        shares = probabilities(
            {subset.name: weight for subset, weight in zip(subsets, options.prob or batches)}
        )
        rules = options.model_dump(include={"shuffle", "drop_last", "sync_ranks"}) | {
            "batching": "per_subset"
        }
        self._plan_with(rules, subsets, shares, starts_of(sizes))
