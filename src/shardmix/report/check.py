"""Reads whole shards to find what is broken or odd in them."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.finding.finder import ManifestCache
from shardmix.catalog.merge_check import MergeCheck, refuse_lost_samples
from shardmix.catalog.opening import open_subset
from shardmix.catalog.selecting import joins
from shardmix.catalog.selecting.lengths import LengthSource
from shardmix.catalog.selecting.lengths.measures import TokenCount
from shardmix.catalog.selecting.selection import select
from shardmix.catalog.selecting.values import Unusable, gathering
from shardmix.catalog.selecting.values.stored import KeyColumn
from shardmix.catalog.value_functions import value_functions
from shardmix.config.clips import readings_of
from shardmix.config.decoding import ALL_FIELDS
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError, ShardmixError
from shardmix.formats.base import Summary, in_memory, row_key_prefix
from shardmix.formats.cursor import ScanOptions
from shardmix.formats.merging import MERGED
from shardmix.formats.offsets import Offsets
from shardmix.formats.registry import FORMATS
from shardmix.mixture.inferred_kinds import InferredKinds
from shardmix.process.decoders import require_extras
from shardmix.process.function_samples import FunctionSamples
from shardmix.process.kinds import AUTO, UnclearKind
from shardmix.process.sample_decoder import SampleDecoder
from shardmix.read.fields import KEY, Column, FieldPicker, read_field
from shardmix.report.field_kinds import infer_kinds
from shardmix.report.first_samples import FIRST_SHARDS, FirstSamples, FirstShard, first_shards
from shardmix.storage.base import Stat, changed
from shardmix.storage.loose_files import FileFolder, NamedFiles, in_parts, open_folders
from shardmix.storage.storage import Storage
from shardmix.util.text import printable
from shardmix.util.urls import redact_url

_LISTED = 20  # broken samples that are named for each shard
_BLOCK_BYTES = 2**20
_CURE = "Remove the sample, or set on_error: substitute"


class CheckJob(NamedTuple):
    """One shard to be checked, with what an index or sidecar says about it."""

    url: str
    format: str
    subset: str
    join: str | None
    settings: Settings
    decode: bool
    samples: int  # or -1 if nothing says
    size: int  # of the file, or -1
    mark: int  # its fingerprint, or 0
    lengths: LengthSource | None  # which are tried if `decode` is set
    partition: Mapping[str, Any]  # the columns that its folders' names give
    merge_check: MergeCheck | None
    inferred_kinds: InferredKinds


@dataclass
class Finding:
    """What is broken in one shard, and what is odd but whole."""

    subset: str
    shard: str
    samples: int = 0
    problems: list[str] = field(default_factory=list)
    notes: dict[str, int] = field(default_factory=dict)


def check_shard(job: CheckJob) -> Finding:
    """Read a whole shard, and compare it with what is said about it."""
    subset = job.settings.subsets[job.subset]
    source = subset.joined(job.join) if job.join else subset
    storage = Storage(source.storage_options, job.settings)
    shard_format = FORMATS[job.format]
    finding = Finding(job.subset, redact_url(job.url))
    samples = _SampleCheck(job, source.key, finding)
    folders = open_folders(source.file_folders, storage)
    try:
        indexer = shard_format.indexer(storage, job.url, Stat(-1, ""))
        options = ScanOptions(keys_only=not (job.decode or folders), block_bytes=_BLOCK_BYTES)
        for indexes, table in indexer.blocks(options):
            keys = table.keys() if shard_format.stores_keys else None
            keys = keys or [f"{samples.key_prefix}{index}" for index in indexes.tolist()]
            parsed = shard_format.parse_samples(table, storage.limits)
            for key, values, with_files in zip(keys, parsed, _with_files(parsed, folders)):
                samples.check(key, values, with_files)
        summary, index_file = indexer.finish()

        finding.notes = summary.notes | samples.oddities
        finding.notes.pop(MERGED, None)  # `_lost_samples` settles it
        if problem := summary.damage or _disagreement(job, summary, storage):
            finding.problems.append(problem)
        index = Offsets(in_memory(index_file), 0, storage.limits)
        if problem := _lost_samples(job, index, storage):
            finding.problems.append(problem)
    except ConfigError:
        raise
    except ShardmixError as error:
        finding.problems.append(str(error))
    samples.finish()
    if not finding.samples and not finding.problems:
        finding.notes["shard without samples"] = 1
    return finding


def _with_files(
    parsed: list[dict[str, Any] | DataError], folders: Mapping[str, FileFolder]
) -> Iterator[Mapping[str, Any]]:
    """Yield each sample with `NamedFiles` in place of its names, or nothing for a corrupt one."""
    rows = [{} if isinstance(values, DataError) else values for values in parsed]
    return itertools.chain.from_iterable(in_parts(rows, folders)) if folders else iter(rows)


def _content_of(value: Any) -> Any:
    return value.read() if type(value) is NamedFiles else value


class _SampleCheck:
    """Checks the samples of one shard, and adds what it finds to a `Finding`."""

    def __init__(self, job: CheckJob, key_column: str | None, finding: Finding) -> None:
        self.key_prefix = row_key_prefix(job.url)
        self.oddities: Counter[str] = Counter()
        self._partition = job.partition
        self._key_column = KeyColumn(key_column) if key_column else None
        self._format = FORMATS[job.format]
        self._limits = job.settings.limits
        self._finding = finding
        self._decoding = _TrialDecoding(job, self.oddities) if job.decode else None
        self._fields: Counter[str] = Counter()
        self._parsed = 0
        self._broken = 0

    def check(
        self, key: str, values: dict[str, Any] | DataError, with_files: Mapping[str, Any]
    ) -> None:
        self._finding.samples += 1
        if problem := self._problem_with(values, with_files):
            self._broken += 1
            if self._broken <= _LISTED:
                self._finding.problems.append(f"sample {printable(key)!r}: {problem}")

    def _problem_with(
        self, values: dict[str, Any] | DataError, with_files: Mapping[str, Any]
    ) -> str | None:
        if isinstance(values, DataError):
            return f"{values}. {_CURE}"
        for value in map(_content_of, with_files.values()):
            if isinstance(value, DataError):
                return f"{value}. {_CURE}"
        values = {**self._partition, **values}
        self._parsed += 1
        self._fields.update(values.keys())
        if self._key_column:
            key = self._key_column.of_sample(values, self._format, self._limits)
            if not isinstance(key, str):
                return f"it has no key in {printable(self._key_column.name)!r}"
        if self._decoding is None:
            return None
        return self._decoding.problem_with({**self._partition, **with_files})

    def finish(self) -> None:
        """Add the totals: the broken samples that were not listed, and fields that some lack."""
        if self._broken > _LISTED:
            unlisted = self._broken - _LISTED
            self._finding.problems.append(f"{unlisted} more samples cannot be decoded")
        for name, count in self._fields.most_common(_LISTED):
            if count < self._parsed:
                note = f"samples without the field {printable(name)!r}"
                self._finding.notes[note] = self._parsed - count


def _open_with_values(name: str, settings: Settings, storage: Storage) -> Catalog:
    """Return a subset's catalog, and gather the values of its functions for a selection."""
    functions = value_functions(settings, [name], FunctionSamples).get(name, {})
    catalog = replace(open_subset(name, settings, storage, ManifestCache()), functions=functions)
    gathering.run(gathering.jobs_for(catalog, storage), settings)
    return catalog


