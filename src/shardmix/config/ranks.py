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
    """The rank and the world size from torchrun's variables, or else 0 and 1.

    A lone WORLD_SIZE counts for nothing. Lightning gives it to all ranks but the first, and they must agree.
    """
    if not os.environ.get("RANK"):
        return 0, 1
    return checked_rank(os.environ["RANK"], os.environ.get("WORLD_SIZE") or 1, ("RANK", "WORLD_SIZE"))


def sign_of_other_tasks() -> str | None:
    """A variable, with its value, by which a launcher says that this process is one of several."""
    names = ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "WORLD_SIZE"]
    if os.environ.get("SLURM_PROCID", "0") != "0":  # a batch script has this too, and is one process
        names.append("SLURM_NTASKS")
    values = {name: os.environ.get(name, "") for name in names}
    return next((f"{name}={value}" for name, value in values.items() if value.isdecimal() and int(value) > 1), None)
