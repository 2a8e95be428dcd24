"""Indexes a folder whose shards are all hard links to one file, without reading that file thousands of times.

A `source` is the folder with another revision of shardmix, which then writes the index in place of the working tree.
"""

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


def write(
    folder: Path, source: Path | None = None, options: Sequence[str] = (), join: Path | None = None, **settings: Any
) -> None:
    """Does nothing if the index is there, and of the version that would be written.

    Indexes the first shard, and links its files for the others, which `shardmix index` then finds unchanged. `join` is
    a folder of linked Parquet files, whose column "key" has the shards' keys. `settings` are those of a mix whose
    lengths the index is to have, and its subset's `expand`.
    """
    from shardmix.catalog.shared_index import VERSION

    done = folder / INDEX / DONE
    if done.exists() and (source or json.loads(done.read_text()) == VERSION):
        return
    print(f"Indexing {folder}", file=sys.stderr)
    folders = [folder, join] if join else [folder]
    for each in folders:
        shutil.rmtree(each / INDEX, ignore_errors=True)
    _run_index([min(each.iterdir()) for each in folders], source, options, settings)
    for each in folders:
        _link_files(each)
    _run_index(folders, source, options, settings)
    done.write_text(json.dumps(json.loads((folder / INDEX / "index.json").read_text())["version"]))


def _link_files(folder: Path) -> None:
    from shardmix.storage.storage import digest

    _, *others = sorted(shard.name for shard in folder.iterdir() if shard.is_file())
    for file in list((folder / INDEX / "shards").iterdir()):
        for name in others:
            os.link(file, file.with_name(f"{digest(name)}.{file.name.partition('.')[2]}"))


def _run_index(targets: list[Path], source: Path | None, options: Sequence[str], settings: dict[str, Any]) -> None:
    """The targets are the shards, and perhaps those of a join."""
    shards, *joined = map(str, targets)
    joins = {"meta": {"shards": joined[0], "key": "key"}} if joined else {}
    of_mix = dict(settings)
    subset = {"shards": shards, "join": joins}
    if expand := of_mix.pop("expand", None):
        subset["expand"] = expand
    environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    with tempfile.NamedTemporaryFile("w", suffix=".json") as config:
        json.dump({"subsets": {"data": subset}, **of_mix}, config)
        config.flush()
        command = [sys.executable, "-m", "shardmix", "index", config.name, "--workers=1", *options]
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
