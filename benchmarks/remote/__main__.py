"""Measures what remote reading costs at real size, on nginx, and prints Markdown tables."""

import argparse
import signal
import sys
from collections.abc import Callable

from benchmarks import nginx
from benchmarks.measuring import DATA
from benchmarks.remote import building, caching, changing, estimates, indexing, memory, packing, resuming, transport

PARTS: dict[str, tuple[Callable[[nginx.Server], str], ...]] = {
    "traffic": (estimates.table, resuming.table),
    "changes": (changing.speed_table, changing.state_table, resuming.adapted_table),
    "packing": (packing.table,),
    "memory": (memory.table, lambda server: indexing.table()),
    "setup": (building.table, caching.table),
    "transport": (transport.table,),
}


def _part(name: str) -> str:
    if name not in PARTS:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(PARTS)}")
    return name


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.remote", description=__doc__)
    parser.add_argument("parts", nargs="*", type=_part, metavar="part", help=f"{', '.join(PARTS)} (default: all)")
    parts = parser.parse_args().parts or PARTS
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that nginx is ended too
    try:
        with nginx.serving(DATA) as server:
            for part in parts:
                for table in PARTS[part]:
                    print(table(server), end="\n\n", flush=True)
    except nginx.ServerError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
