"""Measures what remote reading costs at real size, over HTTPS, and prints Markdown tables."""

import argparse
from collections.abc import Callable

from benchmarks import nginx
from benchmarks.measuring import DATA
from benchmarks.remote import building, caching, changing, estimates, indexing, memory, packing, resuming, transport

PARTS: dict[str, tuple[Callable[[nginx.Server], str], ...]] = {
    "traffic": (estimates.table, resuming.table),
    "reweight-images": (changing.images_table,),
    "reweight-text": (changing.text_table,),
    "state": (changing.state_table,),
    "wide-state": (changing.wide_state_table,),
    "adapt": (resuming.adapted_table,),
    "packing": (packing.table,),
    "memory": (memory.table, lambda server: indexing.table()),
    "3000-subsets": (memory.thousands_table,),
    "setup": (building.table, caching.table),
    "transport": (transport.table,),
}


def _part(name: str) -> str:
    if name not in PARTS:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(PARTS)}")
    return name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("parts", nargs="*", type=_part, metavar="part", help=f"{', '.join(PARTS)} (default: all)")


def main(arguments: argparse.Namespace) -> None:
    with nginx.serving(DATA) as server:
        for part in arguments.parts or PARTS:
            for table in PARTS[part]:
                print(table(server), end="\n\n", flush=True)
