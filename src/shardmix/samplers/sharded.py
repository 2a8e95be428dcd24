"""A distributed sampler with node sharding, repeated augmentation and multi-scale batches."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from shardmix.config.model import checked
from shardmix.config.rules import Scales
from shardmix.config.values import Count
from shardmix.errors import ConfigError
from shardmix.mixture.plan_rules import scales_of_epoch
from shardmix.plan.draw_table import scale_draws
from shardmix.plan.randomness import frozen_rng, key_of
from shardmix.plan.scales import Scale
from shardmix.plan.shuffle import whole_pass
from shardmix.samplers.base import EpochSampler, Options, size_of
from shardmix.torch.ranks import Ranks
from shardmix.util.arrays import Ints, ceil_div, starts_of


class _ShardedOptions(Options):
    """The settings of a `ShardedSampler`."""

    batch_size: Count | None = None
    """Yield batches of this size per rank, instead of single indices."""
    repeats: Count = 1
    """Yield each sample this many times in a row, to neighbouring ranks."""
    truncate_repeats: bool = False
    """Keep the epoch's length despite repeats."""
    node_sharding: bool = False
    """Keep each node to one contiguous part of the data."""
    ranks_per_node: Count | None = None
    """For node sharding. By default torchrun's LOCAL_WORLD_SIZE."""
    scales: Scales | None = None
    """Multi-scale batches, such as {base: 224, min: 160, max: 320}."""
    evaluation: bool = False
    """Neither shuffle nor repeat, and use the base size."""


class _RankShare(NamedTuple):
    """The part of the data that one rank reads. Without node sharding, all ranks are one node."""

    local_rank: int  # among the ranks of its node
    ranks_per_node: int
    node_start: int  # where the node's contiguous part of the samples starts
    node_size: int  # the samples in that part
    length: int  # the indices that each rank yields in an epoch, with repeats and padding


