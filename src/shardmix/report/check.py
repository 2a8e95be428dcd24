"""Reads whole shards to find what is broken or odd in them."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from shardmix.catalog.finding.finder import ManifestCache
from shardmix.catalog.indexing.merge_check import MergeCheck, refuse_lost_samples
from shardmix.catalog.opening import open_subset
from shardmix.catalog.selecting import joins
from shardmix.catalog.selecting.keys import key_texts
from shardmix.catalog.selecting.lengths import LengthSource
from shardmix.catalog.selecting.selection import select
from shardmix.catalog.selecting.values import Derived
from shardmix.config.decoding import ALL_FIELDS
from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, DataError, ShardmixError
from shardmix.formats.base import Summary, in_memory
from shardmix.formats.merging import MERGED
from shardmix.formats.offsets import Offsets
from shardmix.formats.registry import FORMATS
from shardmix.mixture.inferred_kinds import InferredKinds
from shardmix.process.decoders import require_extras
from shardmix.process.kinds import AUTO, UnclearKind
from shardmix.process.sample_decoder import SampleDecoder
from shardmix.read.fields import KEY, Column, FieldPicker
from shardmix.report.field_kinds import infer_kinds
from shardmix.report.first_samples import FIRST_SHARDS, FirstSamples, FirstShard, first_shards
from shardmix.storage.base import Stat, changed
from shardmix.storage.storage import Storage
from shardmix.util.text import printable
from shardmix.util.urls import redact_url

_LISTED = 20  # undecodable samples that are named per shard


class CheckJob(NamedTuple):
    """One shard to be checked, with what an index or sidecar says about it."""

    url: str
    format: str
    subset: str
    join: str | None
    settings: Settings
    decode: bool
    samples: int  # or -1 if nothing says
    size: int  # the same
    mark: int  # or 0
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
    finding = Finding(job.subset, redact_url(job.url))
    fields: Counter[str] = Counter()
    oddities: Counter[str] = Counter()
    problem_of, undecodable, unparsed = _decoding(job, oddities) if job.decode else None, 0, 0

    def visit(key: str, values: dict[str, Any] | DataError) -> None:
        nonlocal undecodable, unparsed
        finding.samples += 1
        if isinstance(values, DataError):
            unparsed += 1
            problem: str | None = f"{values}. Remove the sample, or set on_error: substitute"
        else:
            values = {**job.partition, **values}
            fields.update(values.keys())
            keyless = source.key and key_texts([values.get(source.key)]) == [None]
            problem = (
                f"it has no key in {printable(source.key)!r}"
                if keyless
                else problem_of(values)
                if problem_of
                else None
            )
        if problem:
            undecodable += 1
            if undecodable <= _LISTED:
                finding.problems.append(f"sample {printable(key)!r}: {problem}")

    try:
        summary, index_file = FORMATS[job.format].build_index(
            storage, job.url, Stat(-1, ""), visit, values=job.decode
        )
        finding.notes = summary.notes | oddities
        if problem := summary.damage or _disagreement(job, summary, storage):
            finding.problems.append(problem)
        if problem := _lost_samples(
            job, Offsets(in_memory(index_file), 0, storage.limits), storage
        ):
            finding.problems.append(problem)
        finding.notes.pop(MERGED, None)  # the check has settled it
    except ConfigError:
        raise
    except ShardmixError as error:
        finding.problems.append(str(error))
    if undecodable > _LISTED:
        finding.problems.append(f"{undecodable - _LISTED} more samples cannot be decoded")
    for name, count in fields.most_common(_LISTED):
        if count < finding.samples - unparsed:
            finding.notes[f"samples without the field {printable(name)!r}"] = (
                finding.samples - unparsed - count
            )
    if not finding.samples and not finding.problems:
        finding.notes["shard without samples"] = 1
    return finding


def join_problem(settings: Settings, name: str) -> str | None:
    """What keeps a subset's joins from opening, or from giving every sample its partner."""
    storage = Storage(
        settings.subsets[name].storage_options, settings.model_copy(update={"on_error": "raise"})
    )
    try:
        catalog = open_subset(name, settings, storage, ManifestCache())
        shards, matched = range(len(catalog.rows)), []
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
    """Return the kinds that a mix infers for a subset, given the jobs of its shards and then of its joins'.

    The subset is opened only where a selection decides which samples are the first.
    """
    subset = settings.subsets[name]
    with contextlib.ExitStack() as stack:
        sources = []
        for (join, format_name), of_source in itertools.groupby(
            jobs, lambda job: (job.join, job.format)
        ):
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
        catalog = open_subset(name, settings, storage, ManifestCache())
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
    if job.samples not in (-1, summary.samples):
        return f"it holds {summary.samples} samples, but its index or sidecar says {job.samples}. Run `shardmix index`"
    if job.size not in (-1, storage.stat(job.url).size) or job.mark not in (
        0,
        int(summary.mark, 16),
    ):
        return str(changed("other keys or sizes"))
    return None


