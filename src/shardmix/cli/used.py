"""The command ``shardmix used``."""

from typing import Annotated

import typer

from shardmix.cli.options import Config, Json, print_json, read_state
from shardmix.util.urls import redact_url

EXAMPLE = "shardmix used mix.yaml --state state.json --out step-9000.used"

State = Annotated[str, typer.Option(metavar="FILE", help="The loader's state, as JSON.")]
Out = Annotated[str, typer.Option(metavar="FILE", help="The file to write: a path or a URL.")]


def command(config: Config, state: State, out: Out, as_json: Json = False) -> None:
    """Write which samples a saved run has used, for the setting `after` of another mix.

    CONFIG is the config that the run had. The file is the one that Loader.save_used would have
    written.
    """
    from shardmix.mixture.mixture import Mixture
    from shardmix.mixture.opening import load_settings
    from shardmix.mixture.run_state import RunState
    from shardmix.mixture.stream_state import NewRun
    from shardmix.mixture.used_collecting import save_used
    from shardmix.process.function_samples import FunctionSamples

    saved = read_state(state)
    world = saved.keys.group
    workers = saved.keys.lanes // world
    run = RunState(NewRun(Mixture.open(load_settings(config), samples=FunctionSamples)))
    position = run.loaded(saved, world, workers, adapt=False).current(world, workers)
    save_used(position, world, out, saved.era.mark)
    if as_json:
        print_json({"out": redact_url(out), "step": position.step})
    else:
        print(f"Wrote {redact_url(out)}, at step {position.step:,}")
