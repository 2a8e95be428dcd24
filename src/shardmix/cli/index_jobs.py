"""Lists the work of ``shardmix index``: one job for each shard."""

from collections.abc import Collection, Sequence

from shardmix.catalog.catalog import describe_source
from shardmix.catalog.finding.file_folders import listing_file, row_files
from shardmix.catalog.finding.finder import Finder, ManifestCache
from shardmix.catalog.indexer import IndexJob, job_for
from shardmix.catalog.merge_check import MergeCheck
from shardmix.catalog.row_paths import FileNames, Partitions
from shardmix.catalog.selecting.first_picture import sized_by_first_picture
from shardmix.catalog.selecting.lengths import LengthSource
from shardmix.catalog.selecting.selection import values_to_index
from shardmix.catalog.selecting.tokens.tokenizer import Tokenizers
from shardmix.catalog.selecting.values.functions import FunctionName, FunctionValue
from shardmix.catalog.value_functions import ValueFunction, value_functions
from shardmix.cli.targets import sources_in_use, with_stored_ids_found
from shardmix.config.settings import Settings
from shardmix.config.subset import ShardSettings
from shardmix.errors import errors_at
from shardmix.formats.base import ShardFormat
from shardmix.process.function_samples import FunctionSamples
from shardmix.report.outlining import record_outline
from shardmix.storage.storage import Storage
from shardmix.util.urls import redact_url


def index_jobs(settings: Settings, extra_values: Sequence[str]) -> list[IndexJob]:
    """Return a job for each shard, with the per-sample values that the index is to hold for it.

    Args:
        settings: Name the shards, and the values that their selections and lengths need.
        extra_values: The paths of more values, from ``--value``.
    """
    jobs: dict[tuple[str, str], IndexJob] = {}  # by the index's folder and the shard's name in it
    cache = ManifestCache()
    settings = with_stored_ids_found(settings, cache)
    tokenizers = Tokenizers(settings)
    functions = value_functions(settings, settings.subsets, FunctionSamples)
    for name, join, source in sources_in_use(settings):
        storage = Storage(source.storage_options, settings)
        finder = Finder(source, storage, cache)
        with errors_at(describe_source(name, join)):
            shards = finder.shards().urls
            shard_format = finder.format
            if join is None:  # a subset comes before its joins, which then use this too
                subset = sized_by_first_picture(settings, name, shard_format, shards[0], storage)
            merge_check = MergeCheck.of(settings, name, join, shard_format, shards)
            holdout = settings.holdout_of(name)
            paths = [*extra_values, holdout.by] if holdout and holdout.by else extra_values
            values = values_to_index(subset, join, shard_format, paths)
            lengths = LengthSource.of(settings, name, tokenizers)
            if lengths and join in lengths.choices and not lengths.is_listed_by(shard_format):
                values.append(lengths.value(join, shard_format))
            # All of a subset's functions are gathered, so the names of those in use add nothing.
            values = [value for value in values if not isinstance(value, FunctionName)]
            of_source = {} if join else functions.get(name, {})
            computed = _function_values(of_source.values(), shards, shard_format, source.key)

            for number, url in enumerate(shards):
                job = _job(url, shard_format, source, settings)
                # Several subsets may share a shard. Its one job gathers the values of them all.
                key = (job.folder, job.name)
                earlier = jobs.get(key, job)
                bound = [
                    value.with_folders(source.file_folders, shard_format, url)
                    for value in [*values, *computed[number]]
                ]
                jobs[key] = job._replace(
                    values=tuple(dict.fromkeys([*earlier.values, *bound])),
                    merge_check=merge_check,
                    record_outline=record_outline,
                    key=source.key or earlier.key,
                    is_leading=earlier.is_leading or number == 0,
                )
    return list(jobs.values())


def write_listings(settings: Settings) -> list[str]:
    """List each subset of ``format: folder`` anew into its index, and return the files written."""
    written = {}
    for name, join, source in sources_in_use(settings):
        if source.folder and (source.folder, source.index) not in written:
            storage = Storage(source.storage_options, settings)
            with errors_at(describe_source(name, join)):
                url = listing_file.write(storage, source.folder, source.index)
            written[source.folder, source.index] = redact_url(url)
    return list(written.values())


def _job(
    url: str, shard_format: ShardFormat, source: ShardSettings, settings: Settings
) -> IndexJob:
    if source.folder is None:
        return job_for(url, shard_format.name, source.index, source.storage_options, settings)
    place = listing_file.place_of(source.folder, source.index)
    job = job_for(url, shard_format.name, place, source.storage_options, settings)
    return job._replace(name=row_files.name_in_index(url))


def _function_values(
    functions: Collection[ValueFunction],
    shards: list[str],
    shard_format: ShardFormat,
    key: str | None,
) -> list[list[FunctionValue]]:
    """Return for each shard the values of some functions, as a catalog of the shards has them."""
    if not functions:
        return [[]] * len(shards)
    partitions = Partitions.of(shards if shard_format.follows_hive_layout else [])
    names = FileNames.of(shards)
    by_shard = []
    for shard, url in enumerate(shards):
        prefix = None if key or shard_format.stores_keys else names.key_prefix(shard, url)
        partition = partitions.of_shard(shard)
        by_shard.append([FunctionValue(function, key, prefix, partition) for function in functions])
    return by_shard
