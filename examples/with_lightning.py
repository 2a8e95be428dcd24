"""Train with Lightning. Start it again to resume from Lightning's own checkpoint.

shardmix demo --keep data
python examples/with_lightning.py data/mixed.yaml checkpoints
"""

import argparse
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import shardmix


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 10))

    def training_step(self, batch: dict[str, Any]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(batch["image"] / 255), batch["label"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class MixData(lightning.LightningDataModule):
    """Lightning restores a bare loader only in mid-epoch, but a data module from every checkpoint."""

    def __init__(self, config: Path) -> None:
        super().__init__()
        self.loader = shardmix.Loader(shardmix.Mixer.from_config(config), num_workers=2)

    def train_dataloader(self) -> shardmix.Loader:
        return self.loader

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loader.load_state_dict(state_dict)


def train(config: Path, folder: Path, epochs: int, save_every: int) -> None:
    callbacks = [
        ModelCheckpoint(folder, "last", every_n_train_steps=save_every, enable_version_counter=False),
        ModelCheckpoint(folder, "last", save_on_train_epoch_end=True, enable_version_counter=False),
    ]
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=callbacks, logger=False)
    path = folder / "last.ckpt"
    trainer.fit(Classifier(), datamodule=MixData(config), ckpt_path=path if path.exists() else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path, help="a mix with the fields image and label")
    parser.add_argument("folder", type=Path, help="where the checkpoint is kept")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    train(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
