"""The command ``shardmix plan``."""

import contextlib
import gc
import itertools
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardmix.cli.options import Config, Epoch, HeldOut, Json, print_json, read_state
from shardmix.errors import ConfigError, ShardmixWarning, StateError
from shardmix.util.text import printable

if TYPE_CHECKING:
    from shardmix.mixture.mixture import Mixture

EXAMPLE = "shardmix plan mix.yaml --world-size 8 --workers 4 --plot mix.png"
_OBJECTS_BETWEEN_COLLECTIONS = 100_000

WorldSize = Annotated[
    int | None, typer.Option(min=1, help="The number of ranks. By default 1, or that of --state.")
]
Workers = Annotated[
    int | None,
    typer.Option(min=0, help="DataLoader workers per rank. By default 0, or what fits --state."),
]
Step = Annotated[
    int | None,
    typer.Option(
        min=0,
        help="List this step's shards and keys on every rank. Step 0 is the first of --epoch, or "
        "the next of --state, or the run's first with --history. The count goes on across epochs.",
    ),
]
Plot = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="Draw shares, coverage and the schedule. With --history, shares and passes so far.",
    ),
]
State = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Show the rest of a run, from its loader's state as JSON."),
]
Adapt = Annotated[bool, typer.Option("--adapt", help="Load --state as adapt=True does.")]
History = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Show a run so far, from the history of its Loader."),
]
Key = Annotated[str | None, typer.Option(help="List the steps of --history that had this key.")]
KeySubset = Annotated[
    str | None, typer.Option(metavar="NAME", help="Look for --key in this subset alone.")
]


@contextlib.contextmanager
def _collecting_garbage_rarely() -> Iterator[None]:
    """Keep the collector from going through the objects of thousands of subsets many times."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_collecting_garbage_rarely()
def command(
    config: Config,
    world_size: WorldSize = None,
    workers: Workers = None,
    epoch: Epoch = 0,
    step: Step = None,
    plot: Plot = None,
    as_json: Json = False,
    state: State = None,
    adapt: Adapt = False,
    holdout: HeldOut = False,
    history: History = None,
    key: Key = None,
    subset: KeySubset = None,
) -> None:
    """Show shares, epoch length, coverage, repeats, warnings, and what each field is decoded as.

    For --step, give a --history or a --state, or else the --world-size and --workers that the
    training run first started with.
    """
    from shardmix.mixture.run_state import RunState
    from shardmix.mixture.stream_state import NewRun
    from shardmix.report.epoch import report
    from shardmix.report.tracing import step_samples

    if step is not None and plot:
        raise ConfigError("--plot draws a whole epoch, so it cannot go with --step")
    if state and epoch:
        raise ConfigError("--epoch cannot go with --state, which says the epoch. Leave it out")
    if adapt and not state:
        raise ConfigError("--adapt needs --state")
    if key is not None and not history:
        raise ConfigError("--key needs --history")
    if key is not None and (plot or step is not None):
        raise ConfigError("--key cannot go with --step or --plot")
    if subset is not None and key is None:
        raise ConfigError("--subset needs --key")
    if history:
        from shardmix.cli import history as of_history

        decided = {
            "--world-size": world_size,
            "--workers": workers,
            "--epoch": epoch,
            "--adapt": adapt,
        }
        if given := [option for option, value in decided.items() if value]:
            raise ConfigError(f"{given[0]} cannot go with --history, which says how the run went")
        file, mark = of_history.read(history, read_state(state) if state else None)
        run_so_far = of_history.RunSoFar(_open_mixture(config, holdout, False), file, mark, as_json)
        if key is not None:
            run_so_far.show_key(key, subset)
        elif step is not None:
            run_so_far.show_step(step, _print_samples)
        else:
            run_so_far.show(plot)
        return

    saved = read_state(state) if state else None
    if not world_size:
        world_size = saved.keys.group if saved else 1
    if workers is None:
        workers = saved.keys.lanes // world_size if saved else 0

    run = RunState(NewRun(_open_mixture(config, holdout, for_report=step is None), epoch))
    if saved:
        try:
            run = run.loaded(saved, world_size, workers, adapt=adapt)
        except StateError as error:
            raise StateError(str(error).replace("adapt=True", "--adapt")) from None
    start = run.current(world_size, workers)

    if step is None:
        _show_report(report(start, world_size, workers), as_json, plot)
        return
    samples = step_samples(start, run.mixture, world_size, step)
    if as_json:
        print_json({"step": step, "lanes": start.layout.lanes, "samples": samples})
    else:
        counted_from = " from the saved position" if saved else ""
        print(f"Step {step:,}{counted_from}, in epoch {samples[0]['epoch']}")
        _print_samples(samples)


def _open_mixture(config: str, holdout: bool, for_report: bool) -> "Mixture":
    from shardmix.catalog.selecting.selection import LACKING
    from shardmix.mixture.holdout import held_out_settings
    from shardmix.mixture.mixture import Mixture
    from shardmix.mixture.opening import load_settings
    from shardmix.process.function_samples import FunctionSamples
    from shardmix.report.field_names import examine_fields

    settings = load_settings(config)
    if holdout:
        settings = held_out_settings(settings)
    with warnings.catch_warnings():
        if for_report:  # the report has this warning too, so it would be printed twice
            warnings.filterwarnings("ignore", f".* {LACKING} ", ShardmixWarning)
        return Mixture.open(settings, examine_fields, FunctionSamples)


def _show_report(plan: dict[str, Any], as_json: bool, plot: str | None) -> None:
    if as_json:
        print_json(plan)
    else:
        print(plan)
    if plot:
        from shardmix.cli.chart import draw

        draw(plan, plot)
        typer.echo(f"Wrote {plot}", err=True)


def _print_samples(samples: list[dict[str, Any]]) -> None:
    """Print the samples of a step, under a heading for each rank, or for each packed row."""
    subset_width = max(len(printable(sample["subset"])) for sample in samples)
    groups = itertools.groupby(samples, lambda sample: (sample["rank"], sample.get("row")))
    for (rank, row), group in groups:
        print(f"rank {rank}" if row is None else f"rank {rank}, row {row}")
        for sample in group:
            print(_sample_line(sample, subset_width))


def _sample_line(sample: dict[str, Any], subset_width: int) -> str:
    columns = [printable(sample["subset"]).ljust(subset_width), sample["shard"]]
    if sample["key"] is None:
        columns.append(f"(removed or unreadable, sample {sample['index']})")
    else:
        columns.append(printable(sample["key"]))
    if "start" in sample:
        columns.append(f"[{sample['start']}:{sample['stop']}]")
    if sample["pad"]:
        columns.append("(padding)")
    return "  " + "  ".join(columns)
