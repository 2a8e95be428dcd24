"""What ``shardmix plan --history`` shows: a key's steps, a step's samples, or the run so far."""

from collections.abc import Callable
from typing import Any

import typer

from shardmix.cli.options import print_json
from shardmix.errors import ConfigError, StateError
from shardmix.mixture.mark import Mark
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.run_history.file import HistoryFile
from shardmix.mixture.saving import SavedRun
from shardmix.report.past import Past, Trace
from shardmix.report.render import percent
from shardmix.util.text import printable


def read(path: str, saved: SavedRun | None) -> tuple[HistoryFile, Mark]:
    """Return a history, and how far a saved state has come in it, or else the latest job."""
    file = HistoryFile(path)
    file.scan()
    if saved is None:
        return file, file.last_mark()
    if saved.era.mark is None:
        raise StateError("--state was saved by a Loader without history, so leave one of them out")
    return file, saved.era.mark


def _listed(trace: Trace) -> str:
    """List a key's steps. Those that cannot be traced are named, lest they be taken for clean."""
    found = " ".join(map(str, trace.steps))
    if not trace.untraced:
        return found or "none"
    unknown = ", ".join(f"{steps[0]} to {steps[-1]}" for steps, _ in trace.untraced)
    return f"{found or 'none that can be traced'}, and perhaps some of {unknown}"


class RunSoFar:
    """Prints what a history says of the steps up to a mark, as text or as JSON."""

    def __init__(self, mixture: Mixture, file: HistoryFile, mark: Mark, as_json: bool) -> None:
        self._past = Past(mixture, mark, file, kept={})
        self._subsets = sorted(mixture.settings.subsets)
        self._steps = len(self._past.so_far)
        self._as_json = as_json

    def show_key(self, key: str, subset: str | None) -> None:
        """Print a key's steps in each subset that has it. Then refuse those that are not known."""
        past = self._past
        names = self._subsets if subset is None else [subset]
        holders = [name for name in names if len(past.stored_with_key(name, key)[1])]
        if not holders and len(names) > 1:
            raise ConfigError(
                f"no subset has a sample with the key {printable(key)!r}. If its shard was "
                "removed, give the config of that time"
            )
        traces = {name: past.steps_of(name, key) for name in holders or names}
        untraced = [(name, entry) for name, trace in traces.items() for entry in trace.untraced]
        if self._as_json:
            steps = {name: trace.steps for name, trace in traces.items()}
            unknown = [
                {"subset": name, "first": steps[0], "last": steps[-1], "reason": reason}
                for name, (steps, reason) in untraced
            ]
            self._print_json({"key": key, "steps": steps, "untraced": unknown})
        else:
            print(f"Of the {self._steps:,} steps that the history knows, {printable(key)!r} was in")
            for name, trace in traces.items():
                print(f"  {printable(name)}: {_listed(trace)}")
        if untraced:
            raise StateError("\n".join(dict.fromkeys(str(entry) for _, entry in untraced)))

    def show_step(self, step: int, print_samples: Callable[[list[dict[str, Any]]], None]) -> None:
        """Print the samples of a step."""
        samples = self._past.samples_in(step)
        if self._as_json:
            self._print_json({"step": step, "samples": samples})
        elif samples:
            to_come = ", if nothing has changed since" if step not in self._past.so_far else ""
            print(f"Step {step:,}, in epoch {samples[0]['epoch']}{to_come}")
            print_samples(samples)
        else:
            print(f"Step {step:,} was skipped")

    def show(self, plot: str | None) -> None:
        """Print each subset's latest share and its passes, and draw them over the steps."""
        series = self._past.series()
        if not series:
            raise StateError("the history has none of this run's steps")
        if self._as_json:
            self._print_json({"series": series})
        else:
            self._print_latest(series[-1])
        if plot:
            from shardmix.cli.chart import draw_run

            draw_run(series, plot)
            typer.echo(f"Wrote {plot}", err=True)

    def _print_json(self, answer: dict[str, Any]) -> None:
        print_json({"steps_so_far": self._steps, **answer})

    def _print_latest(self, point: dict[str, Any]) -> None:
        world = point["world_size"]
        print(f"{self._steps:,} steps so far, the latest with a world size of {world:,}")
        width = max(len("subset"), *(len(printable(name)) for name in point["passes"]))
        print(f"{'subset':{width}}  {'latest share':>12}  {'passes':>10}")
        for name, passes in point["passes"].items():
            share = percent(point["shares"].get(name, 0))
            shown = "unknown" if passes is None else f"{passes:,.2f}"
            print(f"{printable(name):{width}}  {share:>12}  {shown:>10}")
