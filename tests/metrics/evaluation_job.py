"""Run under torchrun: evaluates a mix, and draws from each map-style sampler."""

import json
import sys

import torch
import torch.distributed as dist

import shardmix


def evaluate(mix):
    results = shardmix.BatchAggregatorDict(outputs=["key"], aggregators={"count": shardmix.BatchAggregator("sum")})
    for batch in shardmix.Loader(mix):
        number = torch.tensor([int(key[-5:]) for key in batch["__key__"]])
        results.add({"loss": number / 8, "count": torch.ones_like(number), "key": batch["__key__"]}, batch)
    found = results.across_ranks().by_subset()
    return {name: [float(own["loss"]), int(own["count"]), sorted(own["key"])] for name, own in found.items()}


if __name__ == "__main__":
    mix = shardmix.Mixer.from_config(sys.argv[1])  # before the process group exists, as frameworks do it
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    drawn = {}
    for name, options in {
        "plain": {"shuffle": True},
        "nodes": {"sampler": "sharded", "sampler_options": {"node_sharding": True}},
        "stratified": {
            "sampler": "stratified_subsets_batch",
            "sampler_options": {"subset_name_by_sample_idx": [0] * 24},
        },
        "mixed": {"sampler": "mixed_batch", "sampler_options": {"src_dataset_ls": [24]}},
    }.items():
        indices = shardmix.BatchAggregator("concat")
        for batch in shardmix.get_data_loader(range(24), 4, **options):
            indices.add(batch)
        drawn[name] = sorted(indices.across_ranks().get().tolist())
    result = {"metrics": evaluate(mix), "drawn": drawn}
    if dist.get_rank() == 0:
        print(json.dumps(result))
    dist.destroy_process_group()
