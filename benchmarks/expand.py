"""Expands recordings into their segments, and counts the bytes that one rank of 8 fetches over HTTP in an epoch.

All other settings have their defaults. A recording's size varies with its segments, from a fifth to twice the mean.
"""

import argparse
import functools
import json
import warnings
from typing import NamedTuple

import numpy as np

from benchmarks import markdown, nginx
from benchmarks.measuring import DATA, MIB, apart
from benchmarks.real_size import Folder, Kind, Members

RANK, WORLD_SIZE, BATCH_SIZE = 3, 8, 8
SHARDS, SHARD_MIB = 32, 256  # which gives a rank 1 GiB, or twice its buffer
MOST_BYTES = 1.3


class Case(NamedTuple):
    mean_mib: float  # of a recording
    mean_segments: int
    subsets: int = 1


CASES = [Case(0.25, 8), Case(4, 12), Case(4, 12, 16), Case(32, 12), Case(32, 12, 4)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, nargs="*", default=range(len(CASES)), help="from 0")


def recordings(case: Case, samples: int) -> Members:
    for row, scale in enumerate(np.random.default_rng(0).uniform(0.2, 2, samples) / 1.1):
        segments = list(range(round(scale * case.mean_segments)))
        yield f"{row:09d}.bin", int(scale * case.mean_mib * MIB)
        yield f"{row:09d}.json", json.dumps({"segments": segments}).encode()


def write(case: Case) -> Folder:
    name = f"recordings-{case.mean_mib:g}-{case.mean_segments}"
    kind = Kind(name, int(SHARD_MIB / case.mean_mib), ("bin", "json"), functools.partial(recordings, case))
    folder = Folder(name, kind, SHARDS, expand="json.segments")
    folder.write(DATA)
    return folder


def read_epoch(shards: dict[str, str]) -> tuple[int, float, int]:
    """Return the entries, the bytes of their recordings with each counted once, and the bytes that `plan` expects."""
    import shardmix

    warnings.simplefilter("ignore", shardmix.ShardmixWarning)
    subsets = {name: shardmix.Subset(pattern, expand="json.segments") for name, pattern in shards.items()}
    mix = shardmix.Mixer(subsets, BATCH_SIZE, stop="total", rank=RANK, world_size=WORLD_SIZE)
    shares = [
        len(recording) / len(json.loads(meta)["segments"])
        for batch in shardmix.Loader(mix)
        for recording, meta in zip(batch["bin"], batch["json"])
    ]
    return len(shares), sum(shares), mix.plan()["bytes_fetched"]


def count(server: nginx.Server, case: Case) -> list[str]:
    shards = write(case).subsets(server.plain_url, case.subsets)
    server.traffic()
    entries, stored, planned = apart(read_epoch, shards)
    traffic = server.traffic()
    ratio = traffic.total_bytes / stored
    title = f"{case.mean_mib:g} MiB, {case.mean_segments} segments"
    figures = [f"{entries:,}", f"{traffic.requests:,}", f"{planned / stored:.2f}", f"{ratio:.2f}"]
    return [title, f"{case.subsets}", *figures, markdown.verdict(ratio <= MOST_BYTES)]


def main(arguments: argparse.Namespace) -> None:
    import shardmix.torch.loader  # noqa: F401  (once, before the forks)

    with nginx.serving(DATA) as server:
        lines = [count(server, CASES[row]) for row in arguments.rows]
    head = ["Recordings", "Subsets", "Entries", "Requests", "Times their bytes, by plan", "Counted", "At most 1.3"]
    print(markdown.table(head, lines))
