"""The Mixer: a weighted mix of sharded datasets as one IterableDataset."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn, Self

from torch.utils.data import IterableDataset

from shardmix.config.model import checked
from shardmix.config.settings import Settings
from shardmix.config.subset import Subset
from shardmix.config.values import Count, Whole, label
from shardmix.errors import ConfigError, StateError
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.opening import load_settings
from shardmix.mixture.overrides import sample_list
from shardmix.process.decoders import require_extras
from shardmix.report import advice
from shardmix.report.epoch import report
from shardmix.report.field_names import examine_fields
from shardmix.report.merged_samples import refuse_merged_samples
from shardmix.report.render import PlanReport
from shardmix.torch.core import MixerCore
from shardmix.torch.iterator import MixIterator
from shardmix.torch.ranks import Ranks


class Mixer(IterableDataset[Any]):
    """A weighted mix of tar, Parquet or JSON Lines shards, as an IterableDataset of whole batches.

    `subsets` maps names to `Subset`s, or to their shards. The other keywords are the keys of a config, which
    docs/config.md lists. `rank` and `world_size` default to torch.distributed, then to torchrun's variables.

    >>> mix = Mixer({"web": Subset("web-{00..99}.tar", weight=3), "art": "art/*.tar"}, batch_size=64)
    >>> for batch in Loader(mix, num_workers=4): ...
    """

    core: MixerCore
    """What shardmix's other modules use of a Mixer. It is internal, and may change."""

    def __init__(
        self,
        subsets: Mapping[str, Subset | Mapping[str, Any] | str | os.PathLike[str] | list[str]],
        batch_size: int | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(subsets, Mapping):
            raise ConfigError(
                'subsets must map names to subsets, as in {"web": Subset(...)}. For a file, use from_config'
            )
        self.core = _open(
            checked(Settings, {"subsets": subsets, "batch_size": batch_size, **settings}),
            Ranks(rank, world_size),
        )

    @classmethod
    def from_config(
        cls,
        path: str | os.PathLike[str],
        *,
        rank: int | None = None,
        world_size: int | None = None,
        **overrides: Any,
    ) -> Self:
        """Build a mix from a YAML, JSON or TOML file. Each override replaces a top-level key."""
        mixer = cls.__new__(cls)
        mixer.core = _open(load_settings(path, overrides), Ranks(rank, world_size))
        return mixer

    def __copy__(self) -> Self:
        """Return a Mixer of the same data, whose epoch and overrides change independently."""
        mixer = type(self).__new__(type(self))
        vars(mixer).update(vars(self), core=copy.copy(self.core))
        return mixer

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that iterating gives.

        A `Loader` moves on to the next epoch by itself, but a stock DataLoader needs this call.
        """
        self.core.set_epoch(checked(Whole, epoch, "set_epoch"))

    def set_weights(self, weights: Mapping[str, float | str]) -> None:
        """Change some weights from the next epoch on, in place of any schedule.

        Call it on every rank. Every subset then starts its next pass. `Loader.reweight` acts from
        the next step instead, and keeps the passes.

        Args:
            weights: By subset, a number or a fixed share such as "25%". Others keep their weights.
        """
        self.core.override(
            "set_weights", lambda overrides: overrides.with_weights(weights, "set_weights")
        )

    def update_indices(self, subset: str, samples: Iterable[str] | Iterable[int] | None) -> None:
        """Keep only some samples of a subset from the next epoch on. Call it on every rank.

        Args:
            subset: The subset's name.
            samples: Keys, or indices in stored order. None goes back to the configured subset.
        """
        settings = self.core.mixture.settings
        listed = None if samples is None else sample_list(samples)
        self.core.override(
            "update_indices",
            lambda overrides: overrides.with_samples(settings, label(subset), listed),
        )

    def update_scales(
        self,
        min_size: int | tuple[int, int] | None = None,
        max_size: int | tuple[int, int] | None = None,
    ) -> None:
        """Change the bounds of `scales` from the next epoch on, in place of any listed updates.

        A bound that is left out stays as it was last passed, or else as the config starts.

        Args:
            min_size: The smallest size, as one side or as (height, width).
            max_size: The largest size, in the same form.
        """
        settings = self.core.mixture.settings
        self.core.override(
            "update_scales", lambda overrides: overrides.with_bounds(settings, min_size, max_size)
        )

    def plan(self, world_size: int | None = None, workers: int = 0) -> PlanReport:
        """Return the shares, epoch length, coverage, memory, kinds and warnings of the mix.

        No sample is read for this. The result is a dict, which prints as a table.

        Args:
            world_size: The number of ranks to plan for. By default the present one.
            workers: The number of workers on each rank.
        """
        world: int = checked(Count | None, world_size, "world_size") or self.core.ranks.world
        workers = checked(Whole, workers, "workers")
        return report(self.core.new_run.state(world, workers), world, workers)

    def samples(self) -> IterableDataset[dict[str, Any]]:
        """Return a dataset of the same samples, one at a time. Workers interleave them."""
        return _Samples(self)

    def __len__(self) -> int:
        """Return the exact number of this rank's batches in a whole epoch."""
        return self.core.epoch_length(self.core.epoch_start())

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return MixIterator(self.core, collated=True)

    def state_dict(self) -> NoReturn:
        """Raise a StateError, since only a `Loader` knows the position."""
        # StatefulDataLoader asks the iterator instead, as long as there is no load_state_dict here.
        raise StateError(
            "a Mixer cannot tell what was consumed, because workers run ahead. Use shardmix.Loader "
            "and its state_dict()"
        )


def _open(settings: Settings, ranks: Ranks) -> MixerCore:
    """Find and check the data that some settings name, and show any advice on it."""
    require_extras(settings)
    mixture = Mixture.open(settings, examine_fields)
    core = MixerCore(mixture, ranks)
    refuse_merged_samples(mixture)
    rank, world = ranks.get()
    state = core.new_run.state(
        world
    )  # this refuses an epoch of no steps, and builds the draw table
    advice.show(advice.about_new_run(state), rank, world)
    return core


class _Samples(IterableDataset[dict[str, Any]]):
    """What `Mixer.samples` returns."""

    def __init__(self, mixer: Mixer) -> None:
        self._mixer = mixer

    def set_epoch(self, epoch: int) -> None:
        self._mixer.set_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        batches = MixIterator(self._mixer.core, collated=False)
        return (sample for samples in batches for sample in samples)
