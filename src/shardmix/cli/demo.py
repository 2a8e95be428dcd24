"""The command ``shardmix demo``."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from shardmix.cli.options import Json, Workers, print_json
from shardmix.errors import ConfigError
from shardmix.util.urls import redact_url

EXAMPLE = "shardmix demo --keep demo-data"

Keep = Annotated[
    str | None,
    typer.Option(
        metavar="FOLDER", help="Keep the shards and configs here, to try the other commands."
    ),
]


def command(workers: Workers = 2, keep: Keep = None, as_json: Json = False) -> None:
    """Build a small mix, stream it through workers, and print asked against delivered shares."""
    from shardmix.cli import demo_data

    results = {}
    data_folder = contextlib.nullcontext(keep) if keep else tempfile.TemporaryDirectory()
    with data_folder as folder:
        try:
            configs = demo_data.write(folder)
        except OSError as error:
            raise ConfigError(f"cannot write to {redact_url(folder)}: {error.strerror}") from None
        if not as_json:
            print(demo_data.describe())
        for batching, config in configs.items():
            results[batching] = _stream_one_epoch(config, workers)
            if not as_json:
                _print_result(batching, results[batching], workers)

    if as_json:
        print_json(results)
    elif keep:
        print(f"\nNext, try: shardmix plan {os.path.join(keep, 'mixed.yaml')}")


def _stream_one_epoch(config: Path, workers: int) -> dict[str, Any]:
    """Return the result of `timed_run`, with the shapes that the batches of images had."""
    from shardmix.cli.timed_run import timed_run
    from shardmix.torch.mixer import Mixer

    shapes: set[tuple[int, ...]] = set()

    def record_shape(batch: Any) -> None:
        shapes.add(tuple(batch["image"].shape))

    result = timed_run(Mixer.from_config(config), workers, on_batch=record_shape)
    result["shapes"] = sorted(shapes, reverse=True)
    return result


def _print_result(batching: str, result: dict[str, Any], workers: int) -> None:
    from shardmix.cli.timed_run import shares_text

    shapes = ["x".join(map(str, shape)) for shape in result["shapes"]]
    print(f"\nbatching: {batching}, {result['batches']} batches through {workers} workers")
    print(shares_text(result))
    print(f"Image batches: {', '.join(shapes)}")
