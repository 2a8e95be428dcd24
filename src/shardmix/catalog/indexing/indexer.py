"""Writes the shared index: one small file per shard, then an index.json that lists them.

Every file is written whole or not at all, and a shard whose file is current is not read again. So a run that was
killed loses only the shards it was in, and ranks need no more than the folder to work together.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardmix.catalog.catalog import SHARDS_AT_ONCE
from shardmix.catalog.finding.finder import ManifestCache
from shardmix.catalog.finding.metadata_files import parse_errors
from shardmix.catalog.indexing import shared_index
from shardmix.catalog.indexing.merge_check import MergeCheck, refuse_lost_samples
from shardmix.catalog.opening import open_catalogs
from shardmix.catalog.selecting import joins, values
from shardmix.catalog.selecting.values import value_files
from shardmix.config.settings import Settings
from shardmix.config.storage import StorageConfig
from shardmix.config.text import parse
from shardmix.errors import ConfigError, DataError, ShardmixError, StorageError, errors_at
from shardmix.formats.base import Summary, in_memory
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
    paths: tuple[str, ...] = ()  # per-sample values to gather
    merge_check: MergeCheck | None = None

    def part(self, suffix: str) -> str:
        return shared_index.part_file(self.folder, digest(self.name), suffix)


@dataclass
class Outcome:
    """What one rank's run of `shardmix index` has done."""

    indexed: int = 0
    unchanged: int = 0
    samples: int = 0
    written: list[str] = field(default_factory=list)
    left_to_other_ranks: int = 0
    problems: list[str] = field(default_factory=list)


def job_for(
    url: str, format_name: str, out: str | None, options: Mapping[str, Any], config: StorageConfig
) -> IndexJob:
    if out is None and (urls.is_pipe(url) or urls.is_http(url) or urls.version_of(url)):
        raise ConfigError(
            f"an index cannot be written beside {redact_url(url)}. Pass --out FOLDER, and set index: FOLDER"
        )
    for_storage = config.for_indexing()  # a whole config would be sent along with every job
    folder = (
        f"{urls.folder_of(url)}/{shared_index.FOLDER}"
        if out is None
        else urls.normal(out).rstrip("/")
    )
    return IndexJob(
        url,
        format_name,
        folder,
        shared_index.entry_name(url, beside=out is None),
        options,
        for_storage,
    )


def _current(job: IndexJob, storage: Storage) -> Offsets | None:
    """The shard's offsets in the index, if it is still the one that they describe."""
    data = storage.find(job.part("offsets"))
    try:
        found = Offsets(in_memory(data or b""), 0, storage.limits)
    except DataError:
        return None
    current = found.is_whole() and (found.summary.size, found.summary.stamp) == storage.stat(
        job.url
    )
    return found if current else None


def _refuse_losses(job: IndexJob, storage: Storage, offsets: Offsets) -> None:
    """Links and merged samples are a problem of this shard alone, so the others are still indexed."""
    try:
        refuse_lost_samples(storage, job.url, offsets, job.merge_check)
    except ConfigError as error:
        raise DataError(str(error)) from None


def _has_values(job: IndexJob, storage: Storage, path: str, mark: int) -> bool:
    data = storage.find(job.part(value_files.suffix(path)))
    return value_files.decode(data, path, mark, FORMATS[job.format]) is not None


def _index(job: IndexJob) -> tuple[Summary, bool, dict[str, bytes]] | str:
    """A shard's summary, whether it is new, and its files if they wait for a commit. Or else what is wrong with it."""
    storage, shard_format = Storage(job.options, job.config), FORMATS[job.format]
    try:
        with errors_at(f"shard {redact_url(job.url)}"):
            offsets = None if urls.is_pipe(job.url) else _current(job, storage)
            data = None
            if offsets is None:
                summary, data = shard_format.build_index(storage, job.url, storage.stat(job.url))
            else:
                summary = offsets.summary
            if summary.damage:
                raise DataError(summary.damage)
            _refuse_losses(
                job, storage, offsets or Offsets(in_memory(data or b""), 0, storage.limits)
            )
            mark = int(summary.mark, 16)
            has_keys = not (shard_format.has_rows or summary.compression)  # in its offsets
            wanted = [path for path in job.paths if not (has_keys and path == values.KEY)]
            missing = [path for path in wanted if data or not _has_values(job, storage, path, mark)]
            gathered = values.gather(storage, shard_format, job.url, missing) if missing else {}
    except (DataError, StorageError) as error:
        return str(error)
    files = {
        job.part(value_files.suffix(path)): value_files.encode(found, path, mark)
        for path, found in gathered.items()
    }
    files |= {job.part("offsets"): data} if data else {}
    if urls.makes_commits(job.folder):
        return summary, data is not None, files
    _write(job, files)
    return summary, data is not None, {}


