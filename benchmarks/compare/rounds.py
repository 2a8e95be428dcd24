"""Prepares every contender, then measures them in interleaved rounds."""

import os
import platform
import random
import shutil
import sys
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks import data
from benchmarks.compare import page_cache
from benchmarks.compare.contenders import CONTENDERS, SUBJECT
from benchmarks.compare.environments import Failure, python_for
from benchmarks.compare.job import Job, Subset
from benchmarks.compare.launch import launch
from benchmarks.compare.rows import Row


def run(rows: list[Row], names: list[str], folder: Path, scale: float, seconds: float, rounds: int) -> dict[str, Any]:
    """The results as JSON data. A cell holds its runs, and an error if any step for it failed."""
    started = datetime.now(UTC).isoformat(timespec="seconds")
    subsets = {kind: _subsets(kind, folder, scale) for kind in dict.fromkeys(row.data for row in rows)}
    jobs: dict[str, list[Job]] = {row.name: [] for row in rows}
    for row in rows:
        samples = data.count(data.IMAGE_SAMPLES if row.data == "images" else data.SMALL_SAMPLES, scale)
        for name in (name for name in names if name in row.contenders):
            home = folder / "prepared" / f"{row.data}-x{scale:g}" / name
            jobs[row.name].append(Job(name, row, subsets[row.data], samples, home, seconds))
    cells: dict[str, dict[str, Any]] = {row: {job.contender: {"runs": []} for job in jobs[row]} for row in jobs}

    pythons: dict[Path, Path | Failure] = {}
    for job in (job for row in jobs.values() for job in row):
        if job.home not in pythons:
            try:
                pythons[job.home] = _prepared(job, folder, timeout=900 * max(scale, 1))
            except Failure as failure:
                pythons[job.home] = failure

    versions = {name: version(name) for name in ("torch", "pillow")}
    for number in range(rounds):
        for row in rows:
            for job in random.Random(f"{number} {row.name}").sample(jobs[row.name], len(jobs[row.name])):
                cell, python = cells[row.name][job.contender], pythons[job.home]
                if "error" in cell:
                    continue
                try:
                    if isinstance(python, Failure):
                        raise python
                    (page_cache.evict if row.cold else page_cache.fill)(_files(job))
                    result = launch(python, "measure", replace(job, seed=number), 120 * max(scale, 1) + 2 * seconds)
                except Failure as failure:
                    cell["error"], outcome = str(failure), f"FAILED: {failure}"
                else:
                    if found := result.pop("version"):
                        versions[job.contender] = found
                    cell["runs"].append(result)
                    outcome = f"{result['samples'] / result['seconds']:,.0f} samples/s"
                print(f"Round {number + 1}/{rounds}, {row.name}, {job.contender}: {outcome}", file=sys.stderr)

    system = f"{platform.machine()} {platform.system()}"
    return {
        "started": started,
        "machine": f"{os.cpu_count()} cores, {system}, Python {platform.python_version()}",
        "settings": {"scale": scale, "seconds": seconds, "rounds": rounds},
        "versions": versions,
        "contenders": [name for name in names if any(name in row for row in cells.values())],
        "rows": [{"name": row.name, "title": row.title, "cells": cells[row.name]} for row in rows],
    }


def _subsets(kind: str, folder: Path, scale: float) -> list[Subset]:
    print(f"Making the data: {kind}", file=sys.stderr)
    patterns = getattr(data, kind)(folder / "data", scale)
    return [Subset(name, data.WEIGHTS[name], data.shards(pattern)) for name, pattern in patterns.items()]


def _prepared(job: Job, folder: Path, timeout: float) -> Path:
    """Installs the contender and has it write its copy or index, unless that is current. Returns its Python."""
    contender = CONTENDERS[job.contender]
    python = python_for(contender, folder / "envs")
    if contender.prepares is None:
        return python
    stamp = job.home / "prepared.txt"
    code = Path(__file__).with_name("loaders") / f"{job.contender}.py"
    sources = [code, *(shard for subset in job.subsets for shard in subset.shards)]
    wanted = repr([contender, *(source.stat().st_mtime_ns for source in sources)])
    # shardmix's index is always written anew, since it must match the code in the working tree.
    if job.contender == SUBJECT or not stamp.exists() or stamp.read_text() != wanted:
        print(f"Preparing {job.row.data} for {job.contender}", file=sys.stderr)
        shutil.rmtree(job.home, ignore_errors=True)
        launch(python, "prepare", job, timeout)
        stamp.write_text(wanted)
        os.sync()  # or writeback would run during the first measurements
    return python


def _files(job: Job) -> list[Path]:
    own = [path for path in job.home.rglob("*") if path.is_file()]
    if CONTENDERS[job.contender].prepares == "copy":
        return own
    return own + [shard for subset in job.subsets for shard in subset.shards]
