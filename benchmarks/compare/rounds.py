"""Prepares every contender, then measures them in interleaved rounds."""

import contextlib
import itertools
import json
import os
import platform
import random
import sys
import time
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from benchmarks import nginx
from benchmarks.compare import page_cache, steady
from benchmarks.compare.contenders import BASELINE, CONTENDERS, OURS
from benchmarks.compare.environments import Failure
from benchmarks.compare.figures import Cell
from benchmarks.compare.job import AnyJob
from benchmarks.compare.launch import launch
from benchmarks.compare.preparation import Preparation, files
from benchmarks.compare.rows import AnyRow, RealRow, Row, entrants
from benchmarks.compare.settings import Settings
from benchmarks.measuring import DATA


def run(rows: list[AnyRow], settings: Settings) -> dict[str, Any]:
    """The results as JSON data, saved after each measurement. A cell holds its runs, and an error if a step failed."""
    remote = any(not isinstance(row, Row) and row.source != "local" for row in rows)
    with nginx.serving(DATA) if remote else contextlib.nullcontext() as server:
        preparation = Preparation(settings, server)
        cells, work = _cells(rows, preparation)
        results = _results(rows, cells, settings)
        for number, row in itertools.product(range(settings.rounds), rows):
            for job in random.Random(f"{number} {row.name}").sample(work[row.name], len(work[row.name])):
                if "error" not in (cell := cells[row.name][job.contender]):
                    outcome = _record(replace(job, seed=number), preparation, cell, results["versions"])
                    print(f"Round {number + 1}, {row.name}, {job.contender}: {outcome}", file=sys.stderr)
                    settings.out.write_text(json.dumps(results, indent=1) + "\n")
    return results


def _results(rows: list[AnyRow], cells: dict[str, dict[str, Cell]], settings: Settings) -> dict[str, Any]:
    versions = {name: version(name) for name in ("torch", "pillow")}
    if settings.baseline:
        versions[BASELINE] = settings.baseline
    system = f"{platform.machine()} {platform.system()}"
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": f"{os.cpu_count()} cores, {system}, Python {platform.python_version()}",
        "settings": {"scale": settings.scale, "seconds": settings.seconds, "rounds": settings.rounds},
        "versions": versions,
        "contenders": [name for name in CONTENDERS if any(name in row for row in cells.values())],
        "rows": [{"name": row.name, "title": row.title, "cells": cells[row.name]} for row in rows],
    }


def _cells(rows: list[AnyRow], preparation: Preparation) -> tuple[dict[str, dict[str, Cell]], dict[str, list[AnyJob]]]:
    """Each row's empty cells, and the prepared jobs that fill them. Rows that are the same to a peer share its cell."""
    cells: dict[str, dict[str, Cell]] = {row.name: {} for row in rows}
    work: dict[str, list[AnyJob]] = {row.name: [] for row in rows}
    distinct: dict[object, Cell] = {}
    settings = preparation.settings
    for row in rows:
        for name in entrants(row, settings.peers, settings.baseline is not None and row.name in settings.baseline_rows):
            key = name, (row.for_peers if isinstance(row, RealRow) and name not in OURS else row.name)
            if key not in distinct:
                distinct[key], job = {"runs": []}, preparation.job(row, name)
                if isinstance(python := preparation.python(job), Failure):
                    distinct[key]["error"] = str(python)
                work[row.name].append(job)
            cells[row.name][name] = distinct[key]
    return cells, work


def _record(job: AnyJob, preparation: Preparation, cell: Cell, versions: dict[str, str]) -> str:
    """Measures once, and adds the run or the error to the cell. Returns a line of progress."""
    started = time.monotonic()
    try:
        result = _measure(job, preparation)
    except Failure as failure:
        cell["error"] = str(failure)
        return f"FAILED: {failure}"
    if found := result.pop("version"):
        versions[job.contender] = found
    cell["runs"].append(result)
    return f"{result['samples'] / result['seconds']:,.0f} samples/s (took {time.monotonic() - started:.1f} s)"


def _measure(job: AnyJob, preparation: Preparation) -> dict[str, Any]:
    python, server = preparation.python(job), preparation.server
    (page_cache.evict if job.row.cold else page_cache.fill)(files(job))
    timeout = 120 * max(preparation.settings.scale, 1) + steady.LIMIT * job.seconds
    if job.url is None:
        return launch(python, "measure", job, timeout)
    try:
        result = launch(python, "measure", job, timeout)
    finally:
        traffic = server.traffic()  # also after a failure, or the next job would be charged for it
    counts = {name: getattr(traffic, name) for name in ("requests", "shard_requests", "shard_bytes", "index_bytes")}
    timed = result["from"], result["to"]
    counts |= {"timed_bytes": traffic.bytes_within(*timed), "timed_requests": traffic.requests_within(*timed)}
    return result | counts
