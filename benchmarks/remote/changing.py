"""Measures what it costs to change a running mix: its speed and bytes, the size of its state, and its resume."""

import itertools
import json
import statistics
import time
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import markdown
from benchmarks.measuring import DATA, timed
from benchmarks.nginx import Server
from benchmarks.real_size import FOLDERS, RANK, WORLD_SIZE, Folder
from benchmarks.remote import mixes
from benchmarks.remote.process import fresh
from shardmix import Loader, Mixer

EVERY, ROUNDS = 200, 3
STEPS = 1600  # that is 12 shuffle windows of images, and the end of a pass
LONG_STEPS = 8000  # that is 3 windows of text
FEW_SUBSETS, MANY_SUBSETS, CHANGES, LANES = 4, 20, 1000, 512
WIDE_SUBSETS, WIDE_LANES, WIDE_CHANGES, WIDE_LIMIT = 300, 8192, (1, 3), 100_000  # the last in bytes of a state


class Case(NamedTuple):
    folder: str
    workers: int = 0
    steps: int = STEPS


def _loader(server: Server, folder: Folder, count: int, workers: int = 0, world_size: int = WORLD_SIZE) -> Loader:
    subsets = mixes.subsets(folder, server.url, count)
    mix = Mixer(subsets, mixes.BATCH_SIZE, stop="never", rank=RANK, world_size=world_size)
    return Loader(mix, num_workers=workers)


def _weights(rng: np.random.Generator, count: int) -> dict[str, float]:
    """Each is drawn anew, within a tenth of the first."""
    return {f"{number:03d}": weight for number, weight in enumerate(rng.uniform(0.9, 1.1, count).tolist())}


def images_table(server: Server) -> str:
    return _speed_table(server, Case("images"), Case("images", workers=2), Case("images-counts"))


def text_table(server: Server) -> str:
    return _speed_table(server, Case("text"), Case("text", steps=LONG_STEPS))


def _speed_table(server: Server, *cases: Case) -> str:
    head = [
        f"Reweighting every {EVERY} steps",
        "Samples/s",
        "Unchanged",
        "Speed",
        "Bytes",
        "At least 80%, at most 1.25x",
    ]
    lines = []
    for case in cases:
        FOLDERS[case.folder].write(DATA)
        rounds = []
        for _, reweights in itertools.product(range(ROUNDS), (True, False)):
            server.traffic()
            speed = fresh(_speed, server, case, reweights)
            rounds.append((speed, server.traffic().total_bytes))
        changed, unchanged = np.median(rounds[::2], axis=0), np.median(rounds[1::2], axis=0)
        speed, fetched = changed / unchanged
        figures = [f"{changed[0]:,.0f}", f"{unchanged[0]:,.0f}", f"{speed:.0%}", f"{fetched:.2f}x"]
        title = f"{case.folder}, {case.workers} workers, {case.steps:,} steps"
        lines.append([title, *figures, markdown.verdict(speed >= 0.8 and fetched <= 1.25)])
    return markdown.table(head, lines)


def _speed(server: Server, case: Case, reweights: bool) -> float:
    loader, rng = _loader(server, FOLDERS[case.folder], FEW_SUBSETS, case.workers), np.random.default_rng(0)
    batches = iter(loader)
    next(batches)
    start = time.perf_counter()
    for step in range(1, case.steps + 1):
        if reweights and step % EVERY == EVERY // 2:
            loader.reweight(_weights(rng, FEW_SUBSETS))
        next(batches)
    return case.steps * mixes.BATCH_SIZE / (time.perf_counter() - start)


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


def wide_state_table(server: Server) -> str:
    FOLDERS["text-3000"].write(DATA)
    head = [f"{WIDE_SUBSETS} subsets, {WIDE_LANES:,} lanes", "State", "The last reweight", "Loading"]
    return markdown.table([*head, f"At most {WIDE_LIMIT // 1000} KB"], fresh(_wide_lines, server))


def _wide_lines(server: Server) -> list[list[str]]:
    """The target is for the state after one reweight. The later lines show how it grows."""
    loader, resumed = (_loader(server, FOLDERS["text-3000"], WIDE_SUBSETS, world_size=WIDE_LANES) for _ in range(2))
    rng, lines = np.random.default_rng(0), []
    for count in range(1, max(WIDE_CHANGES) + 1):
        loader.skip(EVERY)
        changing, _ = timed(partial(loader.reweight, _weights(rng, WIDE_SUBSETS)))
        if count in WIDE_CHANGES:
            state = loader.state_dict()
            loading, _ = timed(partial(resumed.load_state_dict, state))
            size = len(json.dumps(state))
            figures = [f"{size / 1000:,.1f} KB", f"{changing:.2f} s", f"{loading:.2f} s"]
            lines.append([f"Reweights: {count}", *figures, markdown.verdict(size <= WIDE_LIMIT) if count == 1 else ""])
    return lines
