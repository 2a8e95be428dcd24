"""Writes the shared index: one small file per shard, then an index.json that lists them.

Every file is written whole or not at all, and a shard whose file is current is not read again. So a
run that was killed loses only the shards it was in, and ranks need only the folder to cooperate.
"""

import glob
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardmix.catalog import outlines, shared_index
from shardmix.catalog.catalog import SHARDS_AT_ONCE
from shardmix.catalog.finding.finder import ManifestCache
from shardmix.catalog.finding.metadata_files import parse_errors
from shardmix.catalog.indexing.index_cache import new_index
from shardmix.catalog.merge_check import MergeCheck, refuse_lost_samples
from shardmix.catalog.opening import open_catalogs
from shardmix.catalog.outlines import Outline
from shardmix.catalog.selecting import joins
from shardmix.catalog.selecting.values import SAMPLE_KEY, SampleValue, engine, value_files
from shardmix.config.settings import Settings
from shardmix.config.storage import StorageConfig
from shardmix.config.text import parse
from shardmix.errors import ConfigError, DataError, ShardmixError, StorageError, errors_at
from shardmix.formats.base import INDEX_SUFFIX, INDEX_SUFFIXES, Summary, in_memory
from shardmix.formats.offsets import Offsets
from shardmix.formats.registry import FORMATS
from shardmix.storage.storage import Storage, digest
from shardmix.util import urls
from shardmix.util.processes import in_processes
from shardmix.util.threads import in_order
from shardmix.util.urls import redact_url


class IndexJob(NamedTuple):
    """One shard to be indexed into `folder`, where it is called `name`."""

    url: str
    format: str
    folder: str
    name: str
    options: Mapping[str, Any]
    config: StorageConfig
    values: tuple[SampleValue, ...] = ()  # to gather
    merge_check: MergeCheck | None = None
    record_outline: Callable[["IndexJob", Storage, Offsets], Outline] | None = None
    key: str | None = None  # the column that gives a row its key
    is_leading: bool = False  # whether it is among the first shards of a subset or join

    def part(self, suffix: str) -> str:
        """Return the URL of one of the shard's files in the index."""
        return shared_index.part_file(self.folder, digest(self.name), suffix)

    def storage(self) -> Storage:
        return Storage(self.options, self.config)


class _Indexed(NamedTuple):
    """The result of one job."""

    summary: Summary
    is_new: bool
    is_upgraded: bool  # from an index of an earlier version
    unwritten: dict[str, bytes]  # files that wait to be committed with others, by their URLs


@dataclass
class Outcome:
    """What one rank's run of `shardmix index` has done."""

    indexed: int = 0
    upgraded: int = 0
    unchanged: int = 0
    samples: int = 0
    written: list[str] = field(default_factory=list)
    left_to_other_ranks: int = 0
    problems: list[str] = field(default_factory=list)


def job_for(
    url: str, format_name: str, out: str | None, options: Mapping[str, Any], config: StorageConfig
) -> IndexJob:
    """Return the job that indexes a shard into the folder `out`, or beside it if that is None."""
    if out is not None:
        folder = urls.normal(out).rstrip("/")
    elif urls.is_pipe(url) or urls.is_http(url) or urls.version_of(url):
        raise ConfigError(
            f"an index cannot be written beside {redact_url(url)}. Pass --out FOLDER, and set "
            "index: FOLDER"
        )
    else:
        folder = f"{urls.folder_of(url)}/{shared_index.FOLDER}"
    name = shared_index.entry_name(url, beside=out is None)
    small_config = config.for_indexing()  # it is sent to another process with every job
    return IndexJob(url, format_name, folder, name, options, small_config)


def _stored_index(job: IndexJob, storage: Storage, suffix: str = INDEX_SUFFIX) -> Offsets | None:
    """Return the shard's index file, if that is intact."""
    data = storage.find(job.part(suffix))
    try:
        index = Offsets(in_memory(data or b""), 0, storage.limits)
    except DataError:
        return None
    return index if index.is_whole() else None


def _if_current(index: Offsets | None, job: IndexJob, storage: Storage) -> Offsets | None:
    """Return an index unless its shard has changed since."""
    if index is None:
        return None
    stat = FORMATS[job.format].stat(storage, job.url)
    return index if (index.summary.size, index.summary.stamp) == stat else None


