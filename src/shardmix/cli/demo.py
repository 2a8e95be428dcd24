"""``shardmix demo``"""

import contextlib
import os
import tempfile
from typing import Annotated, Any

import typer

from shardmix.cli.options import Json, Workers, print_json
from shardmix.errors import ConfigError
from shardmix.util.urls import redact_url

EXAMPLE = "shardmix demo --keep demo-data"


def command(
    workers: Workers = 2,
    keep: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER", help="Keep the shards and configs here, to try the other commands."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Build a small mix, stream it through workers, and print asked against delivered shares."""
    from shardmix.cli import demo_data
    from shardmix.cli.timed_run import shares_text, timed_run
    from shardmix.torch.mixer import Mixer

    results = {}
    with contextlib.nullcontext(keep) if keep else tempfile.TemporaryDirectory() as folder:
        try:
            configs = demo_data.write(folder)
        except OSError as error:
            raise ConfigError(f"cannot write to {redact_url(folder)}: {error.strerror}") from None
        if not as_json:
            print("Wrote three subsets with webdataset's writer:")
            for name, subset in demo_data.SUBSETS.items():
                height, width = subset.size
                print(
                    f"  {name:8} {subset.samples:5,} images of {height}x{width}, in {subset.shards} tar"
                )
        for batching, config in configs.items():
            shapes: set[tuple[int, ...]] = set()

            def watch(batch: Any, shapes: set[tuple[int, ...]] = shapes) -> None:
                shapes.add(tuple(batch["image"].shape))

            result = results[batching] = timed_run(Mixer.from_config(config), workers, watch=watch)
            result["shapes"] = sorted(shapes, reverse=True)
            if not as_json:
                print(
                    f"\nbatching: {batching}, {result['batches']} batches through {workers} workers"
                )
                print(shares_text(result))
                print(
                    "Image batches:",
                    ", ".join("x".join(map(str, shape)) for shape in result["shapes"]),
                )
    if as_json:
        print_json(results)
    elif keep:
        print(f"\nNext, try: shardmix plan {os.path.join(keep, 'mixed.yaml')}")
