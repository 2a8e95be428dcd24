"""``shardmix plan``"""

import itertools
from typing import Annotated, Any

import typer

from shardmix.cli.options import Config, Epoch, Json, Workers, WorldSize, print_json
from shardmix.errors import ConfigError
from shardmix.util.text import printable

EXAMPLE = "shardmix plan mix.yaml --world-size 8 --workers 4 --plot mix.png"


def command(
    config: Config,
    world_size: WorldSize = 1,
    workers: Workers = 0,
    epoch: Epoch = 0,
    step: Annotated[
        int | None,
        typer.Option(min=0, help="List this step's shards and keys on every rank. Steps count from 0, across epochs."),
    ] = None,
    plot: Annotated[str | None, typer.Option(metavar="FILE", help="Draw shares, coverage and the schedule.")] = None,
    as_json: Json = False,
) -> None:
    """Show shares, epoch length, coverage, repeats and warnings, without reading a sample.

    For --step, give the --world-size and --workers that the training run first started with.
    """
    from shardmix.mixture.mixture import Mixture
    from shardmix.mixture.opening import load_settings
    from shardmix.mixture.stream_state import NewRun
    from shardmix.read.fields import check_fields
    from shardmix.report.epoch import report
    from shardmix.report.tracing import step_samples

    if step is not None and plot:
        raise ConfigError("--plot draws a whole epoch, so it cannot go with --step")
    mixture = Mixture.open(load_settings(config))
    check_fields(mixture)
    state = NewRun(mixture, epoch).state(world_size, workers)
    if step is not None:
        samples = step_samples(state, world_size, step)
        print_json({"step": step, "lanes": state.layout.lanes, "samples": samples}) if as_json else _list(step, samples)
        return
    plan = report(state, world_size, workers)
    print_json(plan) if as_json else print(plan)
    if plot:
        from shardmix.cli.chart import draw

        draw(plan, plot)
        typer.echo(f"Wrote {plot}", err=True)


def _list(step: int, samples: list[dict[str, Any]]) -> None:
    print(f"Step {step:,}, in epoch {samples[0]['epoch']}")
    width = max(len(printable(sample["subset"])) for sample in samples)
    for rank, own in itertools.groupby(samples, lambda sample: sample["rank"]):
        print(f"rank {rank}")
        for sample in own:
            key = f"(unreadable, sample {sample['index']})" if sample["key"] is None else printable(sample["key"])
            print(f"  {printable(sample['subset']):{width}}  {sample['shard']}  {key}{'  (padding)' * sample['pad']}")
