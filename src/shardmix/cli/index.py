"""``shardmix index``"""

import dataclasses
from typing import Annotated

import typer

from shardmix.cli.options import Json, Processes, StorageOptions, Targets, print_json
from shardmix.errors import DataError
from shardmix.util.text import printable

EXAMPLE = "shardmix index 's3://bucket/web-{0000..0999}.tar'"


def command(
    targets: Targets,
    out: Annotated[
        str | None, typer.Option(metavar="URL", help="Write here instead of beside the shards, and set `index` to it.")
    ] = None,
    value: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Also gather a per-sample value, such as json.lang.")
    ] = None,
    workers: Processes = None,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Build an index that others can share.

    Only new and changed shards are read, so a run that was stopped goes on where it was. Under torchrun the ranks
    divide the shards.
    """
    from shardmix.catalog import indexer
    from shardmix.catalog.finder import Finder, ManifestCache
    from shardmix.catalog.selection import paths_of
    from shardmix.cli.targets import settings_of, subsets_in_use
    from shardmix.config.ranks import rank_from_environment
    from shardmix.errors import errors_at
    from shardmix.storage.storage import Storage

    rank, world = rank_from_environment()
    settings = settings_of(targets, storage_options)
    jobs: dict[tuple[str, str], indexer.IndexJob] = {}
    manifests = ManifestCache()
    for name in subsets_in_use(settings):
        subset = settings.subsets[name]
        with errors_at(f"subset {printable(name)!r}"):
            for url in Finder(subset, Storage(subset.storage_options, settings), manifests).shards().urls:
                job = indexer.job_for(url, out or subset.index, subset.storage_options, settings)
                earlier = jobs.get((job.folder, job.name), job).paths  # subsets may select from the same shards
                paths = dict.fromkeys([*earlier, *paths_of(subset), *(value or ())])
                jobs[job.folder, job.name] = job._replace(paths=tuple(paths))
    outcome = indexer.write_index(list(jobs.values()), workers, rank, world)

    if as_json:
        print_json(dataclasses.asdict(outcome))
    else:
        print(f"Indexed {outcome.indexed:,} shards, {outcome.unchanged:,} more unchanged: {outcome.samples:,} samples.")
        for url in outcome.written:
            print(f"Wrote {url}")
        if outcome.left_to_other_ranks:
            print("The last rank to finish writes index.json.")
        elif out and outcome.written:
            print("To use it, set the subset's `index` to that folder.")
    if outcome.problems:
        raise DataError("\n  ".join([f"{len(outcome.problems)} shards could not be indexed:", *outcome.problems]))
