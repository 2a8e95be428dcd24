"""A process's rank and world size, as they were passed or as torchrun sets them."""

import os

from shardmix.config.model import checked
from shardmix.config.values import Count, Whole
from shardmix.errors import ConfigError

# The variables in which launchers give the number of tasks, each with the one that has a task's own number.
_RANK_VARIABLES = {
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "MV2_COMM_WORLD_SIZE": "MV2_COMM_WORLD_RANK",
    "SLURM_NTASKS": "SLURM_PROCID",
    "WORLD_SIZE": None,
}


def checked_rank(
    rank: object, world: object, names: tuple[str, str] = ("rank", "world_size")
) -> tuple[int, int]:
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
    return checked_rank(
        os.environ["RANK"], os.environ.get("WORLD_SIZE") or 1, ("RANK", "WORLD_SIZE")
    )


def sign_of_other_tasks() -> str | None:
    """A variable, with its value, by which a launcher says that this process is one of several.

    None if RANK and WORLD_SIZE are both set, since they settle the matter.
    """
    if os.environ.get("RANK") and os.environ.get("WORLD_SIZE"):
        return None
    for name in _RANK_VARIABLES:
        tasks = os.environ.get(name, "")
        may_be_batch_script = (
            name == "SLURM_NTASKS" and os.environ.get("SLURM_PROCID", "0") == "0"
        )  # one process
        if tasks.isdecimal() and int(tasks) > 1 and not may_be_batch_script:
            return f"{name}={tasks}"
    return None


def how_to_export_ranks(sign: str) -> str:
    """The shell line that gives a task its rank, under the launcher of a `sign_of_other_tasks`."""
    name = sign.partition("=")[0]
    if rank_name := _RANK_VARIABLES[name]:
        return f"export RANK=${rank_name} WORLD_SIZE=${name}"
    return "export RANK with its number"