class ShardedSampler(EpochSampler):
    """A `DistributedSampler` with node sharding, repeated augmentation and multi-scale batches.

    The ranks stride over one order of the data, which is padded with its first samples so that all
    get equally many.

    Args:
        dataset: The dataset, or its length.
        batch_size: With one, the sampler yields batches and is DataLoader's `batch_sampler`.
            Without, it yields single indices and is DataLoader's `sampler`.
        generator: The source of the seed, in place of `seed`.
        rank: This process's rank. By default it comes from the process group or the environment.
        world_size: The number of ranks. Pass it together with `rank`.
        **settings: `seed`, `shuffle` and `drop_last` as usual, and these:

            - `repeats`: Yield each sample this many times in a row, to neighbouring ranks.
            - `truncate_repeats`: Keep the epoch's length despite the repeats.
            - `node_sharding`: Keep each node to one contiguous part of the data.
            - `ranks_per_node`: The ranks on a node. By default it is torchrun's LOCAL_WORLD_SIZE.
            - `scales`: Multi-scale batches, such as ``{"base": 224, "min": 160, "max": 320}``. The
              dataset is then indexed with ``(index, (height, width))``.
            - `evaluation`: Neither shuffle nor repeat, and use the base size of `scales`.

    Example:
        >>> loader = DataLoader(dataset, batch_sampler=ShardedSampler(dataset, 64, repeats=3))
    """

    options_model = _ShardedOptions

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        generator: torch.Generator | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        **settings: Any,
    ) -> None:
        options: _ShardedOptions = checked(_ShardedOptions, {"batch_size": batch_size, **settings})
        if options.batch_size is None and (options.scales or options.drop_last):
            raise ConfigError("scales and drop_last need a batch_size")
        if options.ranks_per_node and not options.node_sharding:
            raise ConfigError("ranks_per_node needs node_sharding")
        if options.evaluation:
            options = options.model_copy(update={"shuffle": False, "repeats": 1})
        super().__init__(options, generator, Ranks(rank, world_size))
        self.batch_size = options.batch_size
        self._options = options
        self._dataset_size = size_of(dataset, "dataset")
        self._indices: Ints | None = None  # from `update_indices`
        self._refuse_empty_epoch()

    def update_indices(self, indices: Iterable[int] | None) -> None:
        """Use only some of the samples, from the next epoch on. Call this on every rank.

        Args:
            indices: The dataset indices to use, or None to use all again.
        """
        previous = self._indices
        self._indices = None if indices is None else self._checked_indices(indices)
        try:
            self._refuse_empty_epoch()
        except ConfigError:
            self._indices = previous
            raise

    def update_scales(
        self,
        min_size: int | tuple[int, int] | None = None,
        max_size: int | tuple[int, int] | None = None,
    ) -> None:
        """Change the bounds of `scales` from the next epoch on, in place of any updates it lists.

        Args:
            min_size: The smallest size, as one side or as (height, width). None keeps it.
            max_size: The largest size, in the same form.
        """
        if self._options.scales is None:
            raise ConfigError("update_scales needs a sampler with scales")
        scales = self._options.scales.within(min_size, max_size)
        self._options = self._options.model_copy(update={"scales": scales})

    @property
    def padding(self) -> int:
        """How many of this rank's last samples are padding, which metrics should leave out."""
        share = self._share()
        yielded = share.length
        if self._options.drop_last:
            bounds, _ = self._batches(self._epoch, share.length)
            yielded = int(bounds[-1])
        node_length = self._with_repeats(share.node_size)
        real = len(range(share.local_rank, node_length, share.ranks_per_node))
        return max(0, yielded - real)

    def _length(self) -> int:
        samples = self._share().length
        if self.batch_size is None:
            return samples
        _, scales = self._batches(self._epoch, samples)
        return len(scales)

    def _iter_epoch(self, epoch: int) -> Iterator[Any]:
        is_multi_scale = bool(self._options.scales)
        indices = self._rank_indices(epoch)
        if self.batch_size is None:
            yield from indices.tolist()
            return
        bounds, scales = self._batches(epoch, len(indices))
        for start, stop, scale in zip(bounds.tolist(), bounds[1:].tolist(), scales):
            batch = indices[start:stop].tolist()
            yield [(index, scale.size) for index in batch] if is_multi_scale else batch

    def _rank_indices(self, epoch: int) -> Ints:
        """Return this rank's dataset indices for an epoch, in order."""
        share = self._share()
        positions = share.local_rank + share.ranks_per_node * np.arange(share.length)
        positions %= self._with_repeats(share.node_size)  # the padding wraps around to the start
        positions //= self._options.repeats  # so neighbouring positions give the same sample
        if self._options.shuffle:
            key = key_of(self._seed.get(self._ranks.world), epoch, share.node_start)
            sizes = np.full(share.length, share.node_size)
            positions = whole_pass(positions, sizes, np.full(share.length, key, np.uint64))
        positions = share.node_start + positions
        return positions if self._indices is None else self._indices[positions]

    def _batches(self, epoch: int, samples: int) -> tuple[Ints, list[Scale]]:
        """Cut a rank's samples into batches, in the same way on all ranks.

        Returns the start of each batch followed by the end of the last, and each batch's scale.
        """
        scales = self._scales(epoch)
        batch_sizes = np.array([scale.batch_size for scale in scales])
        seed = self._seed.get(self._ranks.world)
        max_steps = ceil_div(samples, int(batch_sizes.min()))
        scale_of_step = scale_draws(max_steps, len(scales), frozen_rng(key_of(seed, "scales")))
        bounds = starts_of(batch_sizes[scale_of_step])
        if self._options.drop_last:
            steps = int(bounds.searchsorted(samples, "right")) - 1
        else:
            steps = int(bounds.searchsorted(samples))
        scale_of_step = scale_of_step[:steps]
        if len(scales) > 1 and steps:
            # Each epoch reorders the same steps, so that its length stays. The last may be short.
            frozen_rng(key_of(seed, epoch)).shuffle(scale_of_step[:-1])
        bounds = np.minimum(starts_of(batch_sizes[scale_of_step]), samples)
        return bounds, [scales[number] for number in scale_of_step.tolist()]

    def _scales(self, epoch: int) -> tuple[Scale, ...]:
        """Return an epoch's image sizes and their batch sizes. Without `scales` there is one."""
        options = self._options
        batch_size = options.batch_size or 1
        if not options.scales:
            return (Scale(0, 0, batch_size),)
        return scales_of_epoch(options.scales, batch_size, options.evaluation, epoch)

    def _share(self) -> _RankShare:
        rank, world_size = self._ranks.get()
        ranks_per_node = self._ranks_per_node(world_size)
        nodes = world_size // ranks_per_node
        samples = self._dataset_size if self._indices is None else len(self._indices)
        if samples < nodes:
            raise ConfigError(
                f"there are {samples} samples, and each of the {nodes} nodes needs at least one"
            )
        node, local_rank = divmod(rank, ranks_per_node)
        smallest, remainder = divmod(samples, nodes)  # the first nodes get one more each
        largest = ceil_div(samples, nodes)
        return _RankShare(
            local_rank=local_rank,
            ranks_per_node=ranks_per_node,
            node_start=node * smallest + min(node, remainder),
            node_size=largest if node < remainder else smallest,
            length=ceil_div(self._with_repeats(largest), ranks_per_node),
        )

    def _ranks_per_node(self, world_size: int) -> int:
        if not self._options.node_sharding:
            return world_size
        given = self._options.ranks_per_node or os.environ.get("LOCAL_WORLD_SIZE")
        if not given and world_size == 1:
            return 1
        if not given:
            raise ConfigError(
                "node_sharding needs ranks_per_node, since LOCAL_WORLD_SIZE is not set"
            )
        ranks_per_node: int = checked(Count, given, "LOCAL_WORLD_SIZE")
        if world_size % ranks_per_node:
            raise ConfigError(
                f"node_sharding needs ranks_per_node to divide the world size {world_size}, "
                f"got {ranks_per_node}"
            )
        return ranks_per_node

    def _with_repeats(self, samples: int) -> int:
        """Return how many indices are yielded for so many samples."""
        return samples if self._options.truncate_repeats else samples * self._options.repeats

    def _checked_indices(self, indices: Iterable[int]) -> Ints:
        array = np.array(indices.tolist() if hasattr(indices, "tolist") else list(indices))
        if not array.size:
            raise ConfigError("update_indices needs at least one index")
        is_list_of_ints = array.ndim == 1 and array.dtype.kind == "i"
        if not is_list_of_ints or array.min() < 0 or array.max() >= self._dataset_size:
            raise ConfigError(
                f"update_indices takes a list of integers from 0 to {self._dataset_size - 1}"
            )
        return array

    def _refuse_empty_epoch(self) -> None:
        if not self._length():
            raise ConfigError(
                f"an epoch has no steps: each rank has {self._share().length} samples, "
                "which is less than a batch, and drop_last drops them"
            )
