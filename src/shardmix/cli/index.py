"""``shardmix index``"""

import dataclasses
from typing import Annotated

import typer

from shardmix.cli.options import Format, Json, Processes, StorageOptions, Targets, print_json
from shardmix.errors import DataError

EXAMPLE = "shardmix index 's3://bucket/web-{0000..0999}.tar'"


def command(
    targets: Targets,
    out: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="Write here instead of beside the shards, and set `index` to it."
        ),
    ] = None,
    value: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Also gather a per-sample value, such as json.lang."),
    ] = None,
    workers: Processes = None,
    storage_options: StorageOptions = None,
    as_json: Json = False,
    shard_format: Format = None,
) -> None:
    """Build an index that others can share.

    Only new and changed shards are read, so a run that was stopped goes on where it was. Under torchrun the ranks
    divide the shards.
    """
    from shardmix.catalog.catalog import describe_source
    from shardmix.catalog.finding.finder import Finder, ManifestCache
    from shardmix.catalog.indexing import indexer
    from shardmix.catalog.indexing.merge_check import MergeCheck
    from shardmix.catalog.selecting.first_picture import sized_by_first_picture
    from shardmix.catalog.selecting.lengths import LengthSource
    from shardmix.catalog.selecting.selection import paths_to_keep
    from shardmix.catalog.selecting.tokens.tokenizer import tokenizer_of
    from shardmix.cli.targets import settings_of, sources_in_use
    from shardmix.config.ranks import rank_from_environment
    from shardmix.errors import errors_at
    from shardmix.storage.storage import Storage

    rank, world = rank_from_environment()
    settings = settings_of(targets, storage_options, shard_format)
    if out:
        settings = indexer.with_index(settings, out)
    jobs: dict[tuple[str, str], indexer.IndexJob] = {}
    manifests, tokenizer = ManifestCache(), tokenizer_of(settings)
    for name, join, source in sources_in_use(settings):
        storage = Storage(source.storage_options, settings)
        finder = Finder(source, storage, manifests)
        with errors_at(describe_source(name, join)):
            shards = finder.shards().urls
            if join is None:  # a subset's own shards come before those of its joins
                subset = sized_by_first_picture(settings, name, finder.format, shards[0], storage)
            merge_check = MergeCheck.of(settings, name, join, finder.format, shards)
            paths = paths_to_keep(subset, join, finder.format, value or ())
            if (lengths := LengthSource.of(settings, name, tokenizer)) and join in lengths.choices:
                paths.append(lengths.path(join, finder.format))
            for url in shards:
                job = indexer.job_for(
                    url, finder.format.name, source.index, source.storage_options, settings
                )
                earlier = jobs.get(
                    (job.folder, job.name), job
                ).paths  # subsets may select from the same shards
                all_paths = tuple(dict.fromkeys([*earlier, *paths]))
                jobs[job.folder, job.name] = job._replace(paths=all_paths, merge_check=merge_check)
    outcome = indexer.write_index(list(jobs.values()), workers, rank, world)
    if outcome.written and not outcome.problems:
        indexer.write_joins(
            settings, dict.fromkeys(name for name, join, _ in sources_in_use(settings) if join)
        )

    if as_json:
        print_json(dataclasses.asdict(outcome))
    else:
        print(
            f"Indexed {outcome.indexed:,} shards, {outcome.unchanged:,} more unchanged: {outcome.samples:,} samples."
        )
        for url in outcome.written:
            print(f"Wrote {url}")
        if outcome.left_to_other_ranks:
            print("The last rank to finish writes index.json.")
        elif out and outcome.written:
            joins = (
                " and of each join"
                if any(subset.join for subset in settings.subsets.values())
                else ""
            )
            print(f"To use it, set the `index` of each subset{joins} to that folder.")
    if outcome.problems:
        raise DataError(
            "\n  ".join(
                [f"{len(outcome.problems)} shards could not be indexed:", *outcome.problems]
            )
        )
