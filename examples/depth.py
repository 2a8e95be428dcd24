"""Trains a small network to estimate depth and classes, on two generated datasets of different resolutions.

    python examples/depth.py runs/depth

Each batch comes from one dataset, at that dataset's size. The photo, the 16-bit depth and the mask of a sample get the
same random crop and flip.
"""

import argparse
from pathlib import Path

import torch
from depth_shards import CLASSES, write_all
from torch import nn

import shardmix

SIZES = {"rooms": (48, 64), "streets": (32, 104)}


def mix_of(folder: Path, stop: object) -> shardmix.Mixer:
    return shardmix.Mixer(
        {name: shardmix.Subset(folder / name, resize=size) for name, size in SIZES.items()},
        batch_size=16,
        batching="per_subset",
        stop=stop,
        fields={"image": "jpg", "depth": "depth.png", "mask": "seg.png"},
        decode={"image": "rgb", "depth": "depth", "mask": "mask"},
        crop={"random_resized": {"scale": [0.3, 1], "ratio": [1, 3.5]}},  # stop="once" crops at the centre instead
        flip=0.5,
    )


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.ReLU())


class Network(nn.Module):
    """Fully convolutional, so it takes images of any even size."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = block(3, 16)
        self.coarse = nn.Sequential(block(16, 32, 2), block(32, 32), block(32, 16), nn.Upsample(scale_factor=2))
        self.head = nn.Sequential(block(16, 16), nn.Conv2d(16, 1 + len(CLASSES), 1))

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The logarithm of the depth in metres, and the scores of the classes."""
        fine = self.fine(images / 64 - 2)
        outputs = self.head(fine + self.coarse(fine))
        return outputs[:, :1], outputs[:, 1:]


def depth_error(log_metres: torch.Tensor, millimetres: torch.Tensor) -> torch.Tensor:
    """Each sample's mean error in the logarithm, over the pixels that have a depth. 0.1 is about 10%."""
    known = millimetres > 0
    errors = (log_metres - (millimetres.clamp(min=1) / 1000).log()).abs() * known
    return errors.sum((1, 2, 3)) / known.sum((1, 2, 3)).clamp(min=1)


@torch.no_grad()
def evaluate(network: Network, loader: shardmix.Loader) -> str:
    results = shardmix.BatchAggregatorDict()
    for batch in loader:
        log_metres, scores = network(batch["image"])
        right = (scores.argmax(1) == batch["mask"]).float().mean((1, 2))
        results.add({"error": depth_error(log_metres, batch["depth"]), "right": right}, batch)
    return "; ".join(
        f"{name}: depth error {own['error']:.3f}, pixels classed right {own['right']:.1%}"
        for name, own in results.by_subset().items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the shards")
    parser.add_argument("--samples", type=int, default=600, help="of each dataset")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--steps", type=int, default=200, help="per epoch")
    args = parser.parse_args()
    write_all(args.folder, args.samples)
    loader = shardmix.Loader(mix_of(args.folder / "train", {"steps": args.steps}))
    held_out = shardmix.Loader(mix_of(args.folder / "test", "once"))

    torch.manual_seed(0)
    network = Network()
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, args.epochs * args.steps)
    print(f"Untrained. {evaluate(network, held_out)}")
    for epoch in range(args.epochs):
        for batch in loader:
            log_metres, scores = network(batch["image"])
            loss = depth_error(log_metres, batch["depth"]).mean() + nn.functional.cross_entropy(scores, batch["mask"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        print(f"Epoch {epoch}. {evaluate(network, held_out)}", flush=True)


if __name__ == "__main__":
    main()
