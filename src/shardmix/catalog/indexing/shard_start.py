"""Reads the first samples of a shard with their values, in any format, and fetches little else."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TypeAlias

from shardmix.errors import DataError
from shardmix.formats.base import ColumnFormat, OffsetFormat, Sample, ShardFormat
from shardmix.storage.storage import Storage

PickColumns: TypeAlias = Callable[
    [tuple[str, ...]], Sequence[str]
]  # from a file's columns to those that are read

_PIECE_ROWS = 16
_REQUEST_BYTES = 2**19


def first_sample(shard_format: ShardFormat, storage: Storage, url: str) -> Sample | None:
    """Glance at a shard's first sample. An empty shard gives one without fields.

    A damaged one gives None, since reading reports the damage.
    """
    with (
        contextlib.suppress(DataError),
        contextlib.closing(shard_format.glance(storage, url)) as samples,
    ):
        return next(samples, ("", {}))
    return None


def read_start(
    shard_format: ShardFormat,
    storage: Storage,
    url: str,
    pick_columns: PickColumns,
    first_needed: int = 0,
) -> Generator[tuple[int, Sample], None, None]:
    """Yield samples with their places in the shard, for as long as they are asked for.

    A format with columns gives only the picked ones, and only the row group that has the place `first_needed`.
    """
    if isinstance(shard_format, ColumnFormat):
        yield from _one_row_group(shard_format, storage, url, pick_columns, first_needed)
        return
    if isinstance(shard_format, OffsetFormat) and not shard_format.has_rows:
        samples = shard_format.scan(storage, url, piece=_REQUEST_BYTES)
    else:
        samples = shard_format.glance(storage, url)  # lines come with their values
    with contextlib.closing(samples):
        yield from enumerate(samples)


def _one_row_group(
    shard_format: ColumnFormat, storage: Storage, url: str, pick_columns: PickColumns, place: int
) -> Iterator[tuple[int, Sample]]:
    file = shard_format.open(storage, url)
    fields = pick_columns(file.fields)
    if not fields or not file.summary.samples:
        return
    group = int(file.group_starts.searchsorted(place, "right")) - 1
    places = itertools.count(int(file.group_starts[group]))
    for rows in file.read(range(group, group + 1), fields, _PIECE_ROWS, by_pages=True):
        for row in zip(*map(rows.values, fields)):
            yield next(places), ("", dict(zip(fields, row)))
