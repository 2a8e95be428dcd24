"""A distributed sampler with node sharding, repeated augmentation and multi-scale batches."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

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


class ShardedSampler(EpochSampler):
    """Ranks stride over one order of the data, padded by its first samples so that all get equally many.

    Without a `batch_size` it yields indices, as DataLoader's `sampler`. With one it yields batches, as its
    `batch_sampler`. With `scales`, each item is ``(index, (height, width))``. docs/sampling.md lists the settings.
    """

    _Options = _ShardedOptions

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
        self._options, self._size, self.batch_size = (
            options,
            size_of(dataset, "dataset"),
            options.batch_size,
        )
        self._indices: Ints | None = None
        self._refuse_empty()

    def update_indices(self, indices: Iterable[int] | None) -> None:
        """Keep to these indices from the next epoch on, or to all again with None. Call it on every rank."""
        chosen = None
        if indices is not None:
            chosen = np.array(indices.tolist() if hasattr(indices, "tolist") else list(indices))
            if (
                chosen.ndim != 1
                or chosen.dtype.kind != "i"
                or not 0 <= chosen.min() <= chosen.max() < self._size
            ):
                raise ConfigError(
                    f"update_indices takes a list that is not empty, of indices from 0 to {self._size - 1}"
                )
        earlier, self._indices = self._indices, chosen
        try:
            self._refuse_empty()
        except ConfigError:
            self._indices = earlier
            raise

    def update_scales(
        self,
        min_size: int | tuple[int, int] | None = None,
        max_size: int | tuple[int, int] | None = None,
    ) -> None:
        """Change the bounds of `scales` from the next epoch on, in place of any listed updates."""
        if self._options.scales is None:
            raise ConfigError("update_scales needs a sampler with scales")
        self._options = self._options.model_copy(
            update={"scales": self._options.scales.within(min_size, max_size)}
        )

    @property
    def padding(self) -> int:
        """How many of this rank's last samples are padding, to leave out of metrics."""
        turn, ranks, start, stop, length = self._share()
        yielded = (
            int(self._batches(self._epoch, length)[0][-1]) if self._options.drop_last else length
        )
        return max(0, yielded - len(range(turn, self._emitted(stop - start), ranks)))

    def _refuse_empty(self) -> None:
        if not self._length():
            raise ConfigError(
                f"an epoch has no steps: each rank has {self._share()[4]} samples, and drop_last drops them"
            )

    def _emitted(self, samples: int) -> int:
        return samples * (1 if self._options.truncate_repeats else self._options.repeats)

    def _share(self) -> tuple[int, int, int, int, int]:
        """This rank's turn among the ranks of its node, their number, the node's part, and the samples per rank."""
        rank, ranks = self._ranks.get()
        size, nodes = self._size if self._indices is None else len(self._indices), 1
        if self._options.node_sharding:
            given = (
                self._options.ranks_per_node
                or os.environ.get("LOCAL_WORLD_SIZE")
                or (1 if ranks == 1 else None)
            )
            if given is None or ranks % checked(Count, given, "LOCAL_WORLD_SIZE"):
                raise ConfigError(
                    f"node_sharding needs ranks_per_node to divide the world size {ranks}, got {given}"
                )
            nodes, ranks = ranks // int(given), int(given)
        if size < nodes:
            raise ConfigError(
                f"there are {size} samples, and each of the {nodes} nodes needs at least one"
            )
        node, turn = divmod(rank, ranks)
        edges = starts_of(size // nodes + (np.arange(nodes) < size % nodes)).tolist()
        return turn, ranks, edges[node], edges[node + 1], ceil_div(self._emitted(edges[1]), ranks)

    def _batches(self, epoch: int, length: int) -> tuple[Ints, list[Scale]]:
        """Where the batches start and end among a rank's samples, and their scales. The same on all ranks."""
        options, batch_size = self._options, self._options.batch_size or 1
        table: tuple[Scale, ...] = (Scale(0, 0, batch_size),)
        if options.scales:
            table = scales_of_epoch(options.scales, batch_size, options.evaluation, epoch)
        sizes = np.array([scale.batch_size for scale in table])
        seed = self._seed.get(self._ranks.world)
        drawn = scale_draws(
            ceil_div(length, int(sizes.min())), len(table), frozen_rng(key_of(seed, "scales"))
        )
        bounds = starts_of(sizes[drawn])
        steps = (
            int(bounds.searchsorted(length, "right")) - 1
            if options.drop_last
            else int(bounds.searchsorted(length))
        )
        if len(table) > 1 and steps:  # the same steps in a new order, so that the length stays
            frozen_rng(key_of(seed, epoch)).shuffle(drawn[: steps - 1])
        return np.minimum(starts_of(sizes[drawn[:steps]]), length), [
            table[number] for number in drawn[:steps].tolist()
        ]

    def _length(self) -> int:
        length = self._share()[4]
        return length if self.batch_size is None else len(self._batches(self._epoch, length)[1])

    def _items(self, epoch: int) -> Iterator[Any]:
        options, (turn, ranks, start, stop, length) = self._options, self._share()
        places = (turn + ranks * np.arange(length)) % self._emitted(stop - start) // options.repeats
        if options.shuffle:
            key = key_of(self._seed.get(self._ranks.world), epoch, start)
            places = whole_pass(
                places, np.full(length, stop - start), np.full(length, key, np.uint64)
            )
        indices = start + places if self._indices is None else self._indices[start + places]
        if self.batch_size is None:
            yield from indices.tolist()
            return
        bounds, scales = self._batches(epoch, length)
        for first, last, scale in zip(bounds.tolist(), bounds[1:].tolist(), scales):
            batch = indices[first:last].tolist()
            yield [(index, scale.size) for index in batch] if options.scales else batch
