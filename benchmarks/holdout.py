"""Holds 0.1% out of real-size Parquet and tars: what that costs training, and what evaluating it reads.

Training is timed in one process on local shards, in turns with and without the hold-out. The server counts the bytes of
an evaluation over HTTP, in which one process reads for the ranks and their workers in turn.
"""

import argparse
import itertools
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
EVALUATIONS = [(1, 1, 1), (1, 256, 1), (1, 256, 4), (100, 256, 4)]  # subsets, ranks, and workers on each
LEAST_SPEED, MOST_BYTES = 0.9, 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, nargs="*", default=range(len(TRAINED)), help="of training, from 0")
    parser.add_argument("--seconds", type=float, default=1, help="of each timed run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--evaluations", type=int, nargs="*", default=range(len(EVALUATIONS)), help="rows, from 0")
    parser.add_argument("--shards", type=int, default=EVALUATED.shards, help="of the evaluation")
    parser.add_argument("--every", type=int, default=8, help="evaluate as every n-th rank. 1 takes minutes")
    parser.add_argument("--batch-size", type=int, default=32, help="of the evaluation")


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


def evaluate(subsets: dict[str, str], ranks: int, workers: int, batch_size: int, every: int) -> tuple[int, int]:
    """Read what the workers of every n-th rank would. Return the samples, and the bytes that `plan` expects."""
    import shardmix
    from shardmix.mixture.stream_state import NewRun
    from shardmix.process.pipeline import stream

    warnings.simplefilter("ignore", shardmix.ShardmixWarning)
    held_out = shardmix.Mixer(subsets, batch_size, holdout=FRACTION, rank=0, world_size=ranks).holdout()
    state = NewRun(held_out.core.mixture).state(ranks, workers)
    end, readers = state.steps_left(ranks) * ranks, ranks * workers
    firsts = [first for first in range(min(readers, end)) if first % ranks % every == 0]
    streams = (stream(state, range(first, end, readers)) for first in firsts)
    samples = sum(int((~batch["__pad__"]).sum()) for batches in streams for batch, _ in batches)
    return samples, held_out.plan(workers=workers)["bytes_fetched"] * len(range(0, ranks, every))


def count_evaluation(
    server: nginx.Server, subset_count: int, ranks: int, workers: int, arguments: argparse.Namespace
) -> list[str]:
    subsets = replace(EVALUATED, shards=arguments.shards).subsets(server.plain_url, subset_count)
    server.traffic()
    samples, planned = apart(evaluate, subsets, ranks, workers, arguments.batch_size, arguments.every)
    fetched = server.traffic().total_bytes
    ratio = fetched / (samples * EVALUATED.kind.sample_bytes(DATA))
    figures = [f"{samples:,}", f"{fetched / MIB:,.0f} MiB", f"{ratio * planned / fetched:.1f}", f"{ratio:.1f}"]
    return [f"{subset_count}", f"{ranks} x {workers}", *figures, markdown.verdict(ratio <= MOST_BYTES)]


def main(arguments: argparse.Namespace) -> None:
    import shardmix.torch.loader  # noqa: F401  (once, before the forks)

    for folder, _, _ in TRAINED.values():
        folder.write(DATA)
    head = ["Training", "Samples/s", "With a hold-out", "Kept", "At least 90%", "Added to the build", "Added memory"]
    lines = [compare_training(list(TRAINED)[row], arguments) for row in arguments.rows]
    print(markdown.table(head, lines), end="\n\n", flush=True)
    with nginx.serving(DATA) as server:
        lines = [count_evaluation(server, *EVALUATIONS[row], arguments) for row in arguments.evaluations]
    head = ["Subsets", "Ranks x workers", "Samples", "Fetched", "Times their bytes, by plan", "Counted", "At most 10"]
    print(markdown.table(head, lines))
