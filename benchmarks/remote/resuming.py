"""Counts the bytes of a `sequential` run that goes on from 8 ranks to 1: with its old lanes, and adapted.

The first is held against the figure in its warning. That is for the rest of the epoch, which at real size is terabytes.
So there the shards, the shuffle window and the buffer are all a tenth of their usual size, and the shards are few.
"""

import re
import warnings
from dataclasses import replace
from typing import Any

from benchmarks import markdown
from benchmarks.measuring import DATA, MIB
from benchmarks.nginx import Server
from benchmarks.real_size import FOLDERS, IMAGES, Folder
from benchmarks.remote import mixes
from benchmarks.remote.estimates import TOLERANCE, is_close
from benchmarks.remote.process import fresh
from shardmix import Loader, Mixer

RANKS, STEPS_BEFORE = 8, 10
FOLDER = Folder("short-images", replace(IMAGES, name="short-images", samples=IMAGES.samples // 10), 30, indexed=False)
SETTINGS = {"shuffle_window": 800, "buffer_bytes": 512 * MIB // 10}
ADAPTED_STEPS = 4000  # at real size, before and after. That is 30 shuffle windows

_FIGURE = re.compile(r"about ([\d.]+) times the bytes")


def table(server: Server) -> str:
    state = fresh(_state, server)
    server.traffic()
    warned, samples = fresh(_resume, server, state)
    counted = server.traffic().shard_bytes / (samples * FOLDER.kind.sample_bytes(DATA))
    head = ["Bytes read per delivered byte", "nginx", "The warning", "To nginx", f"Within {TOLERANCE:.0%}"]
    shown = ["no figure", ""] if warned is None else [f"{warned:.1f}", f"{warned / counted:.2f}x"]
    title = f"From {RANKS} ranks to 1 under `sequential`, at a tenth of the size"
    return markdown.table(head, [[title, f"{counted:.1f}", *shown, markdown.verdict(is_close(warned or 0, counted))]])


def adapted_table(server: Server) -> str:
    folder = FOLDERS["images-counts"]
    state = fresh(_real_state, server, folder)
    starts = {f"From {RANKS} ranks to 1, with `adapt=True`": state, "A fresh start on 1 rank": None}
    lines = []
    for title, saved in starts.items():
        counted = []
        for steps in (ADAPTED_STEPS, 3 * ADAPTED_STEPS):
            server.traffic()
            samples = fresh(_adapt, server, folder, saved, steps)
            counted.append(server.traffic().total_bytes / (samples * folder.kind.sample_bytes(DATA)))
        lines.append([title, *(f"{ratio:.2f}" for ratio in counted), markdown.verdict(max(counted) <= 2)])
    lengths = f"{ADAPTED_STEPS:,} steps", f"{3 * ADAPTED_STEPS:,} steps"
    return markdown.table(["Bytes read per delivered byte, under `sequential`", *lengths, "At most 2"], lines)


def _real_loader(server: Server, folder: Folder, world_size: int) -> Loader:
    return Loader(Mixer(mixes.subsets(folder, server.url), mixes.BATCH_SIZE, rank=0, world_size=world_size))


def _real_state(server: Server, folder: Folder) -> dict[str, Any]:
    loader = _real_loader(server, folder, RANKS)
    loader.skip(ADAPTED_STEPS)
    return loader.state_dict()


def _adapt(server: Server, folder: Folder, state: dict[str, Any] | None, steps: int) -> float:
    loader = _real_loader(server, folder, 1)
    if state:
        loader.load_state_dict(state, adapt=True)
    for _ in zip(range(steps), loader):
        pass
    return loader.stats()["samples"]


def _loader(server: Server, world_size: int) -> Loader:
    subsets = mixes.subsets(FOLDER, server.url, access="sequential")
    return Loader(Mixer(subsets, mixes.BATCH_SIZE, rank=0, world_size=world_size, **SETTINGS))


def _state(server: Server) -> dict[str, Any]:
    loader = _loader(server, RANKS)
    for _ in zip(range(STEPS_BEFORE), loader):
        pass
    return loader.state_dict()


def _resume(server: Server, state: dict[str, Any]) -> tuple[float | None, float]:
    """The warning's figure, and the samples in the rest of the epoch."""
    loader = _loader(server, 1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        loader.load_state_dict(state)
    found = _FIGURE.search(" ".join(str(warning.message) for warning in caught))
    for _ in loader:
        pass
    return float(found[1]) if found else None, loader.stats()["samples"]
