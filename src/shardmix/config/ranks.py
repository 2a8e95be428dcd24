"""Reads a process's rank and world size from arguments, or from its launcher's variables."""

import os

from shardmix.config.model import checked
from shardmix.config.values import Count, Whole
from shardmix.errors import ConfigError

# For each launcher, the variable with the number of tasks and the variable with this task's rank.
_LAUNCHER_VARIABLES = {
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
    """Validate a rank and a world size, and return them as integers.

    Args:
        rank: The rank, as a number or as text.
        world: The world size, likewise.
        names: What error messages call the two.
    """
    rank_name, world_name = names
    rank_number: int = checked(Whole, rank, rank_name)
    world_size: int = checked(Count, world, world_name)
    if rank_number >= world_size:
        raise ConfigError(
            f"{rank_name} must be below {world_name}, got {rank_number} and {world_size}"
        )
    return rank_number, world_size


def rank_from_environment() -> tuple[int, int]:
    """Return the rank and the world size from torchrun's variables, or else 0 and 1.

    WORLD_SIZE without RANK is ignored. Lightning sets it for all ranks but the first, and all must
    come to the same answer.
    """
    rank = os.environ.get("RANK")
    if not rank:
        return 0, 1
    world_size = os.environ.get("WORLD_SIZE") or 1
    return checked_rank(rank, world_size, ("RANK", "WORLD_SIZE"))


def sign_of_other_tasks() -> str | None:
    """Return a launcher's variable, as ``NAME=value``, that says this process is one of several.

    Return None if there is none, or if RANK and WORLD_SIZE are both set, since they then decide.
    """
    if os.environ.get("RANK") and os.environ.get("WORLD_SIZE"):
        return None
    for variable in _LAUNCHER_VARIABLES:
        # A Slurm batch script is one process, although it sees the whole job's number of tasks.
        if variable == "SLURM_NTASKS" and os.environ.get("SLURM_PROCID", "0") == "0":
            continue
        tasks = os.environ.get(variable, "")
        if tasks.isdecimal() and int(tasks) > 1:
            return f"{variable}={tasks}"
    return None


def how_to_export_ranks(sign: str) -> str:
    """Return the shell line that gives each task its rank, given a `sign_of_other_tasks`."""
    size_variable = sign.partition("=")[0]
    if rank_variable := _LAUNCHER_VARIABLES[size_variable]:
        return f"export RANK=${rank_variable} WORLD_SIZE=${size_variable}"
    return "export RANK with its number"
