"""Runs an example unchanged, and notes what its model is trained on.

Each test image has one colour, which spells its key. So a note shows what reached the model, whatever was prefetched.
As a script, for each rank: watch.py FOLDER STOPS EXAMPLE [ARGUMENT ...]
"""

import contextlib
import json
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import nn

from tests.support.data import ROOT, image_bytes

NAMES = ["big", "tiny"]


class Interrupted(Exception):
    pass


def fields(key, number):
    return {"png": image_bytes(4, 4, colour=(NAMES.index(key.split("_")[0]), number, 0)), "cls": b"%d" % (number % 3)}


def keys_in(images):
    return [f"{NAMES[name]}_{number:05}" for name, number in (images[:, :2, 0, 0] * 255).round().int().tolist()]


def watch(example, *args, steps=None):
    """For each step, its keys and the sum of the weights it began with. The step after `steps` is interrupted."""
    notes = []

    def note(module, inputs):
        if isinstance(module, nn.Sequential):
            if len(notes) == steps:
                raise Interrupted
            notes.append({"keys": keys_in(inputs[0]), "weights": module[-1].weight.abs().sum().item()})

    path = str(ROOT / "examples" / example)
    with (
        nn.modules.module.register_module_forward_pre_hook(note),
        mock.patch.object(sys, "argv", [path, *map(str, args)]),
        torch.random.fork_rng(devices=[]),
        contextlib.suppress(Interrupted),
    ):
        torch.manual_seed(0)
        runpy.run_path(path, run_name="__main__")
    return notes


def main(folder, stops, *command):
    """Runs the example once for each stop. The runs share the first one's process group, since ranks start slowly."""
    runs = []
    for steps in json.loads(stops):
        with mock.patch("torch.distributed.init_process_group") if runs else contextlib.nullcontext():
            runs.append(watch(*command, steps=steps))
        if steps is not None:
            torch.distributed.barrier()
    Path(folder, f"rank-{os.environ['RANK']}.json").write_text(json.dumps(runs))


if __name__ == "__main__":
    main(*sys.argv[1:])
