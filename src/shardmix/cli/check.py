"""``shardmix check``"""

import dataclasses
from typing import Annotated

import typer

from shardmix.cli.options import Format, Json, Processes, StorageOptions, Targets, print_json
from shardmix.errors import ShardmixError

EXAMPLE = "shardmix check 'data/train-*.tar' --decode"


def command(
    targets: Targets,
    decode: Annotated[
        bool, typer.Option("--decode", help="Also decode or tokenize each sample as the config does.")
    ] = False,
    workers: Processes = None,
    storage_options: StorageOptions = None,
    as_json: Json = False,
    shard_format: Format = None,
) -> None:
    """Find damaged or odd shards before a long run does.

    Every shard is read, and compared with its index or sidecar. The exit status is 1 if any is broken.
    """
    from shardmix.catalog.catalog import describe_source
    from shardmix.catalog.finder import Finder, ManifestCache
    from shardmix.catalog.lengths import LengthSource
    from shardmix.catalog.tokenizer import tokenizer_of
    from shardmix.cli.targets import settings_of, sources_in_use
    from shardmix.report.check import CheckJob, check_shard, join_problem
    from shardmix.storage.storage import Storage
    from shardmix.util import urls
    from shardmix.util.processes import in_processes

    settings = settings_of(targets, storage_options, shard_format)
    jobs, problems, manifests = [], [], ManifestCache()
    tokenizer = tokenizer_of(settings) if decode else None
    for name, join, source in sources_in_use(settings):
        finder, listing = Finder(source, Storage(source.storage_options, settings), manifests), None
        try:
            listing = finder.shards()
            finder.add_counts(listing)
        except ShardmixError as error:
            problems.append(f"{describe_source(name, join)}: {error}")
        own = settings.model_copy(update={"subsets": {name: settings.subsets[name]}})
        lengths = LengthSource.of(settings, name, tokenizer) if decode else None
        for url, (count, size, mark) in (
            zip(listing.urls, listing.rows[["count", "size", "mark"]].tolist()) if listing else ()
        ):
            samples = count if count >= 0 else source.samples_per_shard or -1
            jobs.append(CheckJob(url, finder.format.name, name, join, own, decode, samples, size, mark, lengths))
    remote = not urls.all_local(job.url for job in jobs)
    findings = list(in_processes(check_shard, jobs, workers, "Checking", remote))
    broken, odd = sum(bool(f.problems) for f in findings), sum(bool(f.notes and not f.problems) for f in findings)
    joined = dict.fromkeys(job.subset for job in jobs if job.join and not (broken or problems))
    problems += filter(None, (join_problem(settings, name) for name in joined))
    samples = sum(finding.samples for finding in findings)

    if as_json:
        listed = [dataclasses.asdict(finding) for finding in findings if finding.problems or finding.notes]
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
