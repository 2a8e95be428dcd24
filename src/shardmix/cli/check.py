"""``shardmix check``"""

import dataclasses
import itertools
from typing import TYPE_CHECKING, Annotated

import typer

from shardmix.cli.options import Format, Json, Processes, StorageOptions, Targets, print_json
from shardmix.errors import ShardmixError

if TYPE_CHECKING:
    from shardmix.config.settings import Settings
    from shardmix.report.check import CheckJob

EXAMPLE = "shardmix check 'data/train-*.tar' --decode"


def command(
    targets: Targets,
    decode: Annotated[
        bool,
        typer.Option("--decode", help="Also decode or tokenize each sample as the config does."),
    ] = False,
    workers: Processes = None,
    storage_options: StorageOptions = None,
    as_json: Json = False,
    shard_format: Format = None,
) -> None:
    """Find damaged or odd shards before a long run does.

    Every shard is read, and compared with its index or sidecar. The exit status is 1 if any is broken.
    """
    from shardmix.cli.targets import settings_of
    from shardmix.report.check import check_shard, join_problem
    from shardmix.util import urls
    from shardmix.util.processes import in_processes

    settings = settings_of(targets, storage_options, shard_format)
    jobs, problems = _jobs(settings, decode)
    if decode:
        jobs = _with_kinds(settings, jobs, problems)
    remote = not urls.all_local(job.url for job in jobs)
    findings = list(in_processes(check_shard, jobs, workers, "Checking", remote))
    broken, odd = (
        sum(bool(f.problems) for f in findings),
        sum(bool(f.notes and not f.problems) for f in findings),
    )
    joined = dict.fromkeys(job.subset for job in jobs if job.join and not (broken or problems))
    problems += filter(None, (join_problem(settings, name) for name in joined))
    samples = sum(finding.samples for finding in findings)

    if as_json:
        listed = [
            dataclasses.asdict(finding) for finding in findings if finding.problems or finding.notes
        ]
        totals = {"shards": len(findings), "samples": samples, "broken": broken, "odd": odd}
        print_json({**totals, "problems": problems, "findings": listed})
    else:
        for problem in problems:
            print(f"BROKEN {problem}")
        for finding in findings:
            for problem in finding.problems:
                print(f"BROKEN {finding.shard}: {problem}")
            for note, count in finding.notes.items():
                print(f"odd    {finding.shard}: {note} ({count:,})")
        print(
            f"Shards: {len(findings):,}. Samples: {samples:,}. Broken or missing: {broken:,}. Odd but whole: {odd:,}."
        )
    if broken or problems:
        raise typer.Exit(1)


def _jobs(settings: "Settings", decode: bool) -> tuple[list["CheckJob"], list[str]]:
    """Return a job for each shard, and what went wrong in finding the shards."""
    from shardmix.catalog.catalog import describe_source
    from shardmix.catalog.finding.finder import Finder, ManifestCache
    from shardmix.catalog.indexing.merge_check import MergeCheck
    from shardmix.catalog.row_paths import Partitions
    from shardmix.catalog.selecting.lengths import LengthSource
    from shardmix.catalog.selecting.tokens.tokenizer import tokenizer_of
    from shardmix.cli.targets import sources_in_use
    from shardmix.report.check import CheckJob
    from shardmix.storage.storage import Storage

    jobs, problems, manifests = [], [], ManifestCache()
    tokenizer = tokenizer_of(settings) if decode else None
    for name, join, source in sources_in_use(settings):
        finder, listing = Finder(source, Storage(source.storage_options, settings), manifests), None
        try:
            listing = finder.shards()
            finder.add_counts(listing)
        except ShardmixError as error:
            problems.append(f"{describe_source(name, join)}: {error}")
        if listing is None:
            continue
        of_subset = settings.model_copy(update={"subsets": {name: settings.subsets[name]}})
        lengths = LengthSource.of(settings, name, tokenizer) if decode else None
        partitions = Partitions.of(listing.urls if finder.format.has_rows else [])
        merge_check = MergeCheck.of(settings, name, join, finder.format, listing.urls)
        for number, (count, size, mark) in enumerate(
            listing.rows[["count", "size", "mark"]].tolist()
        ):
            job = CheckJob(
                url=listing.urls[number],
                format=finder.format.name,
                subset=name,
                join=join,
                settings=of_subset,
                decode=decode,
                samples=count if count >= 0 else source.samples_per_shard or -1,
                size=size,
                mark=mark,
                lengths=lengths,
                partition=partitions.of_shard(number),
                merge_check=merge_check,
                inferred_kinds={},
            )
            jobs.append(job)
    return jobs, problems


def _with_kinds(
    settings: "Settings", jobs: list["CheckJob"], problems: list[str]
) -> list["CheckJob"]:
    """Give the jobs their subsets' inferred kinds. Where a mix would be refused, add that to `problems` instead."""
    from shardmix.report.check import infer_subset_kinds

    finished = []
    for name, group in itertools.groupby(jobs, lambda job: job.subset):
        of_subset = list(group)
        try:
            inferred = infer_subset_kinds(settings, name, of_subset)
        except ShardmixError as error:
            problems.append(str(error))
            finished += [job._replace(decode=False) for job in of_subset]
        else:
            finished += [job._replace(inferred_kinds=inferred) for job in of_subset]
    return finished
