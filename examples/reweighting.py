"""Let the weights follow the losses. Start it again to resume, on any number of processes and with any batch size.

shardmix demo --keep data
torchrun --nproc-per-node 2 examples/reweighting.py data/mixed.yaml runs/reweighting --batch-size 16
torchrun --nproc-per-node 1 examples/reweighting.py data/mixed.yaml runs/reweighting --batch-size 32
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from matplotlib.figure import Figure
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardmix


def read_entry(checkpoint: Path, name: str) -> dict[str, Any]:
    """An entry of plain data with all the keys that it was saved with, which dcp.load alone cannot know."""
    paths = dcp.FileSystemReader(checkpoint).read_metadata().planner_data
    values = {key: None for key, path in paths.items() if path[0] == name}
    dcp.load(values, checkpoint_id=checkpoint)
    entry: dict[str, Any] = {}
    for key, value in values.items():
        parent = entry
        for part in paths[key][1:-1]:
            parent = parent.setdefault(part, {})
        parent[paths[key][-1]] = value
    return entry


def weights_from(totals: torch.Tensor, weights: list[float]) -> list[float]:
    """Moves the weights a third of the way to the subsets' shares of the mean loss. No subset falls to zero."""
    dist.all_reduce(totals)  # so that every rank gets the same weights
    losses, samples = totals
    means = torch.where(samples > 0, losses / samples, losses.sum() / samples.sum())
    return (torch.tensor(weights) * 2 / 3 + means / means.sum() / 3).clamp(min=0.01).tolist()


def plot(names: list[str], history: dict[str, list[Any]], path: Path) -> None:
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    axes.step(history["steps"], history["weights"], where="post", label=names)
    for step, machines in zip(history["starts"], history["machines"]):
        axes.axvline(step, color="grey", linestyle=":")
        axes.annotate(f" {machines}", (step, 0.95), fontsize=8)
    axes.set(xlabel="step", ylabel="weight", ylim=(0, 1))
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(path, dpi=110)


def train(config: Path, folder: Path, batch_size: int, steps: int, every: int) -> None:
    model = DistributedDataParallel(nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 10)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    mix = shardmix.Mixer.from_config(config, batch_size=batch_size, stop="never")
    names, first = zip(*((subset["name"], subset["asked_share"]) for subset in mix.plan()["subsets"]))
    history = {"steps": [0], "weights": [list(first)], "starts": [], "machines": []}

    loader = shardmix.Loader(mix, num_workers=2)
    if finished := sorted(folder.glob("step-*/.metadata")):  # that file is written last
        checkpoint = finished[-1].parent
        dcp.load({"model": model.module}, checkpoint_id=checkpoint)
        history = read_entry(checkpoint, "history")
        loader.load_state_dict(read_entry(checkpoint, "data"), adapt=True)
        loader.reweight(dict(zip(names, history["weights"][-1])))  # adapt has taken the config's
    history["starts"].append(history["steps"][-1])
    history["machines"].append(f"{dist.get_world_size()} \N{MULTIPLICATION SIGN} batch {batch_size}")

    totals = torch.zeros(2, len(names))  # each subset's sum of losses, and its number of samples
    for step, batch in zip(range(history["steps"][-1] + 1, steps + 1), loader):
        losses = nn.functional.cross_entropy(model(batch["image"] / 255), batch["label"], reduction="none")
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
        subsets = torch.tensor([names.index(name) for name in batch["__subset__"]])
        totals.index_add_(1, subsets, torch.stack([losses.detach(), torch.ones(len(losses))]))
        if step % every == 0:
            history["steps"].append(step)
            history["weights"].append(weights_from(totals, history["weights"][-1]))
            totals.zero_()
            loader.reweight(dict(zip(names, history["weights"][-1])))
            saved = {"model": model.module, "data": loader, "history": history}
            dcp.save(saved, checkpoint_id=folder / f"step-{step:08}")
            if dist.get_rank() == 0:
                print(f"step {step}:", *(f"{name} {share:.0%}" for name, share in zip(names, history["weights"][-1])))
    if dist.get_rank() == 0:
        plot(list(names), history, folder / "weights.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path, help="a mix with the fields image and label")
    parser.add_argument("folder", type=Path, help="where the checkpoints and weights.png go")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--every", type=int, default=25, metavar="STEPS", help="between two changes of the weights")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    dist.init_process_group("gloo")
    train(**vars(args))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