def _decoding(job: CheckJob, notes: Counter[str]) -> Callable[[Mapping[str, Any]], str | None]:
    """A function that decodes a sample as the config does, and says why it cannot. Oddities are counted in `notes`.

    Where the config decodes nothing, every field that has a safe decoder is tried. Pickles always stay unopened.
    """
    settings = job.settings
    require_extras(settings)
    size = settings.picture_size(job.subset)
    decodes_nothing = not settings.decodes_fields(job.subset)
    if decodes_nothing:
        subset = settings.subsets[job.subset].model_copy(update={"decode": {ALL_FIELDS: AUTO}})
        settings = settings.model_copy(update={"subsets": {job.subset: subset}})
    picker, source_of = (
        FieldPicker(settings, job.subset, job.join, FORMATS[job.format]),
        settings.subsets[job.subset].source_of,
    )
    # A field that may come from other shards is not missed here.
    required = {
        name
        for name in picker.required
        if {source_of(choice)[0] for choice in picker.choices[name]} == {job.join}
    }
    decoder = SampleDecoder(settings, job.subset, job.inferred_kinds, evaluation=True)

    def decode(stored: Mapping[Column, Any]) -> None:
        if not decodes_nothing:
            decoder.decode(stored, size)
            return
        for column, value in stored.items():
            with contextlib.suppress(
                UnclearKind
            ):  # the config asks for no kind, so only damage counts
                decoder.decode({column: value}, size)

    lengths = job.lengths if job.lengths and job.join in job.lengths.choices else None
    length_path = lengths.path(job.join, FORMATS[job.format]) if lengths else None

    def problem_of(values: Mapping[str, Any]) -> str | None:
        columns = [
            c
            for c in picker.columns(tuple(values))
            if c.name != KEY and values[c.field] is not None
        ]
        for name in required - {column.name for column in columns}:
            if settings.tolerant:
                return f"it lacks the picked field {printable(name)!r}, and will be substituted"
            notes[f"samples without the picked field {printable(name)!r}"] += 1
        named = {
            column._replace(field=picker.prefix + column.field): values[column.field]
            for column in columns
        }
        safe = {c: value for c, value in named.items() if not decoder.would_unpickle(c)}
        try:
            decode(safe)
        except UnclearKind as error:
            return str(error)
        except DataError as error:
            return f"{error}. Remove the sample, or set on_error: substitute"
        if lengths is None or not isinstance(length_path, Derived):
            return None
        return _length_problem(
            lengths, job.join, length_path.source_in(values, FORMATS[job.format].has_rows), notes
        )

    return problem_of


def _length_problem(
    lengths: LengthSource, join: str | None, value: Any, notes: Counter[str]
) -> str | None:
    """Why a value cannot be tokenized, or its length cannot be taken. A fallback may be unused, and is noted."""
    if value is None:
        return None
    [length] = lengths.measure([value])
    if not isinstance(length, DataError):
        return None
    if join != next(iter(lengths.choices)):
        notes[f"samples whose fallback for {printable(lengths.name)} is damaged"] += 1
        return None
    return f"{printable(lengths.name)}: {length}. Remove the sample, or set on_error: substitute"
