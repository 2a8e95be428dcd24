"""Trains one small convolutional network on two datasets of different resolutions, with a head for each.

    torchrun --standalone --nproc-per-node 2 examples/two_datasets.py runs/two

Stop it at any time and run it again: it goes on from its checkpoint, and ends with the same weights.
"""

import argparse
import hashlib
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from two_datasets_shards import write_all

import shardmix

SUBSETS = ("digits", "fashion")


class Network(nn.Module):
    """Fully convolutional, so it takes images of any size."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, stride in ((1, 16, 1), (16, 32, 2), (32, 48, 2), (48, 64, 1)):
            layers += nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.ReLU()
        self.trunk = nn.Sequential(*layers)
        self.heads = nn.ModuleDict({name: nn.Conv2d(64, 10, 1) for name in SUBSETS})

    def forward(self, images: torch.Tensor, subset: str) -> torch.Tensor:
        return self.heads[subset](self.trunk(images[:, :1] / 127.5 - 1)).amax((2, 3))


def flip(sample: dict[str, Any]) -> dict[str, Any]:
    """Random, and still the same after a resume."""
    return sample | {"png": sample["png"].flip(-1)} if torch.rand(()) < 0.5 else sample


def evaluate(network: Network, loader: shardmix.Loader) -> str:
    results = shardmix.BatchAggregatorDict()
    with torch.no_grad():
        for batch in loader:
            guesses = network(batch["png"], batch["__subset__"][0]).argmax(1)
            results.add({"accuracy": guesses == batch["cls"]}, batch)  # leaves out the padding
    return ", ".join(f"{name} {own['accuracy']:.1%}" for name, own in results.across_ranks().by_subset().items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the shards and the checkpoint")
    parser.add_argument("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist", help="its four IDX files")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=250, help="per epoch")
    parser.add_argument("--save-every", type=int, default=25, metavar="STEPS")
    parser.add_argument("--stop-at", type=int, metavar="STEP", help="leave early, as if interrupted")
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with torchrun")
    dist.init_process_group("gloo")
    first = dist.get_rank() == 0
    if first:
        write_all(args.folder / "shards", args.fashion)
    dist.barrier()

    shards = args.folder / "shards"
    subsets = {
        "digits": shardmix.Subset(shards / "train/digits", weight="25%", batch_size=32),
        "fashion": shardmix.Subset(shards / "train/fashion", transform=flip),
    }
    common = {"batching": "per_subset", "decode": True}
    loader = shardmix.Loader(shardmix.Mixer(subsets, 48, stop={"steps": args.steps}, sync_ranks=True, **common))
    held_out = shardmix.Loader(shardmix.Mixer({n: shards / "test" / n for n in SUBSETS}, 200, stop="once", **common))

    torch.manual_seed(0)
    network = Network()
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, args.epochs * args.steps)
    parts = {"network": network, "optimizer": optimizer, "schedule": schedule, "loader": loader}
    checkpoint = args.folder / "checkpoint.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
        if first:
            print(f"Going on from step {schedule.last_epoch}")
    parallel = nn.parallel.DistributedDataParallel(network, find_unused_parameters=True)  # a step uses one head

    for epoch in range(loader.epoch, args.epochs):
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel(batch["png"], batch["__subset__"][0]), batch["cls"]).backward()
            optimizer.step()
            schedule.step()
            if first and (schedule.last_epoch % args.save_every == 0 or loader.epoch > epoch):
                torch.save({name: part.state_dict() for name, part in parts.items()}, f"{checkpoint}.new")
                os.replace(f"{checkpoint}.new", checkpoint)
            if schedule.last_epoch == args.stop_at:
                return
        accuracy = evaluate(network, held_out)
        if first:
            print(f"Epoch {epoch}: accuracy on {accuracy}", flush=True)
    if first:
        weights = nn.utils.parameters_to_vector(network.parameters()).detach().numpy()
        print(f"Checksum of the weights: {hashlib.sha256(weights).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
