"""The command ``shardmix index``."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer

from shardmix.cli.options import Dtype, Format, Json, Processes, StorageOptions, Targets, print_json
from shardmix.errors import DataError

if TYPE_CHECKING:
    from shardmix.catalog.indexer import Outcome
    from shardmix.config.settings import Settings

EXAMPLE = "shardmix index 's3://bucket/web-{0000..0999}.tar'"

Out = Annotated[
    str | None,
    typer.Option(
        metavar="URL", help="Write here instead of beside the shards, and set `index` to it."
    ),
]
Values = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="Also gather a per-sample value, such as json.lang."),
]


def command(
    targets: Targets,
    out: Out = None,
    value: Values = None,
    workers: Processes = None,
    storage_options: StorageOptions = None,
    as_json: Json = False,
    shard_format: Format = None,
    dtype: Dtype = None,
) -> None:
    """Build an index that others can share.

    Only new and changed shards are read, so a run that was stopped goes on where it was. Under
    torchrun the ranks divide the shards.
    """
    from shardmix.catalog import indexer
    from shardmix.cli.index_jobs import index_jobs, write_listings
    from shardmix.cli.targets import settings_of, sources_in_use
    from shardmix.config.ranks import rank_from_environment

    rank, world_size = rank_from_environment()
    settings = settings_of(targets, storage_options, shard_format, dtype)
    if out:
        settings = indexer.with_index(settings, out)

    listings = write_listings(settings)
    outcome = indexer.write_index(index_jobs(settings, value or ()), workers, rank, world_size)
    if outcome.written and not outcome.problems:
        with_joins = [source.subset for source in sources_in_use(settings) if source.join]
        indexer.write_joins(settings, dict.fromkeys(with_joins))
    outcome.written[:0] = listings

    if as_json:
        print_json(dataclasses.asdict(outcome))
    else:
        _print_text(outcome, settings, out)
    if outcome.problems:
        heading = f"{len(outcome.problems)} shards could not be indexed:"
        raise DataError("\n  ".join([heading, *outcome.problems]))


def _print_text(outcome: "Outcome", settings: "Settings", out: str | None) -> None:
    print(
        f"Indexed {outcome.indexed:,} shards, {outcome.unchanged:,} more unchanged: "
        f"{outcome.samples:,} samples."
    )
    if outcome.upgraded:
        print(
            f"Upgraded the index of {outcome.upgraded:,} shards. Running jobs go on with its "
            "earlier files, and a job that starts from now on needs this release of shardmix."
        )
    for url in outcome.written:
        print(f"Wrote {url}")
    if outcome.left_to_other_ranks:
        print("The last rank to finish writes index.json.")
    elif out and outcome.written:
        has_joins = any(subset.join for subset in settings.subsets.values())
        users = "each subset and of each join" if has_joins else "each subset"
        print(f"To use it, set the `index` of {users} to that folder.")
