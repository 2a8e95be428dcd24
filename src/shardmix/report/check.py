"""Reads whole shards to find what is broken or odd in them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, ShardmixError
from shardmix.formats.base import Summary
from shardmix.formats.registry import format_of
from shardmix.read.fields import Column
from shardmix.storage.base import Stat, changed
from shardmix.storage.storage import Storage
from shardmix.util.text import describe_error, printable
from shardmix.util.urls import redact_url

_LISTED = 20  # undecodable samples that are named per shard


class CheckJob(NamedTuple):
    """One shard to be checked, with what an index or sidecar says about it."""

    url: str
    subset: str
    settings: Settings
    decode: bool
    samples: int  # or -1 if nothing says
    size: int  # the same
    mark: int  # or 0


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
    storage = Storage(job.settings.subsets[job.subset].storage_options, job.settings)
    finding = Finding(job.subset, redact_url(job.url))
    fields: Counter[str] = Counter()
    undecodable = 0

    def visit(key: str, values: dict[str, bytes]) -> None:
        nonlocal undecodable
        finding.samples += 1
        fields.update(values.keys())
        for problem in _undecodable(job.settings, values) if job.decode else ():
            undecodable += 1
            if undecodable <= _LISTED:
                finding.problems.append(f"sample {printable(key)!r}: {problem}")

    try:
        summary, _ = format_of(job.url).build_index(storage, job.url, Stat(-1, ""), visit, values=job.decode)
        finding.notes = summary.notes
        if problem := summary.damage or _disagreement(job, summary, storage):
            finding.problems.append(problem)
    except ConfigError:
        raise
    except ShardmixError as error:
        finding.problems.append(str(error))
    if undecodable > _LISTED:
        finding.problems.append(f"{undecodable - _LISTED} more fields cannot be decoded")
    for name, count in fields.most_common(_LISTED):
        if count < finding.samples:
            finding.notes[f"samples without the field {printable(name)!r}"] = finding.samples - count
    if not finding.samples and not finding.problems:
        finding.notes["shard without samples"] = 1
    return finding


def _disagreement(job: CheckJob, summary: Summary, storage: Storage) -> str | None:
    if job.samples not in (-1, summary.samples):
        return f"it holds {summary.samples} samples, but its index or sidecar says {job.samples}. Run `shardmix index`"
    if job.size not in (-1, storage.stat(job.url).size) or job.mark not in (0, int(summary.mark, 16)):
        return str(changed("other keys or sizes"))
    return None


def _undecodable(settings: Settings, values: Mapping[str, bytes]) -> Iterator[str]:
    """Try every field that has a safe decoder. Pickles stay unopened."""
    from shardmix.process.decoders import DecodeContext, decoder_for  # brings in torch

    context = DecodeContext(None, settings.exact_resize, settings.limits)
    for name, data in values.items():
        decoder = decoder_for(Column(name, name), ("*",), resized=False)
        try:
            if decoder:
                decoder(data, context)
        except ConfigError:
            raise
        except Exception as error:
            cure = "Remove the sample, or set on_error: substitute"
            yield f"cannot decode {printable(name)!r}: {describe_error(error)}. {cure}"
