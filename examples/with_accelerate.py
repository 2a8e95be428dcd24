"""Train with Accelerate. Start it again to resume, on any number of processes.

shardmix demo --keep data
torchrun --nproc-per-node 2 examples/with_accelerate.py data/mixed.yaml checkpoints
"""

import argparse
import shutil
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

import shardmix


def save(accelerator: Accelerator, folder: Path, step: int) -> None:
    """A state is several files, so its folder gets its name only when all of them are there."""
    accelerator.save_state(str(folder / "partial"))
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        older = list(folder.glob("step-*"))
        (folder / "partial").rename(folder / f"step-{step:09}")
        for path in older:
            shutil.rmtree(path)
    accelerator.wait_for_everyone()


def train(config: Path, folder: Path, epochs: int, save_every: int) -> None:
    accelerator = Accelerator(cpu=True)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    loader = shardmix.Loader(shardmix.Mixer.from_config(config), num_workers=2)
    model, optimizer = accelerator.prepare(model, optimizer)  # not the loader, which is already split by rank
    accelerator.register_for_checkpointing(loader)
    step = 0
    if latest := max(folder.glob("step-*"), default=None):
        accelerator.load_state(str(latest))
        step = int(latest.name.removeprefix("step-"))

    for epoch in range(loader.epoch, epochs):
        for batch in loader:
            images, labels = batch["image"].to(accelerator.device), batch["label"].to(accelerator.device)
            loss = nn.functional.cross_entropy(model(images / 255), labels)
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            step += 1
            if step % save_every == 0 or loader.epoch > epoch:  # the epoch moves on with its last batch
                save(accelerator, folder, step)
        accelerator.print(f"epoch {epoch}: loss {loss.item():.3f}")
    accelerator.end_training()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path, help="a mix with the fields image and label")
    parser.add_argument("folder", type=Path, help="where the checkpoint is kept")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    train(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
