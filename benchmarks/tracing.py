"""Traces a key in a million steps of 256 ranks x 8 workers, beside the time to a fresh start's first batch.

The mix has two subsets of 20 million Parquet rows. Both times include building it, with what that keeps in the user's
cache. Under "ids" the key is a column, so its first look-up gathers all keys of the subset. That is timed by itself.

No such run is made. The history is written by the Loader's own recorder, with the steps between changes passed over.
"""

import argparse
import os
import statistics
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import shardmix
from benchmarks import after, markdown
from benchmarks.measuring import DATA, apart, timed
from benchmarks.real_size import FOLDERS, PARQUET, WORLD_SIZE
from shardmix.mixture.mark import Mark
from shardmix.mixture.run_history.file import HistoryFile
from shardmix.mixture.run_history.recorder import Recorder
from shardmix.mixture.run_state import RunState

WORKERS, STEPS = 8, 1_000_000
PLACES = [(0.017, 123), (0.5, 40_000), (0.999, 7)]  # of the traced samples: how far into the shards, and the row
MODES: dict[str, dict[str, Any]] = {
    "samples": {"batch_size": 8},
    "ids": {"batch_size": 8},
    # These two have a million tokens in a step, and a trillion in the run.
    "buckets": {"batching": "by_length", "length": "n", "batch_budget": 4096},
    "rows": {"batch_size": 1, "pack": {"length": 4096, "by": "n"}},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--modes", nargs="*", choices=MODES, default=list(MODES))
    parser.add_argument("--reweights", type=int, nargs="+", default=[0, 100], help="how many the run has")
    parser.add_argument("--shards", type=int, default=400, help="in each subset, of 50,000 samples, up to 1500")
    parser.add_argument("--keys", type=int, default=1, choices=[1, 2, 3], help="to trace, each in a new process")


def write_ids(count: int) -> Path:
    """Returns the folder. Shards with keys of their own cannot be links to one file, so their texts are short."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder = DATA / "with-ids"
    folder.mkdir(parents=True, exist_ok=True)
    texts = pa.array(["a text"] * PARQUET.samples)
    options = {"use_dictionary": ["txt"], "column_encoding": {"id": "DELTA_BINARY_PACKED"}}
    for shard in range(count):
        path = folder / f"{shard:05}.parquet"
        if not path.exists():
            table = pa.table({"id": np.arange(PARQUET.samples) + shard * PARQUET.samples, "txt": texts})
            pq.write_table(table, folder / "draft", **options)
            (folder / "draft").replace(path)
    return folder


def write_subsets(mode: str, shards: int) -> dict[str, Any]:
    if mode == "samples":
        folder = FOLDERS["parquet-3000"]
        folder.write(DATA)
        return {"a": folder.pattern(DATA, 0, shards), "b": folder.pattern(DATA, shards, shards)}
    if mode == "ids":
        subset = {"shards": f"{write_ids(shards)}/{{00000..{shards - 1:05}}}.parquet", "key": "id"}
        return {"a": subset, "b": subset}
    pattern = after.write_shards(mode, shards)
    return {"a": pattern, "b": pattern}  # the same shards, so that they are packed or sorted only once


def key_at(mode: str, shards: int, place: tuple[float, int]) -> str:
    shard, row = int(place[0] * shards), place[1]
    return str(shard * PARQUET.samples + row) if mode == "ids" else f"{shard:05}.parquet:{row}"


def mix_of(settings: dict[str, Any]) -> shardmix.Mixer:
    warnings.simplefilter("ignore", shardmix.ShardmixWarning)
    return shardmix.Mixer(stop="never", lanes=WORLD_SIZE * WORKERS, rank=0, world_size=WORLD_SIZE, **settings)


def first_batch(settings: dict[str, Any]) -> float:
    return timed(lambda: next(iter(shardmix.Loader(mix_of(settings)))))[0]


def write_history(path: Path, settings: dict[str, Any], reweights: int) -> dict:
    """Returns the state at the run's end."""
    recorder = Recorder(HistoryFile(path))
    run = RunState.start(mix_of(settings).core.new_run).with_iteration(1, WORLD_SIZE, 0)
    for number in range(reweights + 1):
        if number:
            run = run.reweighted({"a": 1 + number % 2}, WORLD_SIZE, 0)
        run = recorder.before_step(run, 0, WORLD_SIZE)
        stop = STEPS * (number + 1) // (reweights + 1)
        stream = run.stream.advanced((stop - run.mark.step) * WORLD_SIZE)
        run = run._replace(stream=stream, mark=Mark(run.mark.span, stop, stop))
    return run.save(WORLD_SIZE, 0, 0, with_mark=True)


def trace(path: Path, settings: dict[str, Any], state: dict, key: str) -> tuple[float, list[int]]:
    def steps_of() -> list[int]:
        loader = shardmix.Loader(mix_of(settings), history=path)
        loader.load_state_dict(state)
        return loader.steps_of("a", key)

    return timed(steps_of)


def gather_keys(settings: dict[str, Any], key: str) -> float:
    loader = shardmix.Loader(mix_of(settings))
    return timed(lambda: loader.steps_of("a", key))[0]


def measure(settings: dict[str, Any], reweights: int, keys: list[str], path: Path) -> list[str]:
    state = apart(write_history, path, settings, reweights)
    rounds = [(apart(first_batch, settings), *apart(trace, path, settings, state, key)) for key in keys]
    fresh, traced = (statistics.median(column) for column in list(zip(*rounds))[:2])
    figures = [f"{fresh:.2f} s", f"{traced:.2f} s", f"{traced / fresh:.1f}x", str(len(rounds[0][2]))]
    return [f"{reweights:,}", f"{path.stat().st_size / 1e6:.2f} MB", *figures]


def main(arguments: argparse.Namespace) -> None:
    import shardmix.torch.loader  # noqa: F401  (once, before the forks)

    lines, notes = [], []
    cache = os.environ["SHARDMIX_CACHE"]
    with tempfile.TemporaryDirectory() as folder:
        for mode in arguments.modes:
            settings = MODES[mode] | {"subsets": apart(write_subsets, mode, arguments.shards)}
            keys = [key_at(mode, arguments.shards, place) for place in PLACES[: arguments.keys]]
            # The ids get an empty cache, so that each run gathers them.
            os.environ["SHARDMIX_CACHE"] = folder if mode == "ids" else cache
            apart(first_batch, settings)  # so that neither side pays for a cold cache
            if mode == "ids":
                notes.append(f"The first look-up of an id took {apart(gather_keys, settings, keys[0]):.1f} s.")
            for reweights in arguments.reweights:
                path = Path(folder, f"{mode}-{reweights}.jsonl")
                lines.append([mode, *measure(settings, reweights, keys, path)])
    head = ["", "Reweights", "History", "First batch", "Tracing a key", "Ratio", "Steps found"]
    print(markdown.table(head, lines), *notes, sep="\n")
