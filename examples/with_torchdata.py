"""Train from torchdata's StatefulDataLoader. Start it again to resume, with the same ranks and workers.

shardmix demo --keep data
python examples/with_torchdata.py data/mixed.yaml checkpoints
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import shardmix


def train(config: Path, folder: Path, epochs: int, save_every: int) -> None:
    model = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    folder.mkdir(parents=True, exist_ok=True)
    path, partial = folder / "last.pt", folder / "last.partial"

    def save(epoch: int, position: dict[str, Any] | None) -> None:
        states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save({"epoch": epoch, "position": position, **states}, partial)
        partial.replace(path)

    mix = shardmix.Mixer.from_config(config)
    loader = StatefulDataLoader(mix, batch_size=None, num_workers=2)
    first_epoch = 0
    if path.exists():
        checkpoint = torch.load(path)
        first_epoch = checkpoint["epoch"]
        if checkpoint["position"]:
            loader.load_state_dict(checkpoint["position"])
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])

    for epoch in range(first_epoch, epochs):
        mix.set_epoch(epoch)  # without it, every epoch has the order of the first
        for step, batch in enumerate(loader, 1):
            loss = nn.functional.cross_entropy(model(batch["image"] / 255), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % save_every == 0:
                save(epoch, loader.state_dict())
        save(epoch + 1, None)
        print(f"finished epoch {epoch}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path, help="a mix with the fields image and label")
    parser.add_argument("folder", type=Path, help="where the checkpoint is kept")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    train(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
