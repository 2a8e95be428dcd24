"""The arguments and options that several commands share."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardmix.errors import StateError
from shardmix.util.urls import redact_url

if TYPE_CHECKING:
    from shardmix.mixture.saving import SavedRun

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
        "--format",
        metavar="NAME",
        help="tar, parquet, arrow, jsonl, megatron, tokens or folder, if the names do not tell.",
    ),
]
Dtype = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The type of the ids in bare token files, such as uint16."),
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


def read_state(path: str) -> "SavedRun":
    """Read the file that ``--state`` names."""
    from shardmix.config.text import parse
    from shardmix.mixture.saving import SavedRun

    option = f"--state {redact_url(path)}"
    try:
        data = Path(path).expanduser().read_bytes()
        return SavedRun.parse(parse(data, ".json"))
    except OSError as error:
        raise StateError(f"{option}: {error.strerror}") from None
    except StateError as error:
        raise StateError(f"{option}: {error}") from None
    except ValueError as error:
        cure = "It must hold json.dumps(loader.state_dict())"
        raise StateError(f"{option}: {error}. {cure}") from None


def print_json(data: Any) -> None:
    """Print a command's result for ``--json``."""
    print(json.dumps(data, indent=2))
