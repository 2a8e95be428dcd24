"""Train with DistributedDataParallel. Start it again to resume, on any number of processes.

shardmix demo --keep data
torchrun --nproc-per-node 2 examples/ddp.py data/mixed.yaml checkpoints
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardmix


def save_atomically(checkpoint: dict[str, Any], path: Path) -> None:
    """A kill at any moment leaves either the old checkpoint or the new one."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def train(config: Path, folder: Path, epochs: int, save_every: int) -> None:
    model = DistributedDataParallel(nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 10)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "last.pt"

    loader = shardmix.Loader(shardmix.Mixer.from_config(config), num_workers=2)
    parts = {"model": model.module, "optimizer": optimizer, "loader": loader}
    if path.exists():
        for name, state in torch.load(path, map_location="cpu").items():
            parts[name].load_state_dict(state)

    def save() -> None:
        if dist.get_rank() == 0:  # the loader's state is the same on every rank
            save_atomically({name: part.state_dict() for name, part in parts.items()}, path)

    for epoch in range(loader.epoch, epochs):
        for step, batch in enumerate(loader, 1):
            loss = nn.functional.cross_entropy(model(batch["image"] / 255), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % save_every == 0:
                save()
        save()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path, help="a mix with the fields image and label")
    parser.add_argument("folder", type=Path, help="where the checkpoint is kept")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    train(**vars(args))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
