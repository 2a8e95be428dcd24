"""The Mixer: a weighted mix of sharded datasets as one IterableDataset."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Never, NoReturn, Self

from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import IterableDataset

from shardmix.config.decoding import CropName
from shardmix.config.model import checked
from shardmix.config.rules import Rule
from shardmix.config.settings import Settings
from shardmix.config.subset import Subset, keywords_in
from shardmix.config.values import Count, Whole, label
from shardmix.errors import ConfigError, StateError
from shardmix.mixture.holdout import held_out_settings, refuse_other_sides
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.opening import load_settings
from shardmix.mixture.overrides import sample_list
from shardmix.process.decoders import require_extras
from shardmix.process.function_samples import FunctionSamples
from shardmix.process.single_sample import read_sample
from shardmix.report import advice
from shardmix.report.epoch import report
from shardmix.report.field_names import examine_fields
from shardmix.report.merged_samples import refuse_merged_samples
from shardmix.report.render import PlanReport
from shardmix.torch.core import MixerCore
from shardmix.torch.iterator import MixIterator
from shardmix.torch.ranks import Ranks


class Mixer(IterableDataset[Any]):
    """A weighted mix of sharded datasets, as an IterableDataset of whole batches.

    The keywords are the keys of a config file, apart from `rank` and `world_size`. Those from
    `fields` to `length` apply to each subset that does not set them itself. None stands for a
    keyword's default.

    >>> mix = Mixer({"web": Subset("web-{00..99}.tar", weight=3), "art": "art/*.tar"}, 64)
    >>> for batch in Loader(mix, num_workers=4): ...

    Args:
        subsets: The datasets to mix, by name. Each is a subset with its settings, or just its
            shards.
        batch_size: The samples in a batch, on each rank. By default 1, and under by_length as many
            as fit.
        seed: Decides every draw and shuffle. It must be the same on all ranks.
        stop: When an epoch ends: down, up_down, all_exhausted, once, total, never, or {"steps": N}.
            By default up_down for mixed batches, and total for others. {"tokens": "300B"} or
            {"samples": N} is the length of the whole run.
        batching: What may share a batch: all subsets (mixed), one subset (per_subset), or samples
            of one subset that have similar lengths (by_length).
        draws: How subsets are drawn. even keeps each subset's count in every batch within 1 of its
            expectation. Under stop: once, by_rank gives each rank as few subsets as it can.
        holdout: The share of each subset's samples to keep out of training, such as 0.001. With
            {"fraction": 0.001, "by": "json.scene"}, samples with equal values stay on one side.
        temperature: Give each subset that has no weight the weight size^(1/temperature).
        schedule: Changes of weights at known steps, such as [{"step": 1000, "weights": {"web":
            1}}]. In place of step, all stages may have tokens or samples.
        after: A file from Loader.save_used. Each subset's first pass then has only the samples that
            the earlier run had not used.
        drop_last: Drop short batches.
        shuffle: False keeps each subset in stored order.
        shuffle_window: The samples that each lane shuffles together, over all subsets. By default
            about 256 MiB worth.
        repeats: Emit each batch this many times in a row, to neighbouring ranks.
        truncate_repeats: Keep the epoch's length despite repeats, so that it has fewer distinct
            batches.
        scales: Draw a resolution, and with it a batch size, for each step. For example {"base":
            224, "min": 128, "max": 320}.
        fields: The fields to read, and their names in the batch, such as {"image": "jpg;png"}. The
            rest is not read. End one with ? if a subset may lack it.
        decode: True decodes each field by its extension, and a list decodes only those fields. A
            mapping such as {"flac": "audio"} says what kind each field is.
        resize: The size [height, width], or one number for both, that pictures are cropped and
            scaled to, after they are turned upright. {"short": 800, "max": 1333} keeps their shape.
        crop: Which part of a picture is kept: center, random or random_resized. With none, the
            whole picture is stretched.
        flip: The probability of a horizontal flip.
        views: Several crops of each picture, such as {"local": {"count": 8, "resize": 96}}. A
            picture jpg then arrives as jpg.local, with the crops on its first axis.
        transform: A function from a decoded sample to a sample, or its name as module:function.
        length: Under by_length, what gives a sample's length: a stored value such as json.duration,
            or a field of audio, an array or a list.
        exact_resize: Resize with Pillow from the full image, instead of the fast way.
        pad: Pad arrays of unequal first length, and add NAME_lengths to the batch. A mapping such
            as {"labels": -100} also sets what those fields are padded with.
        collate: A function from a list of samples to a batch, or its name as module:function.
        batch_budget: Under by_length, the most that a batch's size times its longest length may be.
        buckets: Under by_length, the number of buckets of each subset, or their upper edges. By
            default 16.
        pack: Fill rows of one length with documents. Give that length, or a mapping such as
            {"length": 2048, "tokenizer": "gpt2"}. batch_size then counts rows.
        too_long: What becomes of a sample that is longer than batch_budget or a packed row: error
            or drop, and for packed tokens also split or truncate. By default error, and split for
            packed tokens.
        no_length: Under by_length or pack, what becomes of a sample that lacks its length or its
            document.
        raw_lengths: Under by_length or pack, count all that is stored: padding, repeated start and
            end tokens, a sound's delay, and any list's entries.
        buffer_bytes: The most bytes of samples that each worker holds, such as "2GiB". It never
            changes the order.
        on_error: substitute replaces a damaged sample with another of its subset.
        max_substitutions: The most samples that on_error: substitute may replace per rank and
            epoch. One more is an error.
        network: Timeouts and retries.
        cache: An optional disk cache for remote shards.
        limits: Sizes past which data is refused.
        sync_ranks: Give all ranks the same subset in a step, where each batch is from one subset.
            By default only under by_length.
        lanes: The number of virtual readers. Setting it makes the order the same on any ranks and
            workers. By default ranks x workers at the first start.
        group_size: The ranks per step that schedule, sync_ranks and scales are planned for. By
            default the world size at the first start.
        rank: This process's rank. By default that of torch.distributed, or else of torchrun's
            variables.
        world_size: The number of ranks. Pass it together with rank, or pass neither.
        mesh: A DeviceMesh, whose data-parallel dimensions then give the rank and the world size.
    """

    core: MixerCore
    """What shardmix's other modules use of a Mixer. It is internal, and may change."""

    # `Settings` is the home of each keyword's meaning. tests/config/test_keywords.py checks that
    # this signature and the docstring agree with it, and prints the text for `Args`.
    def __init__(
        self,
        subsets: Mapping[str, Subset | Mapping[str, Any] | str | os.PathLike[str] | list[str]],
        batch_size: int | None = None,
        *,
        seed: int = 0,
        stop: Rule | Mapping[str, Any] | None = None,
        batching: Literal["mixed", "per_subset", "by_length"] = "mixed",
        draws: Literal["random", "even", "by_rank"] = "random",
        holdout: float | str | Mapping[str, Any] | None = None,
        temperature: float | None = None,
        schedule: Sequence[Mapping[str, Any]] = (),
        after: str | os.PathLike[str] | None = None,
        drop_last: bool = False,
        shuffle: bool = True,
        shuffle_window: int | None = None,
        repeats: int = 1,
        truncate_repeats: bool = False,
        scales: Mapping[str, Any] | None = None,
        fields: Mapping[str, str | Sequence[str]] | Sequence[str] | None = None,
        decode: bool | Sequence[str] | Mapping[str, Any] | None = None,
        resize: int | Sequence[int] | Mapping[str, int] | None = None,
        crop: CropName | Mapping[str, Any] | None = None,
        flip: float | None = None,
        views: Mapping[str, Mapping[str, Any]] | None = None,
        transform: Callable[[dict[str, Any]], dict[str, Any]] | str | None = None,
        length: str | None = None,
        exact_resize: bool = False,
        pad: bool | Mapping[str, float] = False,
        collate: Callable[[list[dict[str, Any]]], Any] | str | None = None,
        batch_budget: float | None = None,
        buckets: int | Sequence[float] | None = None,
        pack: int | Mapping[str, Any] | None = None,
        too_long: Literal["error", "split", "truncate", "drop"] | None = None,
        no_length: Literal["error", "drop"] = "error",
        raw_lengths: bool = False,
        buffer_bytes: int | str = "512MiB",
        on_error: Literal["raise", "substitute"] = "raise",
        max_substitutions: int = 1000,
        network: Mapping[str, float] | None = None,
        cache: Mapping[str, Any] | None = None,
        limits: Mapping[str, int | str] | None = None,
        sync_ranks: bool | None = None,
        lanes: int | None = None,
        group_size: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        mesh: DeviceMesh | None = None,
        **unknown: Never,
    ) -> None:
        keywords = keywords_in(locals())
        del keywords["rank"], keywords["world_size"], keywords["mesh"]
        if not isinstance(subsets, Mapping):
            raise ConfigError(
                'subsets must map names to subsets, as in {"web": Subset(...)}. For a file, use '
                "from_config"
            )
        self.core = _open(checked(Settings, keywords), Ranks(rank, world_size, mesh))

    @classmethod
    def from_config(
        cls,
        path: str | os.PathLike[str],
        *,
        rank: int | None = None,
        world_size: int | None = None,
        mesh: DeviceMesh | None = None,
        **overrides: Any,
    ) -> Self:
        """Build a mix from a config file.

        Args:
            path: A YAML, JSON or TOML file.
            rank: As for `Mixer`.
            world_size: As for `Mixer`.
            mesh: As for `Mixer`.
            **overrides: Keywords of `Mixer`. Each replaces that top-level key of the file.
        """
        mixer = cls.__new__(cls)
        mixer.core = _open(load_settings(path, overrides), Ranks(rank, world_size, mesh))
        return mixer

    def holdout(
        self, *, rank: int | None = None, world_size: int | None = None, **overrides: Any
    ) -> Self:
        """Build the mix of just the samples that the setting `holdout` keeps out of this one.

        It gives each of them once, and has this mix's other settings, less those that only shape a
        training run, such as weights and repeats. Calls such as `update_indices` do not carry over.

        >>> evaluation = Loader(mix.holdout(batch_size=256))

        Args:
            rank: As for `Mixer`. By default that of this mix.
            world_size: As for `Mixer`. By default that of this mix.
            **overrides: Keywords of `Mixer`, apart from `subsets` and `holdout`.
        """
        if rank is None and world_size is None and self.core.ranks.given:
            rank, world_size = self.core.ranks.given
        settings = held_out_settings(self.core.mixture.settings, overrides)
        mixer = type(self).__new__(type(self))
        mixer.core = _open(settings, Ranks(rank, world_size), parent=self.core.mixture)
        refuse_other_sides(self.core.mixture.divisions, mixer.core.mixture.divisions)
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

    def get(self, subset: str, key: str | int, *, url: str | None = None) -> dict[str, Any]:
        """Return one stored sample, even if `where` or `holdout` leaves it out.

        It has the fields that the mix reads, decoded as the mix decodes them. Pictures are resized
        and cropped at the centre, and never flipped. No transform is run, and nothing is padded,
        tokenized or substituted.

        Args:
            subset: The subset's name.
            key: The sample's ``__key__``.
            url: The sample's ``__url__``. Only that shard is then searched. It is needed if several
                samples have the key.
        """
        address = None if url is None else str(url)
        return read_sample(self.core.mixture, label(subset), label(key), address)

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


def _open(settings: Settings, ranks: Ranks, parent: Mixture | None = None) -> MixerCore:
    """Find and check the data that some settings name, and show any advice on it."""
    require_extras(settings)
    mixture = Mixture.open(
        settings, examine_fields, FunctionSamples, parent.opener if parent else None
    )
    core = MixerCore(mixture, ranks)
    refuse_merged_samples(mixture)
    rank, world = ranks.get()
    # This also refuses an epoch of no steps, and builds the draw table.
    state = core.new_run.state(world)
    state.check_caps(world)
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
