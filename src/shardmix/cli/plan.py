"""``shardmix plan``"""

import itertools
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardmix.cli.options import Config, Epoch, Json, print_json
from shardmix.errors import ConfigError, ShardmixWarning, StateError
from shardmix.util.text import printable
from shardmix.util.urls import redact_url

if TYPE_CHECKING:
    from shardmix.mixture.saving import SavedRun

EXAMPLE = "shardmix plan mix.yaml --world-size 8 --workers 4 --plot mix.png"


def command(
    config: Config,
    world_size: Annotated[
        int | None, typer.Option(min=1, help="The number of ranks. 1, or that of --state.")
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=0, help="DataLoader workers per rank. 0, or as many as fit --state."),
    ] = None,
    epoch: Epoch = 0,
    step: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="List this step's shards and keys on every rank. Step 0 is the first of --epoch, or the next of "
            "--state, and the count goes on across epochs.",
        ),
    ] = None,
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="Draw shares, coverage and the schedule.")
    ] = None,
    as_json: Json = False,
    state: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Show the rest of a run, from its loader's state as JSON."
        ),
    ] = None,
    adapt: Annotated[
        bool, typer.Option("--adapt", help="Load --state as adapt=True does.")
    ] = False,
) -> None:
    """Show shares, epoch length, coverage, repeats and warnings, and the kinds that the first samples settle.

    For --step, give a --state, or else the --world-size and --workers that the training run first started with.
    """
    from shardmix.catalog.selecting.selection import LACKING
    from shardmix.mixture.mixture import Mixture
    from shardmix.mixture.opening import load_settings
    from shardmix.mixture.run_state import RunState
    from shardmix.mixture.stream_state import NewRun
    from shardmix.report.epoch import report
    from shardmix.report.field_names import examine_fields
    from shardmix.report.tracing import step_samples

    if step is not None and plot:
        raise ConfigError("--plot draws a whole epoch, so it cannot go with --step")
    if (state and epoch) or (adapt and not state):
        raise ConfigError(
            "--epoch cannot go with --state, which has its own"
            if state
            else "--adapt needs --state"
        )
    saved = _saved_run(state) if state else None
    world_size = world_size or (saved.keys.group if saved else 1)
    if workers is None:
        workers = saved.keys.lanes // world_size if saved else 0
    with warnings.catch_warnings():
        if step is None:  # the report says it
            warnings.filterwarnings("ignore", f".* {LACKING} ", ShardmixWarning)
        mixture = Mixture.open(load_settings(config), examine_fields)
    run = RunState(NewRun(mixture, epoch))
    if saved:
        try:
            run = run.loaded(saved, world_size, workers, new_weights=False, adapt=adapt)
        except StateError as error:
            message = str(error).replace("adapt=True", "--adapt")
            message = message.replace(
                "new_weights=True", "new_weights=True to the Loader's load_state_dict"
            )
            raise StateError(message) from None
    start = run.current(world_size, workers)
    if step is not None:
        samples = step_samples(start, run.mixture, world_size, step)
        title = f"Step {step:,}{' from the saved position' if saved else ''}"
        if as_json:
            print_json({"step": step, "lanes": start.layout.lanes, "samples": samples})
        else:
            _list(title, samples)
        return
    plan = report(start, world_size, workers)
    print_json(plan) if as_json else print(plan)
    if plot:
        from shardmix.cli.chart import draw

        draw(plan, plot)
        typer.echo(f"Wrote {plot}", err=True)


def _saved_run(path: str) -> "SavedRun":
    from shardmix.config.text import parse
    from shardmix.mixture.saving import SavedRun

    try:
        return SavedRun.parse(parse(Path(path).expanduser().read_bytes(), ".json"))
    except OSError as error:
        raise StateError(f"--state {redact_url(path)}: {error.strerror}") from None
    except StateError as error:
        raise StateError(f"--state {redact_url(path)}: {error}") from None
    except ValueError as error:
        raise StateError(
            f"--state {redact_url(path)}: {error}. It must hold json.dumps(loader.state_dict())"
        ) from None


def _list(title: str, samples: list[dict[str, Any]]) -> None:
    print(f"{title}, in epoch {samples[0]['epoch']}")
    width = max(len(printable(sample["subset"])) for sample in samples)
    for (rank, row), own in itertools.groupby(
        samples, lambda sample: (sample["rank"], sample.get("row"))
    ):
        print(f"rank {rank}" if row is None else f"rank {rank}, row {row}")
        for sample in own:
            key = (
                f"(unreadable, sample {sample['index']})"
                if sample["key"] is None
                else printable(sample["key"])
            )
            piece = f"  [{sample['start']}:{sample['stop']}]" if "start" in sample else ""
            padding = "  (padding)" * sample["pad"]
            print(
                f"  {printable(sample['subset']):{width}}  {sample['shard']}  {key}{piece}{padding}"
            )
