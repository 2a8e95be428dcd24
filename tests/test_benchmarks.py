"""The benchmarks' entry point and their verdicts. Nothing here is measured."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.compare import targets
from benchmarks.compare.rows import HEADLINE, ROWS

RUN = {"samples": 1000, "seconds": 1, "first_batch": 1, "shard_bytes": 100, "index_bytes": 1, "timed_requests": 50}


def results(speeds):
    """Every headline row, where a cell has 1,000 samples/s unless `speeds` has its row and contender."""
    rows = []
    for name in HEADLINE:
        cells = {who: {"runs": [RUN | {"samples": speeds.get((name, who), 1000)}]} for who in ROWS[name].contenders}
        rows.append({"name": name, "title": ROWS[name].title, "cells": cells})
    return {"rows": rows}


def benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)


def test_the_headline_rows_are_held_against_their_targets():
    speeds = {("https-images", "shardmix"): 3600, ("https-20", "shardmix"): 2700, ("crop-640", "dali"): 2000}
    found = {ratio.title: (ratio.value, ratio.met) for ratio in targets.ratios(results(speeds))}
    assert found["HTTPS, indexed, images, to webdataset"] == (3.6, True)
    assert found["20 shards to 2,000, HTTPS"] == (0.75, False)
    assert found["Random crop and flip, 640x480, to the fastest peer"] == (0.5, False)
    assert found["Requests a sample, 300 subsets of Parquet"] == (0.05, True)
    assert found["First batch over HTTPS, counts only, in webdataset's samples"] == (1000, True)
    assert found["The baseline's index, to the baseline, local"] == (1, True)


def test_the_results_of_a_run_that_was_cut_short_can_be_shown(tmp_path):
    cells = {"shardmix": {"runs": [{"samples": 5000, "seconds": 2}]}, "webdataset": {"runs": []}}
    saved = {
        "machine": "2 cores",
        "settings": {"scale": 1, "seconds": 2, "rounds": 3},
        "versions": {},
        "contenders": list(cells),
        "rows": [{"name": "small", "title": "Text", "cells": cells}],
    }
    (tmp_path / "saved.json").write_text(json.dumps(saved))
    done = benchmarks("compare", "--load", tmp_path / "saved.json")
    assert (done.returncode, done.stderr) == (0, "")
    assert "| Text | 2,500 |  |" in done.stdout


def test_an_unknown_benchmark_is_refused_with_the_known_ones():
    done = benchmarks("speed")
    assert done.returncode == 2
    assert "compare" in done.stderr and "shuffle" in done.stderr
