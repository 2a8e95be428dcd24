"""Indexes a folder whose shards are all hard links to one file, without reading that file thousands of times."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

INDEX = "_shardmix"
DONE = "benchmark.json"  # in the index's folder, with its version. It is written last


def is_current(folder: Path) -> bool:
    """Tells whether the folder has a whole index of the version that shardmix writes."""
    from shardmix.catalog.shared_index import VERSION

    done = folder / INDEX / DONE
    return done.exists() and json.loads(done.read_text()) == VERSION


def write(folder: Path, options: Sequence[str] = (), **settings: Any) -> None:
    """Indexes the first shard, and links its files for the others. `shardmix index` then finds those unchanged.

    `settings` are those of a mix whose lengths the index is to have.
    """
    from shardmix.storage.storage import digest

    index = folder / INDEX
    shutil.rmtree(index, ignore_errors=True)
    first, *others = sorted(folder.iterdir())
    _run_index(first, options, settings)
    for file in list((index / "shards").iterdir()):
        for shard in others:
            os.link(file, file.with_name(f"{digest(shard.name)}.{file.name.partition('.')[2]}"))
    _run_index(folder, options, settings)
    version = json.loads((index / "index.json").read_text())["version"]
    (index / DONE).write_text(json.dumps(version))


def _run_index(target: Path, options: Sequence[str], settings: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "mix.json")
        config.write_text(json.dumps({"subsets": {"data": str(target.absolute())}, **settings}))
        command = [sys.executable, "-m", "shardmix", "index", config, "--workers=1", *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
