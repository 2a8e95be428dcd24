"""Filter, hold out and train. Then find the steps that saw a sample, and go on without it on any number of processes.

shardmix demo --keep data
torchrun --nproc-per-node 2 examples/drop_a_sample.py data runs/drop
torchrun --nproc-per-node 3 examples/drop_a_sample.py data runs/drop --drop lines lines0042
"""

import argparse
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardmix


def ink(sample: Mapping[str, Any]) -> float:
    """How dark a picture is, from 0 to 1. It runs once for each sample, and later starts find the results cached."""
    return 1 - sample["image"].float().mean().item() / 255


def build_mix(data: Path, dropped: list[list[str]], after: Path | None) -> shardmix.Mixer:
    subsets = {}
    for name in {shard.name.rpartition("-")[0] for shard in data.glob("*-*.tar")}:
        where: dict[str, Any] = {"ink": {"min": 0.02}}
        if keys := [key for subset, key in dropped if subset == name]:
            where["__key__"] = {"not_in": keys}
        subsets[name] = shardmix.Subset(data / f"{name}-*.tar", values={"ink": ink}, where=where)
    fields = {"image": "png", "label": "cls"}
    return shardmix.Mixer(subsets, 16, fields=fields, decode=True, resize=32, holdout=0.1, stop="never", after=after)


@torch.no_grad()
def evaluate(model: nn.Module, held_out: shardmix.Mixer) -> tuple[int, int]:
    """Counts the right answers and the samples of all ranks."""
    counts = torch.zeros(2, dtype=torch.int64)
    for batch in shardmix.Loader(held_out):
        is_right = model(batch["image"] / 255).argmax(1) == batch["label"]
        is_real = ~batch["__pad__"]
        counts += torch.stack([is_right[is_real].sum(), is_real.sum()])
    dist.all_reduce(counts)
    return int(counts[0]), int(counts[1])


def train(data: Path, folder: Path, steps: int, drop: list[list[str]]) -> None:
    layers = nn.Conv2d(3, 16, 1), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(16, 10)
    model = DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "last.pt"

    steps_done, dropped, used = 0, drop, None
    if path.exists():
        saved = torch.load(path, map_location="cpu")
        model.module.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        steps_done, dropped = saved["steps"], saved["dropped"] + drop
        used = folder / f"step-{steps_done}.used"

    mix = build_mix(data, dropped, after=used)  # a state would be refused, since the selection has changed
    loader = shardmix.Loader(mix, num_workers=1, history=folder / "history.jsonl")
    if dist.get_rank() == 0:
        for subset, key in drop:
            print(f"{key} was in the steps {loader.steps_of(subset, key)}")

    for batch in itertools.islice(loader, steps):
        loss = nn.functional.cross_entropy(model(batch["image"] / 255), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        steps_done += 1

    right, samples = evaluate(model.module, mix.holdout())
    if dist.get_rank() == 0:
        print(f"after {steps_done} steps: {right} of {samples} held-out samples are right")
        loader.save_used(folder / f"step-{steps_done}.used")
        saved = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(saved | {"steps": steps_done, "dropped": dropped}, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder of shards named SUBSET-NUMBER.tar, with png and cls")
    parser.add_argument("folder", type=Path, help="where the checkpoint, the history and the used samples are kept")
    parser.add_argument("--steps", type=int, default=50, help="to take in this start")
    parser.add_argument("--drop", nargs=2, action="append", default=[], metavar=("SUBSET", "KEY"))
    args = parser.parse_args()
    dist.init_process_group("gloo")
    train(**vars(args))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