def _run(job: IndexJob) -> _Indexed | str:
    """Index one shard and gather its values, or return what is wrong with it."""
    storage = job.storage()
    files = {}
    try:
        with errors_at(f"shard {redact_url(job.url)}"):
            index = earlier = stored = None
            if not urls.is_pipe(job.url):  # nothing tells whether a command's output has changed
                stored = _stored_index(job, storage)
                index = _if_current(stored, job, storage)
                if index is None:
                    of_version_1 = _stored_index(job, storage, INDEX_SUFFIXES[1])
                    earlier = _if_current(of_version_1, job, storage)
                    stored = of_version_1 if stored is None else stored
            is_new = index is None and earlier is None
            if index is None:
                _, data = new_index(storage, FORMATS[job.format], job.url, earlier)
                index = Offsets(in_memory(data), 0, storage.limits)
                files[job.part(INDEX_SUFFIX)] = data
            _refuse_faults(job, storage, index)
            # The index goes last, since it marks the shard as done.
            values = _value_files(job, storage, index.summary, is_new)
            if is_new and stored is not None and stored.summary.mark == index.summary.mark:
                values = _emptied_value_files(job, storage) | values
            # An upgrade may find the outline of what the shard held before an older release's run.
            outline = _outline_file(job, storage, index, is_new or earlier is not None)
            files = values | outline | files
    except (DataError, StorageError) as error:
        return str(error)
    if urls.makes_commits(job.folder):
        return _Indexed(index.summary, is_new, earlier is not None, files)
    _write(job, files)
    return _Indexed(index.summary, is_new, earlier is not None, {})


def _refuse_faults(job: IndexJob, storage: Storage, index: Offsets) -> None:
    """Raise `DataError`, even for links and merged samples, so that the other jobs go on."""
    if index.summary.damage:
        raise DataError(index.summary.damage)
    try:
        refuse_lost_samples(storage, job.url, index, job.merge_check)
    except ConfigError as error:
        raise DataError(str(error)) from None


def _value_files(
    job: IndexJob, storage: Storage, summary: Summary, is_new: bool
) -> dict[str, bytes]:
    """Gather the values that the index lacks, and return their files by their URLs."""
    shard_format = FORMATS[job.format]
    mark = int(summary.mark, 16)
    has_keys = shard_format.stores_keys and not summary.compression  # in its offsets
    wanted = [value for value in job.values if not (has_keys and value == SAMPLE_KEY)]
    missing = [value for value in wanted if is_new or not _has_values(job, storage, value, mark)]
    if not missing:
        return {}
    files = {}
    for value, results in engine.gather(storage, shard_format, job.url, missing).items():
        url = job.part(value_files.suffix(value.cache_key))
        files[url] = value_files.encode_results(value, results, mark)
    return files


def _emptied_value_files(job: IndexJob, storage: Storage) -> dict[str, bytes]:
    """Return empty files in place of all values of a shard that was written anew.

    A value's file is checked only against the shard's fingerprint, which a new label of the same
    length does not change.
    """
    pattern = glob.escape(job.part("")) + "*.values"
    suffixes = (".".join(url.split(".")[-2:]) for url in storage.glob(pattern))
    return {job.part(suffix): b"" for suffix in suffixes}


def _outline_file(
    job: IndexJob, storage: Storage, index: Offsets, is_new: bool
) -> dict[str, bytes]:
    """Record the shard's outline unless the index has it, and return the file by its URL."""
    if job.record_outline is None or urls.is_pipe(job.url):  # a command would be run again
        return {}
    url = job.part(outlines.SUFFIX)
    fingerprint = int(index.summary.mark, 16)
    stored = None if is_new else outlines.decode(storage.find(url), fingerprint, storage.limits)
    if stored:
        has_columns = FORMATS[job.format].reads_fields_separately
        is_partial = stored.samples is None or (has_columns and stored.sizes is None)
        if not (is_partial and job.is_leading) and job.key in (None, stored.key):
            return {}
    outline = job.record_outline(job, storage, index)
    return {url: outlines.encode(outline, fingerprint, storage.limits)}


def _has_values(job: IndexJob, storage: Storage, value: SampleValue, mark: int) -> bool:
    data = storage.find(job.part(value_files.suffix(value.cache_key)))
    check = value_files.file_check(value, storage)
    stored = value_files.decode(data, value.cache_key, mark, FORMATS[job.format], check_files=check)
    return stored is not None


def _write(job: IndexJob, files: Mapping[str, bytes]) -> None:
    try:
        if files:
            job.storage().write_together(files)
    except StorageError as error:
        raise StorageError(f"{error}. Pass --out FOLDER to write the index elsewhere") from None


