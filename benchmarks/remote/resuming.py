"""Holds the figure in the warning of a costly resume, from 8 ranks to 1, against the server's count.

The figure is for the rest of the epoch, which at real size is terabytes. So the shards, the shuffle window and the
buffer are all a tenth of their usual size, and the shards are few.
"""

import re
import warnings
from dataclasses import replace
from typing import Any

from benchmarks import markdown
from benchmarks.measuring import DATA, MIB
from benchmarks.nginx import Server
from benchmarks.real_size import IMAGES, Folder
from benchmarks.remote import mixes
from benchmarks.remote.estimates import TOLERANCE, is_close
from benchmarks.remote.process import fresh
from shardmix import Loader, Mixer

RANKS, STEPS_BEFORE = 8, 10
FOLDER = Folder("short-images", replace(IMAGES, name="short-images", samples=IMAGES.samples // 10), 30, indexed=False)
SETTINGS = {"shuffle_window": 800, "buffer_bytes": 512 * MIB // 10}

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