def join_problem(settings: Settings, name: str) -> str | None:
    """Say what keeps a subset's joins from opening, or from giving every sample its partner."""
    strict_settings = settings.model_copy(update={"on_error": "raise"})
    storage = Storage(settings.subsets[name].storage_options, strict_settings)
    try:
        catalog = _open_with_values(name, settings, storage)
        shards = range(len(catalog.rows))
        matched = []
        for join in catalog.joins:
            partners = np.concatenate(
                [joins.partners_in(catalog, join, shard, storage) for shard in shards]
            )
            matched.append(replace(join, partner_shards=None, partners=partners))
        select(replace(catalog, joins=tuple(matched)), settings.subsets[name], None, storage)
    except ShardmixError as error:
        return str(error)
    return None


def infer_subset_kinds(settings: Settings, name: str, jobs: Sequence[CheckJob]) -> InferredKinds:
    """Return the kinds that a mix infers for a subset.

    The `jobs` are those of its own shards, and then those of each join. The subset is opened only
    where a selection decides which samples are the first.
    """
    subset = settings.subsets[name]
    with contextlib.ExitStack() as stack:
        sources = []
        by_source = itertools.groupby(jobs, lambda job: (job.join, job.format))
        for (join, format_name), of_source in by_source:
            first_jobs = [job for job in of_source if job.samples][:FIRST_SHARDS]
            shards = [
                FirstShard(job.url, f"shard {redact_url(job.url)}", job.partition)
                for job in first_jobs
            ]
            storage = Storage((subset.joined(join) if join else subset).storage_options, settings)
            if subset.where and not join:
                shards = _first_selected(settings, name, storage) or shards
            samples = FirstSamples(settings, name, join, FORMATS[format_name], shards, storage)
            sources.append(stack.enter_context(contextlib.closing(samples)))
        return infer_kinds(settings, name, sources)


def _first_selected(settings: Settings, name: str, storage: Storage) -> list[FirstShard]:
    try:
        catalog = _open_with_values(name, settings, storage)
        selection = select(catalog, settings.subsets[name], None, storage)
    except DataError:  # the check of its shard reports it
        return []
    return first_shards(catalog, selection)


def _lost_samples(job: CheckJob, index: Offsets, storage: Storage) -> str | None:
    """Return why a mix would refuse a tar that is whole: its links, or dots in its names."""
    try:
        refuse_lost_samples(storage, job.url, index, job.merge_check)
    except ConfigError as error:
        return str(error)
    return None


