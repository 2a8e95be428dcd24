"""The ``shardmix`` command. Each command imports what it needs when it runs, so that --help is quick."""

import os
import sys
import warnings
from typing import Any

import typer

from shardmix.cli import check, demo, index, plan, run
from shardmix.errors import ShardmixError, ShardmixWarning

app = typer.Typer(
    help="Mix weighted tar, Parquet and JSON Lines shards into one exact, resumable PyTorch stream.",
    epilog="Example: shardmix demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _name, _command in {
    "demo": demo,
    "index": index,
    "plan": plan,
    "run": run,
    "check": check,
}.items():
    app.command(_name, epilog=f"Example: {_command.EXAMPLE}")(_command.command)


def main() -> None:
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
        if issubclass(category, ShardmixWarning):
            print(f"Warning: {message}", file=sys.stderr)
        else:
            usual(message, category, *rest, **named)

    warnings.showwarning = show
    sys.path.append(
        os.getcwd()
    )  # so that a config's module:function is found, as it is by a training script
    try:
        app(prog_name="shardmix")
    except ShardmixError as error:
        sys.exit(f"Error: {error}")
