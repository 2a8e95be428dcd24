"""Finds out which rank this process is."""

import os
from typing import Any

import torch.distributed as dist

from shardmix.config.ranks import (
    checked_rank,
    how_to_export_ranks,
    rank_from_environment,
    sign_of_other_tasks,
)
from shardmix.errors import ConfigError
from shardmix.torch.meshes import data_parallel_rank


def _from_process_group() -> tuple[int, int] | None:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


class Ranks:
    """A process's rank and world size.

    Each use looks them up, since a dataset is often made before the process group is.

    Attributes:
        given: The rank and the world size that the user has passed, or those of their mesh.
    """

    def __init__(self, rank: int | None, world_size: int | None, mesh: Any = None) -> None:
        if mesh is not None:
            if (rank, world_size) != (None, None):
                raise ConfigError("pass mesh, or rank and world_size, but not both")
            rank, world_size = data_parallel_rank(mesh)
        if (rank is None) != (world_size is None) and world_size != 1:
            raise ConfigError("pass rank and world_size together, or neither")
        self.given = None if world_size is None else checked_rank(rank or 0, world_size)
        self._inherited: tuple[int, int] | None = None
        self._gave_length_alone = False  # whether len() was answered while no other rank was known

    def __getstate__(self) -> dict[str, object]:
        """Pass the rank on to a spawned worker, which is in no process group."""
        return vars(self) | {"_inherited": _from_process_group() or self._inherited}

    def get(self) -> tuple[int, int]:
        """Return the rank and the world size."""
        return self.given or _from_process_group() or self._inherited or rank_from_environment()

    @property
    def rank(self) -> int:
        return self.get()[0]

    @property
    def world(self) -> int:
        return self.get()[1]

    def world_for_length(self, same_in_any_world: bool = False) -> int:
        """Return the world size for a length that the user may plan with, and remember that.

        Args:
            same_in_any_world: Whether that length stays right if the world size changes.
        """
        world = self.world
        if world == 1 and not same_in_any_world:
            self._gave_length_alone = True
        return world

    def check_start(self) -> None:
        """Refuse to start an iteration if the ranks are not what the user thinks.

        Any process group is up by now.
        """
        if self.given:
            return
        world = self.world
        if world == 1 and (sign := sign_of_other_tasks()):
            raise ConfigError(
                f"{sign} shows several tasks, but this one is rank 0 of 1, so each would read all "
                "the data. To divide it, call torch.distributed.init_process_group before "
                "iterating, or pass rank and world_size, or in each task "
                f"{how_to_export_ranks(sign)}. If each task should read everything, pass "
                "rank=0, world_size=1, or export RANK=0 WORLD_SIZE=1"
            )
        if world > 1 and self._gave_length_alone:
            raise ConfigError(
                f"len() was taken with a world size of 1, which is now {world}, so a schedule that "
                "was made from it has too many steps. Take the length once the process group is "
                "up, or pass rank and world_size"
            )

    def on_one_machine(self) -> bool:
        """Return whether all ranks are known to see the same local files."""
        # Under model parallelism the processes are more than the ranks.
        _, processes = _from_process_group() or self._inherited or rank_from_environment()
        on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE") or 0)
        return self.world == 1 or max(self.world, processes) == on_this_machine
