"""Prints, on each of four processes, what several device meshes make of its mix."""

import json
import sys

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import shardmix


def first_keys(**ranks):
    try:
        return next(iter(shardmix.Mixer({"a": sys.argv[1]}, 4, **ranks)))["__key__"]
    except shardmix.ConfigError as error:
        return str(error)


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


dist.init_process_group("gloo")
mesh = mesh_of(dp=2, tp=2)
found = {
    "slice": first_keys(mesh=mesh["dp"]),
    "whole": first_keys(mesh=mesh),
    "inner": first_keys(mesh=mesh_of(pp=2, dp_shard=2)),
    "hybrid": first_keys(mesh=mesh_of(dp_replicate=2, dp_shard=2)),
    "model only": first_keys(mesh=mesh_of(tp=4)),
    "wrong slice": first_keys(mesh=mesh["tp"]),
    "unknown": first_keys(mesh=mesh_of(dp=2, ep=2)),
    "flattened": first_keys(mesh=mesh_of(dp_shard_cp=4)),
    "half of hybrid": first_keys(mesh=mesh_of(dp_replicate=2, dp_shard=2)["dp_shard"]),
    "unused": first_keys(mesh=mesh_of(dp=4, ep=1)),
    "both": first_keys(mesh=mesh, rank=0, world_size=2),
}
everyone = [None] * 4
dist.all_gather_object(everyone, found)
if dist.get_rank() == 0:
    print(json.dumps(everyone))
dist.destroy_process_group()
