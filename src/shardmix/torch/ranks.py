"""Which rank this process is."""

import os

import torch.distributed as dist

from shardmix.config.model import checked
from shardmix.config.values import Count, Whole
from shardmix.errors import ConfigError


def from_group() -> tuple[int, int] | None:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None


class Ranks:
    """Looked up at each use, because a dataset is often made before the process group is."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        if (rank is None) != (world_size is None) and world_size != 1:
            raise ConfigError("pass rank and world_size together, or neither")
        self._given = None if world_size is None else self._checked(rank or 0, world_size, "rank", "world_size")
        self._inherited: tuple[int, int] | None = None

    def __getstate__(self) -> dict[str, object]:
        """A spawned worker is in no process group, so it is told its parent's place."""
        return {"_given": self._given, "_inherited": from_group() or self._inherited}

    def get(self) -> tuple[int, int]:
        """The rank and the world size."""
        variables = os.environ.get("RANK") or 0, os.environ.get("WORLD_SIZE") or 1
        return self._given or from_group() or self._inherited or self._checked(*variables, "RANK", "WORLD_SIZE")

    def on_one_machine(self) -> bool:
        """Whether all ranks are known to see the same local files."""
        return self.get()[1] in (1, int(os.environ.get("LOCAL_WORLD_SIZE") or 0))

    @staticmethod
    def _checked(rank: object, world: object, rank_name: str, world_name: str) -> tuple[int, int]:
        place: tuple[int, int] = checked(Whole, rank, rank_name), checked(Count, world, world_name)
        if place[0] >= place[1]:
            raise ConfigError(f"{rank_name} must be below {world_name}, got {place[0]} and {place[1]}")
        return place
