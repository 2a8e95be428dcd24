import json
from pathlib import Path

import shardmix
from tests.support.rows import write_rows


def test_a_device_mesh_gives_the_data_parallel_rank(run_ranks, tmp_path):
    shards = write_rows(tmp_path, "a", [64], "jsonl")

    def first_keys(rank, world):
        return next(iter(shardmix.Mixer({"a": shards}, 4, rank=rank, world_size=world)))["__key__"]

    everyone = json.loads(run_ranks(4, Path(__file__).with_name("mesh_job.py"), shards))
    for process, found in enumerate(everyone):
        assert found["slice"] == found["whole"] == first_keys(process // 2, 2)
        assert found["inner"] == first_keys(process % 2, 2)
        assert found["hybrid"] == found["unused"] == first_keys(process, 4)
        assert "leaves out the dimension 'dp_replicate'" in found["half of hybrid"]
        assert found["model only"] == first_keys(0, 1)
        assert "no data-parallel dimension" in found["wrong slice"]
        assert "cannot tell whether the batches differ along 'ep'" in found["unknown"]
        assert "along 'dp_shard_cp'" in found["flattened"]
        assert "but not both" in found["both"]