def _commit(jobs: Sequence[IndexJob], unwritten: dict[str, dict[str, bytes]]) -> None:
    """Write and forget the `unwritten` files, which are listed by their index's folder."""
    job_of_folder = {job.folder: job for job in jobs}
    while unwritten:
        folder, files = unwritten.popitem()
        _write(job_of_folder[folder], files)


def write_index(
    jobs: Sequence[IndexJob], workers: int | None = None, rank: int = 0, world: int = 1
) -> Outcome:
    """Index this rank's share of the `jobs`, in so many processes as there are `workers`.

    Whichever rank finishes last finds every shard done, and writes index.json.
    """
    outcome = Outcome()
    done: dict[int, Summary] = {}
    unwritten: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
    share = range(rank, len(jobs), world)
    is_remote = not urls.all_local(job.url for job in jobs)
    results = in_processes(_run, jobs[rank::world], workers, "Indexing", is_remote)
    for number, result in zip(share, results, strict=True):
        if isinstance(result, str):
            outcome.problems.append(result)
            continue
        done[number] = result.summary
        unwritten[jobs[number].folder] |= result.unwritten
        outcome.samples += result.summary.samples
        outcome.indexed += result.is_new
        outcome.upgraded += result.is_upgraded
        outcome.unchanged += not (result.is_new or result.is_upgraded)
    if world > 1:  # the other ranks must see them
        _commit(jobs, unwritten)

    # The last shards are the likeliest to be unfinished, so they are asked first.
    others = [number for number in reversed(range(len(jobs))) if number not in share]
    title = "Looking at the shards of other ranks"
    summaries = in_order(_summary_if_done, [jobs[n] for n in others], SHARDS_AT_ONCE, title)
    for number, summary in zip(others, summaries):
        if summary is None:
            outcome.left_to_other_ranks = len(others)
            return outcome
        done[number] = summary

    for folder, data in _listings(jobs, done).items():
        url = f"{folder}/{shared_index.FILE}"
        unwritten[folder][url] = data
        outcome.written.append(redact_url(url))
    _commit(jobs, unwritten)
    return outcome


def _summary_if_done(job: IndexJob) -> Summary | None:
    try:
        storage = job.storage()
        index = _if_current(_stored_index(job, storage), job, storage)
    except ShardmixError:  # the rank that has the job reports it
        return None
    return index.summary if index else None


def _listings(jobs: Sequence[IndexJob], done: Mapping[int, Summary]) -> dict[str, bytes]:
    """Return the index.json of each folder. It loses the entries of the jobs that have failed."""
    entries: dict[str, dict[str, shared_index.Entry]] = {}
    for number, job in enumerate(jobs):
        if job.folder not in entries:
            url = f"{job.folder}/{shared_index.FILE}"
            entries[job.folder] = _earlier_entries(job.storage(), url)
        entries[job.folder].pop(job.name, None)
        if number in done:
            entries[job.folder][job.name] = shared_index.entry(job.name, done[number])
    return {folder: shared_index.encode(rows) for folder, rows in entries.items() if rows}


def with_index(settings: Settings, out: str) -> Settings:
    """Return the settings as they will be once the `index` of each subset and join is `out`."""
    subsets = {}
    for name, subset in settings.subsets.items():
        sides = {join: side.with_index(out) for join, side in subset.join.items()}
        subsets[name] = subset.with_index(out).model_copy(update={"join": sides})
    return settings.model_copy(update={"subsets": subsets})


def write_joins(settings: Settings, subsets: Iterable[str]) -> None:
    """Add each shard's partners to the indexes of some subsets, whose shards are all indexed."""
    for name in subsets:
        storage = Storage(settings.subsets[name].storage_options, settings)
        catalog, *others = open_catalogs(name, settings, storage, ManifestCache())
        for other in others:
            by_folder: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
            for url, data in joins.files_for_index(catalog, other, storage):
                by_folder[urls.folder_of(url)][url] = data
            for files in by_folder.values():
                storage.write_together(files)


def _earlier_entries(storage: Storage, url: str) -> dict[str, shared_index.Entry]:
    """Return the entries of earlier runs, which may cover other shards, or none if corrupt."""
    data = storage.find(url)
    try:
        with parse_errors(url):
            document = parse(data or b"", url)
            shared_index.decode(document, url)
            return shared_index.entries(document)
    except DataError:
        return {}
