"""Reads a process's data-parallel rank from a `DeviceMesh`."""

from typing import Any

import torch.distributed as dist

from shardmix.errors import ConfigError
from shardmix.process.torch_internals import root_mesh

# The usual names of dimensions. Along the first kind the batches differ, and along the second not.
_DATA_PARALLEL = frozenset(
    {"dp", "ddp", "fsdp", "data", "batch", "replicate", "shard", "dp_replicate", "dp_shard"}
)
_MODEL_PARALLEL = frozenset(
    {"tp", "pp", "cp", "sp", "mp", "tensor", "pipeline", "context", "sequence", "model"}
)
_CURE = 'Pass only the dimension along which the batches differ, as in mesh["dp"]'


def data_parallel_rank(mesh: Any) -> tuple[int, int]:
    """Return this process's rank among those that need different batches, and their number.

    Args:
        mesh: A mesh of one dimension, or one whose dimensions have their usual names.
    """
    if not hasattr(mesh, "mesh_dim_names"):
        raise ConfigError(f"mesh must be a DeviceMesh, not a {type(mesh).__name__}")
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ConfigError("mesh: this process is not in it")
    dimensions = _data_parallel_dimensions(mesh)
    if not dimensions and mesh.size() < dist.get_world_size():
        raise ConfigError(
            f"mesh has no data-parallel dimension, so all processes would get the same batches. "
            f"{_CURE}"
        )
    _refuse_part_of_the_data_ranks(mesh)
    rank = 0
    world_size = 1
    for dimension in dimensions:
        rank = rank * mesh.size(dimension) + coordinate[dimension]
        world_size *= mesh.size(dimension)
    return rank, world_size


def _usual_name(given: str) -> str:
    return given.lower().removesuffix("_parallel")


def _refuse_part_of_the_data_ranks(mesh: Any) -> None:
    """Refuse a slice such as ``mesh["dp_shard"]`` that leaves out a data-parallel dimension."""
    root = root_mesh(mesh)
    names = mesh.mesh_dim_names or ()
    root_names = root.mesh_dim_names or ()
    if not set(names) <= set(root_names):  # a flattened dimension does not say what it has
        return
    for dimension, given in enumerate(root_names):
        is_data_parallel = _usual_name(given) in _DATA_PARALLEL and root.size(dimension) > 1
        if is_data_parallel and given not in names:
            raise ConfigError(
                f"mesh leaves out the dimension {given!r}, so its ranks would all get the same "
                "batches. Pass the whole mesh, or all of its data-parallel dimensions"
            )


def _data_parallel_dimensions(mesh: Any) -> list[int]:
    if mesh.mesh_dim_names is None:
        if mesh.ndim > 1:
            raise ConfigError(f"mesh has several dimensions, and no mesh_dim_names. {_CURE}")
        return [0]
    dimensions = []
    for dimension, given in enumerate(mesh.mesh_dim_names):
        name = _usual_name(given)
        if name in _MODEL_PARALLEL:
            continue
        # A flattened dimension such as dp_shard_cp has processes that need the same batch.
        is_partly_model = not _MODEL_PARALLEL.isdisjoint(name.split("_"))
        is_unclear = is_partly_model or (name not in _DATA_PARALLEL and mesh.ndim > 1)
        if is_unclear and mesh.size(dimension) > 1:
            raise ConfigError(
                f"mesh: cannot tell whether the batches differ along {given!r}. {_CURE}"
            )
        dimensions.append(dimension)
    return dimensions
