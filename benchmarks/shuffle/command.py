"""Counts the distinct groups in a global batch, in % of what a perfect shuffle gives."""

import argparse
import json
import subprocess
import sys

from benchmarks import markdown
from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.environments import python_for
from benchmarks.measuring import DATA, FOLDER, ROOT
from benchmarks.shuffle import ours
from benchmarks.shuffle.data import CORPORA
from benchmarks.shuffle.peers import PEERS
from benchmarks.shuffle.score import GROUPS, RANKS, percentages


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--formats", nargs="*", choices=CORPORA, default=list(CORPORA))
    parser.add_argument("--peers", nargs="+", choices=[*PEERS, "all"], default=[], help="these take minutes")
    parser.add_argument("--seeds", type=int, default=3, help="how many are averaged")
    parser.add_argument("--check", action="store_true", help="compare with delivered batches")


def _cells(by_ranks: dict[int, dict[int, float]]) -> list[str]:
    return [f"{by_ranks[ranks][groups]:.1f}%" for groups in GROUPS for ranks in RANKS]


def _our_line(name: str, options: argparse.Namespace) -> list[str]:
    corpus = CORPORA[name]
    runs = [ours.PlannedRun(corpus, DATA, seed) for seed in range(options.seeds)]
    if options.check and not runs[0].is_delivered_as_planned():
        sys.exit(f"{corpus.title}: the delivered batches differ from the planned ones")
    by_ranks = {ranks: percentages(batch for run in runs for batch in run.global_batches(ranks)) for ranks in RANKS}
    return [f"shardmix, {corpus.title}", *_cells(by_ranks)]


def _peers_line(name: str) -> list[str]:
    peer = PEERS[name]
    python = python_for(CONTENDERS[peer.contender], FOLDER / "envs").program
    output = subprocess.check_output([python, "-m", "benchmarks.shuffle.peers", name], cwd=ROOT)
    figures = json.loads(output.splitlines()[-1])
    return [peer.title, *_cells({ranks: dict(zip(GROUPS, by_groups)) for ranks, by_groups in zip(RANKS, figures)})]


def main(options: argparse.Namespace) -> None:
    with ours.packing_only_one_shard():
        lines = [_our_line(name, options) for name in options.formats]
    lines += map(_peers_line, PEERS if "all" in options.peers else options.peers)
    head = [f"{groups:,} groups on {ranks}" for groups in GROUPS for ranks in RANKS]
    print(markdown.table(["Loader, by groups and ranks", *head], lines))