def _disagreement(job: CheckJob, summary: Summary, storage: Storage) -> str | None:
    """Say how a shard differs from what its index or sidecar says."""
    if job.samples not in (-1, summary.samples):
        return (
            f"it holds {summary.samples} samples, but its index or sidecar says {job.samples}. "
            "Run `shardmix index`"
        )
    has_same_size = job.size in (-1, storage.stat(job.url).size)
    has_same_fingerprint = job.mark in (0, int(summary.mark, 16))
    if not (has_same_size and has_same_fingerprint):
        return str(changed("other keys or sizes"))
    return None


class _TrialDecoding:
    """Decodes samples as the config does, and counts their oddities in `notes`.

    Where the config decodes nothing, every field that has a safe decoder is tried. Pickles always
    stay unopened.
    """

    def __init__(self, job: CheckJob, notes: Counter[str]) -> None:
        settings = job.settings
        require_extras(settings)
        subset = settings.subsets[job.subset]
        self._job = job
        self._notes = notes
        self._format = FORMATS[job.format]
        self._size = settings.picture_size(job.subset)
        self._decodes_nothing = not settings.decodes_fields(job.subset)
        if self._decodes_nothing:
            subset = subset.model_copy(update={"decode": {ALL_FIELDS: AUTO}})
            settings = settings.model_copy(update={"subsets": {job.subset: subset}})
        self._decoder = SampleDecoder(settings, job.subset, job.inferred_kinds, evaluation=True)
        self._picker = FieldPicker(settings, job.subset, job.join, self._format)
        # A field that may come from other shards is not missed here.
        self._required = set()
        for name in self._picker.required:
            joins_of_choices = {subset.source_of(pick)[0] for pick in self._picker.choices[name]}
            if joins_of_choices == {job.join}:
                self._required.add(name)
        self._length_value = None
        if job.lengths and job.join in job.lengths.choices and not job.lengths.is_function:
            self._length_value = job.lengths.value(job.join, self._format)

    def problem_with(self, values: Mapping[str, Any]) -> str | None:
        """Say why a sample with these stored values cannot be delivered."""
        picked = {
            column._replace(field=self._picker.prefix + column.field): values[column.field]
            for column in self._picker.columns(tuple(values))
            if column.name != KEY and values[column.field] is not None
        }
        picked = dict(itertools.starmap(read_field, picked.items()))
        for name in self._required - {column.name for column in picked}:
            if self._job.settings.tolerant:
                return f"it lacks the picked field {printable(name)!r}, and will be substituted"
            self._notes[f"samples without the picked field {printable(name)!r}"] += 1
        try:
            self._decode(picked)
        except UnclearKind as error:
            return str(error)
        except DataError as error:
            return f"{error}. {_CURE}"
        return self._length_problem({name: _content_of(value) for name, value in values.items()})

    def _decode(self, picked: Mapping[Column, Any]) -> None:
        would_unpickle = self._decoder.would_unpickle
        safe = {column: value for column, value in picked.items() if not would_unpickle(column)}
        if self._job.settings.subsets[self._job.subset].join:  # their picture may be elsewhere
            for column in list(filter(self._decoder.holds_labels, safe)):
                self._decoder.check_alone(column, safe.pop(column))
        if not self._decodes_nothing:
            for entry in self._entries_to_decode(safe):
                self._decoder.decode(safe, self._size, entry=entry)
            return
        for column, value in safe.items():
            # The config asks for no kind, so only corruption counts.
            with contextlib.suppress(UnclearKind):
                self._decoder.decode({column: value}, self._size)

    def _entries_to_decode(self, picked: Mapping[Column, Any]) -> Sequence[int | None]:
        """Return the entries that have clips of their own, or None for a file without a clip.

        Each side of a join is checked by itself, and the times may be on another.
        """
        subset = self._job.settings.subsets[self._job.subset]
        paths = [
            path for kind in self._decoder.configured_kinds.values() for path in kind.time_paths
        ]
        readings = [readings_of(path, subset.expand)[0] for path in paths]
        if any(subset.source_of(reading)[0] != self._job.join for reading in readings):
            return [None]
        return range(self._decoder.count_clips(picked))

    def _length_problem(self, values: Mapping[str, Any]) -> str | None:
        """Say why a sample cannot be measured. A corrupt fallback may be unused, and is noted."""
        lengths = self._job.lengths
        if lengths is None or self._length_value is None:
            return None
        if isinstance(self._length_value, TokenCount) and (
            problem := self._length_value.outside_vocabulary(values, self._format)
        ):
            return f"{printable(lengths.name)}: {problem}"
        length = self._length_value.of_sample(values, self._format, self._job.settings.limits)
        if isinstance(length, Unusable) and length.error:
            length = DataError(length.error)
        if length == 0 and lengths.tokenizer and lengths.tokenizer.takes_chats:
            self._notes["chats without a target, which are left out"] += 1
        if not isinstance(length, DataError):
            return None
        if self._job.join != next(iter(lengths.choices)):
            self._notes[f"samples whose fallback for {printable(lengths.name)} is corrupt"] += 1
            return None
        return f"{printable(lengths.name)}: {length}. {_CURE}"
