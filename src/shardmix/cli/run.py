"""``shardmix run``"""

from typing import Annotated

import typer

from shardmix.cli.options import Config, Epoch, Json, Workers, WorldSize, print_json

EXAMPLE = "shardmix run mix.yaml --workers 4 --steps 1000 --preview batches.png"


def command(
    config: Config,
    workers: Workers = 0,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Stop after this many batches. By default, one epoch.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(min=0, help="Stop after this long at the latest.")
    ] = None,
    epoch: Epoch = 0,
    world_size: WorldSize = 1,
    rank: Annotated[int, typer.Option(min=0, help="The rank whose batches are streamed.")] = 0,
    preview: Annotated[
        str | None, typer.Option(metavar="FILE", help="Save a contact sheet of a few batches.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Stream a mix, and report delivered shares, samples/s and where the time goes.

    Ctrl-C stops early and still reports.
    """
    from shardmix.cli.preview import ContactSheet
    from shardmix.cli.timed_run import shares_text, speed_text, timed_run
    from shardmix.torch.mixer import Mixer

    sheet = ContactSheet(preview) if preview else None
    mixer = Mixer.from_config(config, rank=rank, world_size=world_size)
    result = timed_run(mixer, workers, steps, epoch, seconds, sheet.add if sheet else None)
    print_json(result) if as_json else print(shares_text(result), speed_text(result), sep="\n\n")
    if sheet:
        sheet.save()
        typer.echo(f"Wrote {preview}", err=True)
