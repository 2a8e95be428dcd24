"""Lists the work of ``shardmix check``: one job for each shard."""

import itertools

from shardmix.catalog.catalog import describe_source
from shardmix.catalog.finding.finder import Finder, ManifestCache
from shardmix.catalog.listing import Listing
from shardmix.catalog.merge_check import MergeCheck
from shardmix.catalog.row_paths import Partitions
from shardmix.catalog.selecting.lengths import LengthSource
from shardmix.catalog.selecting.tokens.tokenizer import Tokenizers
from shardmix.cli.targets import Source, sources_in_use, with_stored_ids_found
from shardmix.config.settings import Settings
from shardmix.errors import ShardmixError
from shardmix.formats.base import ShardFormat
from shardmix.report.check import CheckJob, infer_subset_kinds
from shardmix.storage.storage import Storage


def check_jobs(settings: Settings, decode: bool) -> tuple[list[CheckJob], list[str]]:
    """Return a job for each shard, and the problems that were met before any shard was checked."""
    jobs: list[CheckJob] = []
    problems: list[str] = []
    cache = ManifestCache()
    settings = with_stored_ids_found(settings, cache)
    tokenizers = Tokenizers(settings) if decode else None
    for source in sources_in_use(settings):
        storage = Storage(source.settings.storage_options, settings)
        finder = Finder(source.settings, storage, cache)
        listing = None
        try:
            listing = finder.shards()
            finder.add_counts(listing)  # if only this fails, the shards can still be checked
        except ShardmixError as error:
            problems.append(f"{describe_source(source.subset, source.join)}: {error}")
        if listing is not None:
            lengths = LengthSource.of(settings, source.subset, tokenizers) if tokenizers else None
            jobs += _jobs_of_source(settings, source, listing, finder.format, decode, lengths)

    if decode:
        jobs = _with_inferred_kinds(settings, jobs, problems)
    return jobs, problems


def _jobs_of_source(
    settings: Settings,
    source: Source,
    listing: Listing,
    shard_format: ShardFormat,
    decode: bool,
    lengths: LengthSource | None,
) -> list[CheckJob]:
    # Every job is sent to another process, so it takes along only its own subset.
    only_this_subset = {source.subset: settings.subsets[source.subset]}
    job_settings = settings.model_copy(update={"subsets": only_this_subset})
    partitions = Partitions.of(listing.urls if shard_format.follows_hive_layout else [])
    merge_check = MergeCheck.of(settings, source.subset, source.join, shard_format, listing.urls)
    default_count = source.settings.samples_per_shard or -1

    jobs = []
    expectations = listing.rows[["count", "size", "mark"]].tolist()
    for shard, (count, size, fingerprint) in enumerate(expectations):
        job = CheckJob(
            url=listing.urls[shard],
            format=shard_format.name,
            subset=source.subset,
            join=source.join,
            settings=job_settings,
            decode=decode,
            samples=count if count >= 0 else default_count,
            size=size,
            mark=fingerprint,
            lengths=lengths,
            partition=partitions.of_shard(shard),
            merge_check=merge_check,
            inferred_kinds={},
        )
        jobs.append(job)
    return jobs


def _with_inferred_kinds(
    settings: Settings, jobs: list[CheckJob], problems: list[str]
) -> list[CheckJob]:
    """Give each job the kinds that its subset's fields are decoded as.

    If those cannot be inferred, that is added to `problems`, and the subset is not decoded.
    """
    result = []
    for subset, group in itertools.groupby(jobs, lambda job: job.subset):
        subset_jobs = list(group)
        try:
            kinds = infer_subset_kinds(settings, subset, subset_jobs)
        except ShardmixError as error:
            problems.append(str(error))
            result += [job._replace(decode=False) for job in subset_jobs]
        else:
            result += [job._replace(inferred_kinds=kinds) for job in subset_jobs]
    return result
