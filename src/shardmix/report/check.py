"""Reads whole shards to find what is broken or odd in them."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from shardmix.config.settings import Settings
from shardmix.errors import ConfigError, ShardmixError
from shardmix.formats.tar import offsets
from shardmix.formats.tar.samples import Shard
from shardmix.formats.tar.walk import Member
from shardmix.read.fields import Column
from shardmix.storage.base import changed
from shardmix.storage.store import Storage
from shardmix.util.text import describe_error, printable
from shardmix.util.urls import redact_url

_LISTED = 20  # undecodable samples that are named per shard


class Job(NamedTuple):
    url: str
    subset: str
    settings: Settings
    decode: bool
    samples: int  # what an index or sidecar says, or -1
    size: int
    mark: int


@dataclass
class Finding:
    subset: str
    shard: str
    samples: int = 0
    problems: list[str] = field(default_factory=list)
    notes: dict[str, int] = field(default_factory=dict)


def check_shard(job: Job) -> Finding:
    storage = Storage(job.settings.subsets[job.subset].storage_options, job.settings)
    finding, shard = Finding(job.subset, redact_url(job.url)), Shard(storage, job.url)
    fields: Counter[str] = Counter()
    index, undecodable = offsets.Writer(), 0
    try:
        with contextlib.closing(shard.samples(payloads=job.decode)) as samples:
            for key, files in samples:
                index.add(key, offsets.rows_of(files))
                fields.update(files.keys())
                for problem in _undecodable(job, files) if job.decode else ():
                    undecodable += 1
                    if undecodable <= _LISTED:
                        finding.problems.append(f"sample {printable(key)!r}: {problem}")
        if job.samples not in (-1, index.samples):
            finding.problems.append(
                f"it holds {index.samples} samples, but its index or sidecar says {job.samples}. Run `shardmix index`"
            )
        elif job.size not in (-1, storage.stat(job.url).size) or job.mark not in (
            0,
            int(index.mark(), 16),
        ):
            finding.problems.append(str(changed("other keys or sizes")))
    except ConfigError:
        raise
    except ShardmixError as error:
        finding.problems.append(str(error))
    if undecodable > _LISTED:
        finding.problems.append(f"{undecodable - _LISTED} more fields cannot be decoded")
    finding.samples, finding.notes = index.samples, dict(shard.notes)
    for name, count in fields.most_common(_LISTED):
        if count < index.samples:
            finding.notes[f"samples without the field {printable(name)!r}"] = index.samples - count
    if not index.samples and not finding.problems:
        finding.notes["shard without samples"] = 1
    return finding


def _undecodable(job: Job, files: Mapping[str, Member]) -> Iterator[str]:
    """Every field that has a safe decoder. Pickles stay unopened."""
    from shardmix.process.decoding import decoder_for  # brings in torch

    for name, member in files.items():
        decode = decoder_for(job.settings, ("*",), Column(name, name), None)
        try:
            if decode:
                decode(member[6])
        except ConfigError:
            raise
        except Exception as error:
            yield f"cannot decode {printable(name)!r}: {describe_error(error)}. Remove the sample, or set on_error: substitute"
