"""Measures shardmix beside other loaders. The exit status is 1 if any contender failed."""

import argparse
import json
import math
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from benchmarks.compare import baseline, figures, rounds, table, targets
from benchmarks.compare.contenders import CEILING, PEERS
from benchmarks.compare.environments import Failure
from benchmarks.compare.rows import HEADLINE, ROWS
from benchmarks.compare.settings import Settings
from benchmarks.measuring import FOLDER


def _some_of(known: Collection[str], **groups: Collection[str]) -> Callable[[str], list[str]]:
    groups["all"] = known

    def parse(text: str) -> list[str]:
        names = [name for word in map(str.strip, text.split(",")) for name in groups.get(word, [word])]
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return list(dict.fromkeys(names))

    return parse


def _positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, got {text}")
        return kind(text)

    return number


def _commit(revision: str) -> str:
    try:
        return baseline.commit_of(revision)
    except Failure as failure:
        raise argparse.ArgumentTypeError(str(failure)) from None


def _saved_results(path: str) -> dict[str, Any]:
    if not Path(path).is_file():
        raise argparse.ArgumentTypeError(f"{path} is not a file")
    return json.loads(Path(path).read_text())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    rows, peers = _some_of(ROWS, headline=HEADLINE), [*PEERS, CEILING]
    add("--rows", type=rows, metavar="A,B", help=f"all, headline, or some of: {', '.join(ROWS)}")
    add("--peers", type=_some_of(peers, none=()), metavar="A,B", help=f"all, none, or some of: {', '.join(peers)}")
    add("--baseline", type=_commit, metavar="REV", help="also measure shardmix as it was at this git revision")
    add(
        "--baseline-rows",
        type=rows,
        metavar="A,B",
        help="where to measure the baseline (default: in all of --rows, or else in the rows whose targets need it)",
    )
    add("--scale", type=_positive(float), default=1, help="of the small rows: 1 is 100,000 samples and 10,000 images")
    add("--seconds", type=_positive(float), default=2, help="the least timed stretch, and the unit of caps (default 2)")
    add("--rounds", type=_positive(int), default=3, help="measurements of each cell (default 3)")
    add("--prepare", action="store_true", help="measure nothing, and only make the data and install the peers")
    add("--out", type=Path, metavar="FILE", help="the JSON to write (default: a new file in the folder's results/)")
    add("--load", type=_saved_results, metavar="FILE", help="measure nothing, and show this JSON or its --rows")
    add("--chart", type=Path, metavar="FILE", help="also draw a PNG")


def main(arguments: argparse.Namespace) -> int:
    results = arguments.load or _measure(arguments)
    if arguments.rows:
        found = {row["name"]: row for row in results["rows"]}
        results["rows"] = [found[name] for name in arguments.rows if name in found]
    print(table.report(results))
    if arguments.chart:
        from benchmarks.compare import chart

        chart.draw(results, arguments.chart)
    return 1 if figures.failures(results) else 0


def _measure(arguments: argparse.Namespace) -> dict[str, Any]:
    rows = [ROWS[name] for name in arguments.rows] if arguments.rows else [row for row in ROWS.values() if row.default]
    settings = Settings(
        out=arguments.out or FOLDER / "results" / time.strftime("compare-%Y%m%d-%H%M%S.json"),
        peers=arguments.peers,
        baseline=arguments.baseline,
        baseline_rows=arguments.baseline_rows or arguments.rows or targets.rows_with_baseline(),
        scale=arguments.scale,
        seconds=arguments.seconds,
        rounds=0 if arguments.prepare else arguments.rounds,
    )
    settings.out.parent.mkdir(parents=True, exist_ok=True)
    if settings.rounds:
        print(f"Results go to {settings.out} as they come", file=sys.stderr)
    return rounds.run([row for row in rows if settings.baseline or not row.old_index], settings)
