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

from benchmarks import markdown, nginx
from benchmarks.measuring import DATA, MIB, apart, private_memory, timed
from benchmarks.real_size import FOLDERS, Folder

FRACTION, BATCH_SIZE = 0.001, 256
TRAINED = [FOLDERS["parquet-3000"], FOLDERS["text"]]
EVALUATED = FOLDERS["parquet-3000"]
LEAST_SPEED, MOST_BYTES = 0.9, 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shards", type=int, default=1000, help="of 50,000 samples each, up to 1000")
    parser.add_argument("--seconds", type=float, default=3, help="of each timed run")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ranks", type=int, nargs="*", default=[1, 8], help="the world sizes of the evaluation")


def train(shards: str, fraction: float, seconds: float) -> dict[str, float]:
    import shardmix

    before = private_memory()
    building, mix = timed(lambda: shardmix.Mixer({"s": shards}, BATCH_SIZE, holdout=fraction))
    memory = private_memory() - before
    batches = iter(shardmix.Loader(mix))
    next(batches)
    started = time.perf_counter()
    count = sum(1 for _ in itertools.takewhile(lambda _: time.perf_counter() < started + seconds, batches))
    return {"speed": count * BATCH_SIZE / seconds, "building": building, "memory": memory}


def compare_training(folder: Folder, arguments: argparse.Namespace) -> list[str]:
    shards = folder.pattern(DATA, count=arguments.shards)
    rounds = [
        [apart(train, shards, fraction, arguments.seconds) for fraction in (0, FRACTION)]
        for _ in range(arguments.rounds)
    ]
    plain, held = ({key: statistics.median(run[key] for run in runs) for key in runs[0]} for runs in zip(*rounds))
    ratio = statistics.median(second["speed"] / first["speed"] for first, second in rounds)
    speeds = [f"{plain['speed']:,.0f}", f"{held['speed']:,.0f}", f"{ratio:.0%}", markdown.verdict(ratio >= LEAST_SPEED)]
    added = [f"{held['building'] - plain['building']:.2f} s", f"{(held['memory'] - plain['memory']) / MIB:.1f} MiB"]
    return [folder.kind.ending, *speeds, *added]


def evaluate(shards: str, world_size: int) -> int:
    """Read the hold-out of every rank, and return its number of samples."""
    import shardmix

    os.environ.update(nginx.CLIENT_ENVIRONMENT)
    warnings.simplefilter("ignore", shardmix.ShardmixWarning)
    mix = shardmix.Mixer({"s": shards}, BATCH_SIZE, holdout=FRACTION)
    ranks = (mix.holdout(rank=rank, world_size=world_size) for rank in range(world_size))
    return sum(int((~batch["__pad__"]).sum()) for held_out in ranks for batch in held_out)


def count_evaluation(server: nginx.Server, shard_count: int, world_size: int) -> list[str]:
    server.traffic()
    samples = apart(evaluate, EVALUATED.pattern(server.url, count=shard_count), world_size)
    fetched = server.traffic().total_bytes
    ratio = fetched / (samples * EVALUATED.kind.sample_bytes(DATA))
    figures = [f"{samples:,}", f"{fetched / MIB:,.0f} MiB", f"{ratio:.1f}", markdown.verdict(ratio <= MOST_BYTES)]
    return [str(world_size), *figures]


def main(arguments: argparse.Namespace) -> None:
    import shardmix.torch.loader  # noqa: F401  (once, before the forks)

    for folder in TRAINED:
        folder.write(DATA)
    if arguments.rounds:
        head = [
            "Training",
            "Samples/s",
            "With a hold-out",
            "Kept",
            "At least 90%",
            "Added to the build",
            "Added memory",
        ]
        print(markdown.table(head, [compare_training(folder, arguments) for folder in TRAINED]), end="\n\n", flush=True)
    with nginx.serving(DATA) as server:
        lines = [count_evaluation(server, arguments.shards, world_size) for world_size in arguments.ranks]
    print(markdown.table(["Evaluating ranks", "Samples", "Fetched", "Times their bytes", "At most 10"], lines))
