"""A process's rank and world size, as they were passed or as torchrun sets them."""

import os

from shardmix.config.model import checked
from shardmix.config.values import Count, Whole
from shardmix.errors import ConfigError


def checked_rank(rank: object, world: object, names: tuple[str, str] = ("rank", "world_size")) -> tuple[int, int]:
    """The rank and the world size as numbers. `names` are what messages call them."""
    rank_name, world_name = names
    own: int = checked(Whole, rank, rank_name)
    size: int = checked(Count, world, world_name)
    if own >= size:
        raise ConfigError(f"{rank_name} must be below {world_name}, got {own} and {size}")
    return own, size


def rank_from_environment() -> tuple[int, int]:
    """The rank and the world size from torchrun's variables, or else 0 and 1."""
    return checked_rank(os.environ.get("RANK") or 0, os.environ.get("WORLD_SIZE") or 1, ("RANK", "WORLD_SIZE"))
