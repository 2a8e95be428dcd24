"""What the samplers share: seeds, epochs, ranks, and settings from a config or a command line."""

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
    """A given seed, or one drawn now from a generator.

    Ranks often seed torch's own generator differently, and would then disagree on the order. So with several ranks
    and nothing given, the seed is 0, as it is for torch's DistributedSampler.
    """

    def __init__(self, seed: int | None, generator: torch.Generator | None) -> None:
        if generator is not None and (
            seed is not None or not isinstance(generator, torch.Generator)
        ):
            raise ConfigError("pass either a seed or a torch.Generator as generator")
        self._given = seed is not None or generator is not None
        self._value = (
            int(torch.empty((), dtype=torch.int64).random_(generator=generator))
            if seed is None
            else seed
        )

    def get(self, world: int) -> int:
        return self._value if self._given or world == 1 else 0


class EpochSampler(Sampler[Any]):
    """Each iteration is the next epoch, unless `set_epoch` says which."""

    _Options: ClassVar[type[Options]]

    def __init__(self, options: Options, generator: torch.Generator | None, ranks: Ranks) -> None:
        self._seed, self._ranks, self._epoch = Seed(options.seed, generator), ranks, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = checked(Whole, epoch, "set_epoch")

    def __len__(self) -> int:
        self._ranks.world_for_length(self._same_length_in_any_world)
        return self._length()

    @property
    def _same_length_in_any_world(self) -> bool:
        return False

    def _length(self) -> int:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that the epoch moves only when it is used: DataLoader makes an iterator and discards it.
        self._ranks.check_start()
        self._epoch += 1
        yield from self._items(self._epoch - 1)

    def _items(self, epoch: int) -> Iterator[Any]:
        raise NotImplementedError

    @classmethod
    def from_config(
        cls, config: str | os.PathLike[str] | Mapping[str, Any], **arguments: Any
    ) -> Self:
        """Build the sampler from a YAML, JSON or TOML file of its settings, or a mapping of them.

        `arguments` give the data, by the constructor's names, and override settings.
        """
        settings = dict(config) if isinstance(config, Mapping) else files.read(config_path(config))
        try:
            cls._Options.refuse_unknown(settings)
            return cls(**settings | arguments)
        except (ValueError, TypeError) as error:
            raise ConfigError(
                f"{cls.__name__ if isinstance(config, Mapping) else config}: {error}"
            ) from None

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser, prefix: str = "sampler-") -> None:
        """Add a flag for each setting, such as --sampler-batch-size, and --sampler-config for a file of them."""
        group = parser.add_argument_group(cls.__name__)
        group.add_argument(
            f"--{prefix}config", metavar="FILE", help="A file of these settings. Flags override it."
        )
        for name, field in cls._Options.model_fields.items():
            flag, text = (
                f"--{prefix}{name.replace('_', '-')}",
                (field.description or "").replace("%", "%%"),
            )
            if field.annotation is bool:
                group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
            else:
                group.add_argument(flag, type=_yaml_value, metavar="VALUE", help=text)

    @classmethod
    def from_args(
        cls, args: argparse.Namespace, prefix: str = "sampler-", **arguments: Any
    ) -> Self:
        """Build the sampler from the flags of `add_arguments`. `arguments` are as for `from_config`."""
        start = prefix.replace("-", "_")
        flags = {name: getattr(args, start + name, None) for name in cls._Options.model_fields}
        given = {name: value for name, value in flags.items() if value is not None}
        return cls.from_config(getattr(args, f"{start}config", None) or {}, **given | arguments)


def _yaml_value(text: str) -> Any:
    try:
        return parse(text.encode(), ".yaml")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def size_of(data: Any, name: str) -> int:
    """The length of a dataset, which may also be given as a number."""
    if hasattr(data, "__len__") and getattr(data, "ndim", None) != 0:
        return len(data)
    if not hasattr(data, "__index__"):
        raise ConfigError(
            f"{name} must have a length or be one, and a {type(data).__name__} has none"
        )
    return checked(Whole, data, name)
