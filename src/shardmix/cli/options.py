"""The arguments and options that several commands share."""

import json
from typing import Annotated, Any

import typer

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Config = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML, JSON or TOML config.")]
Targets = Annotated[
    list[str],
    typer.Argument(
        metavar="SHARDS_OR_CONFIG", help="A config, or shards as in a config's `shards`."
    ),
]
StorageOptions = Annotated[
    str | None,
    typer.Option(metavar="JSON", help='fsspec options for the shards, such as {"anon": true}.'),
]
Format = Annotated[
    str | None,
    typer.Option(
        "--format", metavar="NAME", help="tar, parquet, arrow or jsonl, if the names do not tell."
    ),
]
Processes = Annotated[
    int | None, typer.Option("--workers", min=1, help="Processes to use. By default one per core.")
]
Workers = Annotated[int, typer.Option(min=0, help="DataLoader workers per rank.")]
WorldSize = Annotated[int, typer.Option(min=1, help="The number of ranks.")]
Epoch = Annotated[int, typer.Option(min=0, help="The epoch, counted from 0.")]
HeldOut = Annotated[
    bool, typer.Option("--holdout", help="Take only the held-out samples, as mix.holdout() does.")
]


def print_json(data: Any) -> None:
    """Print a command's result for ``--json``."""
    print(json.dumps(data, indent=2))
