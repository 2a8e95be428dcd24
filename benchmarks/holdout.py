"""Holds 0.1% out of real-size Parquet and tars: what that costs training, and what evaluating it reads.

Training is timed in one process on local shards, in turns with and without the hold-out. The server counts the bytes of
an evaluation over HTTPS.
"""

import argparse
import itertools
import os
import statistics
import time
import warnings
from dataclasses import replace

from benchmarks import markdown, nginx
from benchmarks.measuring import DATA, MIB, apart, private_memory, timed
from benchmarks.real_size import FOLDERS

FRACTION, BATCH_SIZE = 0.001, 256
SHARDS = 1000  # of 50,000 samples each
# Each row's shards, their number of subsets, and the fraction. Small subsets need a larger one to have any run.
TRAINED = {
    "Parquet": (FOLDERS["parquet-3000"], 1, FRACTION),
    "Tars of text": (FOLDERS["text"], 1, FRACTION),
    "The same in 250 subsets, holding 1% out": (FOLDERS["text"], 250, 0.01),
}
EVALUATED = FOLDERS["parquet-3000"]
LEAST_SPEED, MOST_BYTES = 0.9, 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, nargs="*", default=range(len(TRAINED)), help="of training, from 0")
    parser.add_argument("--seconds", type=float, default=3, help="of each timed run")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ranks", type=int, nargs="*", default=[1, 8], help="the world sizes of the evaluation")


def train(subsets: dict[str, str], fraction: float, seconds: float) -> dict[str, float]:
    import shardmix

    before = private_memory()
    building, mix = timed(lambda: shardmix.Mixer(subsets, BATCH_SIZE, holdout=fraction))
    memory = private_memory() - before
    batches = iter(shardmix.Loader(mix))
    next(batches)
    started = time.perf_counter()
    count = sum(1 for _ in itertools.takewhile(lambda _: time.perf_counter() < started + seconds, batches))
    return {"speed": count * BATCH_SIZE / seconds, "building": building, "memory": memory}


def compare_training(title: str, arguments: argparse.Namespace) -> list[str]:
    folder, subset_count, fraction = TRAINED[title]
    subsets = replace(folder, shards=SHARDS).subsets(DATA, subset_count)
    rounds = [
        [apart(train, subsets, share, arguments.seconds) for share in (0, fraction)] for _ in range(arguments.rounds)
    ]
    plain, held = ({key: statistics.median(run[key] for run in runs) for key in runs[0]} for runs in zip(*rounds))
    ratio = statistics.median(second["speed"] / first["speed"] for first, second in rounds)
    speeds = [f"{plain['speed']:,.0f}", f"{held['speed']:,.0f}", f"{ratio:.0%}", markdown.verdict(ratio >= LEAST_SPEED)]
    added = [f"{held['building'] - plain['building']:.2f} s", f"{(held['memory'] - plain['memory']) / MIB:.1f} MiB"]
    return [title, *speeds, *added]


def evaluate(shards: str, world_size: int) -> int:
    """Read the hold-out of every rank, and return its number of samples."""
    import shardmix

    os.environ.update(nginx.CLIENT_ENVIRONMENT)
    warnings.simplefilter("ignore", shardmix.ShardmixWarning)
    mix = shardmix.Mixer({"s": shards}, BATCH_SIZE, holdout=FRACTION)
    ranks = (mix.holdout(rank=rank, world_size=world_size) for rank in range(world_size))
    return sum(int((~batch["__pad__"]).sum()) for held_out in ranks for batch in held_out)


def count_evaluation(server: nginx.Server, world_size: int) -> list[str]:
    server.traffic()
    samples = apart(evaluate, EVALUATED.pattern(server.url, count=SHARDS), world_size)
    fetched = server.traffic().total_bytes
    ratio = fetched / (samples * EVALUATED.kind.sample_bytes(DATA))
    figures = [f"{samples:,}", f"{fetched / MIB:,.0f} MiB", f"{ratio:.1f}", markdown.verdict(ratio <= MOST_BYTES)]
    return [str(world_size), *figures]


def main(arguments: argparse.Namespace) -> None:
    import shardmix.torch.loader  # noqa: F401  (once, before the forks)

    for folder, _, _ in TRAINED.values():
        folder.write(DATA)
    head = ["Training", "Samples/s", "With a hold-out", "Kept", "At least 90%", "Added to the build", "Added memory"]
    lines = [compare_training(list(TRAINED)[row], arguments) for row in arguments.rows]
    print(markdown.table(head, lines), end="\n\n", flush=True)
    with nginx.serving(DATA) as server:
        lines = [count_evaluation(server, world_size) for world_size in arguments.ranks]
    print(markdown.table(["Evaluating ranks", "Samples", "Fetched", "Times their bytes", "At most 10"], lines))
