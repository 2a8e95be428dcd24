"""What all samplers share: seeds, epochs, ranks, and settings from a file or a command line."""

import argparse
import os
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import torch
from pydantic import Field
from torch.utils.data import Sampler

from shardmix.config import files
from shardmix.config.model import Model, checked
from shardmix.config.text import parse
from shardmix.config.values import Whole
from shardmix.errors import ConfigError
from shardmix.mixture.opening import config_path
from shardmix.torch.ranks import Ranks


class Options(Model):
    """The settings that every sampler takes."""

    seed: Whole | None = Field(None, description="Decides every shuffle. The same on all ranks.")
    shuffle: bool = Field(True, description="Shuffle each pass.")
    drop_last: bool = Field(False, description="Drop short batches.")


class Seed:
    """A sampler's seed: the one that was given, or one that is drawn now from a generator.

    With neither, it is drawn from torch's global generator. Ranks often seed that differently, and
    would then disagree on the order. So with several ranks it is 0, as in `DistributedSampler`.
    """

    def __init__(self, seed: int | None, generator: torch.Generator | None) -> None:
        if generator is not None and seed is not None:
            raise ConfigError("pass a seed or a generator, not both")
        if generator is not None and not isinstance(generator, torch.Generator):
            raise ConfigError(
                f"generator must be a torch.Generator, got {type(generator).__name__}"
            )
        self._is_explicit = seed is not None or generator is not None
        if seed is None:
            seed = int(torch.empty((), dtype=torch.int64).random_(generator=generator))
        self._value = seed

    def get(self, world_size: int) -> int:
        """Return the seed for a run on `world_size` ranks."""
        return self._value if self._is_explicit or world_size == 1 else 0


class EpochSampler(Sampler[Any]):
    """The base of our samplers. Each iteration is the next epoch, unless `set_epoch` is used.

    A subclass implements `_length` and `_iter_epoch`, and names its settings in `options_model`.
    """

    options_model: ClassVar[type[Options]]

    def __init__(self, options: Options, generator: torch.Generator | None, ranks: Ranks) -> None:
        self._seed = Seed(options.seed, generator)
        self._ranks = ranks
        self._epoch = 0  # of the next iteration

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration. Later iterations count on from it."""
        self._epoch = checked(Whole, epoch, "set_epoch")

    def __len__(self) -> int:
        # This lets `check_start` refuse a run whose world size has changed since.
        self._ranks.world_for_length(self._same_length_in_any_world)
        return self._length()

    def __iter__(self) -> Iterator[Any]:
        # This is a generator, so the epoch advances only when the first item is taken. DataLoader
        # makes an iterator that it discards unused.
        self._ranks.check_start()
        epoch = self._epoch
        self._epoch += 1
        yield from self._iter_epoch(epoch)

    @property
    def _same_length_in_any_world(self) -> bool:
        return False

    def _length(self) -> int:
        """Return how many items this rank gets in the next epoch."""
        raise NotImplementedError

    def _iter_epoch(self, epoch: int) -> Iterator[Any]:
        """Yield this rank's items of an epoch: indices, or batches of them."""
        raise NotImplementedError

    @classmethod
    def from_config(
        cls, config: str | os.PathLike[str] | Mapping[str, Any], **arguments: Any
    ) -> Self:
        """Build the sampler from stored settings.

        Args:
            config: The path of a YAML, JSON or TOML file of settings, or a mapping of them.
            **arguments: The constructor's arguments that give the data, and any settings that
                override those in `config`.

        Example:
            >>> ShardedSampler.from_config({"batch_size": 4, "repeats": 2}, dataset=dataset)
        """
        settings = dict(config) if isinstance(config, Mapping) else files.read(config_path(config))
        try:
            cls.options_model.refuse_unknown(settings)
            return cls(**settings | arguments)
        except (ValueError, TypeError) as error:
            source = cls.__name__ if isinstance(config, Mapping) else config
            raise ConfigError(f"{source}: {error}") from None

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser, prefix: str = "sampler-") -> None:
        """Add a flag for each setting, such as ``--sampler-seed``, and ``--sampler-config FILE``.

        Args:
            parser: The parser that gets the flags. Their values are read as YAML.
            prefix: What each flag starts with, after its two dashes.
        """
        group = parser.add_argument_group(cls.__name__)
        group.add_argument(
            f"--{prefix}config", metavar="FILE", help="A file of these settings. Flags override it."
        )
        for name, field in cls.options_model.model_fields.items():
            flag = f"--{prefix}{name.replace('_', '-')}"
            help_text = (field.description or "").replace("%", "%%")  # argparse formats it with %
            if field.annotation is bool:
                group.add_argument(flag, action=argparse.BooleanOptionalAction, help=help_text)
            else:
                group.add_argument(flag, type=_parse_flag, metavar="VALUE", help=help_text)

    @classmethod
    def from_args(
        cls, args: argparse.Namespace, prefix: str = "sampler-", **arguments: Any
    ) -> Self:
        """Build the sampler from the flags that `add_arguments` has added.

        Args:
            args: The parsed command line.
            prefix: The prefix that `add_arguments` was given.
            **arguments: The constructor's arguments that give the data, and any settings that
                override the flags.

        Example:
            >>> ShardedSampler.add_arguments(parser)
            >>> sampler = ShardedSampler.from_args(parser.parse_args(), dataset=dataset)
        """
        attribute_prefix = prefix.replace("-", "_")
        flags = {}
        for name in cls.options_model.model_fields:
            value = getattr(args, attribute_prefix + name, None)
            if value is not None:
                flags[name] = value
        config_file = getattr(args, f"{attribute_prefix}config", None)
        return cls.from_config(config_file or {}, **flags | arguments)


def _parse_flag(text: str) -> Any:
    try:
        return parse(text.encode(), ".yaml")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def size_of(dataset: Any, argument: str) -> int:
    """Return the length of a dataset, which may be given as a number. Errors name `argument`."""
    is_scalar_array = getattr(dataset, "ndim", None) == 0  # it has a __len__ that raises
    if hasattr(dataset, "__len__") and not is_scalar_array:
        return len(dataset)
    if not hasattr(dataset, "__index__"):
        raise ConfigError(
            f"{argument} must have a length or be an integer, got a {type(dataset).__name__}"
        )
    return checked(Whole, dataset, argument)
