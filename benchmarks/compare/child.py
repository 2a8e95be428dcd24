"""The entry point of a contender's process: ``python -m benchmarks.compare.child ACTION FOLDER``."""

import importlib
import importlib.metadata
import json
import os
import pickle
import sys
from pathlib import Path

from benchmarks.compare import steady, timing
from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.job import AnyJob, DocumentJob, RealJob


def main(action: str, folder: Path) -> None:
    job: AnyJob = pickle.loads((folder / "job.pickle").read_bytes())
    contender, real = CONTENDERS[job.contender], isinstance(job, RealJob)
    if action == "measure" and not job.row.index:
        importlib.import_module("torch")  # every consumer is a training process, so memory is compared like for like
    module = importlib.import_module(f"benchmarks.compare.loaders.{contender.module}")
    if action == "prepare":
        (module.prepare_real if real else module.prepare)(job)
        result = {}
    elif isinstance(job, DocumentJob):
        result = steady.streaming(module.document_batches(job, folder), job)
    elif real:
        batches = module.real_batches(job, folder)  # a generator, so the loader is built on the clock
        result = steady.streaming(batches, job)
    elif job.row.index:
        result = timing.indexing(module.build_index, job, folder)
    else:
        batches = module.batches(job)
        result = timing.streaming(batches, job)
        batches.close()
    version = contender.package and importlib.metadata.version(contender.package)
    (folder / "draft.json").write_text(json.dumps({**result, "version": version}))
    (folder / "draft.json").replace(folder / "result.json")
    if not job.row.workers:
        os._exit(0)  # there is nothing to clean up, and the parent need not wait for its next look


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
