"""Reads the first samples of a shard, in any format, and fetches little else.

Where the shard's outline has the answer, nothing of the shard is read.
"""

import contextlib
import itertools
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from shardmix.catalog.outlines import PLACEHOLDERS, Outline, SampleOutline, Unanswered
from shardmix.errors import DataError
from shardmix.formats.base import OpenShard, Sample, ShardFormat
from shardmix.formats.cursor import ScanOptions, ShardCursor
from shardmix.storage.storage import Storage

T = TypeVar("T")

_SMALL_REQUESTS = ScanOptions(lazy=True, request_bytes=2**16)
_FILES_REQUEST_BYTES = 2**19  # where a sample's values are whole files, such as photos


def peek_at_fields(
    shard_format: ShardFormat, storage: Storage, url: str
) -> Generator[Sample, None, None]:
    """Yield samples from a shard's start, to show which fields they have. Values may be empty.

    If the shard has a schema, its `OpenShard.placeholders` are the only sample.
    """
    shard = shard_format.open(storage, url)
    placeholders = shard.placeholders()
    if placeholders is not None:
        if shard.summary.samples:
            yield "", placeholders
        return
    cursor = shard.cursor(replace(_SMALL_REQUESTS, keys_only=True))
    with contextlib.closing(_parsed_samples(shard_format, storage, cursor)) as samples:
        for _, sample in samples:
            yield sample


def glance_at_fields(
    shard_format: ShardFormat, storage: Storage, url: str, outline: Outline | None
) -> Generator[dict[str, Any], None, None]:
    """Yield the fields of `peek_at_fields`, with placeholders as far as the `outline` goes."""
    outlined = 0
    if outline:
        for names, times in outline.glances:
            fields = {field: PLACEHOLDERS.get(name) for field, name in names.items()}
            yield from itertools.repeat(fields, times)
            outlined += times
        if outline.has_all_glances:
            return
    with contextlib.closing(peek_at_fields(shard_format, storage, url)) as samples:
        for _, fields in itertools.islice(samples, outlined, None):
            yield fields


def first_of(samples: Generator[T, None, None]) -> T | None:
    """Return the first of some samples, and close them.

    An empty shard gives None. So does a corrupt one, since reading reports the corruption.
    """
    with contextlib.suppress(DataError), contextlib.closing(samples):
        return next(samples, None)
    return None


def read_start(
    shard_format: ShardFormat,
    storage: Storage,
    url: str,
    pick_columns: Callable[[tuple[str, ...]], Sequence[str]],
    first_needed: int = 0,
) -> Generator[tuple[int, Sample], None, None]:
    """Yield samples with their values and their indexes in the shard, as long as they are wanted.

    Args:
        pick_columns: Maps the stored fields to those that are needed. The others come too, unless
            leaving them out saves reading.
        first_needed: The samples are those between the two entry points around this index.
    """
    shard = shard_format.open(storage, url)
    yield from samples_from(shard_format, storage, shard, pick_columns, first_needed)


def samples_from(
    shard_format: ShardFormat,
    storage: Storage,
    shard: OpenShard,
    pick_columns: Callable[[tuple[str, ...]], Sequence[str]],
    first_needed: int = 0,
) -> Generator[tuple[int, Sample], None, None]:
    """Do what `read_start` does, in a shard that is open."""
    options = _SMALL_REQUESTS
    if shard_format.fields_are_files:
        options = replace(options, request_bytes=_FILES_REQUEST_BYTES)
    if shard_format.reads_fields_separately:
        if not pick_columns(shard.fields):
            return
        options = replace(options, pick=pick_columns)
    cursor = shard.cursor(options, first_needed, first_needed + 1)
    yield from _parsed_samples(shard_format, storage, cursor)


def outlined_start(
    shard_format: ShardFormat,
    outline: Outline | None,
    pick_columns: Callable[[tuple[str, ...]], Sequence[str]],
    first_needed: int = 0,
) -> Generator[SampleOutline, None, None]:
    """Yield the outlines of the samples that `read_start` would yield.

    Raises:
        Unanswered: A sample or a column is wanted that the outline does not have.
    """
    if outline is None:
        raise Unanswered
    picked = None
    if shard_format.reads_fields_separately and outline.glances:
        schema, _ = outline.glances[0]
        picked = pick_columns(tuple(schema))
        if not picked:
            return
    if not outline.samples or first_needed > outline.samples[-1].position:
        raise Unanswered
    for sample in outline.samples:
        if picked is None:
            yield sample
        elif sample.values.keys() >= set(picked):
            yield sample._replace(values={field: sample.values[field] for field in picked})
        else:
            raise Unanswered
    if not outline.has_all_samples:
        raise Unanswered


def _parsed_samples(
    shard_format: ShardFormat, storage: Storage, cursor: ShardCursor
) -> Generator[tuple[int, Sample], None, None]:
    """Yield the samples that can be parsed. The key is empty where the format stores none."""
    with contextlib.closing(cursor):
        for indexes, table in cursor.read_until():
            keys = table.keys() if shard_format.stores_keys else None
            samples = shard_format.parse_samples(table, storage.limits)
            for index, key, fields in zip(indexes.tolist(), keys or [""] * len(table), samples):
                if not isinstance(fields, DataError):
                    yield index, (key, fields)
