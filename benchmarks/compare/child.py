"""The entry point of a contender's process: ``python -m benchmarks.compare.child ACTION FOLDER``."""

import importlib
import importlib.metadata
import json
import pickle
import sys
from pathlib import Path

from benchmarks.compare import timing
from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.job import Job


def main(action: str, folder: Path) -> None:
    job: Job = pickle.loads((folder / "job.pickle").read_bytes())
    if action == "measure" and not job.row.index:
        importlib.import_module("torch")  # every consumer is a training process, so memory is compared like for like
    module = importlib.import_module(f"benchmarks.compare.loaders.{job.contender}")
    if action == "prepare":
        module.prepare(job)
        result = {}
    elif job.row.index:
        result = timing.indexing(module.indexer(job, folder), job)
    else:
        batches = module.batches(job)  # a generator, so the loader is built on the clock
        result = timing.streaming(batches, job)
        batches.close()
    package = CONTENDERS[job.contender].package
    (folder / "draft.json").write_text(
        json.dumps({**result, "version": package and importlib.metadata.version(package)})
    )
    (folder / "draft.json").replace(folder / "result.json")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