def _write(job: IndexJob, files: Mapping[str, bytes]) -> None:
    try:
        if files:
            Storage(job.options, job.config).write_together(files)
    except StorageError as error:
        raise StorageError(f"{error}. Pass --out FOLDER to write the index elsewhere") from None


def _commit(jobs: Sequence[IndexJob], waiting: dict[str, dict[str, bytes]]) -> None:
    """Write the files that wait, which are listed by their index's folder."""
    of_folders = {job.folder: job for job in jobs}
    while waiting:
        folder, files = waiting.popitem()
        _write(of_folders[folder], files)


def write_index(
    jobs: Sequence[IndexJob], workers: int | None = None, rank: int = 0, world: int = 1
) -> Outcome:
    """Index this rank's share. Whichever rank finishes last finds every shard done, and writes index.json."""
    outcome = Outcome()
    done: dict[int, Summary] = {}
    waiting: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
    own = range(rank, len(jobs), world)
    remote = not urls.all_local(job.url for job in jobs)
    for number, result in zip(
        own, in_processes(_index, jobs[rank::world], workers, "Indexing", remote), strict=True
    ):
        if isinstance(result, str):
            outcome.problems.append(result)
            continue
        done[number], is_new, files = result
        waiting[jobs[number].folder] |= files
        outcome.samples += done[number].samples
        outcome.indexed += is_new
        outcome.unchanged += not is_new

    if world > 1:  # the other ranks must see them
        _commit(jobs, waiting)

    def look(number: int) -> Summary | None:
        try:
            found = _current(jobs[number], Storage(jobs[number].options, jobs[number].config))
        except ShardmixError:  # the rank that owns the shard reports it
            return None
        return found.summary if found else None

    others = [number for number in reversed(range(len(jobs))) if number not in own]
    for number, summary in zip(
        others, in_order(look, others, SHARDS_AT_ONCE, "Looking at the shards of other ranks")
    ):
        if summary is None:
            outcome.left_to_other_ranks = len(others)
            return outcome
        done[number] = summary

    folders = defaultdict(list)
    for number, job in enumerate(jobs):
        folders[job.folder].append(number)
    for folder, numbers in folders.items():
        storage, url = (
            Storage(jobs[numbers[0]].options, jobs[numbers[0]].config),
            f"{folder}/{shared_index.FILE}",
        )
        entries = _earlier_entries(storage, url)
        for number in numbers:
            entries.pop(jobs[number].name, None)
            if number in done:
                entries[jobs[number].name] = shared_index.entry(jobs[number].name, done[number])
        if entries:
            waiting[folder][url] = shared_index.encode(entries)
            outcome.written.append(redact_url(url))
    _commit(jobs, waiting)
    return outcome


def with_index(settings: Settings, out: str) -> Settings:
    """The settings as they will be once the `index` of each subset and join is `out`."""
    subsets = {}
    for name, subset in settings.subsets.items():
        sides = {join: side.with_index(out) for join, side in subset.join.items()}
        subsets[name] = subset.with_index(out).model_copy(update={"join": sides})
    return settings.model_copy(update={"subsets": subsets})


def write_joins(settings: Settings, subsets: Iterable[str]) -> None:
    """Add each shard's partners to the indexes of subsets that have joins. All their shards must be indexed by now."""
    for name in subsets:
        storage = Storage(settings.subsets[name].storage_options, settings)
        catalog, *others = open_catalogs(name, settings, storage, ManifestCache())
        for other in others:
            by_folder: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
            for url, data in joins.files_for_index(catalog, other, storage):
                by_folder[urls.folder_of(url)][url] = data
            for files in by_folder.values():
                storage.write_together(files)


def _earlier_entries(storage: Storage, url: str) -> dict[str, tuple[Any, ...]]:
    """Entries of other runs, which may have covered other shards of the folder. A damaged index has none."""
    data = storage.find(url)
    try:
        with parse_errors(url):
            document = parse(data or b"", url)
            shared_index.decode(document, url)
            return shared_index.entries(document)
    except DataError:
        return {}
