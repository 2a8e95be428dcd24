"""The command ``shardmix run``."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from shardmix.cli.options import Config, Epoch, HeldOut, Json, Workers, WorldSize, print_json

EXAMPLE = "shardmix run mix.yaml --workers 4 --steps 1000 --preview batches.png"

Steps = Annotated[
    int | None, typer.Option(min=1, help="Stop after this many batches. By default, one epoch.")
]
Seconds = Annotated[float | None, typer.Option(min=0, help="Stop after this long at the latest.")]
Rank = Annotated[int, typer.Option(min=0, help="The rank whose batches are streamed.")]
Preview = Annotated[
    str | None,
    typer.Option(
        metavar="[FILE]",
        help="Save a contact sheet of a few batches. Of packed tokens, print a sample of each "
        "subset with its trained tokens marked, which needs no FILE.",
    ),
]
_NO_FILE = "-"


class Command(TyperCommand):
    """Lets --preview go without a value, which typer's options cannot do by themselves."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        completed = []
        for argument, following in zip(args, [*args[1:], "--"]):
            is_bare = argument == "--preview" and following.startswith("--")
            completed.append(f"--preview={_NO_FILE}" if is_bare else argument)
        return super().parse_args(ctx, completed)


def command(
    config: Config,
    workers: Workers = 0,
    steps: Steps = None,
    seconds: Seconds = None,
    epoch: Epoch = 0,
    world_size: WorldSize = 1,
    rank: Rank = 0,
    preview: Preview = None,
    as_json: Json = False,
    holdout: HeldOut = False,
) -> None:
    """Stream a mix, and report delivered shares, samples/s and where the time goes.

    Ctrl-C stops early and still reports.
    """
    from shardmix.cli.preview import ContactSheet
    from shardmix.cli.timed_run import shares_text, speed_text, timed_run
    from shardmix.cli.trained_tokens import BatchMarker
    from shardmix.errors import ConfigError
    from shardmix.torch.mixer import Mixer

    sheet = ContactSheet(preview) if preview and preview != _NO_FILE else None
    mixer = Mixer.from_config(config, rank=rank, world_size=world_size)
    if holdout:
        mixer = mixer.holdout()
    settings = mixer.core.mixture.settings
    marker = BatchMarker(settings) if preview and settings.packs_tokens else None
    if preview and not (sheet or marker):
        raise ConfigError(
            "--preview needs a file name, such as batches.png, unless rows are tokens"
        )

    def on_batch(batch: Any) -> None:
        if sheet:
            sheet.add(batch)
        if marker:
            marker.add(batch)

    result = timed_run(mixer, workers, steps, epoch, seconds, on_batch)
    marked = marker.samples() if marker else []
    if as_json:
        shown = {"marked_samples": [sample._asdict() for sample in marked]} if marked else {}
        print_json(result | shown)
    else:
        print(*marked, shares_text(result), speed_text(result), sep="\n\n")
    if sheet:
        sheet.save(settings)
        typer.echo(f"Wrote {preview}", err=True)
