"""Runs one of shardmix's benchmarks. NAME --help says more about it.

Data, the peers' environments and results are kept in .bench, or in the folder that SHARDMIX_BENCH names.
"""

import argparse
import importlib
import signal
import sys

from benchmarks.nginx import ServerError

# Each name's module and what it measures. The module has `main()`, which may return an exit status. One with options
# has `add_arguments(parser)` too, and its `main` gets them.
BENCHMARKS = {
    "compare": ("compare.command", "samples per second beside other loaders, with the targets"),
    "remote": ("remote.command", "requests, bytes, memory and changes of a running mix, over HTTPS"),
    "shuffle": ("shuffle.command", "how well sorted data is mixed in a global batch"),
    "scale": ("scale", "planning for a million shards"),
    "planning": ("planning", "the time that `shardmix plan` takes for 3,000 subsets"),
    "caps": ("caps", "streaming and planning with max_passes"),
    "resume": ("resume", "resuming, and memory and open files over many epochs"),
    "lengths": ("lengths", "packing and batches by length"),
    "tokens": ("tokens.command", "tokens per second from token files, beside Megatron, litdata and Grain"),
    "chat": ("chat", "packed chats, beside the bare template and tokenizer"),
    "folder": ("folder", "a folder of JPEGs with random crops, beside a DataLoader over Pillow"),
    "views": ("views", "DINO's ten views beside Pillow and DALI, and the cost of normalize"),
    "selection": ("selection", "selecting from 100 million Parquet rows"),
    "holdout": ("holdout", "what a hold-out costs training, and what evaluating it reads"),
    "expand": ("expand", "the bytes that expand fetches of short and long recordings"),
    "files": ("named_files", "loose files that rows name, from a disk, over HTTPS and from S3"),
    "clips": ("clips", "random clips of video and sound, beside a bare PyAV seek and Energon"),
    "after": ("after", "save_used and after, with 100 million samples on 2,048 lanes"),
    "tracing": ("tracing", "finding a key's steps in the history of a million steps"),
    "row-groups": ("row_groups", "memory with large row groups"),
    "sampling": ("sampling", "the samplers, and split_by with many classes"),
    "serve": ("nginx", "nothing: it serves the data for measurements of your own"),
}


def main() -> int | str | None:
    listing = "".join(f"\n  {name:12}{summary}" for name, (_, summary) in BENCHMARKS.items())
    parser = _parser("python -m benchmarks", __doc__, f"benchmarks:{listing}")
    parser.add_argument("name", choices=BENCHMARKS, metavar="NAME", help="one of those below")
    parser.add_argument("options", nargs=argparse.REMAINDER, default=[], help="the benchmark's own")
    chosen = parser.parse_args(sys.argv[1:] or ["--help"])

    module = importlib.import_module(f"benchmarks.{BENCHMARKS[chosen.name][0]}")
    parser = _parser(f"{parser.prog} {chosen.name}", module.__doc__)
    has_options = hasattr(module, "add_arguments")
    if has_options:
        module.add_arguments(parser)
    arguments = parser.parse_args(chosen.options)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that nginx and the contenders end too
    try:
        return module.main(arguments) if has_options else module.main()
    except ServerError as error:
        return f"Error: {error}"


def _parser(program: str, description: str, epilog: str | None = None) -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(program, description=description, epilog=epilog, formatter_class=layout)


if __name__ == "__main__":
    sys.exit(main())
