"""Which rank this process is."""

import os

import torch.distributed as dist

from shardmix.config.ranks import checked_rank, rank_from_environment
from shardmix.errors import ConfigError


def _from_process_group() -> tuple[int, int] | None:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None


class Ranks:
    """A process's rank and world size. Each use looks them up, as a dataset is often made before the process group."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        if (rank is None) != (world_size is None) and world_size != 1:
            raise ConfigError("pass rank and world_size together, or neither")
        self._given = None if world_size is None else checked_rank(rank or 0, world_size)
        self._inherited: tuple[int, int] | None = None

    def __getstate__(self) -> dict[str, object]:
        """A spawned worker is in no process group, so it is told its parent's place."""
        return {"_given": self._given, "_inherited": _from_process_group() or self._inherited}

    def get(self) -> tuple[int, int]:
        """The rank and the world size."""
        return self._given or _from_process_group() or self._inherited or rank_from_environment()

    @property
    def rank(self) -> int:
        return self.get()[0]

    @property
    def world(self) -> int:
        return self.get()[1]

    def on_one_machine(self) -> bool:
        """Whether all ranks are known to see the same local files."""
        return self.world in (1, int(os.environ.get("LOCAL_WORLD_SIZE") or 0))
