"""The command ``shardmix run``."""

from typing import Annotated

import typer

from shardmix.cli.options import Config, Epoch, HeldOut, Json, Workers, WorldSize, print_json

EXAMPLE = "shardmix run mix.yaml --workers 4 --steps 1000 --preview batches.png"

Steps = Annotated[
    int | None, typer.Option(min=1, help="Stop after this many batches. By default, one epoch.")
]
Seconds = Annotated[float | None, typer.Option(min=0, help="Stop after this long at the latest.")]
Rank = Annotated[int, typer.Option(min=0, help="The rank whose batches are streamed.")]
Preview = Annotated[
    str | None, typer.Option(metavar="FILE", help="Save a contact sheet of a few batches.")
]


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
    from shardmix.torch.mixer import Mixer

    sheet = ContactSheet(preview) if preview else None
    on_batch = sheet.add if sheet else None
    mixer = Mixer.from_config(config, rank=rank, world_size=world_size)
    if holdout:
        mixer = mixer.holdout()
    result = timed_run(mixer, workers, steps, epoch, seconds, on_batch)
    if as_json:
        print_json(result)
    else:
        print(shares_text(result), speed_text(result), sep="\n\n")
    if sheet:
        sheet.save()
        typer.echo(f"Wrote {preview}", err=True)
