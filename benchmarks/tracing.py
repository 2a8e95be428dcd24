"""Traces a key in a million steps of 256 ranks x 8 workers, beside the time to a fresh start's first batch.

No such run is made. The history is written by the Loader's own recorder, with the steps between changes passed over.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import shardmix
from benchmarks import markdown
from benchmarks.measuring import DATA, apart, timed
from benchmarks.real_size import FOLDERS, WORLD_SIZE
from shardmix.mixture.mark import Mark
from shardmix.mixture.run_history.file import HistoryFile
from shardmix.mixture.run_history.recorder import Recorder
from shardmix.mixture.run_state import RunState

FOLDER, SHARDS, WORKERS, STEPS = FOLDERS["parquet-3000"], 1000, 8, 1_000_000  # two subsets of 50 million samples
KEYS = ["00017.parquet:123", "00500.parquet:40000", "00999.parquet:7"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--reweights", type=int, nargs="+", default=[0, 500], help="how many the run has")
    parser.add_argument("--batch-size", type=int, default=8)


def mix_of(batch_size: int) -> shardmix.Mixer:
    subsets = {"a": FOLDER.pattern(DATA, 0, SHARDS), "b": FOLDER.pattern(DATA, SHARDS, SHARDS)}
    lanes = WORLD_SIZE * WORKERS
    return shardmix.Mixer(subsets, batch_size, stop="never", lanes=lanes, rank=0, world_size=WORLD_SIZE)


def first_batch(batch_size: int) -> float:
    return timed(lambda: next(iter(shardmix.Loader(mix_of(batch_size)))))[0]


def write_history(path: Path, batch_size: int, reweights: int) -> dict:
    """Returns the state at the run's end."""
    recorder = Recorder(HistoryFile(path))
    run = RunState.start(mix_of(batch_size).core.new_run).with_iteration(1, WORLD_SIZE, 0)
    for number in range(reweights + 1):
        if number:
            run = run.reweighted({"a": 1 + number % 2}, WORLD_SIZE, 0)
        run = recorder.before_step(run, 0, WORLD_SIZE)
        stop = STEPS * (number + 1) // (reweights + 1)
        stream = run.stream.advanced((stop - run.mark.step) * WORLD_SIZE)
        run = run._replace(stream=stream, mark=Mark(run.mark.span, stop, stop))
    return run.save(WORLD_SIZE, 0, 0, with_mark=True)


def trace(path: Path, batch_size: int, state: dict, key: str) -> tuple[float, list[int]]:
    """From building the mix on, as for the first batch."""

    def steps_of() -> list[int]:
        loader = shardmix.Loader(mix_of(batch_size), history=path)
        loader.load_state_dict(state)
        return loader.steps_of("a", key)

    return timed(steps_of)


def main(arguments: argparse.Namespace) -> None:
    FOLDER.write(DATA)
    first_batch(arguments.batch_size)  # so that neither side pays for imports or a cold page cache
    lines = []
    for reweights in arguments.reweights:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "history.jsonl")
            state = apart(write_history, path, arguments.batch_size, reweights)
            rounds = [
                (apart(first_batch, arguments.batch_size), *apart(trace, path, arguments.batch_size, state, key))
                for key in KEYS
            ]
            fresh, traced = (statistics.median(column) for column in list(zip(*rounds))[:2])
            figures = [f"{fresh:.2f} s", f"{traced:.2f} s", f"{traced / fresh:.1f}x", str(len(rounds[0][2]))]
            lines.append([f"{reweights:,}", f"{path.stat().st_size / 1e6:.2f} MB", *figures])
    print(markdown.table(["Reweights", "History", "First batch", "Tracing a key", "Ratio", "Steps found"], lines))
