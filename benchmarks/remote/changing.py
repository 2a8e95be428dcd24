"""Measures what it costs to change a running mix: its speed and bytes, the size of its state, and its resume."""

import itertools
import json
import statistics
import time
from typing import Any

import numpy as np

from benchmarks import markdown
from benchmarks.measuring import timed
from benchmarks.nginx import Server
from benchmarks.real_size import FOLDERS, RANK, WORLD_SIZE, Folder
from benchmarks.remote import mixes
from benchmarks.remote.process import fresh
from shardmix import Loader, Mixer

EVERY, ROUNDS, STEPS = 200, 3, 1600  # that is 12 shuffle windows of images, and the end of a pass
CASES = [("images", 0), ("images", 2), ("images-counts", 0), ("text", 0)]  # a folder and the workers
FEW_SUBSETS, MANY_SUBSETS, CHANGES, LANES = 4, 20, 1000, 512


def _loader(server: Server, folder: Folder, count: int, workers: int = 0, world_size: int = WORLD_SIZE) -> Loader:
    subsets = mixes.subsets(folder, server.url, count)
    mix = Mixer(subsets, mixes.BATCH_SIZE, stop="never", rank=RANK, world_size=world_size)
    return Loader(mix, num_workers=workers)


def _weights(rng: np.random.Generator, count: int) -> dict[str, float]:
    """Each is drawn anew, within a tenth of the first."""
    return {f"{number:03d}": weight for number, weight in enumerate(rng.uniform(0.9, 1.1, count).tolist())}


def speed_table(server: Server) -> str:
    head = [
        f"Reweighting every {EVERY} steps",
        "Samples/s",
        "Unchanged",
        "Speed",
        "Bytes",
        "At least 80%, at most 1.25x",
    ]
    lines = []
    for name, workers in CASES:
        rounds = []
        for _, reweights in itertools.product(range(ROUNDS), (True, False)):
            server.traffic()
            speed = fresh(_speed, server, FOLDERS[name], workers, reweights)
            rounds.append((speed, server.traffic().total_bytes))
        changed, unchanged = np.median(rounds[::2], axis=0), np.median(rounds[1::2], axis=0)
        speed, fetched = changed / unchanged
        figures = [f"{changed[0]:,.0f}", f"{unchanged[0]:,.0f}", f"{speed:.0%}", f"{fetched:.2f}x"]
        lines.append([f"{name}, {workers} workers", *figures, markdown.verdict(speed >= 0.8 and fetched <= 1.25)])
    return markdown.table(head, lines)


def _speed(server: Server, folder: Folder, workers: int, reweights: bool) -> float:
    loader, rng = _loader(server, folder, FEW_SUBSETS, workers), np.random.default_rng(0)
    batches = iter(loader)
    next(batches)
    start = time.perf_counter()
    for step in range(1, STEPS + 1):
        if reweights and step % EVERY == EVERY // 2:
            loader.reweight(_weights(rng, FEW_SUBSETS))
        next(batches)
    return STEPS * mixes.BATCH_SIZE / (time.perf_counter() - start)


def state_table(server: Server) -> str:
    states = fresh(_states, server)
    seconds = [[fresh(_first_batch, server, state) for state in (None, *states[1:])] for _ in range(ROUNDS)]
    medians = list(map(statistics.median, zip(*seconds)))
    head = [f"{MANY_SUBSETS} subsets, {LANES} lanes", "State", "First batch", "To a fresh start", "Under 1 MB and 10x"]
    lines = []
    for title, state, own in zip(("A fresh start", f"After {CHANGES:,} changes"), states, medians):
        size, ratio = len(json.dumps(state)), own / medians[0]
        figures = [f"{size / 1000:,.1f} KB", f"{own:.2f} s", f"{ratio:.1f}x"]
        lines.append([title, *figures, markdown.verdict(size < 10**6 and ratio <= 10)])
    return markdown.table(head, lines)


def _states(server: Server) -> list[dict[str, Any]]:
    """The first state and the last. The steps are skipped, which leaves the same state as reading them."""
    loader, rng = _loader(server, FOLDERS["images"], MANY_SUBSETS, world_size=LANES), np.random.default_rng(0)
    first = loader.state_dict()
    for _ in range(CHANGES):
        loader.reweight(_weights(rng, MANY_SUBSETS))
        loader.skip(EVERY)
    return [first, loader.state_dict()]


def _first_batch(server: Server, state: dict[str, Any] | None) -> float:
    def start() -> None:
        loader = _loader(server, FOLDERS["images"], MANY_SUBSETS, world_size=LANES)
        if state:
            loader.load_state_dict(state)
        next(iter(loader))

    return timed(start)[0]
