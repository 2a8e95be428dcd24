"""The ``shardmix`` command.

Each subcommand imports what it needs only when it runs, so that ``--help`` is quick.
"""

import io
import os
import sys
import warnings
from typing import Any

import typer

from shardmix.cli import check, demo, index, plan, run, used
from shardmix.errors import ShardmixError, ShardmixWarning

_SUBCOMMANDS = {
    "demo": demo,
    "index": index,
    "plan": plan,
    "run": run,
    "check": check,
    "used": used,
}

app = typer.Typer(
    help="Mix weighted tar, Parquet, Arrow and JSON Lines shards into one exact, resumable "
    "PyTorch stream.",
    epilog="Example: shardmix demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _name, _module in _SUBCOMMANDS.items():
    _class = getattr(_module, "Command", None)
    app.command(_name, cls=_class, epilog=f"Example: {_module.EXAMPLE}")(_module.command)


def main() -> None:
    """Run the command. Errors that a user can cause are printed without a traceback."""
    _print_warnings_plainly()
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a sample's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    # A config's module:function is then found in the same place as by a training script.
    sys.path.append(os.getcwd())
    try:
        app(prog_name="shardmix")
    except ShardmixError as error:
        sys.exit(f"Error: {error}")


def _print_warnings_plainly() -> None:
    """Print shardmix's warnings without a file name and a line of source."""
    default_show = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if issubclass(category, ShardmixWarning):
            print(f"Warning: {message}", file=sys.stderr)
        else:
            default_show(message, category, *args, **kwargs)

    warnings.showwarning = show
